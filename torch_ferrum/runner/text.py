"""Turns prompts into token ids, and new tokens into text."""

import functools
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any

import numpy
from torch import Tensor

from torch_ferrum.runner import chat, harmony
from torch_ferrum.runner.config import is_integer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or a chat: a list of messages with a role and content."""

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 12  # a character takes up to four, and a chat ends in a few special ones


def encode(
    name: str,
    prompt: Prompt,
    tokenizer: Callable[[], Any],
    chat_options: Mapping[str, Any] = {},
    answers_now: bool = False,
) -> list[int]:
    items: Any = prompt.tolist() if isinstance(prompt, Tensor | numpy.ndarray) else prompt
    if isinstance(items, bytes) or not isinstance(items, Sequence):
        raise TypeError(f"{name} must be a string, a list of token ids or a chat, got {type(prompt).__name__}")
    if not items:
        raise ValueError(f"{name} is empty")
    if chat_options and not isinstance(items[0], Mapping):
        raise ValueError(f"{min(chat_options)} needs a chat, and {name} is not one")
    if isinstance(items, str):
        _check_unicode(name, items)
        return _not_empty(name, _with_one_start_token(items, tokenizer()))
    if isinstance(items[0], Mapping):
        messages = chat.checked_messages(name, items)
        for message in messages:
            _check_unicode(name, str(message["content"]))
        ids = _not_empty(name, chat.token_ids(name, messages, tokenizer(), **chat_options))
        return ids + harmony.answer_header(ids, tokenizer()) if answers_now else ids
    if set(map(type, items)) == {int}:
        return list(items)
    # Looking at each type once keeps this quick for long prompts.
    for item in dict(zip(map(type, items), items, strict=True)).values():
        if not is_integer(item):
            raise TypeError(f"{name} must hold integer token ids or chat messages, got {item!r}")
    return list(map(int, items))


def encode_after(name: str, prompt: list[int], new: str | Sequence[int], tokenizer: Callable[[], Any]) -> list[int]:
    """The tokens that add `new` to a prompt, whose own tokens stay as they are."""
    if not isinstance(new, str):
        if isinstance(new, Sequence) and any(isinstance(item, Mapping) for item in new[:1]):
            raise TypeError(f"{name} must be a string or a list of token ids, got a chat")
        return [] if isinstance(new, Sized) and not len(new) else encode(name, new, tokenizer)
    _check_unicode(name, new)
    plain = functools.partial(tokenizer().encode, add_special_tokens=False, verbose=False)
    # SentencePiece would put a space before a text of its own. If a token spans the joint, a line break stands in.
    for before in (decode(tokenizer(), prompt[-_CONTEXT_TOKENS:], skip_special_tokens=False), "\n"):
        known, ids = plain(before), plain(before + new)
        if ids[: len(known)] == known:
            return ids[len(known) :]
    return plain(new)


def _with_one_start_token(text: str, tokenizer: Any) -> list[int]:
    """A text that brings the start token itself, as a rendered chat does, gets no special token added."""
    ids = tokenizer.encode(text, verbose=False)
    if ids[:1] != ids[1:2]:
        return ids
    own = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return own if own == ids[1 : len(own) + 1] else ids


def _check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode: {error}") from None


def _not_empty(name: str, ids: list[int]) -> list[int]:
    if not ids:
        raise ValueError(f"{name} is empty once tokenized")
    return ids


def decode(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
    return tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)


def continuation(tokenizer: Any, prompt: Sequence[int], ids: Sequence[int], skip_special_tokens: bool) -> str:
    """The text that `ids` add to the prompt's."""
    return _decode_after(tokenizer, _context_of(tokenizer, prompt, skip_special_tokens), ids, skip_special_tokens)


def _context_of(tokenizer: Any, prompt: Sequence[int], skip_special_tokens: bool) -> list[int]:
    """A token's text depends on what comes before: SentencePiece drops a first space, and bytes decode as a run.

    So new tokens are decoded after the prompt's last whole characters.
    """
    for count in range(1, min(len(prompt), _CONTEXT_TOKENS)):
        text = decode(tokenizer, prompt[-count:], skip_special_tokens)
        if text and not text.startswith(_BROKEN):
            return list(prompt[-count:])
    return list(prompt)


def _decode_after(tokenizer: Any, context: list[int], ids: Sequence[int], skip_special_tokens: bool) -> str:
    known, text = (decode(tokenizer, each, skip_special_tokens) for each in (context, [*context, *ids]))
    # A byte that is left incomplete spoils the other characters of its run.
    is_whole = text.startswith(known) and not (known.endswith(_BROKEN) and text.startswith(_BROKEN, len(known)))
    return text[len(known) :] if is_whole else decode(tokenizer, ids, skip_special_tokens)


class _Skipped(str):
    """A special token that is left out of the text. A stop string may still spell it out, whole."""


class TextStream:
    """Decodes tokens as they come, into `pieces` that hold only whole characters and no part of a stop string."""

    def __init__(
        self, tokenizer: Any, stops: Sequence[str], prompt: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> None:
        self.pieces: list[str] = []
        self.stopped = False
        self._tokenizer, self._stops, self._skips = tokenizer, stops, skip_special_tokens
        self._prompt_end = self._context = _context_of(tokenizer, prompt, skip_special_tokens)
        self._undecoded: list[int] = []
        self._may_stop = True
        self._held: list[str] = []
        """Characters and skipped tokens that may turn out to start a stop string."""

    def blank(self) -> "TextStream":
        return TextStream(self._tokenizer, self._stops, self._prompt_end, self._skips)

    def push(self, token: int, may_stop: bool = True) -> None:
        self._may_stop = may_stop
        self._undecoded.append(token)
        text = self._new_text()
        if text and not text.endswith(_BROKEN):
            self._context, self._undecoded = self._undecoded, []
            self._release(text, is_last=False)
        elif self._stops:
            # The rest of a character may follow, unless the text before it already ends the stream.
            if text and _find_stop([*self._held, *text[:-1]], self._stops, may_stop)[1]:
                self.close()
            elif special := self._skipped_text(token):
                if text:  # no character goes on after a special token
                    self._context, self._undecoded = self._undecoded, []
                self._release([*text, _Skipped(special)], is_last=False)

    def close(self) -> None:
        if not self.stopped:
            self._release(self._new_text(), is_last=True)

    def _new_text(self) -> str:
        return _decode_after(self._tokenizer, self._context, self._undecoded, self._skips)

    def _skipped_text(self, token: int) -> str:
        return decode(self._tokenizer, [token], False) if self._skips and not decode(self._tokenizer, [token]) else ""

    def _release(self, new: Sequence[str], is_last: bool) -> None:
        units = [*self._held, *new]
        end, self.stopped = _find_stop(units, self._stops, self._may_stop)
        if is_last and not self.stopped:
            end = len(units)
        self._held = units[end:]
        if text := "".join(unit for unit in units[:end] if not isinstance(unit, _Skipped)):
            self.pieces.append(text)


def _find_stop(units: list[str], stops: Sequence[str], may_stop: bool) -> tuple[int, bool]:
    """Where the first whole stop string starts, and True. Else where the first may yet start, and False."""
    first_open = len(units)
    for start, unit in enumerate(units if stops else ()):
        for stop in stops:
            if stop.startswith(unit) and (rest := _unmatched(stop, units[start:])) is not None:
                if rest:
                    first_open = min(first_open, start)
                elif may_stop:
                    return start, True
    return first_open, False


def _unmatched(stop: str, units: list[str]) -> str | None:
    """What is left of `stop` after `units`, or None if they differ from it."""
    for unit in units:
        if stop.startswith(unit):
            stop = stop.removeprefix(unit)
        elif stop and not isinstance(unit, _Skipped):
            return None
    return stop
