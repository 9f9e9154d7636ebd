"""Code that Inductor's patterns would take for another attention than it is."""

import math

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func

from torch_ferrum.compile import attention, backend

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def attend(q, turned, v, change=lambda scores: scores, axis=-1):
    return change(q @ turned / 2.7).softmax(axis) @ v


def by_head(q, k, v, order=(0, 2, 1, 3), **options):
    return attend(q.permute(order), k.permute(order).mT, v.permute(order), **options)


def one_permutation(q, k, v):
    return ((q.transpose(1, 2) @ k.permute(0, 2, 3, 1)) * 0.37).softmax(-1) @ v.transpose(1, 2)


def filled(marks, fill):
    def function(q, k, v):
        hidden = ((torch.arange(16, device=q.device).view(2, 8) % 3) == marks).view(2, 1, 1, 8)
        return by_head(q, k, v, change=lambda scores: scores.masked_fill(hidden.expand_as(scores), fill))

    return function


PLAIN = {
    "heads first": lambda q, k, v: attend(q, k.mT, v),
    "tokens first": by_head,
    "biased": lambda q, k, v: by_head(q, k, v, change=lambda scores: scores + q[0, 0].detach()),
}
LOOKALIKES = {
    "one permutation of the keys": one_permutation,
    "batch last": lambda q, k, v: by_head(q, k, v, (1, 2, 0, 3)),
    "values turned": lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2).mT, v.transpose(1, 3)),
    "keys not turned": lambda q, k, v: attend(q, k.transpose(1, 2), v),
    "softmax over queries": lambda q, k, v: attend(q, k.mT, v, axis=-2),
    "softmax over heads": lambda q, k, v: by_head(q, k, v, axis=1),
    "scaled bias": lambda q, k, v: by_head(q, k, v, change=lambda scores: scores.add(q[0, 0].detach(), alpha=3)),
    "ones are hidden": filled(1, -math.inf),
    "a finite fill": filled(0, -1.0),
}


def compiled(function, codes):
    """Runs the graphs as Inductor's patterns leave them, without generated code."""

    def interpret(module, example_inputs, **settings):
        codes.append(module.code)
        return make_boxed_func(module)

    return torch.compile(function, backend=lambda *given: backend(*given, inner_compile=interpret), fullgraph=True)


def outcome(function, training, shape=(2, 8, 8, 8)):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=training) for _ in "qkv"]
    with torch._functorch.config.patch(enable_autograd_cache=False):
        result = function(*leaves)
        return result, training and torch.autograd.grad(result.square().sum(), leaves)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", PLAIN | LOOKALIKES)
def test_inductor_fuses_only_the_attention_that_it_knows(name, training, monkeypatch):
    monkeypatch.setattr(attention, "can_take", lambda *nodes: False)
    function, codes = (PLAIN | LOOKALIKES)[name], []
    torch.testing.assert_close(
        outcome(compiled(function, codes), training), outcome(function, training), rtol=1e-4, atol=1e-4
    )
    assert name not in PLAIN or "scaled_dot_product" in codes[0]


@pytest.mark.parametrize("shape", [(2, 8, 8, 16), (2, 12, 4, 16)])
def test_keys_in_one_permutation_are_ours(shape):
    codes = []
    torch.testing.assert_close(
        outcome(compiled(one_permutation, codes), False, shape)[0], outcome(one_permutation, False, shape)[0]
    )
    assert "ferrum.flash_attention" in codes[0]
