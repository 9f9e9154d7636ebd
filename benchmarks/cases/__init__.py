"""The kernel benchmarks, each with its peers and its target."""

import torch

from benchmarks.cases import attention, gemm, rowwise, sampling
from benchmarks.cases.case import Case


def all_cases(device: torch.device) -> list[Case]:
    return [case for family in (gemm, attention, rowwise, sampling) for case in family.cases(device)]
