"""FlashAttention's conventions, against attention written out one sequence at a time."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from proving import needs_gpu

import torch_ferrum as ferrum
from torch_ferrum.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from torch_ferrum.testing import Draw

HEADS, KV_HEADS, SIZE, ROOM = 4, 2, 32, 48
LENGTHS = [0, 15, 31]
each_reach = pytest.mark.parametrize(
    "reach",
    [
        {},
        {"causal": True},
        {"window_size": (3, 0)},
        {"window_size": (4, 2)},
        {"window_size": (-1, 1)},
        {"window_size": (2, -1)},
        {"window_size": (5, 5), "causal": True, "softmax_scale": 0.4, "softcap": 2.0},
    ],
    ids=str,
)


@pytest.fixture
def normal(device):
    draw = Draw(torch.float16)
    return lambda *shape: draw.normal(*shape).to(device)


def integers(values, like):
    return torch.tensor(values, dtype=torch.int32, device=like.device)


def written_out(q, k, v, causal=False, window_size=(-1, -1), softmax_scale=SIZE**-0.5, softcap=0.0, s_aux=None):
    """The output `[queries, heads, size]` and the log-sum-exp `[heads, queries]` of one sequence."""
    k, v = (x.double().cpu().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double().cpu(), k) * softmax_scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    left, right = window_size
    for query in range(len(q)):
        own = query + len(k) - len(q)
        for key in range(len(k)):
            if (causal and key > own) or 0 <= left < own - key or 0 <= right < key - own:
                scores[:, query, key] = -math.inf
    lse = scores.logsumexp(-1)
    if s_aux is not None:
        lse = lse.logaddexp(s_aux.double().cpu()[:, None])
    lse[lse == -math.inf] = math.inf
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp(), v), lse


def each_written_out(*sequences, **options):
    results = [written_out(*sequence, **options) for sequence in zip(*sequences, strict=True)]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=3e-3, atol=3e-3, check_dtype=False, check_device=False)


def rotated(x, positions, cos, sin, interleaved):
    """As a product of complex numbers."""
    pairs, x = cos.shape[1], x.float().clone()
    parts = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    turns = torch.complex(cos.float(), sin.float())[positions][:, :, None]
    product = torch.complex(x[..., parts[0]], x[..., parts[1]]) * turns
    x[..., parts[0]], x[..., parts[1]] = product.real, product.imag
    return x.half()


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (
            flash_attn_func,
            "q k v dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs",
        ),
        (
            flash_attn_varlen_func,
            "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p softmax_scale causal window_size "
            "softcap alibi_slopes deterministic return_attn_probs block_table",
        ),
        (
            flash_attn_with_kvcache,
            "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
            "softmax_scale causal window_size softcap rotary_interleaved alibi_slopes num_splits return_softmax_lse",
        ),
    ],
    ids=["func", "varlen", "kvcache"],
)
def test_positional_arguments_are_in_flash_attentions_order(function, names):
    assert inspect.getfullargspec(function).args == names.split()


@each_reach
@pytest.mark.parametrize(("queries", "keys"), [(5, 12), (9, 4)])
def test_dense(normal, queries, keys, reach):
    q, k, v = normal(2, queries, HEADS, SIZE), *normal(2, keys, 2, KV_HEADS, SIZE).unbind(2)
    out, lse, probabilities = flash_attn_func(q, k, v, **reach, return_attn_probs=True)
    assert_close([out, lse], each_written_out(q, k, v, **reach))
    assert out.is_contiguous() and lse.is_contiguous() and lse.dtype == torch.float32 and not probabilities.numel()
    assert torch.equal(flash_attn_func(q, k, v, **reach), out)


@each_reach
@pytest.mark.parametrize("paged", [False, True])
def test_varlen(normal, paged, reach):
    q, k, v = normal(14, HEADS, SIZE), *normal(2, 3, ROOM, KV_HEADS, SIZE)
    keys, values = ([row[:length] for row, length in zip(x, (20, 0, 3), strict=True)] for x in (k, v))
    table = torch.arange(9, dtype=torch.int32, device=q.device).view(3, 3) if paged else None
    k, v = (x.view(9, 16, KV_HEADS, SIZE) for x in (k, v)) if paged else map(torch.cat, (keys, values))
    lengths = integers([0, 5, 7, 14], q), integers([0, 20, 20, 23], q), 7, 20
    out, lse, _ = flash_attn_varlen_func(q, k, v, *lengths, **reach, return_attn_probs=True, block_table=table)
    sequences = zip(q.split([5, 2, 7]), keys, values, strict=True)
    outs, lses = zip(*(written_out(*sequence, **reach) for sequence in sequences), strict=True)
    assert_close([out, lse], [torch.cat(outs), torch.cat(lses, 1)])


def expected_with_cache(q, caches, new, rows, starts=(0, 0, 0), **options):
    """The output, the log-sum-exp and the caches afterwards."""
    caches, count = [cache.clone() for cache in caches], new[0].shape[1]
    for cache, added in zip(caches, new, strict=True):
        for row, length, own in zip(rows, LENGTHS, added, strict=True):
            cache[row, length : length + count] = own
    spans = list(zip(rows, starts, LENGTHS, strict=True))
    seen = ([cache[row, start : length + count] for row, start, length in spans] for cache in caches)
    return *each_written_out(q, *seen, **options), caches


@each_reach
@pytest.mark.parametrize(("queries", "added"), [(1, 1), (3, 3), (4, 2)])
def test_cache_append_with_rotary(normal, queries, added, reach):
    q, (k, v) = normal(3, queries, HEADS, SIZE), normal(2, 3, added, KV_HEADS, SIZE)
    caches, lengths, angles = normal(2, 3, ROOM, KV_HEADS, SIZE), integers(LENGTHS, q), normal(ROOM, 8)
    tables, interleaved = (angles.cos(), angles.sin()), "window_size" in reach
    steps = torch.arange(4, device=q.device)
    turned_q = rotated(q, lengths[:, None] + steps[:queries] * bool(reach), *tables, interleaved)
    turned_k = rotated(k, lengths[:, None] + steps[:added], *tables, interleaved)
    out, _, after = expected_with_cache(turned_q, caches, (turned_k, v), range(3), **reach)
    actual = flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths, rotary_interleaved=interleaved, **reach)
    assert_close([actual, list(caches)], [out, after])
    assert lengths.tolist() == LENGTHS


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("with_lse", [False, True])
@pytest.mark.parametrize("kind", ["block_table", "cache_batch_idx", "cache_leftpad"])
def test_finding_a_sequences_cache(normal, kind, with_lse, queries):
    q, new = normal(3, queries, HEADS, SIZE), normal(2, 3, queries, KV_HEADS, SIZE)
    caches, rows = normal(5, ROOM, 2, KV_HEADS, SIZE).unbind(2), [4, 0, 2]
    starts, options = (0, 9, 31) if kind == "cache_leftpad" else (0, 0, 0), {"causal": True, "s_aux": normal(HEADS)}
    out, lse, after = expected_with_cache(q, caches, new, rows, starts, **options)
    given, where = caches, {"cache_batch_idx": integers(rows, q)}
    if kind == "block_table":
        given = [cache.view(15, 16, KV_HEADS, SIZE) for cache in caches]
        where = {kind: integers([[12, -1, -1], [0, 1, -1], [6, 7, 8]], q)}
    elif kind == "cache_leftpad":
        where[kind] = integers(starts, q)
    actual = flash_attn_with_kvcache(
        q, *given, *new, cache_seqlens=integers(LENGTHS, q), return_softmax_lse=with_lse, **where, **options
    )
    assert_close(actual, (out, lse) if with_lse else out)
    assert all(map(torch.equal, caches, after))


@pytest.mark.parametrize("length", [None, 7])
def test_reading_a_cache(normal, length):
    q, caches = normal(3, 2, HEADS, SIZE), normal(2, 3, ROOM, KV_HEADS, SIZE)
    expected, _ = each_written_out(q, *caches[:, :, :length])
    assert_close(flash_attn_with_kvcache(q, *caches, cache_seqlens=length), expected)


@pytest.mark.parametrize("with_lse", [False, True])
def test_a_length_of_minus_one_is_padding(normal, with_lse):
    """As in the padded batches of transformers."""
    q, new, caches = normal(1, 1, HEADS, SIZE), normal(2, 1, 1, KV_HEADS, SIZE), normal(2, 3, 16, KV_HEADS, SIZE)
    before, where = caches.clone(), {"cache_seqlens": integers([-1], q), "block_table": integers([[-1]], q)}
    result = flash_attn_with_kvcache(q, *caches, *new, **where, return_softmax_lse=with_lse)
    assert not result[0].any() and torch.equal(caches, before)


@pytest.mark.parametrize("queries", [1, 2])
@pytest.mark.parametrize("leftpad", [None, [5]])
def test_a_full_cache_is_refused_and_spills_into_no_other_row(queries, leftpad):
    q, new, caches = torch.ones(1, queries, 1, 8), torch.ones(2, 1, queries, 1, 8), torch.zeros(2, 2, ROOM, 1, 8)
    with pytest.raises(IndexError, match="seq_lens"):
        flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=ROOM, cache_leftpad=leftpad and integers(leftpad, q))
    assert not caches.any()


X, INDICES, TABLE = torch.ones(1, 2, 1, 8), torch.zeros(1, dtype=torch.int32), torch.ones(4, 2)


@pytest.mark.parametrize("unsupported", [{"dropout_p": 0.1}, {"alibi_slopes": torch.ones(1)}], ids=lambda x: min(x))
def test_what_is_unsupported_is_named(unsupported):
    with pytest.raises(NotImplementedError, match=min(unsupported)):
        flash_attn_func(X, X, X, **unsupported)
    with pytest.raises(NotImplementedError, match=min(unsupported)):
        flash_attn_varlen_func(X[0], X[0], X[0], INDICES, INDICES, 0, 0, **unsupported)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"alibi_slopes": torch.ones(1)}, "alibi_slopes"),
        ({"k": X, "cache_seqlens": 0}, "k and v must be passed together"),
        ({"k": X, "v": X}, "need cache_seqlens"),
        ({"rotary_cos": TABLE}, "rotary_sin must be passed together"),
        ({"rotary_cos": TABLE, "rotary_sin": TABLE}, "need new k and v"),
        ({"block_table": INDICES[None], "cache_batch_idx": INDICES}, "cache_batch_idx does not go"),
        ({"block_table": INDICES[None], "cache_leftpad": INDICES}, "cache_leftpad does not go"),
        ({"cache_seqlens": INDICES.repeat(2)}, r"cache_seqlens must have shape \[1\]"),
        ({"window_size": (3,)}, "window_size must be a pair"),
        ({"k": X, "v": X, "cache_seqlens": 0, "s_aux": torch.ones(3)}, "s_aux must have shape"),
    ],
)
def test_bad_arguments_for_a_cache(arguments, message):
    caches = torch.zeros(2, *X.shape)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        flash_attn_with_kvcache(X, *caches, **arguments)
    assert not caches.any()


def step_on(caches, normal, queries):
    angles = normal(ROOM, 8)
    tables = angles.cos(), angles.sin()

    def step(q, k, v, lengths):
        return flash_attn_with_kvcache(q, *caches, k, v, *tables, lengths, causal=True)

    return step, (normal(3, queries, HEADS, SIZE), *(normal(3, queries, KV_HEADS, SIZE) for _ in "kv"))


@pytest.mark.parametrize("queries", [1, 3])
def test_a_captured_step_follows_its_lengths(normal, queries):
    step, inputs = step_on([normal(3, ROOM, KV_HEADS, SIZE) for _ in "kv"], normal, queries)
    captured = ferrum.capture(step, *inputs, integers([2, 2, 2], inputs[0]))
    lengths = integers(LENGTHS, inputs[0])
    assert torch.equal(captured(*inputs, lengths), step(*inputs, lengths))


@pytest.mark.parametrize("device", [torch.device("cpu")], ids=str)
@pytest.mark.parametrize("queries", [1, 3])
def test_compiles_whole(normal, queries, fresh_compiler):
    step, inputs = step_on([normal(3, ROOM, KV_HEADS, SIZE) for _ in "kv"], normal, queries)

    def all_three(q, k, v, lengths):
        packed = (x.flatten(0, 1) for x in (q, k, v))
        starts = torch.arange(4, dtype=torch.int32) * queries
        varlen = flash_attn_varlen_func(*packed, starts, starts, queries, queries, causal=True)
        return flash_attn_func(q, k, v), flash_attn_func(q, k, v, window_size=(1, 1)), varlen, step(q, k, v, lengths)

    inputs = (*inputs, integers(LENGTHS, inputs[0]))
    compiled = torch.compile(all_three, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*inputs), all_three(*inputs)))


def test_gradients_agree_with_torch():
    q, k, v = (x.requires_grad_() for x in Draw(torch.float32).normal(3, 1, 6, 2, 8))
    theirs = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    losses = (out.square().sum() for out in (flash_attn_func(q, k, v, causal=True), theirs))
    torch.testing.assert_close(*(torch.autograd.grad(loss, (q, k, v)) for loss in losses))


@needs_gpu
@pytest.mark.parametrize("device", [torch.device("cuda")], ids=str)
@pytest.mark.parametrize("queries", [1, 3])
def test_a_step_neither_waits_nor_copies_the_cache(normal, queries):
    caches = normal(2, 3, 2**15, KV_HEADS, SIZE)
    step, inputs = step_on(caches.unbind(), normal, queries)
    lengths = integers(LENGTHS, caches)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*inputs, lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < caches.nbytes / 8
