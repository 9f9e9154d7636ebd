"""Where our kernels beat what Inductor would run. The compile back end rewrites nothing else, unless told to."""

from torch_ferrum.launch import Spec

BEATS_ONE_EAGER_OP = True


def _unmeasured(*tensors: Spec, **facts: object) -> bool:
    """No kernel has been timed on a Mac, so none is known to win."""
    return False


gemm = norm_in_gemm = norm = attention = conv = _unmeasured
eager_gemm = eager_layer_norm = eager_gelu = eager_attention = eager_key_ranges = _unmeasured
