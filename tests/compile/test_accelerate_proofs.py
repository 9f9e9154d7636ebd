"""`accelerate` on small modules: it replaces what is a match, nothing else, and only while it stays one."""

import collections
import copy
import functools
import gc
import math
import random
import re
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import torch_ferrum as ferrum

WIDTH = 8
SETTINGS = types.SimpleNamespace(scale=1.0)
CALLS = []


def module_with(forward, **members):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, value in members.items():
        setattr(module, name, value)
    return module.eval()


def mlp(forward, outputs=WIDTH, **members):
    return module_with(forward, a=nn.Linear(WIDTH, 16), b=nn.Linear(16, outputs), **members)


def gated(forward=lambda s, x: s.down(s.act(s.gate(x)) * s.up(x))):
    gate, up = (nn.Linear(WIDTH, 16, bias=False) for _ in range(2))
    return module_with(forward, gate=gate, up=up, down=nn.Linear(16, WIDTH), act=nn.SiLU())


def fused(forward):
    return module_with(forward, a=nn.Linear(WIDTH, 32), b=nn.Linear(16, WIDTH))


def norm(forward, **members):
    return module_with(forward, weight=nn.Parameter(torch.randn(WIDTH)), eps=0.1, **members)


def plain(s, x):
    return s.b(F.relu(s.a(x)))


def rms(s, x):
    return s.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + s.eps)


def by_hand(s, x):
    wide = x.float()
    centered = wide - wide.mean(-1, keepdim=True)
    centered /= (wide.var(-1, unbiased=False, keepdim=True) + s.eps).sqrt()
    return (s.bias + centered * s.weight).type_as(x)


def gate_last(s, x):
    up, gate = s.a(x).chunk(2, -1)
    return s.b(F.silu(gate) * up)


def in_pairs(s, x):
    batch, tokens, _ = x.shape
    both = s.a(x).view(batch, tokens, 2, -1)
    return s.b(F.silu(both[..., 0, :]) * both[..., 1, :])


def swapped(s, x):
    batch, tokens, _ = x.shape
    return plain(s, x).view(tokens, batch, -1)


def with_fallback(s, x):
    try:
        x = x.clamp(-1, 1)
    except Exception:
        x = x * 1
    return plain(s, x)


def recording(s, x):
    s.last_input = x
    return plain(s, x)


def tanh_gelu(x, slope):
    return 0.5 * x * (1 + torch.tanh(slope * (x + 0.044715 * x**3)))


class Inherited(nn.LayerNorm):
    channels_first = False

    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1) if self.channels_first else super().forward(x)


MATCHES = {
    "Projection": [lambda: module_with(lambda s, x: x @ s.w.T, w=nn.Parameter(torch.randn(4, WIDTH)))],
    "Norm": [
        lambda: norm(rms),
        lambda: norm(lambda s, x: x / (x.square().sum(-1, keepdim=True) / x.shape[-1] + 1e-5).sqrt() * s.weight),
        lambda: norm(by_hand, bias=nn.Parameter(torch.randn(WIDTH))),
        lambda: nn.RMSNorm(WIDTH, 0.1),
        lambda: Inherited(WIDTH),
    ],
    "MLP": [
        gated,
        lambda: gated(lambda s, x: s.down(s.up(x) * s.gate(x))),
        lambda: fused(in_pairs),
        lambda: gated(lambda s, x: s.down(s.up(x) * s.gate(x) * s.gate(x).sigmoid())),
        lambda: fused(lambda s, x: s.b(F.gelu((h := s.a(x))[..., :16]) * h[..., 16:])),
        lambda: fused(lambda s, x: s.b((h := s.a(x).split(16, -1))[1] * h[0].relu())),
        lambda: mlp(lambda s, x: s.b(tanh_gelu(s.a(x), math.sqrt(2 / math.pi)))),
        lambda: nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(16, 3)).eval(),
    ],
}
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


def outcome(module, x):
    torch.manual_seed(1)
    try:
        with torch.no_grad():
            return module(x.clone())
    except (RuntimeError, AttributeError, TypeError, ValueError, IndexError) as error:
        return torch.tensor(hash(type(error)))


def assert_alike(fast, slow, dtype=torch.float32, device="cpu"):
    for shape in [(5,), (), (2, 1), (2, WIDTH, WIDTH), (0,)]:
        x = torch.randn(*shape, WIDTH, dtype=dtype, device=device)
        tolerance = 1e-5 if dtype.itemsize > 2 else 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(outcome(fast, x), outcome(slow, x), rtol=tolerance, atol=tolerance, equal_nan=True)


def twins(make):
    """An accelerated module, its kind, and the same module untouched."""
    fast, slow = (torch.manual_seed(0) and make() for _ in range(2))
    return fast, ferrum.accelerate(fast, always=True).replaced.get(""), slow


def launches(module, x):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(x)
    return [each.name for each in profile.events() if each.cpu_parent is None and "as_strided" not in each.name]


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


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def block():
    def forward(s, x):
        return s.drop(s.b(s.act(s.a(x)))) / s.temperature * getattr(s, "gain", 1) * s.config.scale

    return mlp(forward, act=nn.GELU(), drop=nn.Dropout(), temperature=1.0, config=copy.copy(SETTINGS))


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
