"""The engine's verbs: add, step and abort."""

import numpy
import pytest
import torch
from tiny_models import KINDS, assert_greedy, assert_no_page_taken, count_calls, oracle, random_prompts, save, tokens

from torch_ferrum import LLM, ops
from torch_ferrum.runner.config import EngineConfig, SamplingParams
from torch_ferrum.runner.engine.executor import Executor
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.scheduler import Scheduler


def requests_for(prompts, count):
    return [Request(list(prompt), len(prompt) + count, SamplingParams()) for prompt in prompts]


def test_steps_report_every_token_and_every_end_once(load, llama):
    llm, prompts = load(llama, kv_cache_tokens=128), random_prompts(40, 3, 17, 50)
    expected, requests = tokens(llm, prompts, 30), requests_for(prompts, 30)
    llm._engine.add(requests)
    reported, finished = {request: [] for request in requests}, []
    while len(finished) < len(requests):
        output = llm._engine.step()
        finished += output.finished
        for request, new_tokens in output.tokens.items():
            reported[request] += new_tokens
    assert list(reported.values()) == expected
    assert set(finished) == set(requests)
    assert_no_page_taken(llm)


def test_a_fault_ends_only_its_own_request(load, llama):
    llm = load(llama)
    (expected,) = tokens(llm, [[6]], 5)
    llm.model.embed_tokens.weight[5] = torch.nan
    bad, good = requests = requests_for([[5], [6]], 5)
    llm._engine.add(requests)
    assert [fault for _ in range(9) for fault in llm._engine.step().faults] == [bad]
    assert good.tokens[1:] == expected


def test_abort_takes_running_and_waiting_requests_and_spares_the_rest(load, llama):
    llm, prompts = load(llama, max_batch=2), random_prompts(5, 6, 7, 8)
    expected, requests = tokens(llm, prompts, 20), requests_for(prompts, 20)
    llm._engine.add(requests)
    llm._engine.step()
    llm._engine.abort(requests[::2])
    assert llm._engine.scheduler.running == requests[1:2]
    while not all(request.finish_reason for request in requests):
        llm._engine.step()
    assert [request.finish_reason for request in requests] == ["cancelled", "length"] * 2
    assert [request.tokens[request.prompt_length :] for request in requests[1::2]] == expected[1::2]
    assert_no_page_taken(llm)


def test_a_short_call_does_not_wait_for_the_whole_of_a_long_one(load, llama):
    llm, long_call = load(llama, max_batch=2), requests_for(random_prompts(*[3] * 50), 8)
    llm._engine.add(long_call)
    llm._engine.step()
    tokens(llm, [[1]], 8)
    assert sum(bool(request.finish_reason) for request in long_call) <= 4


def test_padding_is_fine_and_the_sizes_are_few():
    pace = Pace(padding_unit=32, tile_rows=128)
    assert list(map(pace.padded, (1, 3, 17, 65, 129, 257, 1025))) == [1, 4, 32, 96, 160, 320, 1152]
    assert len(set(map(pace.padded, range(1, 2049)))) == 29


def test_steps_end_at_a_whole_tile_only_while_prompts_wait_for_room():
    plan = Scheduler(EngineConfig(max_batch=2), {None: 999}, Pace(tile_rows=128))
    plan.waiting.add(requests_for(random_prompts(100, 200, 300), 1))
    counts = []
    while step := plan.next_step():
        counts.append(step.counts)
        plan.advance(step)
    assert counts == [[100, 156], [44, 300]]


def steps_of(prompts, new_tokens, pages, **limits):
    plan, sizes = Scheduler(EngineConfig(**limits), {None: pages}, Pace(tile_rows=128, spread_steps=6)), []
    plan.waiting.add(
        Request([7] * length, length + count, SamplingParams())
        for length, count in zip(prompts, new_tokens, strict=True)
    )
    plan.blocks.caches_prefixes = False
    while step := plan.next_step():
        sizes.append((sum(step.counts), len(step.requests)))
        for request in plan.advance(step):
            request.accept(7)
    return sizes


def test_prompts_are_spread_over_the_steps_only_while_others_wait_for_room():
    prompts, new_tokens = [10, 1500, 1500, 1500], [100, 20, 20, 20]
    assert steps_of(prompts, new_tokens, pages=999)[:3] == [(2048, 3), (2048, 4), (419, 4)]
    cramped = steps_of(prompts, new_tokens, pages=120)
    assert [tokens for tokens, rows in cramped if tokens > rows][1:4] == [103, 256, 256]
    assert max(tokens for tokens, _ in cramped[1:]) == 1501  # nothing waits behind the last
    assert sum(tokens for tokens, _ in cramped) == sum(prompts) + sum(new_tokens) - len(prompts)


def test_spread_steps_take_a_power_of_two():
    steps = steps_of([10, 4000, 4000, 4000, 4000], [200, 20, 20, 20, 20], pages=520)
    assert [tokens for tokens, _ in steps[1:5]] == [1024, 1024, 1024, 512]


def test_only_a_prompt_that_delays_nobody_takes_long_chunks():
    def sizes(*prompts):
        return [tokens for tokens, _ in steps_of(prompts, [5] * len(prompts), 9999, long_chunk_tokens=8192)]

    assert sizes(23_000, 100)[:6] == [8192, 8192, 4096, 2048, 572, 2]
    assert max(sizes(4095, 4095)) == 2048
    assert sizes(10, 15_000)[:6] == [2048] * 5 + [4096]  # once the first has stopped decoding


@pytest.mark.parametrize(
    ("settings", "most"), [({}, 8192), ({"quantize": "int8"}, 2048), ({"chunk_tokens": 512}, 512)], ids=str
)
def test_a_gpu_takes_long_chunks_by_default_with_float_weights(llama, settings, most, monkeypatch):
    monkeypatch.setattr("torch_ferrum.runner.llm.is_asynchronous", lambda device: True)
    monkeypatch.setattr(LLM, "_affordable", lambda *_: 1 << 20)
    assert LLM(llama, "cpu", kv_cache_tokens=256, **settings)._engine._config.max_tokens == most


@pytest.mark.parametrize("integer", [numpy.int64, numpy.uint8])
def test_settings_may_be_numpy_integers(integer, llama):
    def results(kind):
        limits = {"max_batch": 4, "chunk_tokens": 32, "long_chunk_tokens": 128, "kv_cache_tokens": 250}
        options = {"max_new_tokens": 4, "top_k": 9, "seed": 1, "n": 2, "logprobs": 3, "prompt_logprobs": 3}
        limits, options = ({name: kind(value) for name, value in each.items()} for each in (limits, options))
        completions = LLM(llama, "cpu", **limits).generate(random_prompts(200, 5), temperature=1.0, **options)
        return [(each.token_ids, each.logprobs, each.prompt_logprobs) for each in completions]

    assert results(integer) == results(int)


@pytest.mark.parametrize("family", KINDS)
def test_long_chunks_give_the_models_tokens(family, load, tmp_path, monkeypatch):
    folder, prompts = save(tmp_path, family), random_prompts(230, 5, 40)
    llm, model = load(folder, long_chunk_tokens=128), oracle(folder)
    steps = count_calls(monkeypatch, Executor, "_run_prefill")
    for prompt, answer in zip(prompts, tokens(llm, prompts, 6), strict=True):
        assert_greedy(model, prompt, answer)
    has_windows = any(llm._engine.executor.memory.pages)  # whose pages are taken a chunk at a time
    assert has_windows or steps[0][1].counts == [128]


@pytest.mark.parametrize("family", KINDS)
def test_the_last_layer_may_attend_for_last_tokens_alone(family, load, tmp_path):
    folder, prompts = save(tmp_path, family), random_prompts(3, 200, 1, 150, 170)
    llm, model = load(folder, chunk_tokens=256), oracle(folder)
    for prompt, answer in zip(prompts, tokens(llm, prompts, 6), strict=True):
        assert_greedy(model, prompt, answer)


def test_the_last_layer_attends_for_all_tokens_only_if_they_are_watched(llama, load, monkeypatch):
    llm, prompts = load(llama, chunk_tokens=256, reuse_prefixes=False), random_prompts(200)
    calls = count_calls(monkeypatch, ops, "paged_attention")
    expected = tokens(llm, prompts, 1)
    assert len(calls[-1][0]) == 1
    with llm.model.layers[-1].self_attn.o_proj.register_forward_hook(lambda *_: None):
        assert tokens(llm, prompts, 1) == expected
    assert len(calls[-1][0]) >= 200
