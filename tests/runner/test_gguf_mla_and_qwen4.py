"""DeepSeek-V3, GLM-4.7-Flash and Qwen4 as GGUF."""

import pytest
import torch
from gguf_files import Converter, with_stacked_experts, write
from quantized_models import assert_close_to
from test_gguf_qwen3_5 import Qwen35
from test_mla_and_qwen4 import DEEPSEEK, EXP, GLM, QWEN4, needs_qwen4
from tiny_models import LIMITS, assert_same_logits, edit_weights, every_expert, oracle, random_prompts, save

from torch_ferrum import LLM
from torch_ferrum.runner.models.families import architecture_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 160, "mscale": 2, "mscale_all_dim": 2}


class DeepSeek2(Converter):
    def __init__(self, config):
        self.config, self.architecture = config, "deepseek2"
        config.num_experts = config.n_routed_experts

    def fields(self):
        config, rope = self.config, self.config.rope_parameters
        return super().fields() | {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_head_dim,
            "attention.value_length_mla": config.v_head_dim,
            "attention.q_lora_rank": config.q_lora_rank,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "rope.dimension_count": config.qk_rope_head_dim,
            "rope.scaling.type": "yarn" if "factor" in rope else None,
            "rope.scaling.factor": rope.get("factor"),
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0) or None,
            "leading_dense_block_count": 1,
            "expert_shared_count": config.n_shared_experts,
            "expert_group_count": config.n_group,
            "expert_group_used_count": config.topk_group,
            "expert_weights_scale": config.routed_scaling_factor,
            "expert_weights_norm": config.norm_topk_prob or None,
        }

    def tensors(self, weights):
        for name, weight in with_stacked_experts(weights).items():
            if "kv_b_proj" in name:
                by_head = weight.unflatten(0, (self.config.num_attention_heads, -1))
                keys, values = by_head.tensor_split([self.config.qk_nope_head_dim], 1)
                yield self.name(name.replace("kv_b", "k_b")), keys.mT
                yield self.name(name.replace("kv_b", "v_b")), values
            else:
                yield self.name(name.replace("correction_bias", "correction.bias")), weight


class Qwen4Exp(Qwen35):
    CONNECTION = (("hc_norm", "norm"), ("_down", "down"), ("_up", "up"), ("inject", "inject"))

    def __init__(self, config):
        self.config, self.architecture = config, "qwen4exp"
        self.like_qwen3_5 = Qwen35(config)  # for the names, since the gguf package may not know this architecture
        self.like_qwen3_5.architecture = "qwen35moe"

    def fields(self):
        config, (table,) = self.config, architecture_of(self.config).ngrams.values()
        return super().fields() | {
            "rope.dimension_count": config.head_dim // 2,
            "hyper_connection.count": config.hc_count,
            "hyper_connection.low_rank": config.hc_lowrank,
            "attention.indexer.head_count": config.indexer_n_heads,
            "attention.indexer.key_length": config.indexer_head_dim,
            "attention.indexer.top_k": config.indexer_budget,
            "attention.compress_ratios": [0, config.indexer_compress_ratio, 0],
            "ple.layers": [0],
            "ple.ngram_size": config.ngram_size,
            "ple.heads_per_ngram": config.heads_per_ngram,
            "ple.conv_kernel": config.ple_conv_kernel_size,
            "ple.eos_token_id": config.eos_token_id,
            "ple.layer_multipliers": list(table.multipliers),
            "ple.head_vocab_sizes": list(table.head_rows),
            "ple.head_offsets": list(table.head_starts),
        }

    def tensors(self, weights):
        weights = dict(weights)
        yield "per_layer_token_embd.weight", torch.cat([weights.pop(name) for name in [*weights] if ".shard_" in name])
        yield "blk.0.ple_conv1d.weight", weights.pop("model.layers.0.ple.conv1d.weight")[:, 0]
        qk = weights.pop("model.layers.1.self_attn.indexer.index_qk_proj.weight")
        for part, rows in zip("qk", qk.tensor_split([-self.config.indexer_head_dim]), strict=True):
            yield f"blk.1.indexer.{part}_proj.weight", rows
        tensors = dict(super().tensors(weights))
        for name in [name for name in tensors if "hc_attn_down" in name]:  # as newer converters join them
            parts = tensors.pop(name), tensors.pop(name.replace("down", "inject"))
            tensors[name.replace("down", "down_inject")] = torch.cat(parts)
        yield from tensors.items()

    def name(self, name):
        layer = name.removeprefix("model.layers.").split(".")[0]
        if "hyper_connection" in name:
            owner = "output_hc" if "mixer" in name else f"blk.{layer}.hc_{'attn' if '.attn_' in name else 'ffn'}"
            return f"{owner}_{next(new for old, new in self.CONNECTION if old in name)}.weight"
        if ".ple." in name:
            return f"blk.{layer}.ple_{name.split('.')[4].removesuffix('_proj')}.weight"
        if ".indexer." in name:
            return f"blk.{layer}.indexer.{name.split('.')[5][0]}_norm.weight"
        return self.like_qwen3_5.name(name)


SETUPS = {
    GLM: (DeepSeek2, {"attention_bias": False, "qk_nope_head_dim": 32}),
    DEEPSEEK: (DeepSeek2, {"rope_interleave": True, "rope_scaling": YARN}),
    EXP: (Qwen4Exp, {"ple_layer_ids": [1]}),
}


def converted(folder, family, kind="F32", fields=None, **sizes):
    """Also rewrites the checkpoint with the weights that the file holds."""
    converter, own = SETUPS[family]
    hashes = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets") if family == EXP else ()
    edit_weights(save(folder, family, **own | sizes), {f"model.layers.0.ple.ple_embedding.{n}": None for n in hashes})
    floats = dict.fromkeys(("conv1d", "ffn_gate_inp"), "F32")
    held = write(folder, folder / "model.gguf", kind, floats, fields, converter=converter)
    edit_weights(folder, {name: weight.clone() for name, weight in held.items()})
    return folder / "model.gguf"


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize("family", [GLM, DEEPSEEK, QWEN4])
def test_floats(family, tmp_path):
    llm = LLM(converted(tmp_path, family), "cpu", **LIMITS)
    assert_same_logits(llm, oracle(tmp_path), random_prompts(60)[0])


@pytest.mark.parametrize("family", [GLM, QWEN4])
def test_packed(family, tmp_path):
    path = converted(tmp_path, family, "Q4_0", initializer_range=0.08, **every_expert(family))
    assert_close_to(LLM(path, "cpu", "float32", **LIMITS), oracle(tmp_path))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        (GLM, "deepseek2.expert_gating_func", 1),
        (GLM, "deepseek2.attention.temperature_scale", 0.1),
        pytest.param(EXP, "qwen4exp.attention.compress_ratios", [0, 0, 0], marks=needs_qwen4),
        pytest.param(EXP, "qwen4exp.ple.layer_multipliers", [1, 3, 5], marks=needs_qwen4),
    ],
    ids=str,
)
def test_other_arithmetic_is_refused(family, key, value, tmp_path):
    with pytest.raises(ValueError, match=key.rpartition(".")[2]):
        LLM(converted(tmp_path, family, fields={key: value}), "cpu", **LIMITS)
