"""What `LLM.generate` and `LLM.stream` return."""

import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

from torch_ferrum.runner import text
from torch_ferrum.runner.engine.request import Request


def check_finite(request: Request) -> None:
    if request.finish_reason == "not finite":
        raise FloatingPointError(
            f"the logits after token {len(request.tokens)} are not finite: the weights are damaged, or the model "
            "overflows this dtype (bfloat16 and float32 reach further than float16)"
        )


def _raise(error: Exception) -> NoReturn:
    raise error


class Completion:
    """The continuation of one prompt. It can be pickled and copied, and takes no model or tokenizer along."""

    def __init__(self, request: Request, tokenizer: Callable[[], Any]) -> None:
        self.prompt_token_ids = request.tokens[: request.prompt_length]
        self.token_ids = request.tokens[request.prompt_length :]
        """The new tokens, with the one that stopped them."""
        self.finish_reason = request.finish_reason
        """`stop` for a stop token or string, and `length` for `max_new_tokens` or a full context."""
        self._text: str | Callable[[], str]
        if request.text:
            self._text = "".join(request.text.pieces)
        else:  # decoded on first use, so token ids need no tokenizer
            prompt, end = request.prompt_length, -1 if self.finish_reason == "stop" else None
            tokens, skips = request.tokens, request.params.skip_special_tokens
            self._text = lambda: text.continuation(tokenizer(), tokens[:prompt], tokens[prompt:end], skips)

    @property
    def text(self) -> str:
        """What the new tokens add to the prompt's text, without the stop token or string."""
        if callable(self._text):
            self._text = self._text()
        return self._text

    def __getstate__(self) -> dict[str, Any]:
        try:
            return vars(self) | {"_text": self.text}
        except (FileNotFoundError, ValueError) as error:
            return vars(self) | {"_text": functools.partial(_raise, error)}

    def __repr__(self) -> str:
        return f"Completion(token_ids={self.token_ids}, finish_reason={self.finish_reason!r})"


class Stream(Iterator[str]):
    """Yields the text of a continuation. Closing or dropping it ends the work and frees its pages."""

    def __init__(self, request: Request, pieces: Generator[str, None, None]) -> None:
        self._request, self._pieces = request, pieces

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._request.tokens[: self._request.prompt_length]

    @property
    def token_ids(self) -> list[int]:
        """The new tokens so far."""
        return self._request.tokens[self._request.prompt_length :]

    @property
    def finish_reason(self) -> str | None:
        return self._request.finish_reason

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()
