"""Turns prompts into token ids, and new tokens into text."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import numpy
from torch import Tensor

from torch_ferrum.runner.config import is_integer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or a chat: a list of messages with a role and content."""


def encode(name: str, prompt: Prompt, tokenizer: Callable[[], Any]) -> list[int]:
    items: Any = prompt.tolist() if isinstance(prompt, Tensor | numpy.ndarray) else prompt
    if isinstance(items, bytes) or not isinstance(items, Sequence):
        raise TypeError(f"{name} must be a string, a list of token ids or a chat, got {type(prompt).__name__}")
    if not items:
        raise ValueError(f"{name} is empty")
    if isinstance(items, str):
        return _tokenize(name, items, tokenizer(), add_special_tokens=True)
    if not isinstance(items[0], Mapping):
        # Looking at each type once keeps this quick for long prompts.
        for item in dict(zip(map(type, items), items, strict=True)).values():
            if not is_integer(item):
                raise TypeError(f"{name} must hold integer token ids or chat messages, got {item!r}")
        return list(map(int, items))
    if not all(isinstance(message, Mapping) and "role" in message and "content" in message for message in items):
        raise ValueError(f"each message of {name} must have a role and content")
    if not tokenizer().chat_template:
        raise ValueError(f"{name} is a chat, but the model has no chat template")
    try:
        text = tokenizer().apply_chat_template(list(items), add_generation_prompt=True, tokenize=False)
    except jinja2.TemplateError as error:  # as when the roles must alternate
        raise ValueError(f"the model's chat template refuses {name}: {error}") from None
    return _tokenize(name, text, tokenizer(), add_special_tokens=False)


def _tokenize(name: str, text: str, tokenizer: Any, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None
    if ids := tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False):
        return ids
    raise ValueError(f"{name} is empty once tokenized")


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Decodes tokens as they come, into `pieces` that hold only whole characters and no part of a stop string."""

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self.pieces: list[str] = []
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._held = ""  # may turn out to start a stop string
        # A token's text can depend on the one before, so the latest decoded tokens stay as context.
        self._context: list[int] = []
        self._undecoded: list[int] = []

    def blank(self) -> "TextStream":
        return TextStream(self._tokenizer, self._stops)

    def push(self, token: int) -> None:
        self._undecoded.append(token)
        text = self._new_text()
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            # The rest of a character may follow, unless the text before it already ends the stream.
            if any(stop in self._held + text[:-1] for stop in self._stops):
                self.close()
        elif text:
            self._context, self._undecoded = self._undecoded, []
            self._release(text, is_last=False)

    def close(self) -> None:
        if not self.stopped:
            self._release(self._new_text(), is_last=True)

    def _new_text(self) -> str:
        known = decode(self._tokenizer, self._context)
        text = decode(self._tokenizer, self._context + self._undecoded)
        # Byte tokens decode as a run: one that is left incomplete would spoil the characters before it.
        return text[len(known) :] if text.startswith(known) else decode(self._tokenizer, self._undecoded)

    def _release(self, new_text: str, is_last: bool) -> None:
        text = self._held + new_text
        end = len(text)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.stopped = min(found), True
        elif self._stops and not is_last:
            end = next((at for at in range(end) if any(stop.startswith(text[at:]) for stop in self._stops)), end)
        self._held = text[end:]
        if end:
            self.pieces.append(text[:end])
