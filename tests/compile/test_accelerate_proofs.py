"""`accelerate` on small modules: it replaces what is a match, and nothing else."""

import collections
import copy
import functools
import gc
import random
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from small_modules import (
    MATCHES,
    WIDTH,
    assert_alike,
    block,
    fused,
    gate_last,
    gated,
    launches,
    mlp,
    module_with,
    norm,
    outcome,
    plain,
    rms,
    swapped,
    tanh_gelu,
    twins,
    with_fallback,
)
from torch import nn
from torch.nn.utils import parametrizations

import torch_ferrum as ferrum

CALLS = []


def recording(s, x):
    s.last_input = x
    return plain(s, x)


LOOKALIKES = {
    "squeeze": lambda: mlp(lambda s, x: plain(s, x).squeeze(1), outputs=1),
    "buffers": lambda: mlp(
        lambda s, x: plain(s, (x - s.mean) / s.std), mean=nn.Buffer(torch.zeros(1)), std=nn.Buffer(torch.ones(1))
    ),
    "tensor_attribute": lambda: mlp(lambda s, x: plain(s, x) / s.temperature, temperature=torch.ones(())),
    "parameter": lambda: mlp(lambda s, x: plain(s, x) / s.temperature, temperature=nn.Parameter(torch.ones(1))),
    "nan_to_num": lambda: mlp(lambda s, x: plain(s, x.nan_to_num())),
    "distant_clamp": lambda: mlp(lambda s, x: plain(s, x).clamp(max=1e6)),
    "cancels": lambda: mlp(lambda s, x: plain(s, x * x / x)),
    "rounds": lambda: mlp(lambda s, x: plain(s, x.half().float())),
    "near_gelu": lambda: mlp(lambda s, x: s.b(tanh_gelu(s.a(x), 0.7979))),
    "gate_last": lambda: fused(gate_last),
    "by_rank": lambda: norm(lambda s, x: rms(s, x.mT).mT if x.dim() == 4 else rms(s, x)),
    "by_shape": lambda: norm(lambda s, x: rms(s, x) if x.shape[:-1] else x),
    "by_rows": lambda: norm(lambda s, x: x if x.shape[0] == 5 else rms(s, x)),
    "by_value": lambda: norm(lambda s, x: x if x.isnan().any() else rms(s, x)),
    "by_type": lambda: norm(lambda s, x: rms(s, x) * 2 if isinstance(x, torch.Tensor) else rms(s, x)),
    "by_class": lambda: norm(lambda s, x: rms(s, x) * 2 if x.__class__ == torch.Tensor else rms(s, x)),
    "by_attribute": lambda: norm(lambda s, x: rms(s, x) * 2 if hasattr(x, "real") else rms(s, x)),
    "by_identity": lambda: mlp(lambda s, x: plain(s, x) * 2 if s.act is F.relu else plain(s, x), act=F.relu),
    "by_grad_mode": lambda: norm(lambda s, x: rms(s, x) if torch.is_grad_enabled() else x),
    "by_chance": lambda: norm(lambda s, x: rms(s, x) if random.random() < 2 else x),
    "other_axis": lambda: norm(lambda s, x: s.weight * x * (x.pow(2).mean(0, keepdim=True) + s.eps).rsqrt()),
    "eps_outside": lambda: norm(lambda s, x: s.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-12)),
    "flattens": lambda: mlp(lambda s, x: plain(s, x.reshape(-1, WIDTH))),
    "writes_its_input": lambda: norm(lambda s, x: x.mul_((x.pow(2).mean(-1, True) + s.eps).rsqrt()) * s.weight),
    "writes_a_view": lambda: mlp(lambda s, x: s.b(((h := s.a(x)).contiguous().mul_(2), h.relu())[1])),
    "swaps_dimensions": lambda: mlp(swapped),
    "catches": lambda: mlp(with_fallback),
    "records": lambda: mlp(recording),
    "logs": lambda: mlp(lambda s, x: CALLS.append(1) or plain(s, x)),
    "always_drops": lambda: mlp(lambda s, x: F.dropout(plain(s, x), 1e-9)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "make"), [(kind, make) for kind, makers in MATCHES.items() for make in makers])
def test_a_match_runs_on_our_ops_however_it_is_written(kind, make, dtype, device):
    fast, found, slow = twins(lambda: make().to(device, dtype))
    assert found == kind
    assert_alike(fast, slow, dtype, device)
    names = launches(fast, torch.ones(1, 3, WIDTH, dtype=dtype, device=device))
    assert [name[:6] for name in names if "::" in name] == ["ferrum"] * (2 if kind == "MLP" else 1)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_keeps_its_own_code(name):
    CALLS.clear()
    fast, found, slow = twins(LOOKALIKES[name])
    assert found is None
    assert not CALLS and not hasattr(fast, "last_input")
    assert_alike(fast, slow)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_code_that_depends_on_the_dtype(dtype):
    fast, found, slow = twins(lambda: norm(lambda s, x: rms(s, x.float()) if x.dtype == dtype else rms(s, x)))
    assert found == "Norm"
    assert_alike(fast.to(dtype), slow.to(dtype), dtype)


def test_code_that_counts_dimensions():
    fast, found, slow = twins(lambda: mlp(lambda s, x: plain(s, x) if len([*x.shape]) == 3 else -x))
    assert found == "MLP"
    assert_alike(fast, slow)


def test_inputs_that_our_ops_do_not_take():
    fast, _, slow = twins(lambda: nn.Linear(WIDTH, 3).requires_grad_(False))
    x = torch.randn(2, WIDTH)
    for run in (
        lambda m: m(input=x),
        lambda m: m(x.to_sparse()),
        lambda m: m(torch.nested.nested_tensor([x, x[:1]])).unbind(),
        lambda m: torch.vmap(m)(x),
        lambda m: torch.func.jvp(m, (x,), (x,)),
        lambda m: torch.func.functional_call(m, {"weight": torch.ones(3, WIDTH)}, x),
        lambda m: torch.autocast("cpu")(m)(x),
        lambda m: torch.fx.symbolic_trace(m)(x),
        lambda m: torch.jit.trace(m, x)(x * 2),
        lambda m: m.to("meta")(x.to("meta")).shape,
    ):
        torch.testing.assert_close(run(fast), run(slow))


def test_an_ensemble_under_vmap():
    def run(module):
        weights = {name: torch.stack([each, -each]).detach() for name, each in module.named_parameters()}
        return torch.vmap(lambda each: torch.func.functional_call(module, each, torch.ones(3, WIDTH)))(weights)

    fast, _, slow = twins(gated)
    torch.testing.assert_close(run(fast), run(slow))
    assert launches(fast, torch.ones(WIDTH)) == ["ferrum::gemm"] * 2


def test_a_norm_whose_weight_broadcasts_over_the_input():
    fast, _, slow = twins(lambda: norm(rms))
    torch.testing.assert_close(*(outcome(module, torch.ones(3, 1)) for module in (fast, slow)))


def test_weights_tied_by_their_memory_stay_tied():
    model = nn.Sequential(gated(), gated())
    model[1].gate.weight.data = model[0].gate.weight.data
    ferrum.accelerate(model)
    assert model[1].gate.weight.data_ptr() == model[0].gate.weight.data_ptr()


def test_weights_in_shared_memory_stay_there():
    module = gated().share_memory()
    ferrum.accelerate(module)
    assert all(each.is_shared() for each in module.parameters())


def test_accelerating_in_inference_mode_leaves_the_weights_trainable():
    module = gated()
    with torch.inference_mode():
        assert ferrum.accelerate(module).replaced[""] == "MLP"
    module(torch.ones(WIDTH, requires_grad=True)).sum().backward()
    assert module.up.weight.grad.any()


def test_replaced_weights_and_children_are_freed_at_once():
    module = block()
    ferrum.accelerate(module)
    outcome(module, torch.ones(WIDTH))
    old = [weakref.ref(module.a.weight), weakref.ref(module.b.weight)]
    gc.disable()
    try:
        module.a.weight, module.b = nn.Parameter(torch.ones(16, WIDTH)), nn.Linear(16, WIDTH)
        outcome(module, torch.ones(WIDTH))
        assert [each() for each in old] == [None, None]
    finally:
        gc.enable()


def test_a_patch_does_not_pass_for_the_function_that_it_wraps(monkeypatch):
    monkeypatch.setattr(F, "relu", functools.wraps(F.relu)(lambda x: x.tanh()))
    fast, found, slow = twins(lambda: mlp(plain))
    assert found is None
    assert_alike(fast, slow)


def test_a_class_derived_from_a_replaced_one_keeps_its_forward():
    fast, _, slow = twins(block)
    for module in (fast, slow):
        module.a.__class__ = type("Negated", (base := type(module.a),), {})
        type(module.a).forward = lambda s, x, base=base: -base.forward(s, x)
    assert_alike(fast, slow)
    assert_alike(copy.deepcopy(fast), slow)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.jit.script(nn.Linear(WIDTH, 3)),
        lambda: torch.fx.symbolic_trace(mlp(plain)),
        lambda: nn.LazyLinear(3),
        lambda: nn.DataParallel(gated().to(torch.accelerator.current_accelerator(True) or "cpu")),
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16).eval(),
        lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, 3)).eval(),
    ],
)
def test_torchs_unusual_modules(make):
    fast, _, slow = twins(make)
    x = torch.randn(2, WIDTH)
    torch.testing.assert_close(outcome(fast, x), outcome(slow, x))


STEPS = [
    *("{}", "{}.float()", "{}.contiguous()", "(1 * {})", "({} / 1)", "{}.mul_(1)", "({} ** 1)", "F.dropout({}, 0)"),
    *("({} + 1)", "({} * 2)", "(1 - {})", "(1 / {})", "{}.square()", "{}.sqrt()", "{}.relu()", "{}.relu_()"),
    *("{}.sigmoid()", "F.silu({})", "{}.mean(-1, True)", "{}.sum(-1, True)", "{}.view(-1, 8)", "({} * x)", "({} - x)"),
    *("({} + s.shift)", "({} * s.weight)", "s.a({})", "({} @ s.a.weight)", "{}.chunk(2, -1)[0]"),
]
FORMULAS = [
    "<<<x> * <<<<x>.pow(2)>.mean(-1, True)> + 0.1>.rsqrt()> * <s.weight>>",
    "<<F.layer_norm(<x>, (8,)) * <s.weight>> + <s.shift>>",
    "<s.b(<F.gelu(<s.a(<x>)>)>)>",
    "<s.b(<<<s.a(<x>)>.sigmoid()> * <s.c(<x>)>>)>",
]


def test_random_variations_are_right_whether_or_not_they_match():
    def vary(found):
        return (draw.choice(STEPS) if draw.random() < 0.15 else "{}").format(f"({found[1]})")

    def make():
        vectors = {name: nn.Parameter(torch.randn(WIDTH)) for name in ("weight", "shift")}
        parts = {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in "abc"}
        return module_with(eval(f"lambda s, x: {source}"), **vectors, **parts)

    draw, kinds = random.Random(0), collections.Counter()
    for source in FORMULAS * 25:
        while "<" in source:
            source = re.sub("<([^<>]*)>", vary, source)
        fast, found, slow = twins(make)
        kinds[found] += 1
        if found:
            assert_alike(fast, slow)
    assert min(kinds[kind] for kind in ("Norm", "MLP", None)) > 10
