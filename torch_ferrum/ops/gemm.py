"""Matrix products, with the neighbouring steps of a transformer layer fused in."""

import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.activation import ACTIVATIONS, gated_activation_reference
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import define_with_out

_PLAIN = ("none", False, 1e-6, False)


def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
    gated: bool = False,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    constant_weight: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, with `x [..., K]` and `weight [N, K]`.

    With `norm_weight`, x first passes through `rms_norm(x, norm_weight, eps)`. With `gated`, the weight stacks a gate
    projection on an up projection, and `gated_activation` takes the place of the activation, leaving N / 2 columns.

    `constant_weight` promises that no work still queued on the device writes `weight`. A GPU then starts to read it
    while the kernel before is running.
    """
    args: tuple = (x, weight, bias, activation, residual, gated, norm_weight, eps, constant_weight)
    if residual is None and norm_weight is None and (activation, gated, eps, constant_weight) == _PLAIN:
        args = args[: 2 if bias is None else 3]  # the dispatcher takes longer to parse a default than to supply it
    if out is None:
        return _gemm(*args)
    _gemm_out(*args, out=out)
    return out


def gemm_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    gated: bool,
    norm_weight: Tensor | None,
    eps: float,
    constant_weight: bool,
) -> Tensor:
    if norm_weight is not None:
        x = rms_norm_reference(x, norm_weight, eps)
    y = F.linear(x, weight, bias)
    y = gated_activation_reference(y, activation) if gated else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def output_shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    gated: bool,
    norm_weight: Tensor | None,
    eps: float,
    constant_weight: bool,
) -> tuple[int, ...]:
    checks.float_rows("x", x)
    checks.tensor("weight", weight, ("N", x.shape[-1]), x.dtype)
    columns = weight.shape[0]
    checks.require(not gated or columns % 2 == 0, "weight", "have an even number of rows when gated", weight.shape)
    checks.tensor("bias", bias, (columns,), x.dtype)
    checks.one_of("activation", activation, ACTIVATIONS)
    shape = (*x.shape[:-1], columns // 2 if gated else columns)
    checks.tensor("residual", residual, shape, x.dtype)
    checks.norm_weight("norm_weight", norm_weight, x)
    checks.epsilon(eps)
    return shape


_ARGUMENTS = (
    'Tensor x, Tensor weight, Tensor? bias=None, str activation="none", Tensor? residual=None, bool gated=False, '
    "Tensor? norm_weight=None, float eps=1e-6, bool constant_weight=False"
)
_LAYOUTS = {"x": layout.rows, "weight": layout.strided, "residual": layout.rows, "out": layout.rows}
_gemm, _gemm_out = define_with_out("gemm", _ARGUMENTS, output_shape, gemm_reference, _LAYOUTS)
