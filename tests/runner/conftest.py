import mmap
import shutil
import sys

import huggingface_hub
import pytest
import tiny_models
import torch
from fake_hub import FakeHub

from torch_ferrum import LLM
from torch_ferrum.csrc.runtime import device as cpu
from torch_ferrum.runner.engine.draft_layout import Drafts
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.speculation import DraftModel, PromptLookup

AHEAD = Pace(
    lead=1,
    backlog_lead=3,
    decode_steps=4,
    captured_tokens=16,
    padding_unit=8,
    tile_rows=8,
    verified_tokens=32,
    token_cost=0.01,
    verify_cost=0.1,
    reread_keys=2048,
)

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
"""MAP_NORESERVE. Without it, `fork` fails once neighbouring reservations add up to more than the RAM."""


class Reservation:
    """Stands in for a GPU's. Committing fills the new bytes with NaN, so that nothing written too early survives."""

    def __init__(self, size, device):
        self.memory, self.committed = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE), 0

    def tensor(self):
        return torch.frombuffer(self.memory, dtype=torch.uint8)

    def commit(self, size):
        assert size <= len(self.memory)
        self.tensor()[self.committed : size] = 255
        self.committed = max(self.committed, size)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny checkpoint with a tokenizer. Do not change it."""
    folder = tiny_models.save(tmp_path_factory.mktemp("llama"))
    tiny_models.save_byte_tokenizer(folder)
    return folder


@pytest.fixture
def folder(llama, tmp_path):
    """A copy of `llama` to change."""
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture(params=["cpu", "cpu-ahead", "cuda"])
def load(request, monkeypatch):
    """Loads a folder on each device, and on the CPU as if it were a GPU: running ahead, with memory that stays put."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if request.param == "cuda":  # at a GPU's true costs, no draft or snapshot would pay for a model this small
        true_pace, cheap = Pace.of, {"verify_cost": 0.1, "snapshot_tokens": AHEAD.snapshot_tokens}
        monkeypatch.setattr(Pace, "of", lambda model: true_pace(model)._replace(**cheap))
    if request.param == "cpu-ahead":
        monkeypatch.setattr(Pace, "of", lambda model: AHEAD)
        monkeypatch.setattr(cpu, "reserver", lambda device: Reservation)
    return lambda folder, **settings: LLM(folder, request.param.partition("-")[0], **tiny_models.LIMITS | settings)


@pytest.fixture
def computed(monkeypatch):
    """Gives the number of prompt tokens that have run since it was last called."""
    steps = tiny_models.count_calls(monkeypatch, Executor, "_run_prefill")

    def count():
        total = sum(sum(step.counts) for executor, step in steps if executor.captures)  # not in warm-up
        steps.clear()
        return total

    return count


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fake := FakeHub(tmp_path / "hub"))
    return fake


@pytest.fixture
def outcomes(monkeypatch):
    """Has draft models draft three tokens whatever that costs. Gives how many were drafted and accepted each time."""
    monkeypatch.setattr(DraftModel, "_choose", lambda self, rows, _, rooms: Drafts([min(3, *rooms)] * len(rows), []))
    noted = []
    for kind in (PromptLookup, DraftModel):
        monkeypatch.setattr(kind, "note", lambda self, *outcome: noted.append(outcome))
    return noted
