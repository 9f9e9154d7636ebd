"""The rule by which a candidate's values count as the fallback's."""

import math

import torch
from torch import Tensor

ABSOLUTE, RELATIVE, NMSE = 0.125, 0.01, 1e-3

# Room for a candidate that rounds between fused steps, or sums in another order.
_NMSE_LIMITS = {torch.bfloat16: 1e-4, torch.float16: 2e-6, torch.float32: 1e-9}
_CHUNK = 1 << 20


def equivalent(reference: Tensor, candidate: Tensor, nmse: float = NMSE) -> bool:
    """Whether the shapes are equal, all values are finite, each difference is within `max(0.125, 0.01 * |reference|)`,
    and the mean squared error is below `nmse` times the reference's mean square.
    """
    return disagreement(reference, candidate, nmse) is None


def disagreement(reference: Tensor, candidate: Tensor, nmse: float) -> str | None:
    """The part of the rule that is broken, if any."""
    if reference.shape != candidate.shape:
        return f"its shape is {list(candidate.shape)}, not {list(reference.shape)}"
    error = signal = 0.0
    for wanted, got in zip(*(x.detach().flatten().split(_CHUNK) for x in (reference, candidate)), strict=True):
        device = "cpu" if wanted.is_mps else wanted.device  # Metal has no float64
        wanted, got = wanted.to(device).double(), got.to(device).double()
        if not (wanted.isfinite() & got.isfinite()).all():
            return "values are unwritten or not finite"
        difference = (got - wanted).abs()
        if (difference > (RELATIVE * wanted.abs()).clamp(min=ABSOLUTE)).any():
            return f"values differ by up to {difference.max().item():.3g}"
        error += difference.square().sum().item()
        signal += wanted.square().sum().item()
    if error and not error < nmse * signal:
        return f"its NMSE is {error / signal if signal else math.inf:.2g}, over the limit of {nmse:g}"
    return None


def nmse_limit(dtype: torch.dtype) -> float:
    """The tuner's own limit, tighter than that of `equivalent`."""
    if dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest":
        dtype = torch.float16 if torch.get_float32_matmul_precision() == "high" else torch.bfloat16
    return _NMSE_LIMITS.get(dtype, NMSE)
