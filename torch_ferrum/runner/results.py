"""What a request has produced."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch_ferrum.runner import text
from torch_ferrum.runner.engine.logprobs import TopLogprobs
from torch_ferrum.runner.engine.request import Request


def _raise(error: Exception) -> NoReturn:
    raise error


def _prompt_logprobs(request: Request) -> tuple[list[float | None] | None, list[TopLogprobs | None] | None]:
    """Nothing predicts the first token."""
    chosen, best = request.prompt_logprobs.between(0, request.prompt_length)
    return (None, None) if chosen is None or best is None else ([None, *chosen], [None, *best])


class Completion:
    """The continuation of one prompt. It can be pickled and copied, and takes no model or tokenizer along."""

    def __init__(self, request: Request, tokenizer: Callable[[], Any]) -> None:
        self.prompt_token_ids = request.tokens[: request.prompt_length]
        self.token_ids = request.tokens[request.prompt_length :]
        """The new tokens, with the one that stopped them."""
        self.finish_reason = request.finish_reason
        """`length` for `max_new_tokens` or a full context, else `stop`."""
        self.logprobs, self.top_logprobs = request.logprobs.between(0, len(self.token_ids))
        self.prompt_logprobs, self.prompt_top_logprobs = _prompt_logprobs(request)
        self._text: str | Callable[[], str]
        if request.text:
            self._text = "".join(request.text.pieces)
        else:  # decoded on first use, so token ids need no tokenizer
            prompt, end = (
                request.prompt_length,
                -1 if self.token_ids and self.token_ids[-1] in request.stop_tokens else None,
            )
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


class Progress:
    """The fields of a `Completion`, as far as a running request has them."""

    def __init__(self, request: Request) -> None:
        self._request = request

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

    @property
    def logprobs(self) -> list[float] | None:
        return self._request.logprobs.between(0, len(self.token_ids))[0]

    @property
    def top_logprobs(self) -> list[TopLogprobs] | None:
        return self._request.logprobs.between(0, len(self.token_ids))[1]

    @property
    def prompt_logprobs(self) -> list[float | None] | None:
        return _prompt_logprobs(self._request)[0]

    @property
    def prompt_top_logprobs(self) -> list[TopLogprobs | None] | None:
        return _prompt_logprobs(self._request)[1]
