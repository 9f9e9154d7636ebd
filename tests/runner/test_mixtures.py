"""Mixtures of experts in each form that checkpoints take."""

import pytest
import torch
from gguf_files import write
from quantized_models import assert_close_to, held_weights, oracle_with
from safetensors.torch import load_file
from test_quantized_checkpoints import FORMATS, convert
from tiny_models import (
    LIMITS,
    assert_same_logits,
    count_calls,
    edit_config,
    edit_weights,
    every_expert,
    oracle,
    random_prompts,
    save,
)

from torch_ferrum import LLM, ops

(PROMPT,) = random_prompts(50)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_experts_stored_as_stacks(family, tmp_path):
    model = oracle(save(tmp_path / "apart", family))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert_same_logits(LLM(tmp_path, "cpu", **LIMITS), model, PROMPT)


@pytest.mark.parametrize("changes", [{"norm_topk_prob": True}, {"decoder_sparse_step": 3, "mlp_only_layers": []}])
def test_qwen3_options(changes, tmp_path):
    assert_same_logits(LLM(save(tmp_path, "qwen3_moe", **changes), "cpu", **LIMITS), oracle(tmp_path), PROMPT)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_float_gguf_file(family, tmp_path, device):
    folder = save(tmp_path, family, norm_topk_prob=True, mlp_only_layers=[])
    write(folder, tmp_path / "model.gguf")
    assert_same_logits(LLM(tmp_path / "model.gguf", device, **LIMITS), oracle(folder), PROMPT)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_a_gguf_file_whose_projections_differ(family, tmp_path, load):
    folder = save(tmp_path, family, norm_topk_prob=True, mlp_only_layers=[], **every_expert(family))
    kinds = {"0.ffn_down": "Q8_0", "1.ffn_down": "F16", "ffn_gate_inp": "F32"}
    model = oracle_with(folder, write(folder, tmp_path / "model.gguf", "Q4_0", kinds))
    assert_close_to(load(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize("kinds", [{"1.ffn_up": "Q8_0"}, {"0.ffn_up": "F16", "1.ffn_gate_exps": "F32"}])
def test_a_gate_and_an_up_projection_of_different_types(kinds, tmp_path, load):
    folder = save(tmp_path, "mixtral", **every_expert("mixtral"))
    model = oracle_with(folder, write(folder, tmp_path / "model.gguf", "Q4_0", kinds | {"ffn_gate_inp": "F32"}))
    assert_close_to(load(tmp_path / "model.gguf"), model)


@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen3_moe", "int4"), ("qwen3_5_moe_text", "int8"), ("mixtral", "fp8")]
)
def test_quantize_packs_the_experts_and_not_the_routers(family, scheme, tmp_path, load):
    llm = load(save(tmp_path, family, **every_expert(family)), quantize=scheme)
    held = held_weights(llm)
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in held
    assert not [name for name in held if name.endswith(("gate.weight", "in_proj_a.weight"))]
    assert_close_to(llm, oracle_with(tmp_path, held))


@pytest.mark.parametrize("name", ["gptq-v1", "gptq-act-order", "awq", "fp8-block"])
def test_quantized_checkpoints(name, tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "intermediate_size": 128, **every_expert("qwen3_moe")}
    weights = convert(save(tmp_path, "qwen3_moe", **sizes), name)
    assert any(".experts." in each for each in weights)
    model = oracle_with(save(tmp_path / "float", "qwen3_moe", **sizes), weights)
    assert_close_to(LLM(tmp_path, "cpu", **LIMITS), model)


def test_experts_may_round_as_the_checkpoint_declares(tmp_path, monkeypatch):
    convert(save(tmp_path, "qwen3_moe", hidden_size=128, moe_intermediate_size=128, intermediate_size=128), "fp8-block")
    calls = count_calls(monkeypatch, ops, "mixture_of_experts")
    LLM(tmp_path, "cpu", **LIMITS).logits([5])
    assert {call[-1] for call in calls} == {"fp8"}


def test_a_packed_router_keeps_its_selection_bias(tmp_path):
    name, (settings, pack) = "model.layers.1.mlp.gate.weight", FORMATS["gptq-v2"]
    (tensors, weight), model = pack((8, 64)), oracle(save(tmp_path, "glm4_moe_lite", **every_expert("glm4_moe_lite")))
    model.get_parameter(name).copy_(weight)
    edit_weights(tmp_path, {name: None} | {name.replace("weight", key): x.contiguous() for key, x in tensors.items()})
    edit_config(tmp_path, quantization_config=settings)
    assert_close_to(LLM(tmp_path, "cpu", "bfloat16", **LIMITS), model)


def test_bad_checkpoints(tmp_path):
    name = "model.layers.2.mlp.experts.5.up_proj.weight"
    edit_weights(save(tmp_path, "qwen3_moe"), {name: None})
    with pytest.raises(ValueError, match=f"no weight {name}"):
        LLM(tmp_path, "cpu")
    edit_weights(tmp_path, {"model.layers.2.mlp.experts.gate_up_proj": torch.zeros(6, 127, 64)})
    with pytest.raises(ValueError, match="must stack 2 matrices for each expert"):
        LLM(tmp_path, "cpu")
    edit_config(tmp_path, num_experts_per_tok=7)
    with pytest.raises(ValueError, match="num_experts_per_tok must be at most its 6 experts"):
        LLM(tmp_path, "cpu")
