"""Too few pages, interruptions and threads."""

import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from interrupting import interrupt_at_random
from tiny_models import assert_no_page_taken, random_prompts, tokens

from torch_ferrum import nn
from torch_ferrum.runner.config import EngineConfig, SamplingParams
from torch_ferrum.runner.engine import (
    block_manager,
    block_pool,
    executor,
    kv_cache,
    loop,
    scheduler,
    speculation,
    waiting,
)
from torch_ferrum.runner.engine.pace import Pace
from torch_ferrum.runner.engine.request import Request


def test_500_prompts_through_a_pool_that_is_far_too_small(load, llama, monkeypatch):
    draw = random.Random(0)
    prompts = random_prompts(*(draw.choice([1, 2, 7, 15, 16, 17, 33, 90]) for _ in range(500)))
    lengths = [draw.choice([1, 2, 5, 11, 40, 70]) for _ in prompts]
    roomy, cramped = load(llama), load(llama, kv_cache_tokens=160)
    options = {"stop_token_ids": range(3)}
    alone = [tokens(roomy, [prompt], length, **options)[0] for prompt, length in zip(prompts, lengths, strict=True)]

    unfinished, evict = [], block_manager.BlockManager.free

    def note_eviction(self, request):
        unfinished.append(not request.finish_reason and request.length < request.max_length)
        evict(self, request)

    monkeypatch.setattr(block_manager.BlockManager, "free", note_eviction)
    assert tokens(cramped, prompts, lengths, **options) == alone
    assert sum(unfinished) > 5
    assert cramped._engine.executor.memory.pages[None] == 10
    assert_no_page_taken(cramped)


def test_scheduling_is_linear_in_the_number_of_prompts():
    def lines_run(prompts):
        plan, lines = scheduler.Scheduler(EngineConfig(max_batch=16, chunk_tokens=64), {None: 64}, Pace()), 0
        plan.waiting.add(Request([0] * (1 + index % 20), 24, SamplingParams()) for index in range(prompts))

        def count(frame, event, argument):
            nonlocal lines
            lines += 1
            return count

        before = sys.gettrace()
        sys.settrace(count)
        try:
            while step := plan.next_step():
                for request in plan.advance(step):
                    request.accept(0)
        finally:
            sys.settrace(before)
        assert not plan.waiting
        return lines

    assert lines_run(5000) < 11 * lines_run(500)


@pytest.mark.parametrize("drafts", [False, True])
def test_ctrl_c_at_any_line_leaks_nothing_and_spares_other_requests(drafts, load, llama):
    llm, prompts = load(llama, kv_cache_tokens=96, draft_model=llama if drafts else None), random_prompts(14, 40, 3)
    expected, text = tokens(llm, prompts, 6), "".join(llm.stream("hi", 12))
    modules = (executor, kv_cache, block_pool, sys.modules[Request.__module__], scheduler, speculation)
    files, lines = {module.__file__ for module in (*modules, block_manager, waiting)}, {}
    engine = loop.Engine
    methods = (
        engine._step,
        engine._queue_next,
        engine._queue_drafts,
        engine._collect,
        engine._take_added,
        engine._tidy,
    )

    def interrupt_at_a_new_line(frame, event, argument):
        code = frame.f_code
        if code.co_filename not in files and all(code is not method.__code__ for method in methods):
            return None
        if event == "line" and (code, frame.f_lineno) not in lines and code.co_name != "<genexpr>":
            lines[code, frame.f_lineno] = True
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    result, before = None, sys.gettrace()
    while result is None:
        bystander = llm.stream("hi", 12)
        first = next(bystander)
        sys.settrace(interrupt_at_a_new_line)
        try:
            result = tokens(llm, prompts, 6)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert first + "".join(bystander) == text
        assert_no_page_taken(llm)
    assert len(lines) > 80
    assert result == expected


@pytest.mark.parametrize("starts_afresh", [False, True])
def test_interrupts_at_random_moments(starts_afresh, load, llama):
    llm, prompts = load(llama), random_prompts(14, 20)
    expected, draw = tokens(llm, prompts, 6), random.Random(0)

    def run():
        if starts_afresh:  # as after an interrupt: the call spends its time on starting and capturing
            llm._engine._is_intact = False
        assert tokens(llm, prompts[:1], 2) == [expected[0][:2]]

    def check():
        if draw.random() < 0.02:
            assert tokens(llm, prompts, 6) == expected
            assert_no_page_taken(llm)

    interrupt_at_random(run, 500, check)


@pytest.mark.parametrize(("owner", "method"), [(nn.PagedAttention, "empty_cache"), (nn.GatedMLP, "forward")])
def test_running_out_of_memory_leaks_nothing(owner, method, load, llama, monkeypatch):
    prompts = random_prompts(20, 300)
    expected, llm = tokens(load(llama), prompts, 5), load(llama)
    original, calls = getattr(owner, method), []

    def fail_the_second_call(*args, **kwargs):
        calls.append(None)
        if len(calls) == 2:
            raise torch.OutOfMemoryError("out of memory")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, method, fail_the_second_call)
    with pytest.raises(torch.OutOfMemoryError):
        llm.generate(prompts, 5)
    assert_no_page_taken(llm)
    assert tokens(llm, prompts, 5) == expected


def test_an_abandoned_stream_frees_its_pages(load, llama):
    llm = load(llama)
    for _ in llm.stream("hi", 500):
        break
    assert_no_page_taken(llm)

    stream = llm.stream("hi", 500)
    next(stream)
    assert not torch.is_inference_mode_enabled()
    stream.close()
    assert stream.finish_reason == "cancelled"
    assert_no_page_taken(llm)


def test_completions_come_early_and_can_be_left(load, llama):
    llm = load(llama)
    results = llm.completions([[1], [2]], [3, 500])
    assert len(next(results).token_ids) == 3
    assert llm._engine.scheduler.running[-1].length < 20
    results.close()
    assert_no_page_taken(llm)


def test_a_stream_collected_in_the_middle_of_a_step(load, llama, monkeypatch):
    llm, run = load(llama), executor.Executor.run
    expected, streams = tokens(llm, [[1]], 9), [llm.stream("hi", 500)]
    next(streams[0])
    monkeypatch.setattr(executor.Executor, "run", lambda *args: streams.clear() or run(*args))
    assert tokens(llm, [[1]], 9) == expected
    assert_no_page_taken(llm)


def test_a_paused_stream_shares_batches_with_other_settings(load, llama):
    llm, options = load(llama), {"temperature": 1, "seed": 1, "repetition_penalty": 1.3}
    text, expected = "".join(llm.stream("hi", 40, **options)), tokens(llm, [[1], [2]], [3, 9])
    stream = llm.stream("hi", 40, **options)
    first = next(stream)
    assert tokens(llm, [[1], [2]], [3, 9]) == expected
    assert first + "".join(stream) == text


def test_calls_from_several_threads(load, llama):
    llm, prompts = load(llama, kv_cache_tokens=256), random_prompts(*range(1, 60, 3))

    def call(index):
        if index % 4 == 0:
            return "".join(llm.stream(prompts[index], 20))
        if index % 4 == 1:
            return llm.logits(prompts[index]).tolist()
        return tokens(llm, prompts[index : index + 3], 20, temperature=index % 2, seed=index)

    expected = list(map(call, range(len(prompts))))
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(call, range(len(prompts)))) == expected
    assert_no_page_taken(llm)


def test_a_dropped_llm_frees_its_memory_without_the_garbage_collector(load, llama):
    llm = load(llama)
    results = llm.generate(["hi"], 6)
    weight, cache = weakref.ref(llm.model.lm_head.weight), weakref.ref(llm._engine.executor.memory)
    del llm
    assert (weight(), cache()) == (None, None)
    assert results[0].text
