"""Qwen4's per-layer embeddings (PLE): rows of a huge table, found by hashing each token with those before it.

The table stays in host memory, which a GPU reads by itself. The hashes are computed on the device too, so the host
never needs the tokens.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.runner.models.hyper_connections import Streams
from torch_ferrum.runner.models.layers import OffsetNorm

_WORD, _GOLDEN_GAMMA, _SEED_STEP = 2**64, 0x9E3779B97F4A7C15, 10007


class Ngrams(NamedTuple):
    """One layer's table. It has a run of rows for each head, and each length of n-gram from 2 on has as many heads."""

    multipliers: tuple[int, ...]
    """For a token, and then for those before it."""
    head_rows: tuple[int, ...]
    rows: int
    """With padding."""
    row_width: int
    end_token: int
    """Stands for whatever came before a sequence, or before the last end token."""
    taps: int

    @property
    def head_starts(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(self.head_rows[:-1]))


def hash_multipliers(count: int, vocabulary: int, seed: int, table: int) -> tuple[int, ...]:
    """For a model's `table`-th table: odd numbers from SplitMix64, whose products with any token fit in int64."""
    bound, multipliers = max((2**63 - 1) // vocabulary // 2, 1), []
    for step in range(2, count + 2):
        bits = (seed + _SEED_STEP * table + _GOLDEN_GAMMA * step) % _WORD
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % _WORD
        multipliers.append(2 * (bits % bound) + 1)
    return tuple(multipliers)


def primes_from(least: int) -> Iterator[int]:
    return (n for n in itertools.count(max(least, 2)) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


class NgramState(NamedTuple):
    """A `RecurrentState`, and the states of two more convolutions: over the tokens, and over their features."""

    inputs: Tensor
    memory: Tensor
    tokens: Tensor
    features: Tensor


def _sigmoid(x: Tensor) -> Tensor:
    """On the CPU, torch's has another formula for the elements at a tensor's end."""
    return ops.gated_activation(x, "sigmoid", torch.ones_like(x)) if is_batch_invariant() else x.sigmoid()


def _convolved(x: Tensor, weight: Tensor, state: Tensor, batch: nn.PagedBatch, activation: str) -> Tensor:
    return batch.advance(functools.partial(ops.causal_conv1d, x, weight, state, *batch.sequences, activation))


class NgramEmbedding(torch.nn.Module):
    has_weights_on_host = True
    delays: Tensor
    multipliers: Tensor
    head_rows: Tensor
    head_starts: Tensor

    def __init__(self, sizes: Ngrams, device: torch.device) -> None:
        super().__init__()
        self.end_token, longest = sizes.end_token, len(sizes.multipliers)
        self.ngram_embedding = nn.Embedding(sizes.rows, sizes.row_width)
        self.register_buffer("delays", torch.eye(longest, dtype=torch.float32, device=device).flip(1), False)
        self.register_buffer("multipliers", torch.tensor(sizes.multipliers, device=device), False)
        for name in ("head_rows", "head_starts"):
            self.register_buffer(name, torch.tensor(getattr(sizes, name), device=device).view(longest - 1, -1), False)

    def forward(self, ids: Tensor, batch: nn.PagedBatch, state: Tensor) -> Tensor:
        """Each token's rows, side by side."""
        # A convolution with one tap to each channel is a delay line. It starts with zeros, so the end token is 0.
        copies = (ids[:, None] - self.end_token).expand(-1, len(self.delays)).to(torch.float32)
        recent = _convolved(copies, self.delays, state, batch, "none").long()
        for back in range(2, recent.shape[1]):
            recent[:, back] *= recent[:, back - 1] != 0
        products = ((recent + self.end_token) * self.multipliers).unbind(1)
        _, *hashes = itertools.accumulate(products, operator.xor)
        rows = torch.stack(hashes, 1)[:, :, None] % self.head_rows + self.head_starts
        return self.ngram_embedding(rows.flatten()).view(len(ids), -1)


class NgramFeatures(torch.nn.Module):
    """Adds the n-grams' value to each stream as far as it matches their key, and a dilated convolution of that."""

    def __init__(self, sizes: Ngrams, width: int, streams: int, eps: float, device: torch.device) -> None:
        super().__init__()
        features, channels = len(sizes.head_rows) * sizes.row_width, streams * width
        self.ple_embedding = NgramEmbedding(sizes, device)
        self.key_proj, self.value_proj = nn.Linear(features, channels, False), nn.Linear(features, width, False)
        self.norm_key = OffsetNorm(channels, eps, gain=width**-0.5)
        self.norm_query, self.norm_conv = OffsetNorm(channels, eps), OffsetNorm(channels, eps)
        self.dilation = len(sizes.multipliers)
        self.conv1d = torch.nn.Conv1d(
            channels, channels, sizes.taps, dilation=self.dilation, groups=channels, bias=False
        )

    def empty_state(self, own: nn.RecurrentState) -> NgramState:
        (channels, _, taps), slots = self.conv1d.weight.shape, len(own.inputs)
        tokens = own.memory.new_zeros((slots, self.dilation - 1, self.dilation))
        return NgramState(*own, tokens, own.inputs.new_zeros((slots, (taps - 1) * self.dilation, channels)))

    def forward(self, streams: Streams, ids: Tensor, batch: nn.PagedBatch, state: NgramState) -> Streams:
        features = self.ple_embedding(ids, batch, state.tokens)
        queries, values = streams.normed(self.norm_query)
        keys, _ = Streams(self.key_proj(features).view(values.shape)).normed(self.norm_key)
        # torch's own sum would depend on the batch.
        matches = ops.gemm(queries * keys, values.new_ones((1, values.shape[2])))[..., 0].float()
        gates = _sigmoid(matches.abs().clamp(min=1e-6).sqrt() * matches.sign()).to(values.dtype)
        value = self.value_proj(features)
        gated, _ = Streams(gates[:, :, None] * value[:, None]).normed(self.norm_conv)
        spread = F.pad(self.conv1d.weight.mT, (self.dilation - 1, 0)).flatten(1)[:, self.dilation - 1 :]
        convolved = _convolved(gated.flatten(1), spread, state.features, batch, "silu").view(values.shape)
        ops.add_inplace(values, convolved)
        return Streams(values, value, gates)
