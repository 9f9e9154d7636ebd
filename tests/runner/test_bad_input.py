"""Bad input gets one clear error before any work starts."""

import math
import pickle

import pytest
import torch
from tiny_models import CONTEXT, LIMITS, VOCABULARY, edit_config, edit_weights, tokens

from torch_ferrum import LLM
from torch_ferrum.runner.engine.executor import Executor

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def llm(llama):
    return LLM(llama, "cpu", **LIMITS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "unsupported architecture 'gpt2'; supported: llama"),
        ({"model_type": None}, "unsupported architecture None"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "unsupported RoPE type 'spiral'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "unsupported RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "config.json .* is not valid: .*factor"),
        ({"is_causal": False}, "is_causal is off"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "unsupported option for llama: per_layer_config"),
        ({"model_type": "qwen3", "layer_types": ["chunked_attention"] * 3}, "unsupported layer type"),
        ({"hidden_act": "mish"}, "unsupported activation 'mish'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method must be one of .*bitsandbytes"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be positive"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"hidden_size": "wide"}, "config.json .* is not valid"),
        ({"num_hidden_layers": 4}, "no weight model.layers.3"),
        ({"vocab_size": 10**12}, r"embed_tokens.weight must have shape \[1000000000000, 64\]"),
    ],
)
def test_bad_config(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder, "cpu")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({K_PROJ: None}, f"no weight {K_PROJ}"),
        ({"lm_head.weight": None}, "no weight lm_head.weight"),
        ({K_PROJ: torch.zeros(32, 128)}, rf"{K_PROJ} must have shape \[64, 64\] .* got \[32, 128\]"),
        ({K_PROJ: torch.zeros(64, 64, dtype=torch.int8)}, f"{K_PROJ} must have dtype .* got I8"),
    ],
)
def test_bad_weight(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(ValueError, match=message):
        LLM(folder, "cpu")


def test_unused_weights_warn(folder):
    edit_config(folder, num_hidden_layers=2)
    with pytest.warns(UserWarning, match="9 stored weights, such as model.layers.2"):
        LLM(folder, "cpu", **LIMITS)


@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "is truncated"), ("config.json", "not valid JSON")]
)
@pytest.mark.parametrize("size", [0, 5, 100, -3])
def test_truncated_file(folder, name, message, size):
    (folder / name).write_bytes((folder / name).read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{name}.* {message}"):
        LLM(folder, "cpu")


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_truncated_tokenizer(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"tokenizer of .* cannot be read"):
        LLM(folder, "cpu", **LIMITS).generate("hi")


def test_json_saved_on_windows(llm, folder):
    for path in (folder / "config.json", folder / "generation_config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tokens(LLM(folder, "cpu", **LIMITS), ["hi"], 3) == tokens(llm, ["hi"], 3)


def test_pickles_and_code_are_left_alone(llm, folder):
    witness = folder / "ran"

    class Touch:
        def __reduce__(self):
            return witness.touch, ()

    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Slow", "custom.Fast"]})
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch()))
    assert tokens(LLM(folder, "cpu", **LIMITS), ["hi"], 3) == tokens(llm, ["hi"], 3)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="only from safetensors"):
        LLM(folder, "cpu")
    assert not witness.exists()


def test_token_ids_work_without_a_tokenizer(llm, folder):
    (folder / "tokenizer.json").unlink()
    bare = LLM(folder, "cpu", **LIMITS)
    with pytest.raises(FileNotFoundError, match="no tokenizer"):
        bare.generate(["hi"])
    assert tokens(bare, [[1]], 3) == tokens(llm, [[1]], 3)


def test_bad_place(folder):
    with pytest.raises(FileNotFoundError, match="neither a folder nor"):
        LLM(folder / "absent")
    with pytest.raises(ValueError, match="is a file"):
        LLM(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        LLM(folder.parent)


@pytest.mark.parametrize(
    "argument",
    [{"dtype": torch.int8}, {"device": "cuda:99"}, {"device": "gpu"}, {"quantize": "int3"}, {"max_batch": 0}],
    ids=str,
)
def test_bad_argument(llama, argument):
    with pytest.raises(ValueError, match=next(iter(argument))):
        LLM(llama, **argument)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "is empty"),
        ([], "is empty"),
        ([1] * (CONTEXT + 1), f"has {CONTEXT + 1} tokens, but the model's context holds {CONTEXT}"),
        ([1, VOCABULARY], f"token id {VOCABULARY}, outside the vocabulary"),
        ([-1, 1], "token id -1, outside the vocabulary"),
        ([1, 2.5, 3], "integer token ids"),
        (None, "must be a string"),
        (b"hi", "must be a string"),
        ("\udc80", "not valid Unicode"),
        ([{"content": "hi"}], "role and content"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_prompt(llm, prompt, message, monkeypatch):
    before = tokens(llm, [[1]], 2)
    with monkeypatch.context() as patch:
        patch.delattr(Executor, "run")
        for call in (lambda: llm.generate([[1], prompt]), lambda: llm.stream(prompt), lambda: llm.logits(prompt)):
            with pytest.raises((ValueError, TypeError), match=message):
                call()
    assert tokens(llm, [[1]], 2) == before


BAD_OPTIONS = {
    "ignore_eos": ["false"],
    "max_new_tokens": [-1, 2.5, None, [1, 2]],
    "temperature": [-0.1, math.nan, math.inf, "1"],
    "top_k": [-2, 0.5],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, -1, math.inf],
    "seed": [0.5, [1, 2]],
    "stop": ["", [""], [3], 3],
    "skip_special_tokens": ["no"],
    "stop_token_ids": [[VOCABULARY], [-1], ["a"], 3],
    "temprature": [1],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD_OPTIONS for value in BAD_OPTIONS[name]])
def test_bad_option(llm, name, value, monkeypatch):
    monkeypatch.delattr(Executor, "run")
    with pytest.raises((ValueError, TypeError), match=name):
        llm.generate([[1]], **{name: value})


def test_a_lone_prompt_needs_its_list(llm):
    with pytest.raises(TypeError, match="list of prompts"):
        llm.generate([1, 2, 3])
    for mapping in ({"role": "user", "content": "Hi"}, {"input_ids": [[1, 2]]}):
        with pytest.raises(TypeError, match="list of prompts, got a mapping"):
            llm.generate(mapping)


def test_a_prompt_must_fit_the_kv_cache(llama):
    llm = LLM(llama, "cpu", kv_cache_tokens=32, **LIMITS)
    with pytest.raises(ValueError, match="33 tokens, but the KV cache holds 32"):
        llm.generate([[1] * 33])
    assert list(map(len, tokens(llm, [[1] * 30, [1] * 32], 10))) == [3, 1]


def test_an_unknown_option_lists_the_known_ones(llm, llama):
    with pytest.raises(TypeError, match=r"unknown option 'max_tokens'; the options are max_new_tokens, .*top_k"):
        llm.stream([1], max_tokens=3)
    with pytest.raises(TypeError, match=r"unknown option 'batch'; the options are max_batch, .*speculate"):
        LLM(llama, "cpu", batch=3)
