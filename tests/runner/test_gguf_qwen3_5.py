"""Qwen3.5 as GGUF."""

import pytest
import torch
from gguf_files import Converter, with_stacked_experts, write
from quantized_models import assert_close_to, held_weights, oracle_with
from tiny_models import LIMITS, add_predictor, assert_same_logits, every_expert, oracle, random_prompts, save

from torch_ferrum import LLM
from torch_ferrum.runner.loader import parameters

DENSE, MIXTURE = "qwen3_5_text", "qwen3_5_moe_text"
PREDICTOR = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
RENAMED = {"dt_bias": "ssm_dt.bias", "post_attention_layernorm.weight": "post_attention_norm.weight"}


class Qwen35(Converter):
    def __init__(self, config):
        self.config, self.architecture = config, "qwen35moe" if config.model_type == MIXTURE else "qwen35"

    def fields(self):
        config, predictors = self.config, getattr(self.config, "mtp_num_hidden_layers", 0)
        is_recurrent = [kind == "linear_attention" for kind in config.layer_types]
        return super().fields() | {
            "block_count": config.num_hidden_layers + predictors,
            "nextn_predict_layers": predictors or None,
            "attention.recurrent_layers": is_recurrent + [False] * predictors,
            "rope.dimension_count": config.head_dim // 4,
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "expert_shared_feed_forward_length": getattr(config, "shared_expert_intermediate_size", None),
        }

    def tensors(self, weights):
        values = self.config.linear_num_value_heads * self.config.linear_value_head_dim
        for name, weight in with_stacked_experts(weights).items():
            if name.endswith("out_proj.weight"):
                weight = self.in_rounds(weight.T).T
            elif "in_proj_qkv" in name or "conv1d" in name:
                weight = torch.cat([weight[:-values], self.in_rounds(weight[-values:])]).squeeze(1)
            elif "linear_attn" in name and "norm" not in name:
                weight = self.in_rounds(-weight.exp() if "A_log" in name else weight)
            elif "norm" in name and "linear_attn" not in name:
                weight = weight + 1
            yield self.name(name), weight.squeeze(0)

    def in_rounds(self, rows):
        config = self.config
        sharing = config.linear_num_value_heads // config.linear_num_key_heads
        return rows.unflatten(0, (config.linear_num_key_heads, sharing, -1)).transpose(0, 1).flatten(0, 2)

    def name(self, name):
        last = self.config.num_hidden_layers
        name = name.replace("mtp.layers.0", f"model.layers.{last}")
        if name.startswith("mtp."):
            return f"blk.{last}.nextn.{PREDICTOR[name.split('.')[1]]}.weight"
        own = next((new for old, new in RENAMED.items() if name.endswith(old)), None)
        return f"blk.{name.split('.')[2]}.{own}" if own else super().name(name)


class Joined(Qwen35):
    """As newer converters write the dense models, and with `--fuse-qkv`."""

    def tensors(self, weights):
        tensors = dict(super().tensors(weights))
        joins = {"attn_qkv_gate": "attn_qkv attn_gate", "ssm_beta_alpha": "ssm_beta ssm_alpha"}
        for whole, parts in (joins | {"attn_qkv": "attn_q attn_k attn_v"}).items():
            for layer in range(self.config.num_hidden_layers + 1):
                names = [f"blk.{layer}.{part}.weight" for part in parts.split()]
                if names[0] in tensors:
                    tensors[f"blk.{layer}.{whole}.weight"] = torch.cat([tensors.pop(name) for name in names])
        return tensors.items()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("family", "converter"), [(DENSE, Joined), (MIXTURE, Qwen35)])
def test_a_float_file_matches_the_checkpoint(family, converter, tmp_path, device):
    folder = add_predictor(save(tmp_path, family, linear_num_value_heads=6))
    write(folder, path := tmp_path / "model.gguf", converter=converter)
    llms = [LLM(source, device, speculate=True, **LIMITS) for source in (path, folder)]
    assert_same_logits(llms[0], oracle(folder), random_prompts(50)[0])
    torch.testing.assert_close(*(dict(parameters.float_weights(llm._engine._draft)) for llm in llms))


@pytest.mark.parametrize(("family", "value_size"), [(DENSE, 16), (MIXTURE, 32)], ids=["blocks span heads", "mixture"])
def test_a_quantized_file(family, value_size, tmp_path, device):
    folder = save(tmp_path, family, linear_num_value_heads=6, linear_value_head_dim=value_size, **every_expert(family))
    kinds = {"conv1d": "F32", "ffn_gate_inp": "F32", "attn_gate": "Q5_1", "ssm_alpha": "Q8_0"}
    weights = write(folder, path := tmp_path / "model.gguf", "Q4_0", kinds, converter=Qwen35)
    llm = LLM(path, device, "float32", **LIMITS)
    held = {name: weight for name, weight in held_weights(llm).items() if "linear_attn" in name}
    assert len(held) == 6
    assert all(torch.equal(weight, weights[name]) for name, weight in held.items())
    assert_close_to(llm, oracle_with(folder, weights))


def test_a_predictor_in_a_file_of_its_own(tmp_path):
    class OnlyPredictor(Qwen35):
        def tensors(self, weights):
            return super().tensors({name: each for name, each in weights.items() if "model.layers" not in name})

    folder, path = add_predictor(save(tmp_path / "whole", DENSE)), tmp_path / "mtp.gguf"
    write(folder, path, converter=OnlyPredictor)
    apart, own = LLM(save(tmp_path / "plain", DENSE), "cpu", draft_model=path), LLM(folder, "cpu", speculate=True)
    torch.testing.assert_close(*(dict(parameters.float_weights(llm._engine._draft)) for llm in (apart, own)))
    assert len(LLM(folder, "cpu", draft_model=folder)._engine._draft.layers) == 3


def test_older_files_give_only_the_interval_of_attention(tmp_path):
    fields = {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    write(save(tmp_path, DENSE), path := tmp_path / "model.gguf", fields=fields, converter=Qwen35)
    assert LLM(path, "cpu").config.layer_types == ["linear_attention", "full_attention", "linear_attention"]


def test_fields_that_do_not_fit(tmp_path):
    folder, path = save(tmp_path, DENSE), tmp_path / "model.gguf"
    for name, value, message in (
        ("ssm.time_step_rank", 3, "time_step_rank must divide ssm.inner_size"),
        ("ssm.inner_size", 2**30, "must have a side of .* to match the ssm fields"),
        ("attention.recurrent_layers", [True], "must have an entry for each of the 3 blocks"),
        ("nextn_predict_layers", 3, "must be below the 3 blocks"),
        ("attention.scale", 0.5, "attention.scale must be"),
    ):
        write(folder, path, fields={f"qwen35.{name}": value}, converter=Qwen35)
        with pytest.raises(ValueError, match=message):
            LLM(path, "cpu")


def test_a_word_keeps_its_combining_marks(tmp_path):
    fields = {"model": "gpt2", "pre": "qwen35", "tokens": ["a", "aa"], "merges": ["a a"]}
    fields = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    write(save(tmp_path, DENSE), path := tmp_path / "model.gguf", fields=fields, converter=Qwen35)
    words, text = LLM(path, "cpu").tokenizer.backend_tokenizer.pre_tokenizer, "हिन्दी में, 12"
    assert [text[slice(*span)] for _, span in words.pre_tokenize_str(text)] == ["हिन्दी", " में", ",", " ", "1", "2"]
