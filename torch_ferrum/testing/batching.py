"""Other ways to batch a case's rows, none of which may change a row's bits."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum import ops

Arguments = dict[str, Any]
Results = dict[str, Tensor]

BATCH_SIZES = (1, 2, 5, 12, 24, 50, 100, 200, 600)
"""One from each range of row counts for which kernels tend to differ."""
_MOST_ELEMENTS = 1 << 21


class Comparison(NamedTuple):
    way: str
    """How the rows were batched."""
    got: Results
    expected: Results


Run = Callable[..., Results]
"""Takes arguments, and perhaps a function in place of the case's. Gives the outputs and what was mutated, by name."""
Batching = Callable[[Run, Arguments, Results], Iterator[Comparison]]
"""Gets the case's arguments and their results."""


def _outputs(results: Results, index: Any = slice(None), also: Sequence[str] = ()) -> Results:
    return {name: value[index] for name, value in results.items() if name.startswith("output ") or name in also}


def by_rows(*names: str, sizes: Sequence[int] = BATCH_SIZES) -> Batching:
    """For an op whose outputs, and the arguments `names`, have a row for each index of their first dimension."""

    def comparisons(run: Run, arguments: Arguments, whole: Results) -> Iterator[Comparison]:
        first, draw = arguments[names[0]], random.Random(0)
        if first.ndim < 2 or not len(first):
            return
        given = {name: arguments[name] for name in names if isinstance(arguments.get(name), Tensor)}
        rows = {name: value for name, value in given.items() if value.shape[:1] == first.shape[:1]}  # others broadcast
        width = max(value[0].numel() for value in (*rows.values(), *_outputs(whole).values()))
        for size in (size for size in sizes if size == 1 or size * width <= _MOST_ELEMENTS):
            index = draw.choices(range(len(first)), k=size)
            got = run(arguments | {name: value[index] for name, value in rows.items()})
            yield Comparison(f"in a batch of {size}", _outputs(got, also=names), _outputs(whole, index, names))

    return comparisons


class _Piece(NamedTuple):
    """Some neighbouring tokens of a sequence."""

    sequence: int
    tokens: range
    later: int
    """How many of the sequence's tokens follow them."""


def _cut(bounds: Tensor, size: int | None = None) -> list[_Piece]:
    """Each sequence, whole or in chunks."""
    return [
        _Piece(sequence, range(first, last := min(first + (size or end), end)), end - last)
        for sequence, (start, end) in enumerate(itertools.pairwise(bounds.tolist()))
        for first in range(start, end, size or max(end, 1))
    ]


def _bounds(counts: Sequence[int], like: Tensor) -> Tensor:
    return like.new_tensor([0, *itertools.accumulate(counts)])


def _tokens(pieces: Sequence[_Piece]) -> list[int]:
    return [token for piece in pieces for token in piece.tokens]


def _attention(with_keys: Callable[[Arguments, list[_Piece]], Arguments]) -> Batching:
    """A piece becomes a sequence of its own. Queries that see later keys must stay with theirs."""

    def comparisons(run: Run, arguments: Arguments, whole: Results) -> Iterator[Comparison]:
        bounds = arguments["cu_seqlens_q"]
        sequences = _cut(bounds)
        ways = {f"with sequence {piece.sequence} alone": [piece] for piece in sequences[:2] + sequences[-1:]}
        ways["in reverse order"] = sequences[::-1]
        if arguments.get("causal", "block_table" in arguments) and not arguments.get("lookahead"):
            singles = _cut(bounds, 1)
            ways |= {"in chunks of 7": _cut(bounds, 7)[-40:], "in chunks of 100": _cut(bounds, 100)}
            ways |= {"when decoded": singles[:: len(singles) // 24 + 1], "when decoded alone": singles[-1:]}
        for way, pieces in ways.items():
            if tokens := _tokens(pieces):
                counts = [len(piece.tokens) for piece in pieces]
                queries = {"q": arguments["q"][tokens], "cu_seqlens_q": _bounds(counts, bounds)}
                yield Comparison(way, run(arguments | queries | with_keys(arguments, pieces)), _outputs(whole, tokens))

    return comparisons


def _paged_keys(arguments: Arguments, pieces: list[_Piece]) -> Arguments:
    """The table grows, as it does beside a long sequence."""
    rows, table, lengths = [piece.sequence for piece in pieces], arguments["block_table"], arguments["seq_lens"]
    lengths = (lengths[rows] - lengths.new_tensor([piece.later for piece in pieces])).clamp(min=0)
    return {"block_table": torch.nn.functional.pad(table[rows], (0, 32 * len(pieces)), value=-1), "seq_lens": lengths}


def _packed_keys(arguments: Arguments, pieces: list[_Piece]) -> Arguments:
    bounds = arguments["cu_seqlens_k"]
    spans = [range(bounds[piece.sequence], bounds[piece.sequence + 1] - piece.later) for piece in pieces]
    keys = [key for span in spans for key in span]
    return {"k": arguments["k"][keys], "v": arguments["v"][keys], "cu_seqlens_k": _bounds([*map(len, spans)], bounds)}


def _dense_attention(run: Run, arguments: Arguments, whole: Results) -> Iterator[Comparison]:
    mask = arguments.get("mask")
    names = ("q", "k", "v", "mask") if mask is not None and mask.ndim == 4 else ("q", "k", "v")
    yield from by_rows(*names, sizes=(1, 5))(run, arguments, whole)
    queries, keys = arguments["q"].shape[2], arguments["k"].shape[2]
    if arguments.get("causal") and mask is None and 1 < queries <= keys:
        for start, end in ((queries - 1, queries), (queries // 3, queries // 3 + 1), (queries // 3, queries - 1)):
            cut = {name: arguments[name][:, :, : keys - queries + end] for name in "kv"}
            got = run(arguments | cut | {"q": arguments["q"][:, :, start:end]})
            yield Comparison(
                f"for queries {start} to {end}", got, _outputs(whole, (slice(None), slice(None), slice(start, end)))
            )


_TURNING = ("q_norm", "k_norm", "eps", "interleaved", "parts", "v_norm", "q_growth", "q_growth_step")


def _prefilled(
    qkv: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    **options: Any,
) -> Tensor:
    """`decode_attention` from the ops of a step with prompts, for which padding stands in."""
    turning = {name: options.pop(name) for name in _TURNING if name in options}
    positions, page = (seq_lens.long() - 1).clamp(min=0), k_cache.shape[1]
    slots = block_table.gather(1, positions[:, None] // page)[:, 0] * page + positions % page
    q = ops.qkv_append(qkv, positions, cos_sin, k_cache, v_cache, slots.where(seq_lens > 0, -1), **turning)
    bounds = torch.arange(len(q) + 1, dtype=seq_lens.dtype, device=q.device)
    return ops.paged_attention(torch.cat([q, q]), k_cache, v_cache, block_table, bounds, seq_lens, **options)[: len(q)]


def _decode_attention(run: Run, arguments: Arguments, whole: Results) -> Iterator[Comparison]:
    yield from by_rows("qkv", "block_table", "seq_lens", sizes=(1, 5, 50))(run, arguments, whole)
    yield Comparison("when prefilled", run(arguments, _prefilled), whole)


def _recurrent(*names: str) -> Batching:
    """Takes the states through the tokens in several calls. `names` have a row for each token."""

    def comparisons(run: Run, arguments: Arguments, whole: Results) -> Iterator[Comparison]:
        lengths, slots = arguments["seq_lens"], arguments["slots"]
        bounds = arguments.get("cu_seqlens")
        bounds = _bounds([1] * len(slots), lengths) if bounds is None else bounds
        if arguments.get("accepted") is not None:
            return
        for way, sizes in (("when decoded first", (1, 1, None)), ("in chunks", (5, 37, None))):
            state, rest = arguments["state"], [piece for piece in _cut(bounds) if lengths[piece.sequence] > 0]
            for size in itertools.takewhile(lambda _: rest, sizes):  # noqa: B023
                pieces = [_Piece(row, tokens[:size], len(tokens[size or len(tokens) :])) for row, tokens, _ in rest]
                rows, tokens = [piece.sequence for piece in pieces], _tokens(pieces)
                batch = {
                    "slots": slots[rows],
                    "seq_lens": lengths[rows] - lengths.new_tensor([piece.later for piece in pieces]),
                    "cu_seqlens": None if size == 1 else _bounds([len(piece.tokens) for piece in pieces], bounds),
                }
                got = run(arguments | {name: arguments[name][tokens] for name in names} | batch | {"state": state})
                yield Comparison(way, _outputs(got), _outputs(whole, tokens))
                state = got["state"]
                rest = [
                    piece._replace(tokens=piece.tokens[size:]) for piece in rest[::-1] if size and piece.tokens[size:]
                ]
            yield Comparison(way, {"state": state}, {"state": whole["state"]})

    return comparisons


_SAMPLING = ("seeds", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seen", "mask")
_PRODUCT = by_rows("x", "residual", "out")

BATCHINGS: dict[str, Batching] = {
    **dict.fromkeys(
        ("gelu", "rms_norm", "layer_norm", "softmax", "logsumexp", "scale_inplace", "softcap"), by_rows("x")
    ),
    "add_inplace": by_rows("x", "y"),
    "argmax": by_rows("logits"),
    "causal_conv1d": _recurrent("x"),
    "decode_attention": _decode_attention,
    "flash_attention": _dense_attention,
    "fused_add_rms_norm": by_rows("x", "residual"),
    "gated_activation": by_rows("x", "up"),
    "gated_delta_rule": _recurrent("q", "k", "v", "a", "b"),
    "gated_rms_norm": by_rows("x", "gate"),
    "gemm": _PRODUCT,
    "head_gemm": by_rows("x"),
    "indexer_append": by_rows("qk", "positions", "slots"),
    "indexer_select": _attention(_paged_keys),
    "inject_rms_norm": by_rows("streams", "update", "gates"),
    "latent_append": by_rows("q", "q_rope", "latents", "positions", "slots"),
    "merge_attention": by_rows("out_a", "lse_a", "out_b", "lse_b"),
    "mix_streams": by_rows("streams", "shares"),
    "mixture_of_experts": by_rows("x", "ids", "weights", "residual"),
    "paged_attention": _attention(_paged_keys),
    "qk_norm_rope": by_rows("qkv", "positions"),
    "qkv_append": by_rows("qkv", "positions", "slots"),
    "quantized_gemm": _PRODUCT,
    "rms_norm_add": by_rows("x", "residual"),
    "sample": by_rows("logits", *_SAMPLING),
    "top_k_sigmoid": by_rows("logits"),
    "top_k_softmax": by_rows("logits"),
    "varlen_attention": _attention(_packed_keys),
}
"""By op. Those that only move values need none."""
