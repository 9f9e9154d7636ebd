"""agenerate, astream, and ending work from another thread."""

import asyncio
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import assert_no_page_taken, count_calls, edit_config, random_prompts, tokens

from torch_ferrum.runner.engine.executor import Executor

ENDLESS = {"max_new_tokens": 200, "ignore_eos": True}


def assert_idle(llm):
    llm._driver._worker.submit(int).result(timeout=60)
    assert_no_page_taken(llm)


async def collect(iterator):
    return [item async for item in iterator]


class Gate:
    """Holds the engine inside its first step until it is opened."""

    def __init__(self, monkeypatch):
        self.reached, self.opened, self.steps = threading.Event(), threading.Event(), 0
        run = Executor.run

        def held(executor, *args):
            self.steps += 1
            if self.steps == 1:
                self.reached.set()
                assert self.opened.wait(60)
            return run(executor, *args)

        monkeypatch.setattr(Executor, "run", held)


def test_async_calls_share_batches_and_give_the_blocking_results(load, llama, monkeypatch):
    llm, prompts = load(llama), random_prompts(5, 40, 9)
    options = {"max_new_tokens": 12, "temperature": 1, "seed": 3, "logprobs": 2, "stop": "ab"}
    expected = llm.generate(prompts, **options)
    steps = count_calls(monkeypatch, Executor, "run")

    async def main():
        streams = [collect(llm.astream(prompt, **options).deltas()) for prompt in prompts]
        texts = collect(llm.astream(prompts[0], **options))
        return await asyncio.gather(llm.agenerate(prompts, **options), texts, *streams)

    results, pieces, *streams = asyncio.run(main())
    assert [(each.token_ids, each.text) for each in results] == [(each.token_ids, each.text) for each in expected]
    assert "".join(pieces) == expected[0].text
    assert all(pieces)
    for deltas, result in zip(streams, expected, strict=True):
        assert "".join(delta.text for delta in deltas) == result.text
        assert [token for delta in deltas for token in delta.token_ids] == result.token_ids
        assert [value for delta in deltas for value in delta.logprobs] == pytest.approx(result.logprobs, abs=1e-3)
        assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [result.finish_reason]
    assert max(len(step.requests) for _, step, *_ in steps) > 1
    assert_idle(llm)


def test_calls_with_nothing_to_do_end(load, llama):
    llm = load(llama)
    assert asyncio.run(llm.agenerate([])) == []
    assert asyncio.run(collect(llm.astream([1], 0).deltas())) == [("", [], None, None, "length")]


@pytest.mark.parametrize("way", ["cancel agenerate", "cancel astream", "close", "aclose"])
def test_async_work_ends_within_a_step(load, llama, monkeypatch, way):
    llm, gate = load(llama), Gate(monkeypatch)

    async def main():
        stream = llm.astream([1], **ENDLESS)
        task = asyncio.create_task(llm.agenerate([[1]] * 20, **ENDLESS) if "agenerate" in way else collect(stream))
        assert await asyncio.to_thread(gate.reached.wait, 60)  # so the loop runs during a step
        if way == "close":
            await asyncio.to_thread(stream.close)
        elif way == "aclose":
            asyncio.get_running_loop().call_soon(gate.opened.set)
            await stream.aclose()
            assert_no_page_taken(llm)
        else:
            task.cancel()
            await asyncio.wait([task])
        gate.opened.set()
        assert task.cancelled() if "cancel" in way else await task == []
        assert "agenerate" in way or stream.finish_reason == "cancelled"

    asyncio.run(main())
    assert_idle(llm)
    assert gate.steps == 1


@pytest.mark.parametrize("start", [lambda llm: llm.stream([1], **ENDLESS), lambda llm: llm.completions([[1]] * 20)])
def test_a_blocking_iterator_is_closed_while_another_thread_is_inside(load, llama, monkeypatch, start):
    llm, gate = load(llama), Gate(monkeypatch)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(list, items := start(llm))
        assert gate.reached.wait(60)
        items.close()
        gate.opened.set()
        assert reader.result(60) == []
    assert gate.steps == 1
    assert_no_page_taken(llm)


@pytest.mark.parametrize("is_dropped", [True, False])
def test_a_stream_ends_when_it_is_dropped_or_its_loop_closes(load, llama, monkeypatch, is_dropped):
    llm, gate, loop = load(llama), Gate(monkeypatch), asyncio.new_event_loop()
    stream = llm.astream([1], **ENDLESS)
    request = stream._request
    loop.run_until_complete(stream._call.wait(lambda: gate.reached.wait(60)))
    if is_dropped:
        del stream
    else:
        loop.close()
    gate.opened.set()
    assert_idle(llm)
    loop.close()
    assert (request.finish_reason, gate.steps) == ("cancelled", 1)


MIXED = [
    {},
    {"logprobs": 3, "temperature": 1},
    {"prompt_logprobs": 1, "frequency_penalty": -1},
    {"regex": "([0-9]{2}[a-h]){3,}", "temperature": 1},
    {"regex": "(123)+", "logprobs": 0, "repetition_penalty": 1.2},
    {"logit_bias": {7: 30}, "stop_token_ids": [7], "min_new_tokens": 5},
]


@pytest.mark.parametrize("speculate", [False, True])
def test_streams_with_mixed_options_come_and_go(load, folder, speculate):
    edit_config(folder, eos_token_id=300)
    alone, llm, draw = load(folder), load(folder, kv_cache_tokens=256, speculate=speculate), random.Random(0)
    (shared,) = random_prompts(70)

    async def client(seed):
        prompt, count = [*shared[: draw.randrange(70)], seed], draw.randrange(5, 50)
        options, patience = draw.choice(MIXED) | {"seed": seed}, draw.choice([3, 99, 99])
        stream, got = llm.astream(prompt, count, **options), []
        async for delta in stream.deltas():
            if len(got := got + delta.token_ids) > patience:
                stream.close()
        return prompt, count, options, patience, got, stream

    async def main():
        return await asyncio.gather(*map(client, range(60)))

    for prompt, count, options, patience, got, stream in asyncio.run(main()):
        (expected,) = alone.generate([prompt], count, **options)
        assert got == expected.token_ids[: len(got) if len(got) > patience else None]
        assert stream.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)
        assert (stream.logprobs or [])[: len(got)] == pytest.approx((expected.logprobs or [])[: len(got)], abs=1e-3)
    assert_idle(llm)


def test_a_stream_that_failed_is_freed(load, llama, monkeypatch):
    def short_of_memory(*arguments):
        raise torch.OutOfMemoryError

    async def main():
        stream = llm.astream([5])
        with pytest.raises(torch.OutOfMemoryError):
            await anext(stream)
        return weakref.ref(stream)

    llm = load(llama)
    monkeypatch.setattr(Executor, "run", short_of_memory)
    stream = asyncio.run(main())
    llm._driver._worker.shutdown()  # waits for the engine's thread to let go
    gc.collect()
    assert stream() is None


@pytest.mark.parametrize("error", [FloatingPointError, torch.OutOfMemoryError])
def test_a_failing_call_fails_alone(load, llama, monkeypatch, error):
    llm, run = load(llama), Executor.run
    (expected,) = tokens(llm, [[6]], 20)

    def short_of_memory(executor, step, *rest):
        if any(request.tokens[0] == 5 for request in step.requests):
            raise error
        return run(executor, step, *rest)

    if error is FloatingPointError:
        assert 5 not in expected
        llm.model.embed_tokens.weight[5] = torch.nan
    else:
        monkeypatch.setattr(Executor, "run", short_of_memory)

    async def main():
        calls = collect(llm.astream([6], 20).deltas()), collect(llm.astream([5])), llm.agenerate([[5], [7]])
        return await asyncio.gather(*calls, return_exceptions=True)

    good, *bad = asyncio.run(main())
    assert [token for delta in good for token in delta.token_ids] == expected
    assert [type(each) for each in bad] == [error, error]
    assert_idle(llm)
