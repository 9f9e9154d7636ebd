"""Small modules that `accelerate` should match, and their comparison with an untouched twin."""

import copy
import math
import types

import torch
import torch.nn.functional as F
from torch import nn

import torch_ferrum as ferrum

WIDTH = 8
SETTINGS = types.SimpleNamespace(scale=1.0)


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


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


def block():
    def forward(s, x):
        return s.drop(s.b(s.act(s.a(x)))) / s.temperature * getattr(s, "gain", 1) * s.config.scale

    return mlp(forward, act=nn.GELU(), drop=nn.Dropout(), temperature=1.0, config=copy.copy(SETTINGS))
