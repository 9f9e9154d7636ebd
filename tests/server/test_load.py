import asyncio
import gc
import json
import random
import socket
import threading

import openai
import pytest
import serving
import tiny_models
from serving import NAME, complete, sequences_of, wait_until

from torch_ferrum.runner import AsyncStream

LONG = {"max_tokens": 600, "ignore_eos": True}


@pytest.fixture
def steps(llm, monkeypatch):
    """The engine takes a step only for each release of this."""
    allowed, step = threading.Semaphore(0), llm._engine.step
    monkeypatch.setattr(llm._engine, "step", lambda **options: allowed.acquire(timeout=30) and step(**options))
    yield allowed
    allowed.release(10_000)


def sent(client, **fields):
    """A connection that has sent its request."""
    body = json.dumps({"prompt": "a"} | fields)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 30)
    connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


def assert_all_freed(client, llm):
    wait_until(lambda: not sequences_of(client) and not llm._driver._is_running)
    tiny_models.assert_no_page_taken(llm)


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_aborted(client, llm, steps, stream, n):
    with sent(client, stream=stream, n=n, **LONG):
        wait_until(lambda: steps.release() or len(llm._engine.scheduler.running) == n)
        requests = list(llm._engine.scheduler.running)
    wait_until(lambda: all(request.finish_reason for request in requests))
    assert {request.finish_reason for request in requests} == {"cancelled"}
    steps.release(10)
    assert_all_freed(client, llm)


def test_a_full_queue_gets_a_429(llm, steps):
    with serving.client_of(llm, max_sequences=4) as client:
        with sent(client, n=3, **LONG):
            wait_until(lambda: sequences_of(client) == 3)
            with pytest.raises(openai.RateLimitError, match="limit of 4 sequences"):
                complete(client, n=2)
            with sent(client, stream=True):
                wait_until(lambda: sequences_of(client) == 4)
                with pytest.raises(openai.RateLimitError) as caught:
                    complete(client)
                assert (caught.value.response.headers["Retry-After"], client.models.retrieve(NAME).id) == ("1", NAME)
        steps.release(1000)
        assert_all_freed(client, llm)
        assert len(complete(client, n=4).choices) == 4


def test_500_streams_of_which_a_third_leave(client, llm, checkpoint, steps):
    draw = random.Random(0)
    prompts = tiny_models.random_prompts(*(draw.randint(1, 20) for _ in range(500)))
    leaves = [index % 3 == 0 for index in range(500)]
    expected = [result.text for result in serving.load(checkpoint).generate(prompts, 24, ignore_eos=True)]

    async def read(reader, index):
        fields = {"max_tokens": 600 if leaves[index] else 24, "temperature": 0, "extra_body": {"ignore_eos": True}}
        async with await reader.completions.create(model=NAME, prompt=prompts[index], stream=True, **fields) as chunks:
            await all_open.wait()
            if index % 6 == 0:  # while it waits for its turn
                return ""
            text = ""
            async for chunk in chunks:
                text += chunk.choices[0].text
                if leaves[index]:
                    break
            return text

    async def read_all():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="key", max_retries=0, timeout=60) as reader:
            texts = asyncio.gather(*(read(reader, index) for index in range(500)))
            await asyncio.wait_for(all_open.wait(), 60)
            assert sequences_of(client) >= 500 - 84
            steps.release(100_000)
            return await texts

    all_open = asyncio.Barrier(501)
    texts = asyncio.run(read_all())
    for text, whole, has_left in zip(texts, expected, leaves, strict=True):
        whole_characters = whole.rstrip("\N{REPLACEMENT CHARACTER}")
        assert text[: len(whole_characters)] == whole_characters[: len(text)] if has_left else text == whole
    assert_all_freed(client, llm)
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is AsyncStream]
