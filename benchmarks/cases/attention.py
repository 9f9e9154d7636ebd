"""Prefill, packed and decode attention. Names give batch x mean context, then query heads / KV heads x head size."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_ferrum
from benchmarks.cases.case import Case, Contender, Inputs, calling, close_to, random
from benchmarks.peers import flashinfer
from benchmarks.report import UNTUNED
from torch_ferrum.ops.attention import attention_reference
from torch_ferrum.ops.registry import OPS

PREFILL, DECODE = "prefill-attention", "decode-attention"
PAGE = 16
LAST_QUERIES = 32

Heads = tuple[int, int, int]
LLAMA: Heads = (32, 8, 128)
WIDE: Heads = (16, 4, 256)


def _name(group: str, batch: int, context: int, heads: Heads) -> str:
    return f"{group}/{batch}x{context}-{heads[0]}:{heads[1]}x{heads[2]}"


def _causal_sdpa(q: Tensor, k: Tensor, v: Tensor, backend: SDPBackend) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _prefill_reference(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """All queries of one head, and the last queries of all heads: every score at once would not fit in memory."""
    one_head = attention_reference(q[:, -1:], k[:, -1:], v[:, -1:], True, None, None)[0]
    return one_head, attention_reference(q[:, :, -LAST_QUERIES:], k, v, True, None, None)[0]


def prefill(
    group: str,
    device: torch.device,
    context: int,
    heads: Heads,
    target: float | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Case:
    q_heads, kv_heads, size = heads
    peers = {"sdpa-flash": calling(_causal_sdpa, backend=SDPBackend.FLASH_ATTENTION)}
    if device.type == "cuda":
        peers["cudnn"] = calling(_causal_sdpa, backend=SDPBackend.CUDNN_ATTENTION)
    if size == flashinfer.HEAD_SIZE:
        peers |= flashinfer.offer(device, flashinfer.prefill)
    return Case(
        _name(group, 1, context, heads),
        lambda: tuple(random(device, dtype, 1, count, context, size) for count in (q_heads, kv_heads, kv_heads)),
        calling(torch_ferrum.flash_attention, causal=True),
        peers,
        close_to(_prefill_reference, lambda out: (out[:, -1:], out[:, :, -LAST_QUERIES:])),
        2 * (q_heads + kv_heads) * context * size * dtype.itemsize,
        2 * q_heads * context * context * size,
        target,
    )


def _dense_sdpa(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, starts: Tensor, lengths: Tensor
) -> Callable[[], Tensor]:
    """torch has no paged attention, so it gets the keys gathered for free, and a KV head's queries as one sequence."""
    k, v = (
        cache[table].flatten(1, 2)[:, : int(lengths[0])].transpose(1, 2).contiguous() for cache in (k_cache, v_cache)
    )
    return lambda: F.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), k, v).flatten(1, 2)


def decode(
    group: str,
    device: torch.device,
    batch: int,
    context: int,
    heads: Heads,
    target: float | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Case:
    q_heads, kv_heads, size = heads
    pages = batch * -(-context // PAGE)

    def make() -> Inputs:
        caches = (random(device, dtype, pages, PAGE, kv_heads, size) for _ in "kv")
        table = torch.randperm(pages, device=device).int().view(batch, -1)
        starts = torch.arange(batch + 1, device=device).int()
        return random(device, dtype, batch, q_heads, size), *caches, table, starts, torch.full_like(starts[1:], context)

    paged = flashinfer.offer(device, flashinfer.decode)
    peers: dict[str, Contender] = paged or {"sdpa-dense": _dense_sdpa}
    return Case(
        _name(group, batch, context, heads),
        make,
        calling(torch_ferrum.paged_attention),
        peers,
        close_to(functools.partial(OPS["paged_attention"].reference, scale=None, window=None)),
        2 * batch * (context * kv_heads + q_heads) * size * dtype.itemsize,
        4 * batch * context * q_heads * size,
        target,
        against=[flashinfer.NAME] if target else (),
    )


def _sdpa_by_sequence(q: Tensor, k: Tensor, v: Tensor, starts: Tensor) -> Callable[[], Tensor]:
    """It is told the lengths for free."""
    parts = (x.transpose(0, 1)[None].split(starts.diff().tolist(), 2) for x in (q, k, v))
    sequences = list(zip(*parts, strict=True))
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    return lambda: torch.cat([attend(q, k, v)[0].transpose(0, 1) for q, k, v in sequences])


def varlen(
    group: str, device: torch.device, lengths: Sequence[int], heads: Heads, dtype: torch.dtype = torch.bfloat16
) -> Case:
    (q_heads, kv_heads, size), tokens = heads, sum(lengths)

    def make() -> Inputs:
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        return *(random(device, dtype, tokens, count, size) for count in (q_heads, kv_heads, kv_heads)), starts

    return Case(
        _name(group, len(lengths), tokens // len(lengths), heads),
        make,
        calling(lambda q, k, v, starts: torch_ferrum.varlen_attention(q, k, v, starts, starts, causal=True)),
        {"sdpa-by-sequence": _sdpa_by_sequence},
        close_to(lambda *inputs: _sdpa_by_sequence(*inputs)()),
        2 * (q_heads + kv_heads) * tokens * size * dtype.itemsize,
        2 * q_heads * sum(length**2 for length in lengths) * size,
    )


def _merge_in_torch(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    share = (lse_b - lse_a).sigmoid()[..., None]
    return out_a.lerp(out_b, share.to(out_a.dtype)), lse_a.logaddexp(lse_b)


def merge(group: str, device: torch.device, tokens: int, heads: Heads, dtype: torch.dtype = torch.bfloat16) -> Case:
    count, _, size = heads

    def side() -> Inputs:
        return random(device, dtype, tokens, count, size), random(device, torch.float32, tokens, count)

    return Case(
        _name(group, 1, tokens, heads),
        lambda: (*side(), *side()),
        calling(torch_ferrum.merge_attention),
        {"torch": calling(_merge_in_torch)},
        close_to(_merge_in_torch),
        3 * tokens * count * (size * dtype.itemsize + 4),
    )


def cases(device: torch.device) -> Iterator[Case]:
    usual, longest = (LLAMA, 4096) if device.type == "cuda" else ((15, 5, 64), 512)
    yield varlen("varlen-attention", device, [longest // part for part in (1, 9, 3, 40, 2, 17, 5, 100)], usual)
    yield merge("merge-attention", device, longest, usual)
    if device.type != "cuda":
        yield from (prefill(PREFILL, device, context, (15, 5, 64)) for context in (512, 2048))
        yield from (decode(DECODE, device, *shape, (15, 5, 64)) for shape in ((1, 256), (1, 8192), (16, 1024)))
        yield prefill(UNTUNED + PREFILL, device, 1111, (14, 2, 64))
        yield prefill(UNTUNED + PREFILL, device, 777, (32, 32, 96))
        yield from (
            decode(UNTUNED + DECODE, device, *shape, (28, 4, 128)) for shape in ((1, 333), (1, 20000), (7, 999))
        )
        return
    yield from (prefill(PREFILL, device, context, LLAMA, 1.0) for context in (1024, 4096, 16384))
    for batch, context, target in ((1, 1024, 2.0), (1, 32768, 1.25), (16, 1024, 1.4), (64, 4096, 1.0)):
        yield decode(DECODE, device, batch, context, LLAMA, target)
    for context, heads in ((1111, (64, 8, 128)), (3000, (32, 32, 96)), (6001, (14, 2, 64)), (24000, (28, 4, 128))):
        yield prefill(UNTUNED + PREFILL, device, context, heads)
    for batch, context, q_heads, kv_heads in (
        (1, 777, 64, 8),
        (1, 100000, 64, 8),
        (13, 1500, 28, 4),
        (50, 6000, 28, 4),
    ):
        yield decode(UNTUNED + DECODE, device, batch, context, (q_heads, kv_heads, 128))
    yield prefill(f"wide-{PREFILL}", device, 2048, WIDE)
    yield from (decode(f"wide-{DECODE}", device, *shape, WIDE) for shape in ((1, 256), (1, 8192), (16, 1024)))
