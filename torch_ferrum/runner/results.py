"""What `LLM.generate` and `LLM.stream` return."""

import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch_ferrum.runner import text
from torch_ferrum.runner.engine.request import Request


def check_finite(request: Request) -> None:
    if request.finish_reason == "not finite":
        raise FloatingPointError(
            f"the logits after token {len(request.tokens)} are not finite: the weights are damaged, or the model "
            "overflows this dtype (bfloat16 and float32 reach further than float16)"
        )


class _Result:
    def __init__(self, request: Request) -> None:
        self._request = request

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._request.tokens[: self._request.prompt_length]

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, with the one that stopped them."""
        return self._request.tokens[self._request.prompt_length :]

    @property
    def finish_reason(self) -> str | None:
        """`stop` for a stop token or string, and `length` for `max_new_tokens` or a full context."""
        return self._request.finish_reason


class Completion(_Result):
    """The continuation of one prompt."""

    def __init__(self, request: Request, tokenizer: Callable[[], Any]) -> None:
        super().__init__(request)
        self._tokenizer = tokenizer

    @functools.cached_property
    def text(self) -> str:
        """The new text, without special tokens and without the stop token or string."""
        if self._request.text:
            return "".join(self._request.text.pieces)
        return text.decode(self._tokenizer(), self.token_ids[: -1 if self.finish_reason == "stop" else None])

    def __repr__(self) -> str:
        return f"Completion(token_ids={self.token_ids}, finish_reason={self.finish_reason!r})"


class Stream(_Result, Iterator[str]):
    """Yields the text of a continuation. Closing or dropping it ends the work and frees its pages."""

    def __init__(self, request: Request, pieces: Generator[str, None, None]) -> None:
        super().__init__(request)
        self._pieces = pieces

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()
