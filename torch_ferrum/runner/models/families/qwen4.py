"""Qwen4's text models: Qwen3.5's blocks between hyper-connections, with sparse attention and n-gram embeddings."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.ops import indexer
from torch_ferrum.ops.recurrent import MAX_TAPS
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.families import qwen3_5
from torch_ferrum.runner.models.families.common import sizes
from torch_ferrum.runner.models.hyper_connections import HyperConnection, Streams
from torch_ferrum.runner.models.indexer import Indexer, Indexing
from torch_ferrum.runner.models.ngrams import NgramFeatures, Ngrams, hash_multipliers, primes_from

_EXACT_IN_FLOAT32 = 2**24
_MAX_HEAD_ROWS, _MAX_NGRAM_HEADS = 2**31, 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen4(Architecture):
    streams: int
    mixing_rank: int
    indexing: Indexing
    recurrent_gate: str
    """The activation of the DeltaNet's output gate."""
    ngrams: Mapping[int, Ngrams]
    """By layer."""

    @property
    def stored_constants(self) -> dict[str, tuple[int, ...]]:
        fields = {"layer_multipliers": "multipliers", "ngram_heads_vocab_sizes": "head_rows"}
        fields["ngram_heads_offsets"] = "head_starts"
        return {
            f"model.layers.{index}.ple.ple_embedding.{name}": getattr(own, field)
            for index, own in self.ngrams.items()
            for name, field in fields.items()
        }


class HyperLayer(qwen3_5.OffsetLayer):
    def __init__(self, shape: Qwen4, index: int) -> None:
        super().__init__(shape, index)
        del self.input_layernorm, self.post_attention_layernorm
        connection = (shape.width, shape.streams, shape.mixing_rank, shape.eps)
        self.attn_hyper_connection, self.mlp_hyper_connection = (
            HyperConnection(*connection),
            HyperConnection(*connection),
        )
        self.ple: NgramFeatures | None = None
        if self.cache_spec.is_paged:
            self.self_attn.indexer = Indexer(shape.width, shape.indexing, shape.eps)
        else:
            self.linear_attn.gate_activation = shape.recurrent_gate

    def empty_cache(self, count: int, page_size: int, dtype: torch.dtype) -> Any:
        if self.cache_spec.is_paged:
            attention: Any = self.self_attn
            activations = self.attn_hyper_connection.block_inject_weight.weight.dtype  # type: ignore[union-attr]
            return attention.indexer.empty_cache(attention, count, page_size, dtype, activations)
        state = self.linear_attn.empty_state(count)
        return state if self.ple is None else self.ple.empty_state(state)

    def forward(  # type: ignore[override]
        self, streams: Streams, batch: nn.PagedBatch, cache: Any, rows: Tensor | None, ids: Tensor, queries: Any
    ) -> Streams:
        if self.ple is not None:
            streams = self.ple(streams, ids, batch, cache)
        x, values, gates = self.attn_hyper_connection(streams)
        if self.cache_spec.is_paged:
            attention: Any = self.self_attn
            batch, cache = attention.indexer(x, batch, cache, queries)
        x, values, gates = self.mlp_hyper_connection(Streams(values, self.mixer(x, batch, cache), gates).only(rows))
        return Streams(values, self.mlp(x), gates)


class HyperDecoder(Decoder):
    shape: Qwen4

    def _add_modules(self, shape: Any) -> None:
        super()._add_modules(shape)
        del self.norm
        for index, ngrams in shape.ngrams.items():
            self.layers[index].ple = NgramFeatures(ngrams, shape.width, shape.streams, shape.eps, self.device)
        connection = (shape.width, shape.streams, shape.mixing_rank, shape.eps)
        self.hyper_connection_mixer = HyperConnection(*connection, injects=False)

    def forward(
        self, ids: Tensor, batches: Sequence[nn.PagedBatch], caches: Sequence[Any], rows: Tensor | None = None
    ) -> Tensor:
        streams, queries = Streams(self.embed_tokens(ids)[:, None].expand(-1, self.shape.streams, -1)), None
        for at, (layer, batch, cache) in enumerate(zip(self.blocks, batches, caches, strict=True), 1):
            if layer.cache_spec.is_paged and queries is None:
                queries = batch.located(cache.keys.shape[1])
            streams = layer(streams, batch, cache, rows if at == len(caches) else None, ids, queries)
        return self.hyper_connection_mixer(streams)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden, None)


def dense(config: Any) -> Architecture:
    if getattr(config, "ple_layer_ids", None):
        raise ValueError(f"unsupported option for {config.model_type}: ple_layer_ids")
    return _checked(qwen3_5.dense(config, ngrams={}, **_own_fields(config)))


def with_experts(config: Any) -> Architecture:
    own = _own_fields(config) | {"ngrams": _ngrams(config) if config.ple_layer_ids else {}}
    return _checked(qwen3_5.with_experts(config, renormalize=bool(config.norm_topk_prob), **own))


def _own_fields(config: Any) -> dict[str, Any]:
    if getattr(config, "attn_output_gate", True) is False:
        raise ValueError(f"unsupported option for {config.model_type}: attn_output_gate is off")
    streams, rank = sizes(config, "hc_count", "hc_lowrank")
    names = ("n_heads", "head_dim", "budget", "compress_ratio")
    return {
        "kind": Qwen4,
        "layer": HyperLayer,
        "decoder": HyperDecoder,
        "attention_kinds": ("indexed_attention", "qwen_sparse_attention"),  # the second in transformers 5.17
        "streams": streams,
        "mixing_rank": rank,
        "indexing": Indexing(*sizes(config, *(f"indexer_{name}" for name in names))),
        "recurrent_gate": config.output_gate_type or config.hidden_act,
    }


def _checked(shape: Any) -> Architecture:
    heads, size, *_ = shape.indexing
    if heads > indexer.MAX_HEADS or size > indexer.MAX_HEAD_SIZE:
        need = f"be at most {indexer.MAX_HEADS} and {indexer.MAX_HEAD_SIZE}"
        raise ValueError(f"the config's indexer_n_heads and indexer_head_dim must {need}, got {heads} and {size}")
    return shape


def _ngrams(config: Any) -> dict[int, Ngrams]:
    names = ("ngram_size", "heads_per_ngram", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by")
    longest, per_length, least_rows, unit, taps = sizes(config, *names, "ple_conv_kernel_size")
    heads, ends = (longest - 1) * per_length, config.eos_token_id
    limits = {
        "(ple_conv_kernel_size - 1) * ngram_size": ((taps - 1) * longest, MAX_TAPS - 1),
        "(ngram_size - 1) * heads_per_ngram": (heads, _MAX_NGRAM_HEADS),
        "ngram_vocab_size_base": (least_rows, _MAX_HEAD_ROWS),
        "vocab_size": (config.vocab_size, _EXACT_IN_FLOAT32),
    }
    for name, (value, most) in limits.items():
        if not 0 < value <= most:
            raise ValueError(f"with ple_layer_ids, the config's {name} must be from 1 to {most}, got {value}")
    primes, tables = primes_from(least_rows), {}
    for table, number in enumerate(config.ple_layer_ids):
        head_rows = tuple(itertools.islice(primes, heads))
        multipliers = hash_multipliers(longest, config.vocab_size, config.seed, table)
        rows, end = sum(head_rows) + -sum(head_rows) % unit, ends[0] if isinstance(ends, list) else ends
        tables[number - 1] = Ngrams(multipliers, head_rows, rows, config.ple_embed_dim // heads, end, taps)
    return tables
