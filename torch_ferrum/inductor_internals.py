"""Every private name of Dynamo and Inductor that the package uses. Importing this takes seconds.

None has a public path. If a release lacks one, the feature that needs it raises, as `torch_internals` describes.
"""

from typing import Any

from torch.fx import Node

from torch_ferrum.torch_internals import find

config = find("torch._inductor.config:")
compile_fx = find("torch._inductor.compile_fx:compile_fx")
compile_fx_inner = find("torch._inductor.compile_fx:compile_fx_inner")
reset_cudagraph_trees = find("torch._inductor.cudagraph_trees:reset_cudagraph_trees")
CustomGraphPass = find("torch._inductor.custom_graph_pass:CustomGraphPass")
hash_of_files = find("torch._inductor.custom_graph_pass:get_hash_for_files")
PyCodeCache = find("torch._inductor.codecache:PyCodeCache")
patch_aot_config = find("torch._functorch.config:patch")

TensorifyState = find("torch._dynamo.symbolic_convert:TensorifyState")
TensorifyScalarRestartAnalysis = find("torch._dynamo.exc:TensorifyScalarRestartAnalysis")
detect_fake_mode = find("torch._guards:detect_fake_mode")
enable_python_dispatcher = find("torch._dispatch.python:enable_python_dispatcher")

post_grad_patterns = find("torch._inductor.fx_passes.post_grad:pass_patterns")
register_graph_pattern = find("torch._inductor.pattern_matcher:register_graph_pattern")
CallFunctionVarArgs = find("torch._inductor.pattern_matcher:CallFunctionVarArgs")
register_lowering = find("torch._inductor.lowering:register_lowering")
virtualized = find("torch._inductor.virtualized:V")

_InductorWrapper = find("torch:_TorchCompileInductorWrapper")


def _aten(*names: str) -> tuple[Any, ...]:
    return tuple(op for name in names if (op := find(f"torch:ops.aten.{name}", False)))


UNSAFE_VIEWS = _aten("_unsafe_view")
FUSED_ATTENTION = _aten(
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)


def settings_of(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's settings for these arguments of `torch.compile`."""
    return _InductorWrapper(mode, options, None).config


def is_erased(node: Node) -> bool:
    return node._erased
