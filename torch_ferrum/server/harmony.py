"""Replies in gpt-oss's channels: their parser, and the grammar that keeps them to a request's tools and format."""

import json
from typing import Any

from torch_ferrum.runner import harmony
from torch_ferrum.runner.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START
from torch_ferrum.server.grammar import LarkRules
from torch_ferrum.server.replies import CALLS, CONTENT, REASONING, append_text, call_delta
from torch_ferrum.server.tools import ToolChoice

_FUNCTIONS = "functions."


class ChannelParser:
    """As `ReplyParser`. A call that is cut off, is not JSON, or is to no function, stays in content."""

    def __init__(self, prompt: str, tools: ToolChoice, is_constrained: bool) -> None:
        self.calls, self._tools = 0, tools
        self._reader = harmony.Reader(prompt, answers_once=is_constrained)

    def feed(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        for piece in self._reader.feed(text) + (self._reader.close() if finish_reason else []):
            recipient = piece.recipient or ""
            if not (recipient.startswith(_FUNCTIONS) and self._tools.allowed and _is_object(piece.text)):
                append_text(delta, REASONING if piece.is_reasoning else CONTENT, piece.as_text())
            elif self.calls != self._tools.max_calls:
                function = {"name": recipient.removeprefix(_FUNCTIONS), "arguments": piece.text.strip()}
                delta.setdefault(CALLS, []).append(call_delta(self.calls, function))
                self.calls += 1
        return delta


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


class ChannelGrammar(LarkRules):
    """The model may reason first. It then answers or makes one call, as it was trained to."""

    def text(self, prompt: str, tools: ToolChoice, schema: dict[str, Any] | None) -> str:
        answer = "TEXT" if schema is None else self.json(schema)
        if harmony.Reader(prompt).is_in_message:
            return self.starting_with(answer)
        as_json, message = self.literal(f" {CONSTRAIN}json"), self.literal(MESSAGE)
        endings = [
            f'"commentary to={_FUNCTIONS}{each.name}" {as_json} {message} {self.arguments(each)}'
            for each in tools.allowed
        ]
        if not tools.is_required:
            endings.append(f'"final" ({as_json})? {message} {answer}')
        thought = [self.literal(f"analysis{MESSAGE}"), self.text_until(END), self.literal(f"{START}assistant{CHANNEL}")]
        return self.starting_with(f"{self.literal(CHANNEL)} ({' '.join(thought)})? ({' | '.join(endings)})")
