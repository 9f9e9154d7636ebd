"""The steps that GLM-4.7-Flash's MLA and Qwen4's indexer and hyper-connections add, beside torch. Names give tokens."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, calling, close_to, random
from torch_ferrum.ops.norm import rms_norm_reference
from torch_ferrum.ops.registry import OPS
from torch_ferrum.ops.rope import rotate
from torch_ferrum.testing.cases.rope import cos_sin

DTYPE, PAGE, RATIO, TOP_K, EPS = torch.bfloat16, 16, 4, 512, 1e-6


def _latent_append(
    q: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    positions: Tensor,
    table: Tensor,
    norm: Tensor,
    cache: Tensor,
    at: Tensor,
) -> Tensor:
    angles, (latent, key) = table[positions], latents.split([q.shape[2], q_rope.shape[2]], 1)
    entries = [rms_norm_reference(latent, norm, EPS), rotate(key[:, None], angles, False)[:, 0]]
    cache[at // PAGE, at % PAGE] = torch.cat(entries, 1)
    return torch.cat([q, rotate(q_rope, angles, False)], 2)


def _indexer_append(
    qk: Tensor, positions: Tensor, table: Tensor, q_norm: Tensor, k_norm: Tensor, *cached: Tensor
) -> Tensor:
    keys, pooled, at = cached
    keys[at // PAGE, at % PAGE] = qk[:, -1]
    groups = at[RATIO - 1 :: RATIO] // PAGE, at[RATIO - 1 :: RATIO] % PAGE // RATIO
    means = rms_norm_reference(keys.unflatten(1, (-1, RATIO))[groups].mean(1, keepdim=True), k_norm, EPS)
    pooled[groups] = rotate(means, table[positions[RATIO - 1 :: RATIO] - (RATIO - 1)], False)[:, 0]
    return rotate(rms_norm_reference(qk[:, :-1], q_norm, EPS), table[positions], False)


def _selection(device: torch.device, tokens: int, context: int) -> Case:
    """The last tokens of one sequence. Near ties may fall either way, so only the lengths are compared."""
    pages = -(-(context + tokens) // PAGE)

    def make() -> Inputs:
        batch = (torch.tensor(each, device=device) for each in ([list(range(pages))], [0, tokens], [context + tokens]))
        return random(device, DTYPE, tokens, 4, 128), random(device, DTYPE, pages, PAGE // RATIO, 128), *batch

    def plain(q: Tensor, pooled: Tensor, table: Tensor, *batch: Tensor) -> tuple[Tensor, Tensor]:
        keys, lengths = pooled[table[0]].flatten(0, 1), torch.arange(context + 1, context + tokens + 1, device=device)
        is_later = torch.arange(len(keys), device=device) >= lengths[:, None] // RATIO
        scores = (q @ keys.T).relu().sum(1).masked_fill(is_later, -1)
        counts = (lengths // RATIO).clamp(max=TOP_K) * RATIO + lengths % RATIO
        return scores.topk(min(TOP_K, len(keys))).indices, counts.int()

    ours = calling(torch_ferrum.indexer_select, ratio=RATIO, top_k=TOP_K)
    checker = close_to(lambda *inputs: plain(*inputs)[1], lambda result: result[1])
    return Case(f"indexer_select/{tokens}", make, ours, {"torch": calling(plain)}, checker, context // RATIO * 256)


def steps(device: torch.device, tokens: int, context: int) -> Iterator[Case]:
    pages = -(-tokens // PAGE)

    def case(op: str, plain: Callable[..., Any], *shapes: Any) -> Case:
        """A shape may be a function that makes the tensor."""

        def make() -> Inputs:
            return tuple(each().to(device) if callable(each) else random(device, DTYPE, *each) for each in shapes)

        moved = sum(torch.Size(each).numel() for each in shapes if not callable(each)) * DTYPE.itemsize
        ours, peers = calling(getattr(torch_ferrum, op)), {"torch": calling(plain)}
        return Case(f"{op}/{tokens}", make, ours, peers, close_to(plain), moved)

    def places() -> Tensor:
        return torch.arange(tokens)

    def inject(*tensors: Tensor) -> Any:
        return OPS["inject_rms_norm"].reference(*tensors, EPS)

    turn, streams = (places, lambda: cos_sin(tokens, 64)), (tokens, 4, 2560)
    yield case("head_gemm", OPS["head_gemm"].reference, (tokens, 20, 512), (20, 256, 512))
    latents = ((tokens, 20, 512), (tokens, 20, 64), (tokens, 576), *turn, (512,), (pages, PAGE, 576), places)
    yield case("latent_append", _latent_append, *latents)
    caches = ((pages, PAGE, 128), (pages, PAGE // RATIO, 128), places)
    yield case("indexer_append", _indexer_append, (tokens, 5, 128), *turn, (128,), (128,), *caches)
    yield _selection(device, tokens, context)
    yield case("inject_rms_norm", inject, streams, lambda: torch.ones(4, 2560), (tokens, 2560), (tokens, 4))
    yield case("mix_streams", OPS["mix_streams"].reference, streams, streams, (4, 4 * 2560))


def cases(device: torch.device) -> Iterator[Case]:
    for tokens in (1, 2048 if device.type == "cuda" else 256):
        yield from steps(device, tokens, 32768)
