"""From a model's name to a decoder with its weights, whose kernels are ready."""

import copy
import dataclasses
from typing import TYPE_CHECKING, Any, cast

import torch

from torch_ferrum.ops import checks
from torch_ferrum.runner.config import EngineConfig
from torch_ferrum.runner.engine.warm_up import compile_steps
from torch_ferrum.runner.loader import packed, parameters, quantizer, weights
from torch_ferrum.runner.loader.act_order import with_ordered_hidden_units
from torch_ferrum.runner.loader.quantization_config import declared_activations
from torch_ferrum.runner.loader.sources import Sources
from torch_ferrum.runner.loader.stored import Stored
from torch_ferrum.runner.loader.tokenizer import as_set
from torch_ferrum.runner.loader.updates import WeightUpdater
from torch_ferrum.runner.loader.weight_names import (
    EMBEDDING,
    HEAD,
    predictor_part,
    renamed,
    with_separate_gates,
    with_single_experts,
)
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.families import architecture_of
from torch_ferrum.runner.models.predictor import MultiTokenPredictor

if TYPE_CHECKING:
    from torch_ferrum.runner.parallel.ranks import Ranks

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in checks.FLOATS}

DType = torch.dtype | str | None


class LoadPlan:
    """A checkpoint that has passed every check. Its weights have no memory until `load`."""

    def __init__(
        self,
        sources: Sources,
        device: torch.device,
        dtype: DType,
        quantize: str | None,
        limits: EngineConfig,
        ranks: "Ranks | None",
        activations: str | None = None,
    ) -> None:
        self.config, self.tokenizer, self._limits = sources.checkpoint.config(), sources.tokenizer, limits
        shape, dtype = architecture_of(self.config), _dtype(dtype, self.config)
        self.eos_tokens = as_set(self.config.eos_token_id) | sources.end_tokens()
        stored = weights.without_constants(sources.checkpoint.tensors(), shape)
        stored = packed.with_needed_floats(with_single_experts(renamed(stored, shape), shape.mixture))
        if shape.tied and HEAD in stored and EMBEDDING not in stored:
            stored[EMBEDDING] = stored.pop(HEAD)
        if sources.adapter:
            stored = sources.adapter.merged(stored, shape.tied)
            self.config.vocab_size = sources.adapter.vocab_size() or self.config.vocab_size
        stored, shares_head = with_separate_gates(stored, shape), shape.tied
        self.config.tie_word_embeddings = tied = shape.tied and HEAD not in stored
        shape = dataclasses.replace(shape, tied=tied, vocabulary=self.config.vocab_size)
        self._checkpoint, self._quantize, self._ranks = sources.checkpoint, quantize, ranks
        self._activations = activations or declared_activations(getattr(self.config, "quantization_config", None))
        self._plan(shape, stored, device, dtype, shares_head)

    def predictor(self, drafts: Sources | None) -> "LoadPlan | None":
        """For this model's multi-token prediction layer, which loads after it. `drafts` may hold just that layer."""
        checkpoint = drafts.checkpoint if drafts else self._checkpoint
        if not (self._shape.has_predictor and (stored := checkpoint.tensors(predictor_part))):
            return None
        if drafts and any(name.startswith("model.layers.") for name in checkpoint.tensors()):
            return None  # a whole model, whose predictor follows that one
        plan, shape = copy.copy(self), MultiTokenPredictor.shape_for(self._shape)
        stored = {name.replace("mtp.", "model.", 1): each for name, each in stored.items()}
        try:
            stored = with_single_experts(stored, shape.mixture)
            plan._plan(shape, with_separate_gates(stored, shape), self.decoder.device, self.decoder.dtype)
        except ValueError as error:
            raise ValueError(str(error).replace(" model.", " mtp.")) from None
        cast(MultiTokenPredictor, plan.decoder).attach(self.decoder)
        return plan

    def _plan(
        self,
        shape: Architecture,
        stored: dict[str, Stored],
        device: torch.device,
        dtype: torch.dtype,
        shares_head: bool = False,
    ) -> None:
        self._shape, quantize, ranks = shape, self._quantize, self._ranks
        self.decoder: Decoder = shape.decoder(shape, device, dtype, self._limits.kv_cache_dtype)
        weights.check(self.decoder, stored)
        layouts = quantizer.layouts_for(self.decoder, stored, quantize) if quantize else {}
        self.updater = WeightUpdater(self.decoder, layouts, shares_head)
        stored = with_ordered_hidden_units(stored | weights.offset_norms(self.decoder, stored))
        self._stored = quantizer.rounded(stored, layouts)
        if ranks:
            self._take_shard(ranks)
        else:
            packed.install(self.decoder, self._stored)
        packed.allow_rounding(self.decoder, self._activations)

    def load(self, progress: bool) -> Decoder:
        parameters.allocate(self.decoder)
        weights.synchronize(self.decoder.device)  # the readers use another stream, and the memory may be reused
        with weights.reading(self.decoder, self._stored, progress):
            compile_steps(self.decoder, self._limits)
        weights.synchronize(self.decoder.device)  # the weights are constant from here on
        return self.decoder

    def _take_shard(self, ranks: "Ranks") -> None:
        from torch_ferrum.runner.parallel.shards import Shard  # torch.distributed is missing from some builds

        whole = self.decoder
        layouts = sorted((name, source.shape, str(source.layout)) for name, source in self._stored.items())
        ranks.agree("model and settings", (layouts, whole.dtype, self._limits))
        self.updater.shard = shard = Shard(whole.shape, self._stored, ranks)
        self.decoder = whole.shape.decoder(shard.shape, whole.device, whole.dtype, self._limits.kv_cache_dtype)
        self._stored = shard.stored()
        packed.install(self.decoder, self._stored)
        shard.connect(self.decoder)


def random_decoder(config: Any, device: torch.device, dtype: DType, limits: EngineConfig) -> Decoder:
    shape = architecture_of(config)
    return _randomized(shape.decoder(shape, device, _dtype(dtype, config), limits.kv_cache_dtype), config, limits)


def random_predictor(config: Any, target: Decoder, limits: EngineConfig) -> Decoder | None:
    """If the config has a multi-token prediction layer."""
    layers = getattr(config, "mtp_num_hidden_layers", 0)
    if not (target.shape.has_predictor and layers):
        return None
    shape = MultiTokenPredictor.shape_for(target.shape)
    predictor = MultiTokenPredictor(shape, target.device, target.dtype, limits.kv_cache_dtype)
    predictor.attach(target)
    return _randomized(predictor, config, limits)


def _randomized(decoder: Decoder, config: Any, limits: EngineConfig) -> Decoder:
    parameters.allocate(decoder)
    parameters.randomize(decoder, config.initializer_range)
    compile_steps(decoder, limits)
    weights.synchronize(decoder.device)
    return decoder


def _dtype(dtype: DType, config: Any) -> torch.dtype:
    name = str(dtype or config.dtype or "float32").removeprefix("torch.")
    checks.one_of("dtype", name, _DTYPES)
    return _DTYPES[name]
