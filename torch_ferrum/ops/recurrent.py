"""Layers that carry a state of fixed size from one token to the next.

They take a batch as `paged_attention` does. Sequence s owns the tokens from `cu_seqlens[s]` to `cu_seqlens[s + 1]`, or
only token s without `cu_seqlens`, and they are the last of its `seq_lens[s]`. Its state is `state[slots[s]]`, which no
other may share. If it has no earlier tokens, that state counts as zeros, whatever it holds.

Sequences of length 0 or less and tokens past `cu_seqlens[-1]` are padding: they give zeros and write nothing. A bad
slot, or boundaries that do not rise from 0, raise or give NaN rows.

With `accepted [sequences]`, every token gets its output, but a state takes in only the first `accepted[s]`. So draft
tokens are verified with zeros, which write nothing, and a second call takes in those that were right.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum.ops import checks, layout
from torch_ferrum.ops.activation import ACTIVATIONS
from torch_ferrum.ops.registry import define

MAX_TAPS = 16
MAX_HEAD_SIZE = 256


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None = None,
    activation: str = "silu",
    accepted: Tensor | None = None,
) -> Tensor:
    """Convolves each channel of `x [tokens, C]` with its row of `weight [C, taps]`; the last tap meets the token.

    `state [slots, taps - 1, C]` holds each sequence's latest inputs, oldest first, and is updated.
    """
    return _causal_conv1d(x, weight, state, slots, seq_lens, cu_seqlens, activation, accepted)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None = None,
    accepted: Tensor | None = None,
) -> Tensor:
    """Gated DeltaNet's linear attention, for `q, k [tokens, key_heads, K]`, `v [tokens, H, V]` and `a, b [tokens, H]`.

    q and k are scaled to length 1, and each of their heads serves `H / key_heads` neighbours. For each token and head:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = q @ S / sqrt(K)

    `a_log [H]`, `dt_bias [H]` and `state [slots, H, K, V]`, which holds S, are float32.
    """
    return _gated_delta_rule(q, k, v, a, b, a_log, dt_bias, state, slots, seq_lens, cu_seqlens, accepted)


def _sequences(
    state: Tensor, slots: Tensor, lengths: Tensor, bounds: Tensor | None, accepted: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    """The tokens and the state of each sequence that is not padding. Its accepted tokens come first, and apart."""
    spans = itertools.pairwise(range(len(slots) + 1) if bounds is None else bounds.tolist())
    for index, (slot, length, (start, end)) in enumerate(zip(slots.tolist(), lengths.tolist(), spans, strict=True)):
        if length > 0 and end > start:
            stop = end if accepted is None else min(start + max(int(accepted[index]), 0), end)
            own = state[slot].clone() if length > end - start else torch.zeros_like(state[slot])
            if stop > start:
                yield slice(start, stop), own
                state[slot] = own
            if end > stop:
                yield slice(stop, end), own


def _conv_reference(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None,
    activation: str,
    accepted: Tensor | None,
) -> Tensor:
    out = x.new_zeros(x.shape)
    for tokens, earlier in _sequences(state, slots, seq_lens, cu_seqlens, accepted):
        inputs = torch.cat([earlier, x[tokens]])
        out[tokens] = ACTIVATIONS[activation]((inputs.unfold(0, weight.shape[1], 1) * weight).sum(2))
        earlier.copy_(inputs[-len(earlier) :])
    return out


def _delta_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None,
    accepted: Tensor | None,
) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        scaled = F.rms_norm(x, x.shape[2:], eps=1e-6 / x.shape[2]).to(state.dtype) / x.shape[2] ** 0.5
        return scaled.repeat_interleave(v.shape[1] // x.shape[1], 1)[:, :, None]

    out, q, k = v.new_zeros(v.shape), unit(q) / q.shape[2] ** 0.5, unit(k)
    decay, beta = torch.exp(-a_log.exp() * F.softplus(a + dt_bias))[..., None, None], b.sigmoid()[..., None, None]
    for tokens, memory in _sequences(state, slots, seq_lens, cu_seqlens, accepted):
        for t in range(tokens.start, tokens.stop):
            memory *= decay[t]
            memory += k[t].mT * (beta[t] * (v[t, :, None] - k[t] @ memory))
            out[t] = (q[t] @ memory)[:, 0]
    return out


def _check_batch(
    tokens: int, slots: Tensor, seq_lens: Tensor, cu_seqlens: Tensor | None, accepted: Tensor | None
) -> None:
    checks.tensor("slots", slots, (tokens if cu_seqlens is None else "sequences",), *checks.INDICES)
    checks.tensor("seq_lens", seq_lens, slots.shape, *checks.INDICES)
    checks.tensor("cu_seqlens", cu_seqlens, (slots.shape[0] + 1,), *checks.INDICES)
    checks.tensor("accepted", accepted, slots.shape, *checks.INDICES)


def _check_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None,
    activation: str,
    accepted: Tensor | None,
) -> Tensor:
    checks.tensor("x", x, ("tokens", "C"), *checks.FLOATS)
    checks.tensor("weight", weight, (x.shape[1], "taps"), x.dtype)
    checks.require(2 <= weight.shape[1] <= MAX_TAPS, "weight", f"have from 2 to {MAX_TAPS} taps", weight.shape)
    checks.tensor("state", state, ("slots", weight.shape[1] - 1, x.shape[1]), x.dtype)
    _check_batch(x.shape[0], slots, seq_lens, cu_seqlens, accepted)
    checks.one_of("activation", activation, ACTIVATIONS)
    return x.new_empty(x.shape)


def _check_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor,
    seq_lens: Tensor,
    cu_seqlens: Tensor | None,
    accepted: Tensor | None,
) -> Tensor:
    checks.tensor("q", q, ("tokens", "key_heads", "K"), *checks.FLOATS)
    tokens, key_heads, size = q.shape
    checks.require(1 <= size <= MAX_HEAD_SIZE, "q", f"have a head size from 1 to {MAX_HEAD_SIZE}", q.shape)
    checks.tensor("k", k, q.shape, q.dtype)
    checks.tensor("v", v, (tokens, "H", "V"), q.dtype)
    heads = v.shape[1]
    checks.require(key_heads > 0 and heads % key_heads == 0, "v", f"have a multiple of q's {key_heads} heads", v.shape)
    for name, gate in (("a", a), ("b", b)):
        checks.tensor(name, gate, (tokens, heads), q.dtype)
    for name, parameter in (("a_log", a_log), ("dt_bias", dt_bias)):
        checks.tensor(name, parameter, (heads,), torch.float32)
    checks.tensor("state", state, ("slots", heads, size, v.shape[2]), torch.float32)
    _check_batch(tokens, slots, seq_lens, cu_seqlens, accepted)
    return v.new_empty(v.shape)


_BATCH = "Tensor(a!) state, Tensor slots, Tensor seq_lens, Tensor? cu_seqlens=None"
_LAYOUTS = dict.fromkeys(("x", "q", "k", "v", "a", "b", "state"), layout.vectors)
_causal_conv1d = define(
    f'causal_conv1d(Tensor x, Tensor weight, {_BATCH}, str activation="silu", Tensor? accepted=None) -> Tensor',
    _check_conv,
    _conv_reference,
    _LAYOUTS,
)
_gated_delta_rule = define(
    "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor a, Tensor b, Tensor a_log, Tensor dt_bias, "
    f"{_BATCH}, Tensor? accepted=None) -> Tensor",
    _check_delta,
    _delta_reference,
    _LAYOUTS,
)
