"""Tells the answer from the reasoning, for models that write the two in channels."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch_ferrum.cli.terminal import show

if TYPE_CHECKING:
    from torch_ferrum.runner import LLM
    from torch_ferrum.runner.harmony import Piece


def has_channels(llm: "LLM", prompt: Any, options: Mapping[str, Any]) -> bool:
    """Whether the reply will come in channels. A constraint leaves no room for their marks."""
    from torch_ferrum.runner import config, harmony  # takes seconds, and needs the models extra

    is_chat = isinstance(prompt, list) and any(isinstance(message, Mapping) for message in prompt[:1])
    return is_chat and not any(map(options.get, config.CONSTRAINTS)) and harmony.is_spoken_by(llm.tokenizer)


def in_channels(texts: Iterable[str], prompt: str) -> Iterator["Piece"]:
    """`texts` must keep their special tokens. A call counts as part of the answer."""
    from torch_ferrum.runner import harmony

    reader = harmony.Reader(prompt)
    for text in texts:
        yield from reader.feed(text)
    yield from reader.close()


class ShownReply:
    """Streams a reply to the terminal: the answer to standard output, and any reasoning to standard error."""

    def __init__(self, llm: "LLM", prompt: Any, options: Mapping[str, Any]) -> None:
        self._has_channels, self._shows_marks = has_channels(llm, prompt, options), not options["skip_special_tokens"]
        self.stream = llm.stream(prompt, **{**options, "skip_special_tokens": False} if self._has_channels else options)
        self.answer = ""
        """So far."""

    def __iter__(self) -> Iterator[None]:
        """Shows a piece at each step."""
        if not self._has_channels:
            for text in self._as_it_is():
                self.answer += text
                yield
            return
        has_reasoned = False
        for piece in in_channels(self._as_it_is() if self._shows_marks else self.stream, ""):
            self.answer += "" if piece.is_reasoning else piece.as_text()
            if not self._shows_marks:
                if has_reasoned and not piece.is_reasoning:
                    show("\n\n", sys.stderr)
                show(piece.as_text(), sys.stderr if (has_reasoned := piece.is_reasoning) else sys.stdout)
            yield

    def _as_it_is(self) -> Iterator[str]:
        for text in self.stream:
            show(text)
            yield text
