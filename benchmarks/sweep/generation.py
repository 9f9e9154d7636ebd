"""Small models of each family, and the race between two ways to generate with one."""

import functools
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.models import EAGER, Generate
from benchmarks.peers import transformers
from benchmarks.published import CONFIGS
from benchmarks.report import OURS
from benchmarks.shapes import SHAPES
from benchmarks.sweep.entry import Calls
from benchmarks.sweep.variants import Variant
from torch_ferrum.runner import LLM

LAYERS, VOCABULARY, CONTEXT = 4, 8192, 1024
_NARROW = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
_EXPERTS = {"moe_intermediate_size": 256, "num_experts_per_tok": 4}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2), "sliding_window": 128}
_GEMMA = _ALTERNATING | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "pad_token_id": 0}
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "mixture": ("qwen3-30b-a3b", _EXPERTS | {"num_experts": 16}),
    "hybrid": ("qwen3.5-0.8b", {}),
    "gemma4": ("gemma4-e2b", _GEMMA),
    "gpt-oss": ("gpt-oss-20b", _ALTERNATING | {"num_local_experts": 8, "quantization_config": None}),
    "latent": ("glm-4.7-flash", _EXPERTS | {"n_routed_experts": 16, "num_key_value_heads": 8}),
    "qwen4": ("qwen4-27b", {"linear_num_value_heads": 16, "indexer_budget": 256}),
    "olmo3": ("olmo3-7b", _ALTERNATING),
    "phi3": ("phi4-14b", {"original_max_position_embeddings": CONTEXT}),
}
"""A public model, and what makes it small beside its width and depth."""


def small_model(variant: Variant, family: str | None = None, **changes: Any) -> Any:
    """A few layers of a public model."""
    from transformers import AutoConfig, AutoModelForCausalLM

    name, own = FAMILIES[family] if family else ("qwen3-0.6b" if variant.device.type == "cuda" else "smollm2-135m", {})
    fields = CONFIGS.get(name) or SHAPES[name].config().to_diff_dict() | {"layer_types": None}
    fields = fields | {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT}
    fields |= {"tie_word_embeddings": False, "eos_token_id": None, "pad_token_id": None, "bos_token_id": None}
    config = AutoConfig.for_model(**fields | (_NARROW if family else {}) | own | changes)
    with variant.device:
        model = AutoModelForCausalLM.from_config(config, dtype=variant.dtype).eval()
    for path, weight in model.named_parameters():
        if family == "gemma4" and ".k_norm." in path:  # small, as when trained: its scores have no other scale
            weight.data.fill_(0.1)
    return model


def saved(model: Any, scratch: Path) -> str:
    """With a tokenizer whose words are the token ids."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, logging

    logging.disable_progress_bar()
    folder, words = tempfile.mkdtemp(dir=scratch), Tokenizer(models.WordLevel({str(i): i for i in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def loaded(model: Any, scratch: Path, **settings: Any) -> LLM:
    return LLM(saved(model, scratch), model.device, max_batch=8, reuse_prefixes=False, **settings)


def drawn_prompts(variant: Variant) -> tuple[list[list[int]], int]:
    """And the number of new tokens."""
    batch, new = variant.pick((1, 4), (2, 16), (8, 16))
    return torch.randint(VOCABULARY, (batch, variant.amount(4, 64, 64))).tolist(), new


def generating(variant: Variant, judge: Any, ours: Generate, peer: Generate) -> Calls:
    prompts, new = drawn_prompts(variant)
    calls: dict[str, Any] = {who: functools.partial(run, prompts, new) for who, run in ((OURS, ours), (EAGER, peer))}
    for call in calls.values():
        transformers.check_greedy(judge, prompts, call(), new)
    return calls
