"""Matrix products against cuBLAS or oneDNN. Names give rows x outputs x inputs."""

import itertools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, calling, close_to, label, random
from benchmarks.report import HELD_OUT, UNTUNED
from benchmarks.shapes import SHAPES

FEW, SOME, MANY, FUSED = "gemm-few-rows", "gemm-some-rows", "gemm-many-rows", "gemm-fused"
MEAN_TARGETS = {"cuda": {FEW: 1.3}, "cpu": {FEW: 2.0}}


def _norm_gated(x: Tensor, weight: Tensor, norm: Tensor) -> Tensor:
    gate, up = F.linear(F.rms_norm(x, x.shape[-1:], norm, 1e-6), weight).chunk(2, -1)
    return F.silu(gate) * up


# Each form: ours, the same in torch, and the shape of the third input given rows, outputs and inputs.
_FORMS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor], Callable[..., tuple[int, ...]]]] = {
    "bias-gelu": (
        lambda x, weight, bias: torch_ferrum.gemm(x, weight, bias, "gelu"),
        lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)),
        lambda m, n, k: (n,),
    ),
    "residual": (
        lambda x, weight, residual: torch_ferrum.gemm(x, weight, residual=residual),
        lambda x, weight, residual: F.linear(x, weight) + residual,
        lambda m, n, k: (m, n),
    ),
    "norm-gated": (
        lambda x, weight, norm: torch_ferrum.gemm(x, weight, activation="silu", gated=True, norm_weight=norm),
        _norm_gated,
        lambda m, n, k: (k,),
    ),
}


def product(
    group: str, device: torch.device, dtype: torch.dtype, m: int, n: int, k: int, target: float | None, form: str = ""
) -> Case:
    ours, peer, third = _FORMS[form] if form else (torch_ferrum.gemm, F.linear, None)

    def make() -> Inputs:
        extra = [random(device, dtype, *third(m, n, k))] if third else []
        return random(device, dtype, m, k), random(device, dtype, n, k, scale=k**-0.5), *extra

    on_gpu = device.type == "cuda"
    early = {"constant_weight": calling(torch_ferrum.gemm, constant_weight=True)}
    return Case(
        f"{group}/{'-'.join(filter(None, [label(dtype), f'{m}x{n}x{k}', form]))}",
        make,
        calling(ours),
        {"cublas" if on_gpu else "torch": calling(peer)},
        close_to(peer),
        (m * k + n * k + m * n) * dtype.itemsize,
        2 * m * n * k,
        target,
        variants=early if on_gpu and group == FEW and not form else {},
    )


def cases(device: torch.device) -> Iterator[Case]:
    return _gpu_cases(device) if device.type == "cuda" else _cpu_cases(device)


def _gpu_cases(device: torch.device) -> Iterator[Case]:
    dtype, weights = torch.bfloat16, [(2048, 2048), *SHAPES["llama-8b"].projections]
    for m, (n, k) in itertools.product((1, 4, 16, 32, 64), weights):
        yield product(FEW, device, dtype, m, n, k, 1.0)
    for m, (n, k) in itertools.product((128, 256), weights[2:4]):
        yield product(SOME, device, dtype, m, n, k, None)
    for m, (n, k) in itertools.product((512, 2048), weights):
        yield product(MANY, device, dtype, m, n, k, 0.97)
    for m in (512, 2048):
        yield product(FUSED, device, dtype, m, 14336, 4096, 1.0, "bias-gelu")
        yield product(FUSED, device, dtype, m, 4096, 14336, 1.0, "residual")
        yield product(FUSED, device, dtype, m, 28672, 4096, 1.0, "norm-gated")
    yield from _untuned(device, ("qwen2.5-0.5b", "phi-3-mini", "llama-70b"), (1, 7, 23, 50), 1111)
    yield from _untuned(device, ("qwen2.5-1.5b", "qwen2.5-7b", "qwen3-14b"), (1, 3, 11, 29, 57), 777, prefix=HELD_OUT)


def _cpu_cases(device: torch.device) -> Iterator[Case]:
    dtypes, weights = (torch.bfloat16, torch.float32, torch.float16), [(4096, 4096), (5120, 960), (960, 2560)]
    for group, rows in ((FEW, (1, 4, 16)), (SOME, (64,)), (MANY, (512,))):
        for dtype, m, (n, k) in itertools.product(dtypes, rows, weights):
            yield product(group, device, dtype, m, n, k, 1.0)
    yield product(FUSED, device, torch.bfloat16, 512, 2560, 960, 1.0, "bias-gelu")
    yield product(FUSED, device, torch.bfloat16, 512, 960, 2560, 1.0, "residual")
    yield product(FUSED, device, torch.bfloat16, 512, 5120, 960, 1.0, "norm-gated")
    yield from _untuned(device, ("qwen2.5-0.5b", "phi-3-mini"), (1, 7, 13), 333, dtypes)


def _untuned(
    device: torch.device,
    models: tuple[str, ...],
    few_rows: tuple[int, ...],
    many_rows: int,
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,),
    prefix: str = UNTUNED,
) -> Iterator[Case]:
    """The tuned groups' mix of row counts and dtypes, so that their means compare."""
    weights = [weight for model in models for weight in SHAPES[model].projections]
    for group, rows in ((FEW, few_rows), (MANY, (many_rows,))):
        for dtype, m, (n, k) in itertools.product(dtypes, rows, weights):
            yield product(prefix + group, device, dtype, m, n, k, None)
