"""The expert layer of a mixture, given each token's experts. Names give the model and the tokens."""

import functools
from collections.abc import Callable, Iterator
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, calling, close_to, random
from benchmarks.report import UNTUNED
from benchmarks.shapes import SHAPES
from torch_ferrum.ops.registry import OPS


def grouped(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Torch's grouped product between a sort and a weighted sum."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, 1)
    parts = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
    unsorted = torch.empty_like(parts).index_copy_(0, order, parts).unflatten(0, ids.shape)
    return (weights[:, None] @ unsorted)[:, 0]


def _reference(*inputs: Tensor) -> Tensor:
    op = OPS["mixture_of_experts"]
    return op.reference(*op.bind(inputs))


def layer(device: torch.device, model: str, tokens: int, prefix: str = "", target: float | None = 1.3) -> Case:
    shape, dtype = SHAPES[model], torch.bfloat16
    (count, top_k), width, inner = shape.experts, shape.hidden, shape.intermediate
    draw = Random(tokens)
    ids = [draw.sample(range(count), top_k) for _ in range(tokens)]

    def make() -> Inputs:
        stacks = (random(device, dtype, count, n, k, scale=k**-0.5) for n, k in ((2 * inner, width), (width, inner)))
        weights = random(device, dtype, tokens, top_k).softmax(1)
        return random(device, dtype, tokens, width), torch.tensor(ids, device=device), weights, *stacks

    name, peers = f"{prefix}experts/{model}-{tokens}", {"grouped_mm": calling(grouped)}
    moved = 2 * width * (3 * inner * len(set().union(*ids)) + 2 * tokens)
    operations = 6 * tokens * top_k * width * inner
    ours = calling(torch_ferrum.mixture_of_experts)
    return Case(name, make, ours, peers, close_to(_reference), moved, operations, target)


def routing(device: torch.device, tokens: int, count: int, top_k: int) -> Case:
    def plain(logits: Tensor) -> Tensor:
        weights = logits.softmax(1, dtype=torch.float32).topk(top_k).values
        return weights / weights.sum(1, keepdim=True)

    def ours(logits: Tensor) -> Callable[[], Tensor]:
        return lambda: torch_ferrum.top_k_softmax(logits, top_k)[0]

    make = functools.partial(random, device, torch.bfloat16, tokens, count)
    name, moved = f"routing/{tokens}x{count}", tokens * (2 * count + 8 * top_k)
    return Case(name, lambda: (make(),), ours, {"torch": calling(plain)}, close_to(plain), moved, target=1)


def sigmoid_routing(device: torch.device, tokens: int, count: int, top_k: int) -> Case:
    def plain(logits: Tensor) -> Tensor:
        weights = logits.float().sigmoid().topk(top_k).values
        return weights / weights.sum(1, keepdim=True)

    ours = calling(lambda logits: torch_ferrum.top_k_sigmoid(logits, top_k)[0])
    case, name = routing(device, tokens, count, top_k), f"routing/sigmoid-{tokens}x{count}"
    return Case(name, case.make, ours, {"torch": calling(plain)}, close_to(plain), case.moved_bytes, target=1)


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    for tokens in (1, 2, 4, 8, 16, 32, 64, 128, 256, 512) if on_gpu else (1, 16, 512):
        yield layer(device, "qwen3-30b-a3b", tokens)
    yield from (route(device, tokens, 128, 8) for route in (routing, sigmoid_routing) for tokens in (1, 2048))
    if on_gpu:
        yield layer(device, "qwen3-30b-a3b", 2048, target=1)
        yield from (layer(device, "mixtral-8x7b", tokens, UNTUNED, 1) for tokens in (1, 11, 333, 2000))
