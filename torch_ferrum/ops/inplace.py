"""Elementwise updates in place."""

from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.registry import define


def scale_inplace(x: Tensor, scale: float) -> None:
    """`x *= scale`, touching only the view given."""
    _scale_inplace(x, scale)


def add_inplace(x: Tensor, y: Tensor, alpha: float = 1.0) -> None:
    """`x += alpha * y`, touching only the view given. `y` broadcasts, and is read as it was before the call."""
    _add_inplace(x, y, alpha)


def _scale_reference(x: Tensor, scale: float) -> None:
    x.mul_(scale)


def _add_reference(x: Tensor, y: Tensor, alpha: float) -> None:
    x.copy_(x.add(y, alpha=alpha))


def _check_scale(x: Tensor, scale: float) -> None:
    checks.dtype_in("x", x, checks.FLOATS)


def _check_add(x: Tensor, y: Tensor, alpha: float) -> None:
    checks.dtype_in("x", x, checks.FLOATS)
    checks.dtype_in("y", y, (x.dtype,))
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    broadcasts = y.dim() <= x.dim() and all(got == want or got == 1 for want, got in pairs)
    checks.require(broadcasts, "y", f"broadcast to {list(x.shape)}", y.shape)


_LAYOUTS = {"x": layout.strided, "y": layout.strided}
_scale_inplace = define("scale_inplace(Tensor(a!) x, float scale) -> ()", _check_scale, _scale_reference, _LAYOUTS)
_add_inplace = define(
    "add_inplace(Tensor(a!) x, Tensor y, float alpha=1.0) -> ()", _check_add, _add_reference, _LAYOUTS
)
