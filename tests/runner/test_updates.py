"""`update_weights`. The oracle is the transformers model whose weights it is given."""

import math
import re
from pathlib import Path

import pytest
import torch
from quantized_models import held_weights
from safetensors.torch import load_file
from test_quantized_checkpoints import convert
from tiny_models import (
    FAMILIES,
    LIMITS,
    assert_greedy,
    assert_same_logits,
    config_of,
    edit_weights,
    oracle,
    random_prompts,
    save,
    tokens,
)

from torch_ferrum import LLM
from torch_ferrum.runner.loader import weights

(PROMPT,) = random_prompts(40)
EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


def trained(folder):
    torch.manual_seed(1)
    model = oracle(folder)
    for weight in model.parameters():
        weight += 0.05 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_takes_the_parameters_of_transformers(family, tmp_path):
    llm = LLM(save(tmp_path, family), "cpu", **LIMITS)
    llm.update_weights((model := trained(tmp_path)).named_parameters())
    assert_same_logits(llm, model, PROMPT)
    llm.update_weights(load_file(tmp_path / "model.safetensors"))
    assert_same_logits(llm, oracle(tmp_path), PROMPT)


def test_nothing_cached_or_captured_keeps_the_old_weights(llama, load):
    llm, model = load(llama), trained(llama)
    before = tokens(llm, [PROMPT], 9)
    llm.update_weights(model.state_dict())
    (after,) = tokens(llm, [PROMPT], 9)
    assert [after] != before
    assert_greedy(model, PROMPT, after)


def test_a_running_stream_goes_on_with_the_new_weights(llama, load):
    llm, model = load(llama), trained(llama)
    stream = llm.stream(PROMPT, 40)
    next(stream)
    llm.update_weights(model.state_dict())
    seen = len(stream.token_ids) + 8  # two steps of four tokens may be queued already
    list(stream)
    assert_greedy(model, PROMPT + stream.token_ids[:seen], stream.token_ids[seen:])


def test_some_weights_in_other_layouts_for_a_model_from_a_config(llama):
    llm, model = LLM.from_config(config_of(), "cpu", **LIMITS), oracle(llama)
    for name, weight in model.named_parameters():
        llm.update_weights([(name, torch.stack([weight, weight], -1).double()[..., 0].requires_grad_())])
    assert_same_logits(llm, model, PROMPT)


@pytest.mark.parametrize("has_copy", [False, True])
def test_a_tied_head_follows_the_embedding(has_copy, tmp_path):
    table = load_file(save(tmp_path, "qwen3") / "model.safetensors")[EMBEDDING].clone()
    model = trained(tmp_path)
    edit_weights(tmp_path, {HEAD: table if has_copy else None})
    for named in (model.named_parameters(), iter(model.state_dict().items())):
        (llm := LLM(tmp_path, "cpu", **LIMITS)).update_weights(named)
        assert_same_logits(llm, model, PROMPT)
    if not has_copy:
        with pytest.raises(ValueError, match="so they must be equal"):
            llm.update_weights({EMBEDDING: table, HEAD: -table})


@pytest.mark.parametrize(("family", "scheme"), [("qwen3", "int4"), ("qwen3_5_moe_text", "fp8")])
def test_a_quantized_model_rounds_them_as_it_would_a_checkpoint(family, scheme, tmp_path):
    llm = LLM(save(tmp_path / "old", family), "cpu", quantize=scheme, **LIMITS)
    llm.update_weights((model := trained(tmp_path / "old")).named_parameters())
    model.save_pretrained(tmp_path / "new")
    fresh = LLM(tmp_path / "new", "cpu", quantize=scheme, **LIMITS)
    torch.testing.assert_close(held_weights(llm), held_weights(fresh), rtol=0, atol=0)
    assert torch.equal(llm.logits(PROMPT), fresh.logits(PROMPT))


def test_the_packed_weights_of_a_checkpoint_are_refused(folder):
    convert(folder, "awq")
    with pytest.raises(ValueError, match="is quantized in the checkpoint"):
        LLM(folder, "cpu", **LIMITS).update_weights({UP: torch.zeros(96, 64)})


FIRST = ("model.norm.weight", torch.zeros(64))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (("module." + UP, torch.zeros(96, 64)), "has no weight module.model"),
        ((UP, torch.zeros(64, 96)), r"must have shape \[96, 64\], got \[64, 96\]"),
        ((UP, torch.zeros(0, 64)), "must have shape"),
        ((UP, torch.zeros(96, 64).index_fill(0, torch.tensor(7), math.nan)), "must be finite"),
        ((UP, torch.full((96, 64), -1e5)), "must be finite in torch.float16"),
        ((UP, torch.zeros(96, 64, dtype=torch.int8)), "must hold floats"),
        ((UP, torch.zeros(96, 64, device="meta")), "have values"),
        ((UP, torch.zeros(96, 64).numpy()), "must be a plain tensor"),
        (("model.layers.0.mlp.experts.down_proj", torch.zeros(2, 64, 96)), "must stack"),
        (torch.zeros(96, 64), "takes pairs"),
        (FIRST, "given twice"),
        (("model.layers.0.input_layernorm.weight", FIRST[1]), "cannot reuse a buffer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_weight_leaves_all_as_they_were(bad, message, llama):
    llm = LLM(llama, "cpu", "float16", **LIMITS)
    before = llm.logits(PROMPT)
    with pytest.raises((ValueError, TypeError), match=message):
        llm.update_weights(iter([FIRST, bad]))
    assert torch.equal(llm.logits(PROMPT), before)


def test_ctrl_c_leaves_no_mix_of_old_and_new(llama, monkeypatch):
    llm, model, fill, calls = LLM(llama, "cpu", **LIMITS), trained(llama), weights.fill, iter(range(100))

    def interrupted(*args):
        if next(calls) == 5:
            raise KeyboardInterrupt
        fill(*args)

    tokens(llm, [PROMPT], 2)
    monkeypatch.setattr(weights, "fill", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(model.state_dict())
    assert_greedy(model, PROMPT, tokens(llm, [PROMPT], 5)[0])


def test_the_policy_gradient_of_the_manual_learns(llama, capsys):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    for old, new in {
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(llama),
        "range(3)": "range(60)",
        "1e-5": "3e-3",
    }.items():
        code = code.replace(old, new)
    torch.manual_seed(0)
    exec(code, names := {})
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert sum(rewards[-10:]) > 3 * sum(rewards[:10])
    assert_same_logits(names["llm"], names["policy"].requires_grad_(False), PROMPT)
