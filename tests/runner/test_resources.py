"""What the runner asks of memory, of the compiler and of the host."""

import subprocess
import sys

import pytest
import torch
from proving import run_python
from tiny_models import LIMITS, count_calls, random_prompts, save, tokens

from torch_ferrum import LLM, ops
from torch_ferrum.launch import bucket
from torch_ferrum.runner.engine import warm_up
from torch_ferrum.runner.engine.transfer import Mailbox

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_steady_decoding_uploads_and_captures_nothing(load, llama, monkeypatch):
    llm = load(llama)
    tokens(llm, [[1], [2, 3]], 120)
    uploads, captures = count_calls(monkeypatch, Mailbox, "send"), count_calls(monkeypatch, ops, "capture")
    tokens(llm, [[4], [5, 6]], 120)
    assert (len(uploads), len(captures)) == (2, 0)  # one upload for the prompts and one for all decoding


def test_the_cache_grows_with_its_use_and_keeps_its_contents(load, llama):
    llm, prompts = load(llama), random_prompts(*[200] * 8)
    alone = [tokens(llm, [prompt], 60)[0] for prompt in prompts]
    assert llm._engine.executor.memory.pages[None] == 64
    assert tokens(llm, prompts, 60) == alone
    assert 64 < llm._engine.executor.memory.pages[None] <= 1.25 * 8 * 17


def test_captured_steps_outlive_growth_where_memory_grows_in_place(load, llama, monkeypatch):
    llm = load(llama)
    expected = tokens(llm, [[1, 2]], 20)
    tokens(llm, random_prompts(*[200] * 8), 60)
    captures = count_calls(monkeypatch, ops, "capture")
    assert tokens(llm, [[1, 2]], 20) == expected
    assert llm._engine.executor.memory.moves or not captures


@needs_gpu
def test_a_reservation_takes_only_what_is_committed_and_gives_it_back():
    from torch_ferrum.triton.runtime.virtual_memory import Reservation

    device, size = torch.device("cuda", torch.cuda.current_device()), 4 << 30
    for _ in range(torch.cuda.mem_get_info()[1] // size + 2):  # more than the card has
        reservation = Reservation(1 << 40, device)
        reservation.commit(1)
        data = reservation.tensor()
        data[:9] = 7
        reservation.commit(size)
        del reservation
        data[9:size] = 1
        assert (data[8].item(), data[size - 1].item()) == (7, 1)
        del data


def test_warm_up_runs_every_size_and_changes_no_result(load, llama, monkeypatch):
    llm = load(llama)
    before = tokens(llm, [[1, 2]], 5)
    decodes, prefills = (count_calls(monkeypatch, ops, name) for name in ("decode_attention", "paged_attention"))
    monkeypatch.setattr(warm_up, "capture_steps", lambda *args: None)
    llm.warm_up()
    assert {len(args[0]) for args in decodes} == {1, 2, 4, 8}
    assert {bucket(len(args[0])) for args in prefills} == {1, 2, 4, 8, 16, 32}
    assert {args[4].shape[1] for args in decodes} == {16, 64}
    assert tokens(llm, [[1, 2]], 5) == before


def test_after_warm_up_mixed_requests_capture_nothing_and_a_paused_stream_goes_on(load, llama, monkeypatch):
    llm, options = load(llama, chunk_tokens=16), {"temperature": 1, "seed": 1, "repetition_penalty": 1.3}
    text, stream = "".join(llm.stream("hi", 30, **options)), llm.stream("hi", 30, **options)
    first = next(stream)
    llm.warm_up()
    assert first + "".join(stream) == text
    captures = count_calls(monkeypatch, ops, "capture")
    for temperature in (0, 1):
        tokens(llm, random_prompts(3, 40, 300, 1, 9, 17, 5, 2, 30, 7), [2, 7, 3, 5, 8] * 2, temperature=temperature)
    assert bool(captures) == llm._engine.executor.memory.moves


@needs_gpu
def test_a_steady_loop_asks_the_driver_for_nothing_more(llama):
    llm, prompts = LLM(llama, "cuda", **LIMITS), random_prompts(3, 40, 100)

    def driver_calls_after(calls):
        for _ in range(calls):
            llm.generate(prompts, 20)
            llm.generate(prompts, 20, temperature=1, repetition_penalty=1.1)
        return torch.cuda.memory_stats()["num_device_alloc"]

    assert driver_calls_after(2) == driver_calls_after(10)


@needs_gpu
def test_a_new_prompt_length_or_batch_size_compiles_nothing(llama):
    from torch_ferrum.triton.runtime import compiler

    llm = LLM(llama, "cuda", **LIMITS)
    compiled = len(compiler._loaded)
    for batch in range(1, 10):
        prompts = random_prompts(*(1 + (37 * batch * index) % 600 for index in range(1, batch + 1)))
        llm.generate(prompts, 7, temperature=batch % 2, repetition_penalty=1 + batch % 3 / 2)
    assert len(compiler._loaded) == compiled


@needs_gpu
def test_the_host_waits_only_for_events(llama):
    llm, prompts = LLM(llama, "cuda", **LIMITS), random_prompts(3, 40, 100)
    options = {"max_new_tokens": [30, 5, 12], "temperature": 1, "seed": 0, "repetition_penalty": 1.1}
    expected = tokens(llm, prompts, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert tokens(llm, prompts, **options) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_holds_no_second_copy(llama, tmp_path):
    save(tmp_path, hidden_size=512, intermediate_size=4096, num_hidden_layers=6)
    script = """
import re, sys
from pathlib import Path
from torch_ferrum import LLM
resident = lambda field: 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
LLM(sys.argv[1], "cpu").generate([[1]], 2)  # brings in the code
before = resident("VmRSS")
llm = LLM(sys.argv[2], "cpu")
llm.generate([[1, 2, 3]], 8)
print((resident("VmHWM") - before) / llm.model.weight_bytes)
"""
    assert 0.9 < float(subprocess.check_output([sys.executable, "-c", script, llama, tmp_path])) < 1.1


def test_a_process_forks_beside_several_llms(load, llama):
    """Each may grow its KV cache to most of the free memory."""
    llms = [load(llama) for _ in range(4)]
    assert all(tokens(llm, [[1]], 1) for llm in llms)
    subprocess.run(["true"], preexec_fn=lambda: None, check=True)  # which takes a true fork


def test_starting_imports_no_model_code_and_transformers_still_works(llama):
    code = f"""
import sys, torch
from torch_ferrum import LLM

options = dict(logprobs=2, logit_bias={{1: 1}}, presence_penalty=1, min_new_tokens=2, stop_token_ids=[1])
LLM({str(llama)!r}, "cpu").generate([[{{"role": "user", "content": "hi"}}]], 3, **options)[0].text
heavy = ("transformers.activations", "transformers.generation.utils", "torch._dynamo", "sklearn", "torchvision")
print([name for name in heavy if name in sys.modules])

from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model as with_mixin
from transformers.utils.type_validators import activation_fn_key

print(with_mixin(type("Remote", (torch.nn.Module,), {{"generate": None}})).__bases__[1].__name__)
try:
    activation_fn_key().metadata["validator"][0]("unknown")
except ValueError as error:
    print("'silu'" in str(error))
"""
    assert run_python(code).split() == ["[]", "GenerationMixin", "True"]
