"""A GPU that has no kernels is passed over by default, and refused when it is asked for."""

from types import SimpleNamespace

import pytest
import torch

import torch_ferrum as ferrum
from torch_ferrum.cli import main
from torch_ferrum.nn.acceleration import calls
from torch_ferrum.ops import backends
from torch_ferrum.testing.backend import BACKENDS

T4 = SimpleNamespace(name="Tesla T4", major=7, minor=5)
MI300 = SimpleNamespace(name="AMD Instinct MI300X", major=9, minor=4)


def install(monkeypatch, gpu, hip=None):
    monkeypatch.setattr(torch.version, "hip", hip)
    answers = {"is_available": True, "current_device": 0, "device_count": 1, "get_device_properties": gpu}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
    backends._warn_once.cache_clear()


@pytest.fixture(params=[(T4, None, "sm_80 or later, and the Tesla T4 is sm_75"), (MI300, "7.0", "built for ROCm")])
def reason(request, monkeypatch):
    *gpu, reason = request.param
    install(monkeypatch, *gpu)
    return reason


def test_the_default_is_the_cpu_and_one_line_says_why(reason, caplog):
    assert backends.best_device() == backends.best_device() == torch.device("cpu")
    (line,) = caplog.messages
    assert line.startswith("Using the CPU") and reason in line


def test_the_oldest_gpu_with_kernels_is_the_default(monkeypatch, caplog):
    install(monkeypatch, SimpleNamespace(name="A100", major=8, minor=0))
    assert backends.best_device() == torch.device("cuda", 0) and not caplog.messages


def test_asking_for_it_is_an_error(reason, tmp_path, capsys):
    with pytest.raises(ValueError, match=reason):
        ferrum.LLM(tmp_path, device="cuda")
    with pytest.raises(RuntimeError, match=reason):
        ferrum.capture(lambda: None, device="cuda")
    assert main(["generate", "Hi", "--model", str(tmp_path), "--device", "cuda"]) == 1
    assert reason in capsys.readouterr().err


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_an_op_on_its_tensor_is_an_error(monkeypatch):
    x = torch.ones(3, 1237, device="cuda")  # a shape that has no plan yet
    install(monkeypatch, T4)
    with pytest.raises(RuntimeError, match="the Tesla T4 is sm_75"):
        ferrum.gelu(x)


def test_an_accelerated_module_runs_its_own_code_there(reason):
    on_gpu = type(
        "OnGpu", (), {"is_cpu": False, "is_cuda": True, "device": torch.device("cuda", 5), "dtype": torch.float16}
    )
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(calls, "PLAIN", (on_gpu,))
        assert not calls.can_run(on_gpu(), ())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_an_accelerated_model_works_on_it(monkeypatch):
    model, x = torch.nn.Linear(1237, 5, device="cuda").requires_grad_(False), torch.ones(3, 1237, device="cuda")
    expected = model(x)
    install(monkeypatch, T4)
    monkeypatch.setattr(calls, "_objection", backends.objection)
    assert ferrum.accelerate(model).replaced and torch.equal(model(x), expected)


def test_info_and_check_say_why(reason, capsys):
    assert main(["info"]) == 0
    assert reason in capsys.readouterr().out and reason in BACKENDS["cuda"].absence()
