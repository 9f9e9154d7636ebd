"""One rank's part of a model: some heads, some of each MLP's inner width, and some of the vocabulary.

The first projection of a block keeps those rows, and the second those columns. So a block ends in one sum over the
ranks.
"""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_ferrum import nn, ops
from torch_ferrum.quant.layout import TILE
from torch_ferrum.runner.loader.stored import Converted, Stored, rows_of
from torch_ferrum.runner.models.architecture import Architecture, Mixture, Recurrence
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.families.olmo3 import JointNormAttention
from torch_ferrum.runner.models.families.qwen4 import Qwen4
from torch_ferrum.runner.models.ngrams import Ngrams
from torch_ferrum.runner.models.predictor import MultiTokenPredictor
from torch_ferrum.runner.parallel.ranks import Ranks, sum_over_ranks

Forward = Callable[..., Tensor]


class Shard:
    def __init__(self, whole: Architecture, stored: Mapping[str, Stored], ranks: Ranks) -> None:
        self._whole, self._stored, self._index, self._count = whole, stored, ranks.index, ranks.count
        vocabulary = self._split("vocab_size", whole.vocabulary, TILE)
        heads, kv_heads = self._split_heads()
        queries, keys = ([_scaled(part, whole.head_size) for part in parts] for parts in (heads, kv_heads))
        self._rows: dict[str, list[range]] = {}
        """The runs that this rank keeps, by the last two names in a module's path."""
        self._columns = {"self_attn.o_proj": queries}
        """Each rank's run."""
        self._keep(vocabulary, "model.embed_tokens", "model.embed_tokens_per_layer", "lm_head")
        for module, rows in whole.rows_per_head.items():
            self._keep([_scaled(part, rows) for part in heads], f"self_attn.{module}")
        self._keep(self._split_heads()[0], "self_attn.sinks")
        self._keep(keys, "self_attn.k_proj", "self_attn.v_proj")
        self._stack("self_attn.qkv_proj", queries, keys, keys)
        self._joint_norms = {}
        if whole.layer.Attention is JointNormAttention:
            self._joint_norms = {"self_attn.q_norm": queries, "self_attn.k_norm": keys}
        for norm, parts in self._joint_norms.items():
            self._keep(parts, norm)
        self._layers = {at: Shard(whole.of_layer(at), stored, ranks) for at in whole.layer_fields}
        """For the layers with sizes of their own."""
        self._tables: dict[str, range] = {}
        """The rows of each n-gram table, so that the host holds it only once."""
        mixture = whole.mixture
        is_sparse = mixture and len(mixture.layers) == len(whole.windows)
        self.shape: Architecture = dataclasses.replace(
            whole,
            heads=len(queries[self._index]) // whole.head_size,
            kv_heads=len(keys[self._index]) // whole.head_size,
            inner_width=0 if is_sparse else self._split_mlp("mlp", whole.inner_width),
            vocabulary=len(vocabulary[self._index]),
            mixture=mixture and self._split_mixture(mixture),
            recurrence=whole.recurrence and self._split_recurrence(whole.recurrence),
            layer_fields={at: _cut_sizes(shard.shape, whole.layer_fields[at]) for at, shard in self._layers.items()},
        )
        if isinstance(self.shape, Qwen4):
            ngrams = {at: self._split_table(at, table) for at, table in self.shape.ngrams.items()}
            self.shape = dataclasses.replace(self.shape, ngrams=ngrams)

    def stored(self) -> dict[str, Stored]:
        return {name: self.part_of(name, source) for name, source in self._stored.items()}

    def connect(self, model: Decoder) -> None:
        """Makes a decoder of `shape` give the results of the whole."""
        (tokens,), vocabulary = self._rows["lm_head"], self._whole.vocabulary
        model.shape = dataclasses.replace(model.shape, vocabulary=vocabulary)
        if not isinstance(model, MultiTokenPredictor):  # which uses its target's
            _wrap(model.lm_head, _gather_output, tokens, vocabulary)
            for table in model.children():
                if isinstance(table, nn.Embedding | nn.QuantizedEmbedding):
                    _wrap(table, _look_up_own, tokens)
        for path, rows in self._tables.items():
            _wrap(model.get_submodule(path), _look_up_own, rows)
        for path, module in model.named_modules():
            if (parts := self._of(path)._columns.get(key := _key(path))) and not key.startswith("experts."):
                source = self._stored[f"model.{path}.weight"]
                if not _splits_like(source, parts):
                    columns = self._own_columns(source, parts)
                    order = torch.arange(source.shape[1]) if source.order is None else source.order
                    needed = order[columns.start : columns.stop].to(model.device)
                    _wrap(module, _gather_input, parts[self._index], source.shape[1], needed)
            is_mixture = isinstance(module, nn.MixtureOfExperts) or key == "layers.experts"
            if is_mixture or (parts and "expert" not in key):
                _wrap(module, _sum_output, self._index == 0)
            if parts := self._joint_norms.get(key):
                own = parts[self._index]
                _wrap(module, _norm_over_ranks, module, own, parts[-1].stop, parts.index(own) == self._index)

    def _of(self, name: str) -> "Shard":
        """The one that cuts a module or a weight."""
        layer = re.search(r"layers\.(\d+)\.", name)
        return self._layers.get(int(layer[1]), self) if layer else self

    def _keep(self, parts: list[range], *modules: str) -> None:
        self._rows |= dict.fromkeys(modules, parts[self._index : self._index + 1])

    def _stack(self, module: str, *matrices: list[range]) -> None:
        """For a module that is stored as several matrices, one below the other."""
        starts = itertools.accumulate((parts[-1].stop for parts in matrices), initial=0)
        own = (parts[self._index] for parts in matrices)
        self._rows[module] = [range(run.start + at, run.stop + at) for run, at in zip(own, starts, strict=False)]

    def _split_mlp(self, block: str, width: int) -> int:
        """Returns this rank's inner width."""
        packed = (source for name, source in self._stored.items() if _key(name) == f"{block}.down_proj")
        inner = self._split("intermediate_size", width, max([TILE, *map(_group, packed)]))
        self._keep(inner, f"{block}.gate_proj", f"{block}.up_proj")
        self._stack(f"{block}.gate_up_proj", inner, inner)
        self._columns[f"{block}.down_proj"] = inner
        return len(inner[self._index])

    def _split_mixture(self, whole: Mixture) -> Mixture:
        """Each rank has a part of every expert, so all have the same work whatever the router picks."""
        name = "shared_experts" if whole.sigmoid else "shared_expert"
        shared = whole.shared_width and self._split_mlp(name, whole.shared_width)
        return whole._replace(inner_width=self._split_mlp("experts", whole.inner_width), shared_width=shared)

    def _split_recurrence(self, whole: Recurrence) -> Recurrence:
        key_heads = self._split("linear_num_key_heads", whole.key_heads, 1)
        heads = [_scaled(part, whole.heads // whole.key_heads) for part in key_heads]
        values = [_scaled(part, whole.value_size) for part in heads]
        keys = _scaled(key_heads[self._index], whole.key_size)
        step, starts = whole.key_heads * whole.key_size, enumerate((keys, keys, values[self._index]))
        qkv = [range(run.start + at * step, run.stop + at * step) for at, run in starts]
        self._rows |= {"linear_attn.in_proj_qkv": qkv, "linear_attn.conv1d": qkv}
        self._keep(values, "linear_attn.in_proj_z")
        self._keep(heads, *(f"linear_attn.{name}" for name in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")))
        self._columns["linear_attn.out_proj"] = values
        return whole._replace(key_heads=len(key_heads[self._index]), heads=len(heads[self._index]))

    def _split_table(self, layer: int, whole: Ngrams) -> Ngrams:
        rows = self._split("n-gram table", whole.rows, TILE)[self._index]
        self._tables[f"layers.{layer}.ple.ple_embedding.ngram_embedding"] = rows
        return whole._replace(rows=len(rows))

    def _split(self, name: str, size: int, unit: int, count: int | None = None) -> list[range]:
        count, units = count or self._count, math.ceil(size / unit)
        if units < count:
            raise ValueError(f"{self._count} ranks are too many for this model: its {name} makes only {units} parts")
        bounds = [min(units * index // count * unit, size) for index in range(count + 1)]
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    def _split_heads(self) -> tuple[list[range], list[range]]:
        """Each rank's query heads and KV heads. With more ranks than KV heads, several hold a copy of one."""
        kv_heads, sharing = self._whole.kv_heads, self._whole.heads // self._whole.kv_heads
        if self._count <= kv_heads:
            keys = self._split("num_key_value_heads", kv_heads, 1)
            return [_scaled(part, sharing) for part in keys], keys
        queries, keys = [], []
        for head, holders in enumerate(self._split("ranks", self._count, 1, kv_heads)):
            for part in self._split("group of query heads", sharing, 1, len(holders)):
                queries.append(range(head * sharing + part.start, head * sharing + part.stop))
                keys.append(range(head, head + 1))
        return queries, keys

    def _own_columns(self, source: Stored, parts: list[range]) -> range:
        if not _splits_like(source, parts):
            parts = self._split("quantized input width", source.shape[1], _group(source))
        return parts[self._index]

    def part_of(self, name: str, source: Stored) -> Stored:
        if (own := self._of(name)) is not self:
            return own.part_of(name, source)
        if rows := self._tables.get(name.removeprefix("model.").removesuffix(".weight")):
            return rows_of(name, source, [rows])
        module = _key(name)
        if module in self._rows:
            return rows_of(name, source, self._rows[module])
        if module in self._columns and name.endswith(".weight"):
            return _columns_of(source, self._own_columns(source, self._columns[module]))
        if module in self._columns and self._index:  # the first rank adds the bias
            return Converted(source.shape, lambda rows, device: iter([torch.zeros(source.shape)]))
        return source


def _cut_sizes(shape: Architecture, fields: Iterable[str]) -> dict[str, object]:
    return {name: getattr(shape, name) for name in (*fields, "heads", "kv_heads")}


def _key(name: str) -> str:
    """The last two names in the path of a module or of its weight, without numbers."""
    return ".".join([part for part in name.split(".") if part not in ("weight", "bias") and not part.isdigit()][-2:])


def _scaled(part: range, factor: int) -> range:
    return range(part.start * factor, part.stop * factor)


def _group(source: Stored) -> int:
    return source.layout.group if source.layout else 1


def _splits_like(source: Stored, inputs: list[range]) -> bool:
    """A packed weight splits only between groups, and in its own order. If its input does not, that is gathered."""
    return source.order is None and not any(part.start % _group(source) for part in inputs)


def _columns_of(source: Stored, columns: range) -> Converted:
    group = _group(source)

    def pieces(count: int, device: torch.device) -> Iterator[Tensor]:
        return (piece[:, columns.start // group : columns.stop // group] for piece in source.pieces(count, device))

    return Converted([source.shape[0], len(columns)], pieces, source.layout)


def _wrap(module: torch.nn.Module, wrapper: Forward, *settings: object) -> None:
    module.forward = functools.partial(wrapper, module.forward, *settings)


def _summed(x: Tensor) -> Tensor:
    sum_over_ranks(x)
    return x


def _gathered(x: Tensor, columns: range, width: int) -> Tensor:
    """Parts of unequal size, which torch's all-gather does not take, add up to the whole if padded with zeros."""
    return _summed(F.pad(x, (columns.start, width - columns.stop)))


def _look_up_own(forward: Forward, tokens: range, ids: Tensor) -> Tensor:
    nearest = ids.clamp(tokens.start, tokens.stop - 1)
    return _summed(forward(nearest - tokens.start).masked_fill_((nearest != ids)[:, None], 0))


def _gather_output(forward: Forward, columns: range, width: int, x: Tensor, norm: torch.nn.Module) -> Tensor:
    return _gathered(forward(x, norm), columns, width)


def _gather_input(
    forward: Forward, own: range, width: int, needed: Tensor, x: Tensor, residual: Tensor | None
) -> Tensor:
    return forward(ops.embedding_lookup(_gathered(x, own, width).T, needed).T, residual=residual)


def _norm_over_ranks(_: Forward, norm: nn.RMSNorm, own: range, width: int, is_first_copy: bool, x: Tensor) -> Tensor:
    normed = ops.rms_norm(_gathered(x * is_first_copy, own, width), None, norm.eps)
    return normed[:, own.start : own.stop] * norm.weight


def _sum_output(forward: Forward, is_first: bool, *inputs: object, residual: Tensor | None = None) -> Tensor:
    return _summed(forward(*inputs, residual=residual if is_first else None))
