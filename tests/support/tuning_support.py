"""Plants hand-made candidates behind a real op, and times them with a made-up clock."""

import pytest
import torch

from torch_ferrum import tuning
from torch_ferrum.launch import Candidates
from torch_ferrum.ops import backends
from torch_ferrum.ops.registry import OPS


class Rig:
    def __init__(self, device, monkeypatch):
        self.device, self._monkeypatch = device, monkeypatch
        self.ran, self.timed, self.costs = [], [], {}
        self.backend = backends.module(device, "runtime.device")
        monkeypatch.setattr(self.backend, "seconds", self._seconds)
        monkeypatch.setattr(self.backend, "cache_bytes", lambda device: 64)

    def plant(self, op, launches, costs=None, default="trusted", builders=None):
        """`trusted` is the fallback and costs 10. The others cost 1, unless `costs` says otherwise."""
        self.costs = {"trusted": 10, **(costs or {})}
        options = {name: self._builder(name, launch) for name, launch in launches.items()} | (builders or {})
        candidates = Candidates("the problem", options, default, "trusted")
        self._monkeypatch.setattr(backends.module(self.device, OPS[op].family), op, lambda *specs: candidates)
        tuning.forget_choices()

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(self.device, dtype)

    def _builder(self, name, launch):
        def run(*tensors):
            self.ran.append(name)
            launch(*tensors)

        return lambda: run

    def _seconds(self, run, device):
        run()
        self.timed.append(self.ran[-1])
        cost = self.costs.get(self.ran[-1], 1)
        return cost() if callable(cost) else cost


@pytest.fixture
def rig(device, monkeypatch, tmp_path):
    monkeypatch.setenv("FERRUM_CACHE_DIR", str(tmp_path))
    yield Rig(device, monkeypatch)
    tuning.forget_choices()


def gelu(out, x):
    out.copy_(torch.nn.functional.gelu(x))


def tune(call, **options):
    with tuning.enabled(**options) as results:
        call()
    return results
