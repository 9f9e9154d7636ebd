"""Qwen4's mixtures. Beyond what it does to Qwen3.5, the converter cuts the indexer's projection in two."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from torch_ferrum.ops.checks import require
from torch_ferrum.runner.loader.gguf import tensors
from torch_ferrum.runner.loader.gguf.families import qwen3_5
from torch_ferrum.runner.loader.gguf.header import Entry
from torch_ferrum.runner.loader.stored import Stored, in_memory

_TABLE = "per_layer_token_embd"
_CONNECTION = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_HASHES = {
    "layer_multipliers": "layer_multipliers",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
    "head_offsets": "ngram_heads_offsets",
}


class Qwen4(qwen3_5.WithExperts):
    model_type = "qwen4_exp_text"
    names: ClassVar = {
        **qwen3_5.WithExperts.names,
        **{f"output_hc_{part}": f"model.hyper_connection_mixer.{name}" for part, name in _CONNECTION.items()},
    }
    layer_names: ClassVar = {
        **qwen3_5.WithExperts.layer_names,
        **{f"hc_attn_{part}": f"attn_hyper_connection.{name}" for part, name in _CONNECTION.items()},
        **{f"hc_ffn_{part}": f"mlp_hyper_connection.{name}" for part, name in _CONNECTION.items()},
        **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
        **{f"ple_{part}": f"ple.{part}_proj" for part in ("key", "value")},
        **{f"ple_{part}": f"ple.{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    }

    def settings(self) -> dict[str, Any]:
        ratios = self.field("attention.compress_ratios", list)
        used = {ratio for ratio, is_recurrent in zip(ratios, self.is_recurrent, strict=False) if not is_recurrent}
        name = f"the GGUF field {self.name}.attention.compress_ratios"
        require(len(used) == 1 and all(used), name, "be the same, and not 0, for all attention layers", ratios)
        return (super().settings() | self._ngram_settings()) | {
            "output_gate_type": "sigmoid",  # files do not say, and llama.cpp knows no other
            "hc_count": self.size("hyper_connection.count"),
            "hc_lowrank": self.size("hyper_connection.low_rank"),
            "indexer_n_heads": self.size("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": self.size("attention.indexer.key_length"),
            "indexer_budget": self.size("attention.indexer.top_k"),
            "indexer_compress_ratio": used.pop(),
        }

    def _ngram_settings(self) -> dict[str, Any]:
        """The hashes follow from these and the usual seed. The loader compares them with the file's."""
        if not (layers := self.field("ple.layers", list, [])):
            return {}
        table, head_rows = self.tensor(f"{_TABLE}.weight"), self.field("ple.head_vocab_sizes", list)
        fits = len(layers) == 1 and all(isinstance(each, int) for each in (*layers, *head_rows)) and bool(head_rows)
        require(fits, f"the GGUF field {self.name}.ple.layers", "name one layer, with its head_vocab_sizes", layers)
        if f"{_TABLE}.scale" in self.tensors:
            raise ValueError(f"unsupported GGUF file: it has a tensor {_TABLE}.scale")
        return {
            "ple_layer_ids": [layers[0] + 1],
            "ple_embed_dim": len(head_rows) * table.shape[-1],
            "ple_conv_kernel_size": self.size("ple.conv_kernel"),
            "ngram_size": self.size("ple.ngram_size"),
            "heads_per_ngram": self.size("ple.heads_per_ngram"),
            "ngram_vocab_size_base": head_rows[0],
            "make_ngram_vocab_size_divisible_by": table.shape[0],
            "eos_token_id": self.field("ple.eos_token_id", int),
        }

    def weights(self) -> dict[str, Stored]:
        weights = super().weights()
        for layer in self.field("ple.layers", list, []):
            path = f"{self.layer_path(layer)}.ple.ple_embedding"
            weights[f"{path}.ngram_embedding.weight"] = weights.pop(f"{_TABLE}.weight")
            for key, name in _HASHES.items():
                weights[f"{path}.{name}"] = in_memory(torch.tensor(self.field(f"ple.{key}", list)))
        return weights

    def layer_weights(self, layer: int, part: str, entry: Entry) -> Iterator[tuple[str, Stored]]:
        if part == "indexer.q_proj.weight":
            key = self.tensor(f"blk.{layer}.indexer.k_proj.weight")
            fits = key.shape[1:] == entry.shape[1:]
            require(fits, f"tensor blk.{layer}.indexer.k_proj.weight", f"be as wide as {entry.shape}", key.shape)
            joined = torch.cat([tensors.in_floats(entry), tensors.in_floats(key)])
            yield f"{self.layer_path(layer)}.self_attn.indexer.index_qk_proj.weight", in_memory(joined)
        elif part != "indexer.k_proj.weight":
            yield from super().layer_weights(layer, part, entry)

    def _stacked(self, layer: int, module: str) -> dict[str, int] | None:
        if module in ("hc_attn_down_inject", "hc_ffn_down_inject"):
            rows = {"down": self.size("hyper_connection.low_rank"), "inject": self.size("hyper_connection.count")}
            return {module.replace("down_inject", part): count for part, count in rows.items()}
        return super()._stacked(layer, module)

    def restored(self, name: str, entry: Entry) -> Stored:
        if name == "ple_conv1d.weight":
            return tensors.computed(name, entry, lambda taps: taps[:, None])
        if name.startswith("ple_norm_"):
            return tensors.computed(name, entry, lambda weight: weight - 1)
        return super().restored(name, entry)
