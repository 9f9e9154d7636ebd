"""The kernel benchmarks, each with its peers and its target."""

import torch

from benchmarks.cases import attention, experts, gemm, latent, paged, quantized, recurrent, rowwise, sampling
from benchmarks.cases.case import Case
from benchmarks.report import UNTUNED


def all_cases(device: torch.device) -> list[Case]:
    """The untuned shapes come last, so that a run cut short still has every row with a target of its own."""
    families = (gemm, quantized, attention, paged, rowwise, sampling, experts, recurrent, latent)
    cases = (case for family in families for case in family.cases(device))
    return sorted(cases, key=lambda case: case.name.startswith(UNTUNED))
