"""The user's code inside `llm.model` runs in every step, or is refused."""

import contextlib
import functools

import pytest
import torch
from tiny_models import KINDS, LIMITS, assert_greedy, count_calls, oracle, random_prompts, save, tokens

from torch_ferrum import LLM, nn, ops

(PROMPT,) = random_prompts(70)
PATH = "layers.1"


def hook(model, change):
    return model.get_submodule(PATH).register_forward_hook(lambda module, inputs, output: change(output))


def pre_hook(model, change):
    return model.layers[2].register_forward_pre_hook(lambda module, inputs: (change(inputs[0]), *inputs[1:]))


def global_hook(model, change):
    layer = model.get_submodule(PATH)
    return torch.nn.modules.module.register_module_forward_hook(lambda at, _, out: change(out) if at is layer else out)


@contextlib.contextmanager
def own_forward(model, change):
    layer = model.get_submodule(PATH)
    layer.forward = functools.wraps(forward := layer.forward)(lambda *inputs: change(forward(*inputs)))
    yield
    del layer.forward


@contextlib.contextmanager
def forward_of_the_class(model, change):
    layer, forward = model.get_submodule(PATH), type(model.layers[0]).forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(layer), "forward", lambda at, *x: (change if at is layer else torch.clone)(forward(at, *x)))
        yield


@contextlib.contextmanager
def own_module(model, change):
    layer = model.get_submodule(PATH)
    kind = type(layer)
    layer.__class__ = type("Steered", (kind,), {"forward": lambda *inputs: change(kind.forward(*inputs))})
    yield
    layer.__class__ = kind


@pytest.mark.parametrize("way", [hook, pre_hook, global_hook, own_forward, forward_of_the_class, own_module])
def test_code_with_a_state_steers_every_call(way, load, llama, monkeypatch):
    llm, model, strength = load(llama, speculate=way is hook), oracle(llama), [0.0]
    plain = tokens(llm, [PROMPT], 12)

    def steer(x):
        return x + strength[0] * torch.arange(64, device=x.device).sin()

    with way(llm.model, steer), hook(model.model, steer):
        for strength[0] in (3.0, -3.0):
            (steered,) = tokens(llm, [PROMPT], 12)
            assert_greedy(model, PROMPT, steered)
            assert [steered] != plain
    captures = count_calls(monkeypatch, ops, "capture")
    assert tokens(llm, [PROMPT], 12) == plain
    assert captures


def test_a_global_hook_needs_no_hold_on_the_model(llama):
    llm, rows = LLM(llama, "cpu", **LIMITS), []
    tokens(llm, [PROMPT], 5)

    def count(module, inputs, output):
        if isinstance(module, nn.Embedding):
            rows.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(count):
        tokens(llm, [PROMPT], 5)
    assert sum(rows) == len(PROMPT) + 4


def test_warming_up_captures_no_hook(llama):
    llm = LLM(llama, "cpu", max_batch=1, chunk_tokens=2)
    plain = tokens(llm, [[1, 2]], 9)
    with hook(llm.model, torch.neg):
        llm.warm_up()
    assert tokens(llm, [[1, 2]], 9) == plain


def test_a_hook_that_stores_on_its_module_does_not_restart_a_stream(llama):
    llm, rows = LLM(llama, "cpu", **LIMITS), []
    llm.model.layers[0].register_forward_hook(lambda at, _, out: rows.append(len(out)) or setattr(at, "kept", out))
    list(llm.stream(PROMPT, 20))
    assert sum(rows) == len(PROMPT) + 19


@pytest.mark.parametrize("family", KINDS)
def test_each_hook_runs_or_is_refused_and_what_it_keeps_stays(family, tmp_path):
    llm = LLM(save(tmp_path, family), "cpu", **LIMITS)
    plain, kept, called = tokens(llm, [[1, 2, 3]], 3), [], set()

    def keep(module, inputs, output):
        called.add(module)
        kept.extend((each, each.clone()) for each in (inputs[0], output) if torch.is_tensor(each))

    modules = {path: each for path, each in llm.model.named_modules() if not isinstance(each, torch.nn.ModuleList)}
    handles = {path: module.register_forward_hook(keep) for path, module in modules.items()}
    with contextlib.suppress(NotImplementedError):
        llm.logits([1])
    for path in [path for path, module in modules.items() if module not in called]:
        with pytest.raises(NotImplementedError, match=f"cannot run on {path}, which is computed inside a fused kernel"):
            tokens(llm, [[1]], 1)
        handles[path].remove()
    assert tokens(llm, [[1, 2, 3]], 3) == plain
    assert len(called) > len(modules) / 2
    assert all(torch.equal(*pair) for pair in kept)


def test_a_hook_can_replace_the_output_of_a_stacked_part():
    stack, x = nn.StackedLinear([nn.Linear(8, 3), nn.Linear(8, 5)]).requires_grad_(False), torch.randn(2, 8)
    plain = stack(x)
    stack.parts[1].register_forward_hook(lambda module, inputs, output: -output)
    assert torch.equal(stack(x), torch.cat([plain[:, :3], -plain[:, 3:]], 1))
