"""A module that `accelerate` replaced runs our ops only while it stays a match."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from small_modules import (
    MATCHES,
    SETTINGS,
    WIDTH,
    Doubled,
    Inherited,
    assert_alike,
    block,
    gated,
    launches,
    mlp,
    norm,
    plain,
    rms,
    twins,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torch_ferrum as ferrum


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def set_path(path, value):
    owner, _, name = path.rpartition(".")
    return lambda module: setattr(module.get_submodule(owner), name, copy.deepcopy(value))


def fresh_hooks(module):
    module.a._forward_hooks = type(module.a._forward_hooks)()
    module.a.register_forward_hook(lambda module, inputs, output: -output)


def stored_as_tensor(module):
    weight = module.a.weight.detach() * 2
    del module.a.weight
    module.a.weight = weight


CHANGES = {
    "temperature": set_path("temperature", 2.0),
    "new_attribute": set_path("gain", 2.0),
    "new_buffer": lambda m: m.register_buffer("gain", torch.tensor(2.0)),
    "new_class_attribute": lambda m: setattr(type(m), "gain", 2.0),
    "config": lambda m: setattr(m.config, "scale", 2.0),
    "approximation": set_path("act.approximate", "no such"),
    "activation": set_path("act", nn.Tanh()),
    "training": nn.Module.train,
    "one_child_training": lambda m: m.drop.train(),
    "no_bias": set_path("a.bias", None),
    "broadcast_bias": set_path("a.bias", nn.Parameter(torch.ones(1))),
    "new_weight": set_path("b.weight", nn.Parameter(torch.ones(WIDTH, 16))),
    "vector_weight": lambda m: (set_path("b.weight", nn.Parameter(torch.ones(16)))(m), setattr(m.b, "bias", None)),
    "sparse_weight": lambda m: setattr(m.a, "weight", nn.Parameter(m.a.weight.to_sparse())),
    "stored_as_tensor": stored_as_tensor,
    "assigned_state": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
    "deleted_child": lambda m: delattr(m, "act"),
    "hook": lambda m: m.act.register_forward_hook(lambda module, inputs, output: -output),
    "pre_hook": lambda m: m.b.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "own_hook": lambda m: m.register_forward_hook(lambda module, inputs, output: -output),
    "fresh_hooks": fresh_hooks,
    "wrapped_forward": lambda m: setattr(m.a, "forward", lambda x, inner=m.a.forward: -inner(x)),
    "child_class": set_path("a.__class__", DoubledLinear),
    "parametrized": lambda m: parametrize.register_parametrization(m.a, "weight", Doubled()),
    "weight_norm": lambda m: parametrizations.weight_norm(m.b).parametrizations.weight.original0.data.mul_(2),
    "pruned": lambda m: prune.l1_unstructured(m.a, "weight", 0.5),
    "one_part_cast": lambda m: m.b.double(),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("duplicate", [None, copy.copy, copy.deepcopy])
def test_a_later_change_takes_effect(name, duplicate):
    fast, found, slow = twins(block)
    assert found == "MLP"
    assert_alike(fast, slow)
    if duplicate:
        fast, slow = duplicate(fast), duplicate(slow)
    for module in (fast, slow):
        CHANGES[name](module)
    assert_alike(fast, slow)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (nn.GELU, "forward", Doubled.forward),
        (nn.Linear, "forward", lambda s, x: -F.linear(x, s.weight)),
        (F, "gelu", lambda x, approximate: x.tanh()),
        (nn.GELU.forward, "__code__", Doubled.forward.__code__),
    ],
)
def test_patched_code_takes_effect(owner, name, value, monkeypatch):
    fast, _, slow = twins(block)
    assert_alike(fast, slow)
    monkeypatch.setattr(owner, name, value)
    assert_alike(fast, slow)


def test_globals_closures_and_global_hooks_take_effect(monkeypatch):
    factor = 1
    fast, found, slow = twins(lambda: mlp(lambda s, x: plain(s, x) * SETTINGS.scale * factor))
    assert found == "MLP"
    assert_alike(fast, slow)
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output + 1):
        assert_alike(fast, slow)
    with monkeypatch.context() as patches:
        patches.setitem(globals(), "SETTINGS", types.SimpleNamespace(scale=2))
        assert_alike(fast, slow)
    assert_alike(fast, slow)
    factor = 3
    assert_alike(fast, slow)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: norm(rms), set_path("eps", 5.0)),
        (lambda: norm(rms), set_path("weight", nn.Parameter(torch.ones(1, 1, WIDTH)))),
        (lambda: Inherited(WIDTH), set_path("channels_first", True)),
        (lambda: nn.Linear(WIDTH, 3, bias=False), set_path("bias", nn.Parameter(torch.ones(3)))),
        (MATCHES["MLP"][-1], lambda m: m.append(nn.Tanh())),
        (MATCHES["MLP"][-1], lambda m: m.insert(1, nn.Tanh())),
        (gated, lambda m: m.gate.weight.data.mul_(2)),
        (gated, lambda m: m.state_dict()["up.weight"].mul_(2)),
        (gated, lambda m: setattr(m.up.weight, "data", m.up.weight.data[:1])),
        (gated, lambda m: setattr(m.up.weight, "data", m.up.weight.data.view(WIDTH, 16).T)),
        (gated, nn.Module.share_memory),
        (gated, lambda m: setattr(m.up, "weight", nn.Parameter(m.up.weight.to_sparse()))),
    ],
)
def test_changes_to_other_kinds_take_effect(make, change):
    fast, found, slow = twins(make)
    assert found
    assert_alike(fast, slow)
    change(fast), change(slow)
    assert_alike(fast, slow)


def test_the_kernel_returns_when_a_change_is_undone():
    module, x = block().train(), torch.ones(3, WIDTH)
    ferrum.accelerate(module)
    assert "aten::dropout" in launches(module, x)
    with module.eval().a.register_forward_hook(lambda *_: None):
        assert "aten::gelu" in launches(module, x)
    assert launches(module, x) == ["ferrum::gemm"] * 2
