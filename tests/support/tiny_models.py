"""Tiny random checkpoints saved by transformers, which is also the oracle. One set of sizes keeps compiles few."""

import importlib
import json
import pkgutil

import tiny_families
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY, CONTEXT = 320, 640
LIMITS = {"max_batch": 8, "chunk_tokens": 32}
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "llama": {},
    "llama-biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 24},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "gemma3_text": {
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "pad_token_id": None,
        "tie_word_embeddings": False,  # with a tied head, a random model only repeats its last token
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [1]},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "shared_expert_intermediate_size": 96},
}
KINDS = ["llama-biased", "gemma3_text", "qwen3_moe", "qwen3_5_moe_text"]
"""Enough families to have every kind of layer, for the tests that cost much."""
for _, name, _ in pkgutil.iter_modules(tiny_families.__path__):
    more = importlib.import_module(f"tiny_families.{name}")
    FAMILIES |= {key: own for key, own in more.FAMILIES.items() if key.partition("-")[0] in transformers.CONFIG_MAPPING}
    KINDS += [family for family in getattr(more, "KINDS", ()) if family in FAMILIES]


def config_of(family="llama", **changes):
    return transformers.AutoConfig.for_model(family.partition("-")[0], **SIZES | FAMILIES[family] | changes)


def every_expert(family):
    """Rounding can swap a token's last expert for the next, which would swamp any other error. Not if all are used."""
    own = FAMILIES[family]
    count = own.get("num_experts") or own.get("num_local_experts") or own.get("n_routed_experts")
    every_key = {"indexer_budget": CONTEXT} if "indexer_budget" in own else {}  # likewise
    return every_key | ({"top_k_experts" if "top_k_experts" in own else "num_experts_per_tok": count} if count else {})


def save(folder, family="llama", shard_size="1GB", **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(family, **changes))
    for weight in model.state_dict().values():
        if weight.dim() == 1 and weight.is_floating_point():  # biases of 0 and norms of 1 would hide a mix-up
            weight.data += 0.2 * torch.randn_like(weight)
    for name, weight in model.named_parameters():
        if name.endswith("q_norm.weight") and family.startswith("gemma4"):  # nothing else scales its scores down
            weight.data /= 4
        if name.endswith("_proj_bias"):  # of a stack of experts
            weight.data += 0.2 * torch.randn_like(weight)
        if name.endswith("A_log"):  # at first, a state would be forgotten within a token
            weight.data -= 5
        if name.endswith("ple.conv1d.weight"):  # it starts as zeros
            weight.data.normal_(std=0.3)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return folder


def add_predictor(folder):
    """Gives a Qwen3.5 checkpoint the `mtp` weights that transformers does not know. Its layer 1 must have attention."""
    torch.manual_seed(1)
    like = {name.replace("model.layers.1.", "mtp.layers.0."): each for name, each in _weights(folder).items()}
    shapes = {name: weight.shape for name, weight in like.items() if name.startswith("mtp.")}
    width = len(like["model.norm.weight"])
    shapes |= {f"mtp.{name}.weight": (width,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = (width, 2 * width)
    edit_weights(folder, {name: 0.15 * torch.randn(shape) for name, shape in shapes.items()})
    edit_config(folder, mtp_num_hidden_layers=1)
    return folder


def _weights(folder):
    return load_file(folder / "model.safetensors")


def edit_config(folder, drop=(), **changes):
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in fields.items() if k not in drop} | changes))


def edit_weights(folder, changes):
    """None removes a weight."""
    weights = {name: weight.clone() for name, weight in _weights(folder).items()} | changes
    save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors", {"format": "pt"})


def random_prompts(*lengths, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths]


def tokens(llm, prompts, *args, **options):
    return [result.token_ids for result in llm.generate(prompts, *args, **options)]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


def oracle(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def oracle_logits(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().cpu()


def assert_greedy(model, prompt, new_tokens):
    """Greedy decoding gives these tokens exactly if each is the best after those before it."""
    assert new_tokens == oracle_logits(model, prompt + new_tokens[:-1])[len(prompt) - 1 :].argmax(-1).tolist()


def assert_same_logits(llm, model, ids):
    torch.testing.assert_close(llm.logits(ids).cpu(), oracle_logits(model, ids), atol=5e-4, rtol=1e-4)


def assert_as_close_as_transformers(llm, folder, ids):
    exact = oracle_logits(oracle(folder), ids)
    theirs = oracle_logits(oracle(folder, llm.dtype).to(llm.device), ids)
    assert (llm.logits(ids).float().cpu() - exact).norm() <= (theirs - exact).norm()


def save_byte_tokenizer(folder):
    """One token per byte, so that most characters span several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet + pairs)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<bot>' if add_generation_prompt }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained(folder)


def assert_no_page_taken(llm):
    scheduler = llm._engine.scheduler
    assert all(pool.available == pool.limit for pool in scheduler.blocks.pools)
    assert not scheduler.running
    assert not scheduler.waiting
