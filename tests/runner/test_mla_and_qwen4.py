"""The families with latent attention, and those with hyper-connections, sparse attention and n-gram tables."""

import pytest
import torch
import transformers
from quantized_models import assert_close_to
from safetensors.torch import load_file
from test_cascade import interleaved_prompts
from test_quantized_checkpoints import convert
from tiny_models import (
    FAMILIES,
    LIMITS,
    assert_greedy,
    assert_same_logits,
    config_of,
    count_calls,
    edit_config,
    edit_weights,
    every_expert,
    oracle,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM, nn
from torch_ferrum.runner.engine import cascade, expansion
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.models.families import architecture_of

GLM, DEEPSEEK, DENSE, EXP = "glm4_moe_lite", "deepseek_v3", "qwen4_text", "qwen4_exp_text"
TABLE, END = "model.layers.0.ple.ple_embedding", 7
needs_qwen4 = pytest.mark.skipif(EXP not in FAMILIES, reason="this transformers has no Qwen4")
needs_every_qwen4 = pytest.mark.skipif(DENSE not in FAMILIES, reason="this transformers has at most qwen4_exp")
QWEN4 = pytest.param(EXP, marks=needs_qwen4)


@pytest.fixture(scope="module", params=[GLM, QWEN4])
def saved(request, tmp_path_factory):
    return save(tmp_path_factory.mktemp(request.param), request.param)


def test_cached_and_shared_prefixes(saved, load, monkeypatch):
    monkeypatch.setattr(cascade, "WORTHWHILE_BYTES", 1)
    llm, model, prompts = load(saved), oracle(saved), interleaved_prompts()
    cascades = count_calls(monkeypatch, Executor, "_run_cascade")
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 9, ignore_eos=True), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert cascades
    first, more = random_prompts(90, 3)
    tokens(llm, [first], 1)
    steps = count_calls(monkeypatch, Executor, "_run_prefill")
    assert_greedy(model, first + more, tokens(llm, [first + more], 5, ignore_eos=True)[0])
    assert sum(sum(step.counts) for _, step in steps) < 32


@pytest.mark.parametrize(("family", "room"), [(GLM, 2**29), (DEEPSEEK, 2**15)])
def test_long_prompts_get_keys_and_values_beside_decoding(family, room, tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "WORTHWHILE_PAIRS", 1)
    monkeypatch.setattr(nn.latent, "MAX_EXPANDED_BYTES", room)
    folder, prompts = save(tmp_path, family, kv_lora_rank=64), random_prompts(5, 330, 101, 90, 2)
    llm, model = LLM(folder, "cpu", **LIMITS | {"chunk_tokens": 160}), oracle(folder)
    calls = count_calls(monkeypatch, nn.LatentAttention, "_expanded")
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 9, ignore_eos=True), strict=True):
        assert_greedy(model, prompt, new_tokens)
    expanded = [batch.expanded for *_, batch, _ in calls]
    assert any(each.first_token and len(each.slots) > each.cu_seqlens_q[-1] for each in expanded)
    assert any(len(each.cu_seqlens_q) > 2 for each in expanded)

    calls.clear()
    tokens(LLM(folder, "cpu", batch_invariant=True, **LIMITS | {"chunk_tokens": 160}), prompts[1:2], 1)
    assert not calls


def test_values_wider_than_keys_take_long_prompts(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "WORTHWHILE_PAIRS", 1)
    folder, (prompt,) = save(tmp_path, GLM, kv_lora_rank=64, qk_nope_head_dim=8), random_prompts(300)
    assert_greedy(oracle(folder), prompt, *tokens(LLM(folder, "cpu"), [prompt], 3, ignore_eos=True))


def test_rejected_drafts_leave_no_trace(saved, load, tmp_path, outcomes):
    draft = save(tmp_path, oracle(saved).config.model_type)
    head = load_file(draft / "model.safetensors")["lm_head.weight"]
    edit_weights(draft, {"lm_head.weight": head + 0.06 * torch.randn_like(head)})
    llm, model, prompts = load(saved, draft_model=draft), oracle(saved), random_prompts(3, 40)
    for prompt, new_tokens in zip(prompts, tokens(llm, prompts, 30, ignore_eos=True), strict=True):
        assert_greedy(model, prompt, new_tokens)
    assert {0, 1} <= {accepted for drafted, accepted in outcomes if accepted < drafted}


@pytest.mark.filterwarnings("error:the config has no place")
@pytest.mark.parametrize("family", [GLM, QWEN4])
@pytest.mark.parametrize("format", ["fp8-block", "gptq-act-order", None])
def test_quantized_weights(family, format, tmp_path):
    sizes = every_expert(family) | {"initializer_range": 0.08, "attention_bias": False}
    folder, floats = (save(tmp_path / name, family, **sizes) for name in ("packed", "float"))
    if format:
        edit_weights(floats, convert(folder, format))
    assert_close_to(
        LLM(folder, "cpu", quantize=None if format else "int8", activations="float", **LIMITS), oracle(floats)
    )


def test_the_layer_that_predicts_further_tokens_is_left_out(tmp_path, recwarn):
    edit_weights(save(tmp_path, GLM), {"model.layers.3.eh_proj.weight": torch.ones(64, 128)})
    llm = LLM(tmp_path, "cpu", **LIMITS)
    assert [tuple(each.shape[1:]) for each in llm._engine.executor.memory.caches[0]] == [(16, 32 + 16)]
    assert not [each for each in recwarn if "no place" in str(each.message)]
    with pytest.raises(ValueError, match="int8' is not supported for latent attention"):
        LLM(tmp_path, "cpu", kv_cache_dtype="int8", **LIMITS)


@needs_qwen4
def test_ngrams_stop_at_end_tokens_and_reach_across_chunks(tmp_path):
    model = oracle(save(tmp_path, EXP, ngram_size=4, ple_embed_dim=96, norm_topk_prob=False, eos_token_id=[END, 9]))
    prompt = [END, 5, 9, END, END, 1, END, 2, 3, END, 4, 5, 6, 0, 0, 0, 8]
    assert_same_logits(LLM(tmp_path, "cpu", max_batch=1, chunk_tokens=2), model, prompt)


@needs_every_qwen4
@pytest.mark.parametrize("ratio", [1, 4, 16])
def test_attention_turns_sparse_while_decoding(ratio, load, tmp_path):
    llm, (prompt,) = load(save(tmp_path, DENSE, indexer_compress_ratio=ratio)), random_prompts(250)
    assert_greedy(oracle(tmp_path), prompt, tokens(llm, [prompt], 30)[0])


@needs_every_qwen4
def test_sparse_attention_over_an_int8_cache(tmp_path):
    folder = save(tmp_path, DENSE, indexer_budget=24, layer_types=["linear_attention"] * 2 + ["full_attention"])
    assert_close_to(LLM(folder, "cpu", kv_cache_dtype="int8", **LIMITS), oracle(folder))


@needs_qwen4
def test_a_table_in_fp8_with_one_scale(tmp_path):
    folder, floats = (save(tmp_path / name, EXP) for name in ("packed", "float"))
    shards = {name: each for name, each in load_file(folder / "model.safetensors").items() if name.startswith(TABLE)}
    codes = {name: (each * 64).to(torch.float8_e4m3fn) for name, each in shards.items() if ".shard_" in name}
    assert all(len(each) % 16 for each in codes.values())
    edit_weights(
        folder, codes | {f"{TABLE}.ngram_embedding.weight_scale": torch.tensor([1 / 64], dtype=torch.bfloat16)}
    )
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    edit_weights(floats, {name: each.float() / 64 for name, each in codes.items()})
    llm = LLM(folder, "cpu", **LIMITS)
    assert llm.model.layers[0].ple.ple_embedding.ngram_embedding.layout.startswith("fp8")
    assert_same_logits(llm, oracle(floats), random_prompts(40)[0])


@needs_qwen4
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_multipliers": torch.tensor([1, 3, 5])}, r"layer_multipliers must be \[.*\] to match the config"),
        ({"ngram_embedding.shard_1.weight": None}, "no weight .*shard_1.weight"),
        ({"ngram_embedding.shard_3.weight": None}, "ngram_embedding.weight must have shape"),
        ({"ngram_embedding.shard_0.weight_scale": torch.ones(1)}, "must hold floats, or FP8 with one scale"),
    ],
)
def test_a_bad_table_is_refused(changes, message, tmp_path):
    edit_weights(save(tmp_path, EXP), {f"{TABLE}.{name}": value for name, value in changes.items()})
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path, "cpu")


@needs_qwen4
def test_the_hashes_of_the_published_model():
    """As Qwen3.8-Flash-Next's files hold them."""
    own = {"vocab_size": 248320, "ngram_vocab_size_base": 20_000_000, "heads_per_ngram": 8, "ple_layer_ids": [1]}
    (table,) = architecture_of(config_of(EXP, make_ngram_vocab_size_divisible_by=128, **own)).ngrams.values()
    assert table.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert (table.head_starts[:3], table.rows) == ((0, 20000003, 40000026), 320001536)


@needs_every_qwen4
@pytest.mark.filterwarnings("error:the config has no place")
def test_the_text_part_of_a_checkpoint_that_also_sees_images(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    text = config_of(EXP).to_dict() | {"model_type": "qwen4_moe_text"}
    config = transformers.AutoConfig.for_model("qwen4_moe", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    edit_weights(tmp_path, {"mtp.fc_hidden.weight": torch.zeros(64, 64)})
    assert_same_logits(LLM(tmp_path, "cpu", speculate=True, **LIMITS), model, random_prompts(40)[0])


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        (DEEPSEEK, "scoring_func", "softmax"),
        (DEEPSEEK, "topk_method", "greedy"),
        (DEEPSEEK, "moe_layer_freq", 2),
        (DEEPSEEK, "num_key_value_heads", 2),
        (DEEPSEEK, "n_group", 3),
        (DEEPSEEK, "n_group", None),
        (DEEPSEEK, "topk_group", 1),
        (DEEPSEEK, "v_head_dim", None),
        (GLM, "kv_lora_rank", 1024),
        (GLM, "first_k_dense_replace", 2),
        (GLM, "mlp_layer_types", ["dense"]),
        (GLM, "partial_rotary_factor", 0.5),
        *(
            pytest.param(*each, marks=needs_every_qwen4)
            for each in [
                (DENSE, "ple_layer_ids", [1]),
                (DENSE, "attn_output_gate", False),
                (DENSE, "indexer_compress_ratio", 32),
                (DENSE, "indexer_head_dim", 512),
                (EXP, "ple_conv_kernel_size", 7),
                (EXP, "ngram_vocab_size_base", 10**30),
            ]
        ),
    ],
    ids=str,
)
def test_other_arithmetic_is_refused(family, key, value):
    with pytest.raises(ValueError, match=key):
        LLM.from_config(config_of(family, **{key: value}), "cpu", **LIMITS)
