"""Harmony, the chat format of gpt-oss. A reply is a run of messages, each on a channel and maybe for a recipient.

<|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>answer<|return|>
<|channel|>commentary to=functions.name <|constrain|>json<|message|>arguments<|call|>
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
EFFORTS = ("low", "medium", "high")

_BREAKS = tuple(end + START for end in (END, CALL, RETURN))
_BREAK = re.compile("|".join(map(re.escape, _BREAKS)))
_HEADER_START = re.compile(r"(assistant)?\s*(<\||to=|to$|$)")
_RECIPIENT = re.compile(r"to=([\w.-]+)")

Json = dict[str, Any]


def is_spoken_by(tokenizer: Any) -> bool:
    return CHANNEL in str(tokenizer.chat_template) and {CHANNEL, MESSAGE, CALL} <= tokenizer.get_added_vocab().keys()


def answer_header(chat: Sequence[int], tokenizer: Any) -> list[int]:
    """What must follow a chat for the next token to begin the answer. Nothing, in other formats."""
    if is_spoken_by(tokenizer) and tokenizer.decode(chat[-16:]).endswith(f"{START}assistant"):
        return tokenizer.encode(f"{CHANNEL}final{MESSAGE}", add_special_tokens=False)
    return []


class Piece(NamedTuple):
    """Some text of a message. One for a recipient comes whole."""

    text: str
    is_reasoning: bool
    recipient: str | None = None

    def as_text(self) -> str:
        return f"to={self.recipient} {self.text}" if self.recipient else self.text


class Reader:
    """Gives the same text however the reply is cut up. Messages of one kind are set apart by an empty line.

    With `answers_once`, the first message that is not reasoning runs to the end, whatever marks its text spells out.
    """

    def __init__(self, prompt: str = "", answers_once: bool = False) -> None:
        self._answers_once, self._held = answers_once, ""
        self._header: str | None = None
        self._gaps: dict[bool, str] = {}
        """What goes before the next text of reasoning, and of the answer."""
        self.feed(prompt.rpartition(START)[2].removeprefix("assistant"))

    @property
    def is_in_message(self) -> bool:
        return self._header is not None

    def feed(self, text: str) -> list[Piece]:
        searched = max(len(self._held) - max(map(len, _BREAKS)), 0)
        self._held += text
        return list(self._read(searched))

    def close(self) -> list[Piece]:
        if self._header is None:  # a header that was cut off says nothing, but a reply without one is an answer
            return [] if _HEADER_START.match(self._held) else list(self._take(len(self._held)))
        return list(self._take(min(len(self._held.removesuffix(end)) for end in (END, CALL, RETURN))))

    def _read(self, searched: int) -> Iterator[Piece]:
        while self._header is not None or self._begin_message(searched):
            piece = self._piece("")
            may_end = not self._answers_once or piece.is_reasoning
            if not (may_end and (found := _BREAK.search(self._held, searched if piece.recipient else 0))):
                if not piece.recipient:
                    yield from self._take(len(self._held) - _open_break(self._held) * may_end)
                return
            yield from self._take(found.start())
            self._held, self._header, searched = self._held[len(found[0]) :], None, 0
            self._gaps = dict.fromkeys(self._gaps, "\n\n")

    def _begin_message(self, searched: int) -> bool:
        if (end := self._held.find(MESSAGE, searched)) >= 0:
            self._header, self._held = self._held[:end], self._held[end + len(MESSAGE) :]
        return end >= 0

    def _piece(self, text: str) -> Piece:
        header = self._header or ""
        recipient = found[1] if (found := _RECIPIENT.search(header)) else None
        return Piece(text, not recipient and f"{CHANNEL}analysis" in header, recipient)

    def _take(self, length: int) -> Iterator[Piece]:
        piece, self._held = self._piece(self._held[:length]), self._held[length:]
        if piece.recipient:
            yield piece
        elif piece.text:
            yield piece._replace(text=self._gaps.get(piece.is_reasoning, "") + piece.text)
            self._gaps[piece.is_reasoning] = ""


def _open_break(text: str) -> int:
    """The length of the end of `text` that may turn out to start a break between messages."""
    return max(size for each in _BREAKS for size in range(len(each)) if text.endswith(each[:size]))


def for_template(messages: Sequence[Json]) -> list[Json]:
    """OpenAI's messages, such that gpt-oss's chat template drops none of their text.

    It reads instructions only from the first message, only a message's first call, and reasoning as `thinking`.
    """
    instructions = [each["content"] for each in messages if each["role"] in ("system", "developer")]
    waiting = [each for each in reversed(messages) if each["role"] not in ("system", "developer")]
    ordered: list[dict] = [{"role": "developer", "content": "\n\n".join(instructions)}] if instructions else []
    while waiting:
        if not (calls := (message := waiting.pop()).get("tool_calls")):
            ordered.append(message)
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        texts = (message.get(field) for field in ("thinking", "reasoning_content", "content"))
        thinking = "\n\n".join(filter(None, texts))
        for call in calls:
            ordered.append({"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]})
            own = next((each for each in results if each.get("tool_call_id") in (None, call.get("id"))), None)
            thinking = ""
            if own:
                results.remove(own)
                ordered.append(own)
        ordered += results
    return ordered


def described(tool: Any) -> Any:
    """The template fails on a tool without a description."""
    if isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping):
        return {**tool, "function": {"description": "", **function}}
    return tool
