"""GGUF files of the FP4 and IQ types. The gguf package cannot round to most of them, so their blocks are random."""

import numpy as np
import pytest
import tiny_models
import torch
from gguf_files import write
from quantized_models import assert_close_to, held_weights, oracle_with

from benchmarks.random_gguf import picked_blocks
from torch_ferrum import LLM

gguf = pytest.importorskip("gguf")

SIZES = {"hidden_size": 256, "moe_intermediate_size": 64, "head_dim": 64, "mlp_only_layers": []}
KINDS = {
    **{"0.attn_q": "IQ1_S", "0.attn_k": "IQ1_M", "0.attn_v": "IQ2_XXS", "2.attn_k": "IQ2_S", "1.attn_q": "IQ3_XXS"},
    **{"token_embd": "IQ3_S", "1.attn_k": "MXFP4", "1.attn_v": "NVFP4", "0.ffn_down": "NVFP4"},
    **{"0.ffn_gate_exps": "IQ2_XS", "0.ffn_up_exps": "IQ2_XS"},
}


@pytest.fixture
def mixture(tmp_path, monkeypatch):
    generator, quantize = np.random.default_rng(0), gguf.quants.quantize

    def random_blocks(weight, kind):
        if not kind.name.startswith(("IQ", "NVFP4")):
            return quantize(weight, kind)
        count = weight.size // gguf.GGML_QUANT_SIZES[kind][0]
        return picked_blocks(kind, count, weight.std(), generator).reshape(*weight.shape[:-1], -1)

    monkeypatch.setattr(gguf.quants, "quantize", random_blocks)
    return tiny_models.save(tmp_path, "qwen3_moe", **SIZES, **tiny_models.every_expert("qwen3_moe"))


@pytest.mark.filterwarnings("error")
def test_a_file_of_every_type_with_scales_beside_nvfp4(mixture, load):
    experts = tiny_models.EXPERTS["num_experts"]
    scales = {"blk.1.attn_v.scale": torch.tensor([0.125]), "blk.0.ffn_down_exps.scale": 2.0 ** -torch.arange(experts)}
    extra = scales | {"blk.1.attn_v.input_scale": torch.tensor([3.0])}
    weights = write(mixture, path := mixture / "model.gguf", kinds=KINDS, tensors=extra)
    weights["model.layers.1.self_attn.v_proj.weight"] *= 0.125
    for expert in range(experts):
        weights[f"model.layers.0.mlp.experts.{expert}.down_proj.weight"] *= 2.0**-expert
    llm = load(path)
    held = held_weights(llm)
    assert len(held) == 8 + 3 * experts and all(torch.equal(weight, weights[name]) for name, weight in held.items())
    assert_close_to(llm, oracle_with(mixture, weights))


@pytest.mark.parametrize(
    ("name", "message"),
    [("blk.1.attn_v.scale", r"must hold floats of shape \[1\]"), ("blk.0.attn_q.scale", "only beside .* NVFP4")],
)
def test_a_scale_that_cannot_be_applied(name, message, mixture):
    write(mixture, path := mixture / "model.gguf", kinds={"1.attn_v": "NVFP4"}, tensors={name: torch.ones(2)})
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        LLM(path, "cpu")
