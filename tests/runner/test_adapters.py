"""LoRA adapters. The oracle is the PEFT library, which also writes them."""

import json
import shutil

import pytest
import torch
import transformers
from gguf_files import write
from quantized_models import held_weights
from safetensors.torch import load_file, save_file
from tiny_models import LIMITS, assert_same_logits, edit_config, edit_weights, oracle, random_prompts, save

from torch_ferrum import LLM

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.filterwarnings("error:the config has no")]

(PROMPT,) = random_prompts(20)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def train(model, folder, **settings):
    """Saves an adapter with random weights, and returns the model that runs it unmerged."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)


def edit_adapter(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


CASES = {
    "plain": ("llama", {}),
    "rslora and patterns": (
        "llama",
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20}},
    ),
    "dora": ("llama-biased", {"use_dora": True}),
    "trained biases": ("llama-biased", {"bias": "all", "target_modules": ["q_proj"]}),
    "lora_bias": ("llama-biased", {"lora_bias": True}),
    "tied embedding": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "tied head": ("qwen3", {"target_modules": ["lm_head"]}),
    "kept tied": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved embedding": ("qwen3", {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved head": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "saved and kept tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "gemma": ("gemma3_text", {"target_modules": ["embed_tokens", *ATTENTION], "modules_to_save": ["norm"]}),
    "gated attention and DeltaNet": ("qwen3_5_text", {}),
    "beside experts": ("mixtral", {"target_modules": ATTENTION}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_merged_adapter_gives_the_logits_of_peft(case, tmp_path, adapter):
    family, settings = CASES[case]
    model = train(oracle(base := save(tmp_path / "base", family)), adapter, **settings)
    assert_same_logits(LLM(base, "cpu", adapter=adapter, **LIMITS), model, PROMPT)


def test_an_adapter_finds_its_base(llama, adapter, hub, device):
    model = train(oracle(llama), adapter)
    shutil.copy(llama / "config.json", adapter)
    assert_same_logits(llm := LLM(adapter, device, **LIMITS), model, PROMPT)
    assert llm.encode("hi") == transformers.AutoTokenizer.from_pretrained(llama).encode("hi")
    edit_adapter(adapter, base_model_name_or_path="owner/base", revision="v1")
    hub.publish("owner/lora", adapter)
    with pytest.raises(FileNotFoundError, match="base model of the adapter owner/lora is missing: owner/base"):
        LLM("owner/lora", device)
    hub.publish("owner/base", llama, "v1")
    assert_same_logits(LLM("owner/lora", device, **LIMITS), model, PROMPT)


def test_an_adapter_on_a_gguf_file_of_floats(llama, adapter, tmp_path):
    write(llama, file := tmp_path / "model.gguf")
    model = train(oracle(llama), adapter)
    assert_same_logits(LLM(file, "cpu", adapter=adapter, **LIMITS), model, PROMPT)


def test_an_adapter_in_the_folder_of_its_model_applies_once(folder, adapter):
    train(oracle(folder), folder)
    for options in ({}, {"adapter": folder}):
        assert_same_logits(LLM(folder, "cpu", **options, **LIMITS), oracle(folder), PROMPT)
    with pytest.raises(ValueError, match="has an adapter of its own"):
        LLM(folder, "cpu", adapter=shutil.copytree(folder, adapter))


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_come_with_the_tokenizer_of_the_adapter(tied, llama, tmp_path, adapter):
    model = oracle(save(tmp_path / "base", tie_word_embeddings=tied))
    model.resize_token_embeddings(321, mean_resizing=False)
    model = train(model, adapter)
    transformers.AutoTokenizer.from_pretrained(llama, eos_token="<done>").save_pretrained(adapter)
    llm = LLM(adapter, "cpu", **LIMITS)
    assert llm.encode("<done>") == [*llm._eos_tokens] == [320]
    assert_same_logits(llm, model, [*PROMPT, 320])


def test_the_merge_comes_before_quantizing(llama, adapter, tmp_path):
    train(oracle(llama), adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    ours = held_weights(LLM(adapter, "cpu", quantize="int8", **LIMITS))
    theirs = held_weights(LLM(tmp_path / "merged", "cpu", quantize="int8", **LIMITS))
    # The last bit of a sum can tip a code over.
    assert all((ours[name] == weight).float().mean() > 0.99 for name, weight in theirs.items())


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "also changes the base model"),
        ({"alora_invocation_tokens": [1]}, {}, "sets alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, {}, "sets layer_replication"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "sets target_parameters"),
        ({"use_something_new": True}, {}, "sets use_something_new"),
        ({"base_model_name_or_path": None}, {}, "names no base model"),
        ({}, {"score.weight": [2, 64]}, "no place for its tensor score.weight"),
        ({}, {"model.layers.3.mlp.up_proj.lora_A.weight": [4, 64]}, "layers.3.* the model does not have"),
        ({}, {"lm_head.lora_A.weight": [4, 64]}, "for lm_head it holds lora_A"),
        ({}, {"model.layers.0.mlp.up_proj.lora_B.weight": [95, 4]}, r"lora_B must have shape \[96, 4\]"),
        ({}, {"model.layers.0.mlp.up_proj.lora_B.bias": [96]}, "up_proj.bias, which the model does not have"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_merged_is_refused(settings, tensors, message, llama, adapter):
    train(oracle(llama), adapter)
    edit_adapter(adapter, **settings)
    file = adapter / "adapter_model.safetensors"
    stored = {name: each.clone() for name, each in load_file(file).items()}
    save_file(stored | {f"base_model.model.{name}": torch.zeros(shape) for name, shape in tensors.items()}, file)
    with pytest.raises(ValueError, match=message):
        LLM(adapter, "cpu")


def test_a_quantized_base_and_a_pickled_adapter_are_refused(folder, adapter):
    train(oracle(folder), adapter)
    name = "model.layers.0.mlp.up_proj.weight"
    edit_weights(folder, {name: torch.zeros(96, 64).to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(())})
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match=f"{name} is quantized"):
        LLM(adapter, "cpu")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match="only from safetensors"):
        LLM(adapter, "cpu")
