"""An accelerated model is pickled, saved, exported and freed like any other."""

import gc
import pickle
import subprocess
import sys
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from accelerated_models import assert_same_logits, build, padded_batch, reload

import torch_ferrum as ferrum

UNPICKLE = """
import pickle, sys, torch
models, ids = pickle.load(sys.stdin.buffer)
with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
    logits = [model(ids).logits for model in models]
pickle.dump((logits, {each.name for each in profile.events()}), sys.stdout.buffer)
"""


def test_a_pickled_model_runs_in_a_new_process():
    models, ids = [build("llama"), build("mixtral")], padded_batch()["input_ids"]
    with torch.no_grad():
        expected = [model(ids).logits for model in models]
    for model in models:
        ferrum.accelerate(model)
    sent = pickle.dumps((models, ids))
    child = subprocess.run([sys.executable, "-c", UNPICKLE], input=sent, stdout=subprocess.PIPE, check=True)
    actual, names = pickle.loads(child.stdout)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert {f"ferrum::{op}" for op in ("gemm", "rms_norm", "flash_attention", "mixture_of_experts")} <= names


def test_safetensors_saves_and_loads_the_model(tmp_path, device):
    plain, fast, other = (build("llama", device) for _ in range(3))
    for model in (fast, reload(other)):
        ferrum.accelerate(model)
    safetensors.torch.save_model(fast, tmp_path / "saved")
    safetensors.torch.load_model(other, tmp_path / "saved")
    torch.testing.assert_close(other.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert_same_logits(other, plain)


def test_the_state_dict_goes_to_another_process_as_torchs_own_does(device):
    model = build("llama", device)
    ferrum.accelerate(model)
    state = model.state_dict()
    ForkingPickler.dumps(state)  # as a queue does, which moves a CPU tensor to shared memory
    for name, weight in model.named_parameters():
        assert state[name].data_ptr() == weight.data_ptr() and weight.is_shared()


@pytest.mark.parametrize(("family", "strict"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_export(family, strict, tmp_path, fresh_compiler):
    model, ids = build(family), padded_batch()["input_ids"]
    if family == "mixtral":
        model.set_experts_implementation("batched_mm")
    with torch.no_grad():
        expected = model(ids).logits
        ferrum.accelerate(model)
        program = torch.export.export(model, (ids,), {"use_cache": False, "return_dict": False}, strict=strict)
        torch.export.save(program, tmp_path / "saved.pt2")
        actual = torch.export.load(tmp_path / "saved.pt2").module()(ids, use_cache=False, return_dict=False)
    torch.testing.assert_close(actual[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_a_replaced_module_exports_on_its_own(strict, fresh_compiler):
    mlp, x = build("llama").model.layers[0].mlp, torch.randn(3, 64)
    expected = mlp(x)
    ferrum.accelerate(mlp)
    program = torch.export.export(mlp, (x,), dynamic_shapes={"x": {0: torch.export.Dim("rows")}}, strict=strict)
    torch.testing.assert_close(program.module()(x[:2]), expected[:2])


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_del_frees_the_model_without_the_cycle_collector(family):
    model = build(family)
    gc.collect()
    gc.disable()
    try:
        ferrum.accelerate(model)
        with torch.no_grad():
            model(**padded_batch())
        parts = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
        del model
        assert [type(each()) for each in parts if each() is not None] == []
    finally:
        gc.enable()
