"""Gemma 3 and 4 as GGUF."""

import pytest
import torch
from gguf_files import Converter, gguf, write
from quantized_models import assert_close_to, oracle_with
from tiny_models import LIMITS, assert_same_logits, every_expert, oracle, random_prompts, save

from torch_ferrum import LLM
from torch_ferrum.runner.loader.gguf.tokenizer import end_tokens, tokenizer_of

SMALL, MIXTURE = "gemma4_text", "gemma4_text-experts"
RENAMED = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


class Gemma3(Converter):
    def __init__(self, config):
        self.whole, self.config = config, config.per_layer_config["full_attention"]
        self.architecture = config.model_type[:6]

    def fields(self):
        rope = self.config.rope_parameters["full_attention"]
        return super().fields() | {
            "rope.freq_base": float(rope["rope_theta"]),
            "rope.scaling.factor": rope.get("factor"),
            "attention.sliding_window": self.config.sliding_window,
        }

    def tensors(self, weights):
        return ((self.name(name), weight + ("norm" in name)) for name, weight in weights.items())


class Gemma4(Gemma3):
    def fields(self):
        config, layers = self.config, self.whole.per_layer_config
        caching = config.num_hidden_layers - config.num_kv_shared_layers
        doubled = [config.use_double_wide_mlp and at >= caching for at in range(len(layers))]
        return super().fields() | {
            "feed_forward_length": [config.intermediate_size * (1 + each) for each in doubled],
            "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            "attention.key_length_swa": layers[0].head_dim,
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
            "attention.shared_kv_layers": config.num_kv_shared_layers,
            "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
            "final_logit_softcapping": config.final_logit_softcapping,
            "expert_count": getattr(config, "num_experts", None),
            "expert_used_count": getattr(config, "top_k_experts", None),
            "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        }

    def tensors(self, weights):
        yield "rope_freqs.weight", torch.tensor([1.0] * 8 + [1e30] * 24)
        for name, weight in weights.items():
            own = RENAMED.get(name.split(".", 3)[-1])
            yield f"blk.{name.split('.')[2]}.{own}" if own else self.name(name), weight


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["gemma3_text", SMALL, MIXTURE])
def test_a_float_file_matches_the_checkpoint(family, tmp_path):
    own = {"num_hidden_layers": 7, "sliding_window_pattern": 6, "query_pre_attn_scalar": 32}
    is_third = family == "gemma3_text"
    save(tmp_path, family, tie_word_embeddings=True, **own if is_third else {})
    write(tmp_path, path := tmp_path / "model.gguf", converter=Gemma3 if is_third else Gemma4)
    assert_same_logits(LLM(path, "cpu", **LIMITS), oracle(tmp_path), random_prompts(50)[0])


@pytest.mark.parametrize("family", [SMALL, MIXTURE])
def test_a_quantized_file(family, tmp_path, device):
    save(tmp_path, family, initializer_range=0.05, **every_expert(family))
    held = write(tmp_path, path := tmp_path / "model.gguf", "Q4_0", {"token_embd": "Q8_0"}, converter=Gemma4)
    llm = LLM(path, device, **LIMITS)
    assert llm.dtype == torch.bfloat16
    assert_close_to(llm, oracle_with(tmp_path, held))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fields": {"gemma4.rope.freq_base": None}}, "no field gemma4.rope.freq_base"),
        ({"fields": {"gemma4.rope.dimension_count_swa": 16}}, "dimension_count_swa must be 32"),
        ({"fields": {"gemma4.attention.head_count_kv": [2, 2]}}, "head_count_kv must hold one integer or 4"),
        ({"fields": {"gemma4.attention.sliding_window_pattern": [True] * 4}}, "must not slide"),
        ({"tensors": {"rope_freqs.weight": torch.arange(32.0)}}, "rope_freqs.weight must hold ones"),
    ],
)
def test_unsupported_fields_are_named(changes, cause, tmp_path):
    write(save(tmp_path, SMALL), path := tmp_path / "model.gguf", converter=Gemma4, **changes)
    with pytest.raises(ValueError, match=cause):
        LLM(path, "cpu")


def test_gemma_4s_tokenizer():
    added = {"<eos>": "CONTROL", "<bos>": "CONTROL", "</s>": "USER_DEFINED", "<turn|>": "NORMAL"}
    tokens = [*added, "a", "b", "▁", "\n", "ab", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    fields = {
        "model": "gemma4",
        "tokens": tokens,
        "token_type": [gguf.TokenType[role] for role in added.values()],
        "merges": ["▁ a", "a b", "\n \n"],
        "bos_token_id": 1,
        "add_bos_token": False,
    }
    fields = {f"tokenizer.ggml.{name}": value for name, value in fields.items()}
    tokenizer, text = tokenizer_of(fields), "ab ab\n\né</s>"
    ids = tokenizer.encode(f"{text}<turn|>")
    assert [tokens[id] for id in ids] == ["<bos>", "ab", "▁a", "b", "\n\n", "<0xC3>", "<0xA9>", "</s>", "<turn|>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert end_tokens(fields) == [0, 3]
