"""The mixed requests of `engines` through `ferrum serve`, beside one call of `generate`: new tokens per second.

Another process sends all requests at once, each on a connection of its own. Every pass gets new prompts.
"""

import asyncio
import functools
import itertools
import json
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from benchmarks import timing
from benchmarks.cases.case import WrongOutput
from benchmarks.engines.workloads import WORKLOADS, Requests
from benchmarks.isolation import Job
from benchmarks.latency import CPU_MODELS, GPU_MODELS
from benchmarks.models import DTYPE
from benchmarks.options import Options
from benchmarks.report import Ratio, Row
from benchmarks.shapes import SHAPES
from torch_ferrum.runner import LLM

WORKLOAD = WORKLOADS["mixed"]
TARGET = 0.9


def jobs(options: Options, models: Sequence[str]) -> Iterator[Job]:
    for model in models or (CPU_MODELS if options.device.type == "cpu" else GPU_MODELS):
        yield Job(f"server/{model}/mixed", functools.partial(_measure, model, options))


def _measure(model: str, options: Options, row: Row) -> None:
    from torch_ferrum.server import create_app, process  # needs the serve extra

    shape, turns = SHAPES[model], itertools.count()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as client:
        client.submit(int).result()  # forks before there are threads
        llm = LLM.from_config(shape.config(), options.device, DTYPE, tokenizer=word_tokenizer(shape.vocabulary))
        llm.warm_up()
        process.suit_process_to_serving()

        def requests() -> Requests:
            return WORKLOAD.requests(shape.vocabulary, f"server {next(turns)}")

        with process.in_background(create_app(llm, model)) as url:
            clocks = {
                "generate": lambda: generate_seconds(llm, requests()),
                "HTTP": lambda: client.submit(http_seconds, url, requests(), False).result(),
                "streamed": lambda: client.submit(http_seconds, url, requests(), True).result(),
            }
            timing.in_turn(clocks, 1)  # grows the KV cache
            seconds = timing.in_turn(clocks, options.rounds, least=1)
    row.unit, row.figures = "tokens/s", {who: WORKLOAD.counted_tokens / each for who, each in seconds.items()}
    row.ratios = [
        Ratio(f"{who} / generate", seconds["generate"] / seconds[who], TARGET) for who in ("HTTP", "streamed")
    ]


def word_tokenizer(vocabulary: int) -> Any:
    """Each token is a space and a number."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE({f"Ġ{id}": id for id in range(vocabulary)}, []))
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def generate_seconds(llm: LLM, requests: Requests) -> float:
    start = time.perf_counter()
    _check([result.text for result in llm.generate(requests.prompts, requests.counts, ignore_eos=True)], requests)
    return time.perf_counter() - start


def http_seconds(url: str, requests: Requests, streams: bool) -> float:
    """Plain sockets, and parsing after the clock has stopped, keep the client from being what is measured."""
    address, shared = urlsplit(url), {"temperature": 0, "ignore_eos": True, "stream": streams}
    pairs = zip(requests.prompts, requests.counts, strict=True)
    bodies = [json.dumps(shared | {"prompt": prompt, "max_tokens": count}) for prompt, count in pairs]
    head = f"POST {address.path}/completions HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json"

    async def post(body: str) -> bytes:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(f"{head}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        response = await reader.read()
        writer.close()
        return response

    async def post_all() -> list[bytes]:
        return await asyncio.gather(*map(post, bodies))

    start = time.perf_counter()
    responses = asyncio.run(post_all())
    seconds = time.perf_counter() - start
    _check(list(map(_text_of, responses)), requests)
    return seconds


def _text_of(response: bytes) -> str:
    lines = (line.removeprefix(b"data: ") for line in response.splitlines())
    objects = [json.loads(line) for line in lines if line.startswith(b"{")]
    if errors := [each["error"]["message"] for each in objects if "error" in each]:
        raise WrongOutput(errors[0])
    return "".join(each["choices"][0]["text"] for each in objects)


def _check(texts: list[str], requests: Requests) -> None:
    if [text.count(" ") for text in texts] != requests.counts:
        raise WrongOutput("not the number of tokens asked for")
