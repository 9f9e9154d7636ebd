"""Splits a model's text into content, reasoning and tool calls, by one of transformers' response templates."""

import json
import re
import uuid
from types import SimpleNamespace
from typing import Any

from torch_ferrum.runner import LLM

Template = dict[str, Any]

CONTENT, REASONING, CALLS = "content", "reasoning_content", "tool_calls"
REASONING_FIELDS = (REASONING, "reasoning", "thinking")
"""What templates call it."""

_AROUND_TAGS = re.compile(r"(?<=[>\]])|(?=[<\[])")


def template_of(llm: LLM) -> Template | None:
    """The tokenizer's own, or else the one that transformers' server keeps for the model's family."""
    try:
        from transformers.cli.serving.utils import get_response_template
    except ImportError:  # it is no public name
        return getattr(llm.tokenizer, "response_template", None)
    # Some releases take a model, and others its config.
    return get_response_template(llm.tokenizer, SimpleNamespace(config=llm.config, model_type=llm.config.model_type))


def delimiters_of(template: Template) -> str:
    """Roughly, all in one text. What ends plain content is left out, as it ends the turn too."""
    fields = (field for field in template["fields"].values() if field.keys() & {"open", "open_pattern"})
    return " ".join(map(str, fields)).replace("\\", "")


def with_fields(template: Template, **changes: dict[str, Any] | None) -> Template:
    """None removes a field."""
    return template | {"fields": {name: field for name, field in (template["fields"] | changes).items() if field}}


class _Stripper:
    """`str.strip` for a text that comes in pieces."""

    def __init__(self) -> None:
        self._has_begun, self._held = False, ""

    def __call__(self, piece: str) -> str:
        text = self._held + piece if self._has_begun else piece.lstrip()
        kept = text.rstrip()
        self._has_begun, self._held = self._has_begun or bool(kept), text[len(kept) :]
        return kept


class ReplyParser:
    """Gives the same message however the text is cut up. From a call that does not parse on, the text is content."""

    def __init__(
        self, tokenizer: Any, template: Template, prompt: str, tools: list[dict[str, Any]], max_calls: int | None
    ) -> None:
        self.calls = 0
        self._max_calls, self._has_calls = max_calls, CALLS in template["fields"]
        self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=tools)
        strips = {name: field.get("content_args", {}).get("strip", True) for name, field in template["fields"].items()}
        self._strippers = {name: _Stripper() if strip else str for name, strip in strips.items()}
        self._unparsed: list[str] = []
        for event in self._parser.initial_events:  # a message that the prompt has begun goes on unstripped
            if event["type"] == "region_chunk":
                self._strippers[event["field"]](event["text"].rstrip())

    def feed(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        """The fields of a message's delta."""
        delta: dict[str, Any] = {}
        # A piece that fails takes its events along, so no piece may hold more than one delimiter.
        for piece in _AROUND_TAGS.split(text) if self._has_calls else [text]:
            self._take(delta, piece)
        if finish_reason:
            self._take(delta, None, is_cut_off=finish_reason == "length")
        return delta

    def _take(self, delta: dict[str, Any], piece: str | None, is_cut_off: bool = False) -> None:
        """None ends the text."""
        self._unparsed.append(piece or "")
        try:
            if self._parser:
                for event in self._parser.finalize()[1] if piece is None else self._parser.feed(piece):
                    self._handle(delta, event, is_cut_off)
                return
        except (ValueError, KeyError, TypeError):
            self._parser = None
        append_text(delta, CONTENT, self._strippers.get(CONTENT, str)("".join(self._unparsed)))
        self._unparsed.clear()

    def _handle(self, delta: dict[str, Any], event: dict[str, Any], is_cut_off: bool) -> None:
        field, kind = event["field"], event["type"]
        if field == CALLS:
            if kind != "region_close":
                return
            if is_cut_off:
                raise ValueError("the call may lack some of its arguments")
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
            for function in [_function_of(call) for call in calls]:
                if self.calls != self._max_calls:
                    delta.setdefault(CALLS, []).append(call_delta(self.calls, function))
                    self.calls += 1
            self._unparsed.clear()
        elif kind == "region_chunk":
            append_text(
                delta, REASONING if field in REASONING_FIELDS else CONTENT, self._strippers[field](event["text"])
            )
            self._unparsed = ["".join(self._unparsed).rpartition(event["text"])[2]]
        elif field != CONTENT:  # that closes when a call opens, whose text is not parsed yet
            self._unparsed.clear()


def append_text(delta: dict[str, Any], name: str, text: str) -> None:
    if text:
        delta[name] = delta.get(name, "") + text


def _function_of(call: Any) -> dict[str, str]:
    function = call["function"]
    if not isinstance(name := function["name"], str):
        raise TypeError("a call's name must be a string")
    arguments = function.get("arguments", function.get("parameters", {}))
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"name": name, "arguments": text}


def call_delta(index: int, function: dict[str, str]) -> dict[str, Any]:
    """Mistral's chat templates take back only ids of nine letters or digits."""
    return {"index": index, "id": uuid.uuid4().hex[:9], "type": "function", "function": function}
