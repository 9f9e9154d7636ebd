"""The `nn` modules beside torch's, with the same parameters."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases.case import Case, Contender, Inputs, close_to, random
from benchmarks.sweep.ops import PEER
from benchmarks.sweep.variants import Variant
from torch_ferrum import nn


class _GatedMLP(torch.nn.Module):
    def __init__(self, width: int, inner_width: int) -> None:
        super().__init__()
        self.gate_up_proj = torch.nn.Linear(width, 2 * inner_width, bias=False)
        self.down_proj = torch.nn.Linear(inner_width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


def _case(variant: Variant, ours: type, theirs: type, *sizes: float) -> Case:
    def outline(kind: type) -> torch.nn.Module:
        with torch.device("meta"):
            return kind(*sizes)

    def make() -> Inputs:
        draw, rows = functools.partial(random, variant.device, variant.dtype), variant.amount(2, 16, 64)
        is_lookup, width = ours is nn.Embedding, int(sizes[0])
        x = torch.randint(width, (rows,), device=variant.device) if is_lookup else draw(rows, width)
        return x, *(draw(*each.shape, scale=each.shape[-1] ** -0.5) for each in outline(theirs).parameters())

    def contender(kind: type) -> Contender:
        def bind(x: Tensor, *parameters: Tensor) -> Callable[[], Tensor]:
            module = outline(kind)
            module.load_state_dict(dict(zip(module.state_dict(), parameters, strict=True)), assign=True)
            return functools.partial(module, x)

        return bind

    checker = close_to(lambda *inputs: contender(theirs)(*inputs)())
    return Case(ours.__name__, make, contender(ours), {PEER: contender(theirs)}, checker, moved_bytes=0)


def cases(variant: Variant) -> Iterator[Case]:
    width, inner = variant.pick((64, 128), (576, 1536), (2048, 8192))
    yield _case(variant, nn.Linear, torch.nn.Linear, width, inner)
    yield _case(variant, nn.GatedMLP, _GatedMLP, width, inner)
    yield _case(variant, nn.RMSNorm, torch.nn.RMSNorm, width, 1e-6)
    yield _case(variant, nn.LayerNorm, torch.nn.LayerNorm, width)
    yield _case(variant, nn.Embedding, torch.nn.Embedding, inner, width)
