"""Runs the choices of one request, and frames them as one response or as a stream of events."""

import asyncio
import contextlib
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from typing import Any, ClassVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from torch_ferrum.runner import AsyncStream, Completion, Delta
from torch_ferrum.server.errors import json_response, refusals
from torch_ferrum.server.protocol import Request
from torch_ferrum.server.served_model import ServedModel

Json = dict[str, Any]
ChoiceWriter = Callable[[Delta], Json | None]
"""Turns each delta of one choice into its fields, or into None if there is nothing to send yet."""


class Generation(ABC):
    """A request that has passed its checks. Making one tokenizes, and may compile a grammar."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, request: Request, prompts: list[list[int]], options: Json) -> None:
        self._model, self._prompts, self._n, self._options = model, prompts, request.n, options
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model.name}
        self._sends_usage = request.stream_options.include_usage
        self._streams = [self._open(ids, draw) for ids in prompts for draw in range(request.n) if request.stream]

    @abstractmethod
    def _writer(self, prompt_index: int, source: Completion | AsyncStream) -> ChoiceWriter: ...

    def _whole_choice(self, fields: Json) -> Json:
        """From the fields of a chunk that holds everything."""
        return fields

    async def whole(self) -> Response:
        with refusals():
            results = await self._model.llm.agenerate(self._prompts, n=self._n, **self._options)
        is_large = len(results) > 1 or self._options["logprobs"] is not None
        return await asyncio.to_thread(self._response, results) if is_large else self._response(results)

    def _response(self, results: list[Completion]) -> Response:
        choices = []
        for index, result in enumerate(results):
            delta = Delta(result.text, result.token_ids, result.logprobs, result.top_logprobs, result.finish_reason)
            fields = self._writer(index // self._n, result)(delta)
            assert fields
            choices.append({"index": index, **self._whole_choice(fields)})
        usage = self._usage(sum(len(result.token_ids) for result in results))
        return json_response({**self._head, "object": self.whole_object, "choices": choices, "usage": usage})

    def streamed(self, pause: Callable[[], float]) -> Response:
        """After each chunk, a choice gathers text for `pause()` seconds."""
        return _EventStream(self._events(pause))

    async def _events(self, pause: Callable[[], float]) -> AsyncGenerator[str, None]:
        head = {**self._head, "object": self.chunk_object} | ({"usage": None} if self._sends_usage else {})
        choices = [self._chunks(index, stream, pause) for index, stream in enumerate(self._streams)]
        try:
            with refusals():
                async with contextlib.aclosing(_merged(choices) if choices[1:] else choices[0]) as chunks:
                    async for choice in chunks:
                        yield _event({**head, "choices": [choice]})
            if self._sends_usage:
                usage = self._usage(sum(len(stream.token_ids) for stream in self._streams))
                yield _event({**head, "choices": [], "usage": usage})
        except Exception as error:  # the status has been sent
            yield _event(self._model.failure(error).body())
        yield "data: [DONE]\n\n"

    async def _chunks(self, index: int, stream: AsyncStream, pause: Callable[[], float]) -> AsyncGenerator[Json, None]:
        write = self._writer(index // self._n, stream)
        async with contextlib.aclosing(stream.deltas()) as deltas:
            async for delta in deltas:
                if fields := write(delta):
                    yield {"index": index, **fields}
                if not delta.finish_reason and (seconds := pause()):
                    await asyncio.sleep(seconds)

    def _open(self, ids: list[int], draw: int) -> AsyncStream:
        seed = self._options.get("seed")
        options = self._options if seed is None else self._options | {"seed": seed + draw}  # as `generate` does for n
        return self._model.llm.astream(ids, **options)

    def _usage(self, new_tokens: int) -> Json:
        prompts = sum(map(len, self._prompts))
        return {"prompt_tokens": prompts, "completion_tokens": new_tokens, "total_tokens": prompts + new_tokens}


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _merged(sources: list[AsyncGenerator[Json, None]]) -> AsyncGenerator[Json, None]:
    """Yields the items of all, as they come. The first error ends them all."""
    items: asyncio.Queue[Json | Exception | None] = asyncio.Queue(len(sources))

    async def forward(source: AsyncGenerator[Json, None]) -> None:
        try:
            async with contextlib.aclosing(source):
                async for item in source:
                    await items.put(item)
        except Exception as error:
            await items.put(error)
        await items.put(None)

    tasks = [asyncio.create_task(forward(source)) for source in sources]
    try:
        for _ in tasks:
            while item := await items.get():
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in tasks:
            task.cancel()


class _EventStream(StreamingResponse):
    """Closes its events when it is cancelled, which the gate does if the client leaves."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._events):
            await self.stream_response(send)
