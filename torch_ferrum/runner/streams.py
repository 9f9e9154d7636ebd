"""Results that arrive bit by bit. Closing one, from any thread, or dropping it ends the work and frees its pages."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

from torch_ferrum.runner.async_calls import AsyncCall
from torch_ferrum.runner.calls import Call
from torch_ferrum.runner.engine.logprobs import TopLogprobs
from torch_ferrum.runner.results import Completion, Progress


class Completions(Iterator[Completion]):
    """Yields the results of a call, in order."""

    def __init__(self, call: Call, tokenizer: Callable[[], Any]) -> None:
        self._requests, self._tokenizer, self.close = call.finished_requests(), tokenizer, call.close

    def __next__(self) -> Completion:
        return Completion(next(self._requests), self._tokenizer)


class Stream(Progress, Iterator[str]):
    """Yields the text of a continuation."""

    def __init__(self, call: Call) -> None:
        super().__init__(*call.requests)
        self._pieces, self.close = call.pieces(), call.close

    def __next__(self) -> str:
        return next(self._pieces)


class Delta(NamedTuple):
    """What a stream has gained since the delta before."""

    text: str
    """May be empty, or lag behind the tokens: it holds no part of a character or of a stop string."""
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    finish_reason: str | None
    """Set in the last one."""


class AsyncStream(Progress, AsyncIterator[str]):
    """Yields the text of a continuation. A slow reader gets longer pieces, and does not hold the engine up."""

    def __init__(self, call: AsyncCall) -> None:
        super().__init__(*call.requests)
        self._call, self.close = call, call.close
        self._sent_tokens = self._sent_pieces = 0
        self._has_ended = False
        self._close_when_dropped = weakref.finalize(self, call.close)

    async def __anext__(self) -> str:
        while delta := await self._next_delta():
            if delta.text:
                return delta.text
        raise StopAsyncIteration

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Yields the text together with its tokens and their log-probabilities."""
        try:
            while delta := await self._next_delta():
                yield delta
        finally:
            self.close()

    async def aclose(self) -> None:
        """Like `close`, and waits until the engine has let go of the request."""
        self.close()
        if self._call.loop and not self._call.has_left:
            await self._call.wait()

    async def _next_delta(self) -> Delta | None:
        request, first = self._request, self._sent_tokens
        if self._has_ended or self._call.is_closed:
            return None
        try:
            await self._call.wait(lambda: len(request.tokens) > request.prompt_length + first)
        except BaseException:
            self._close_when_dropped.detach()  # it holds the call, whose error's traceback now holds this stream
            raise
        if self._call.is_closed:
            return None
        # The engine's thread writes these in the opposite order, so no text comes before its tokens.
        reason = request.finish_reason
        assert request.text
        pieces = request.text.pieces[self._sent_pieces :]
        tokens = request.tokens[request.prompt_length + first :]
        self._has_ended = bool(reason)
        request.raise_fault()
        self._sent_tokens, self._sent_pieces = first + len(tokens), self._sent_pieces + len(pieces)
        return Delta("".join(pieces), tokens, *request.logprobs.between(first, self._sent_tokens), reason)
