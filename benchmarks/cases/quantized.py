"""Products with packed weights against the float product with the same values. Names give rows x outputs x inputs."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, close_to
from benchmarks.shapes import SHAPES
from torch_ferrum.quant.ggml import TYPES
from torch_ferrum.quant.packing import unpack
from torch_ferrum.testing import Draw
from torch_ferrum.testing.cases import quantized

_SPEEDUPS = {1: 3.2, 16: 2.8, 64: 2.0}
"""For Q4_0 on the largest weight."""


def product(
    device: torch.device,
    type_name: str,
    m: int,
    n: int,
    k: int,
    target: float | None,
    dtype: torch.dtype = torch.bfloat16,
) -> Case:
    layout = TYPES[type_name].layout

    def make() -> Inputs:
        few_rows = quantized.product(Draw(dtype), str(layout), m, 256, k)
        tiles = few_rows["weight"].to(device)
        return few_rows["x"].to(device), tiles[torch.randint(len(tiles), layout.shape(n, k)[:1], device=device)]

    def ours(x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
        return functools.partial(torch_ferrum.quantized_gemm, x, weight, str(layout), n, constant_weight=True)

    def in_floats(x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
        return functools.partial(F.linear, x, unpack(weight, layout, n).dequantize().to(x.dtype))

    return Case(
        f"quantized-gemm/{type_name}-{m}x{n}x{k}",
        make,
        ours,
        {"cublas" if device.type == "cuda" else "torch": in_floats},
        close_to(lambda x, weight: in_floats(x, weight)()),
        2 * m * (k + n) + torch.Size(layout.shape(n, k)).numel(),
        2 * m * n * k,
        target,
    )


def cases(device: torch.device) -> Iterator[Case]:
    if device.type == "cpu":
        for type_name, m in itertools.product(("Q4_0", "Q4_K", "Q6_K", "Q8_0"), (1, 16, 512)):
            yield product(device, type_name, m, 4096, 4096, None)
        return
    for m, (n, k) in itertools.product((1, 16, 64, 128), SHAPES["llama-8b"].projections):
        yield product(device, "Q4_0", m, n, k, _SPEEDUPS.get(m, 1.0) if n == 28672 else 1.0)
    for type_name, m in itertools.product(("Q4_K", "Q6_K", "Q8_0"), (1, 16, 128)):
        yield product(device, type_name, m, 28672, 4096, 1.0)
