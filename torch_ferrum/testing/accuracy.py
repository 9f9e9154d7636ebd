"""How far a result may lie from the float64 reference."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NMSE_CAPS = {torch.float32: 1e-7, torch.float16: 1e-6, torch.bfloat16: 64e-6}
"""Holds however badly torch's own op does. bfloat16 has three bits fewer than float16."""

SUMMATION_ERROR = 64 * torch.finfo(torch.float32).eps
"""Relative room for float32 sums in another order than torch's. TF32 errs about 40 times as much."""


class Accuracy(NamedTuple):
    nmse: float = 0.0
    nmse_limit: float = 0.0
    max_error: float = 0.0
    problem: str | None = None


def _mean_square(values: Tensor) -> float:
    return values.square().mean().item()


def first_of(wrong: Tensor, actual: Tensor, expected: Tensor) -> str:
    at = tuple(wrong.nonzero()[0].tolist())
    counts = f"{int(wrong.sum())} of {wrong.numel()} elements"
    return f"{counts}, first at {list(at)}: got {actual[at].item()}, expected {expected[at].item()}"


def differing(first: Tensor, second: Tensor) -> Tensor:
    """Where two tensors of one dtype differ. All NaNs are alike; the two zeros are not."""
    if not first.is_floating_point():
        return first != second
    first, second = first.double(), second.double()
    return ((first != second) | (first.signbit() != second.signbit())) & ~(first.isnan() & second.isnan())


def measure(actual: Tensor, exact: Tensor, peer: Tensor, *, rounds: bool, before: Tensor | None = None) -> Accuracy:
    """Compares `actual` with the reference in float64 (`exact`) and in the dtype under test (`peer`).

    `before` is an argument's earlier value: the elements that stay as they were do not dilute the NMSE.
    """
    if actual.shape != peer.shape or actual.dtype != peer.dtype:
        return Accuracy(problem=f"is {actual.dtype} {list(actual.shape)}, expected {peer.dtype} {list(peer.shape)}")
    rounded = exact.to(actual.dtype)
    if not (rounds and actual.is_floating_point()):
        wrong = differing(actual, rounded)
        return Accuracy(problem=f"differs in {first_of(wrong, actual, rounded)}" if wrong.any() else None)

    finite = rounded.isfinite()
    wrong = torch.where(finite, ~actual.isfinite(), differing(actual, rounded))
    if wrong.any():
        return Accuracy(problem=f"is unwritten or wrongly NaN or infinite in {first_of(wrong, actual, rounded)}")
    counted = finite if before is None else finite & ((exact != before) | (actual != before))
    return _rounding_error(actual, exact.double(), peer, counted) if counted.any() else Accuracy()


def _rounding_error(actual: Tensor, exact: Tensor, peer: Tensor, counted: Tensor) -> Accuracy:
    dtype, wanted = actual.dtype, exact[counted]
    error = actual[counted] - wanted
    least_error = wanted.to(dtype) - wanted
    peer_error = (peer[counted] - wanted).where(peer[counted].isfinite(), least_error)
    half_step = max(torch.finfo(dtype).eps / 2, SUMMATION_ERROR)
    power = _mean_square(wanted) or math.ulp(1.0)

    # Twice the error is four times its square. Tiny float16 values round more coarsely than the cap allows.
    cap = max(NMSE_CAPS.get(dtype, math.inf), 4 * _mean_square(least_error) / power)
    limit = min(max(4 * _mean_square(peer_error) / power, half_step**2), cap)
    accuracy = Accuracy(_mean_square(error) / power, limit, error.abs().max().item())
    if not accuracy.nmse <= limit:
        worst = counted & ((actual - exact).abs() == accuracy.max_error)
        problem = f"has NMSE {accuracy.nmse:.2e}, limit {limit:.2e}; the worst are {first_of(worst, actual, exact)}"
        return accuracy._replace(problem=problem)
    atol = 2 * peer_error.abs().max().item() + SUMMATION_ERROR * wanted.abs().max().item()
    try:
        torch.testing.assert_close(
            actual.double().where(counted, 0), exact.where(counted, 0), rtol=2 * half_step, atol=atol
        )
    except AssertionError as mismatch:
        return accuracy._replace(problem=f"is not close: {'; '.join(str(mismatch).splitlines()[2:])}")
    return accuracy
