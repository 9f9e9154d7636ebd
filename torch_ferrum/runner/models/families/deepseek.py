"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts that are routed by a sigmoid."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_ferrum import nn
from torch_ferrum.ops.attention import MAX_HEAD_SIZE, MAX_KEY_SIZE
from torch_ferrum.runner.models.architecture import Architecture, SigmoidRouting
from torch_ferrum.runner.models.decoder import Decoder
from torch_ferrum.runner.models.families.common import decoder, sizes
from torch_ferrum.runner.models.families.mixtures import mixture
from torch_ferrum.runner.models.layers import Cache, Layer
from torch_ferrum.runner.models.rope import Rope

_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""Keys of DeepSeek's own code, and the only values that transformers computes."""


class Latent(NamedTuple):
    """As in `nn.LatentAttention`."""

    q_rank: int | None
    kv_rank: int
    key_size: int
    rope_size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentArchitecture(Architecture):
    """The latent is its one KV head, and `head_size` is that of the values."""

    latent: Latent
    interleaved: bool

    def weight_name(self, stored: str) -> str | None:
        """The layers that predict further tokens follow the last."""
        layer = re.match(r"model\.layers\.(\d+)\.", stored)
        return None if layer and int(layer[1]) >= len(self.windows) else stored

    @property
    def rows_per_head(self) -> dict[str, int]:
        key_size, rope_size = self.latent.key_size, self.latent.rope_size
        return {
            "q_proj": key_size + rope_size,
            "q_b_proj": key_size + rope_size,
            "kv_b_proj": key_size + self.head_size,
        }

    @property
    def saving_by_expansion(self) -> Callable[[int, int], float] | None:
        _, rank, key_size, rope_size = self.latent
        if self.head_size > min(key_size + rope_size, MAX_HEAD_SIZE) or key_size + rope_size > MAX_KEY_SIZE:
            return None  # attention takes no such heads
        absorbed, expanded = 2 * rank + rope_size, key_size + rope_size + self.head_size  # multiplications for a pair

        def saving(count: int, length: int) -> float:
            attention = count * (length - count / 2) * (absorbed - expanded)
            products = count * rank * (key_size + self.head_size) - length * (rank + rope_size) * expanded
            return (attention + products) / absorbed

        return saving


class LatentLayer(Layer):
    def _attention(self, shape: Any) -> Any:
        latent: Latent = shape.latent
        options = {"bias": shape.qkv_bias, "interleaved": shape.interleaved, "scale": shape.attention_scale}
        # As in transformers, the norms inside have their default eps, whatever the config's is.
        return nn.LatentAttention(shape.width, shape.heads, *latent, shape.head_size, **options)


class LatentDecoder(Decoder):
    def forward(
        self, ids: Tensor, batches: Sequence[nn.PagedBatch], caches: Sequence[Cache], rows: Tensor | None = None
    ) -> Tensor:
        """Finds the new tokens' places once, for all layers."""
        first: Any = caches[0]
        queries = batches[0].located(first.latents.shape[1])
        return super().forward(ids, [batch._replace(queries=queries) for batch in batches], caches, rows)


def deepseek_v3(config: Any) -> Architecture:
    return _latent(config, range(config.first_k_dense_replace or 0, config.num_hidden_layers))


def glm4_moe_lite(config: Any) -> Architecture:
    kinds, layers = config.mlp_layer_types, config.num_hidden_layers
    if len(kinds) < layers or {*kinds} - {"dense", "sparse"}:
        raise ValueError(
            f"the config's mlp_layer_types must be dense or sparse for each of {layers} layers, got {kinds}"
        )
    sparse = [index for index in range(layers) if kinds[index] == "sparse"]
    if (dense := getattr(config, "first_k_dense_replace", None)) is not None and sparse != [*range(dense, layers)]:
        raise ValueError(f"the config's first_k_dense_replace of {dense} disagrees with its mlp_layer_types, {kinds}")
    return _latent(config, sparse)


def _latent(config: Any, sparse_layers: Iterable[int]) -> Architecture:
    *own, value_size = sizes(config, "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    latent = Latent(None if config.q_lora_rank is None else sizes(config, "q_lora_rank")[0], *own)
    assumed = _ASSUMED | {"num_key_value_heads": config.num_attention_heads, "head_dim": latent.rope_size}
    for name, value in assumed.items():
        if (given := getattr(config, name, value)) != value:
            raise ValueError(f"unsupported option for {config.model_type}: {name} must be {value!r}, got {given!r}")
    if latent.kv_rank > MAX_HEAD_SIZE or latent.kv_rank + latent.rope_size > MAX_KEY_SIZE or latent.rope_size % 2:
        need = f"be at most {MAX_HEAD_SIZE}, and with an even qk_rope_head_dim at most {MAX_KEY_SIZE}"
        raise ValueError(f"the config's kv_lora_rank must {need}, got {latent.kv_rank} and {latent.rope_size}")
    options = {
        "renormalize": bool(config.norm_topk_prob),
        "shared_width": config.moe_intermediate_size * config.n_shared_experts,
        "sigmoid": _routing(config),
    }
    return decoder(
        config,
        kind=LatentArchitecture,
        layer=LatentLayer,
        decoder=LatentDecoder,
        latent=latent,
        interleaved=bool(config.rope_interleave),
        kv_heads=1,
        head_size=value_size,
        ropes=(Rope.of(config, latent.rope_size),),
        attention_scale=(latent.key_size + latent.rope_size) ** -0.5 * _yarn_gain(config.rope_parameters) ** 2,
        qkv_bias=config.attention_bias,
        mixture=mixture(config, sparse_layers, "n_routed_experts", "moe_intermediate_size", **options),
    )


def _routing(config: Any) -> SigmoidRouting:
    experts, top_k, groups, top_groups = sizes(
        config, "n_routed_experts", "num_experts_per_tok", "n_group", "topk_group"
    )
    if experts % groups or experts < 2 * groups or not top_k <= top_groups * experts // groups <= experts:
        need = f"cut the {experts} experts into equal groups of two or more, and keep {top_k} or more experts"
        raise ValueError(f"the config's n_group and topk_group must {need}, got {groups} and {top_groups}")
    return SigmoidRouting(groups, top_groups, float(config.routed_scaling_factor))


def _yarn_gain(rope: dict[str, Any]) -> float:
    """On whole queries and keys, beside the amplitude of the part that turns."""
    share = rope.get("mscale_all_dim") if rope["rope_type"] != "default" else None
    return 1 + 0.1 * share * math.log(max(rope["factor"], 1)) if share else 1
