"""The grammar that keeps a reply to its `tool_choice` and `response_format`, and the template that reads that reply.

A reasoning model may think first. Calls are JSON between tags, which is the own format of Qwen and many others.
"""

import json
import re
from typing import Any

from torch_ferrum.runner.constraints import JSON_LAYOUT
from torch_ferrum.server.protocol import Function
from torch_ferrum.server.replies import CALLS, CONTENT, REASONING_FIELDS, Template, with_fields
from torch_ferrum.server.tools import ToolChoice
from torch_ferrum.server.vocabulary import Vocabulary

_OPEN, _CLOSE = "<tool_call>", "\n</tool_call>"  # no JSON string holds a line break, so none can close a call
_CALL_FIELD = {
    "open": _OPEN,
    "close": _CLOSE,
    "repeats": True,
    "content": "json",
    "transform": {"function": "{content}"},
}
_JSON_FIELD = {"open_pattern": r'(?=[\[{"\dtfn-])'}  # runs to the end, whatever tags its strings hold
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def is_own_call_format(tokenizer: Any, template: Template | None) -> bool:
    """Whether the model writes its calls like the grammar."""
    if not template:
        return False
    function = {"name": "f", "arguments": {"x": 1}}
    try:
        message = tokenizer.parse_response(f"{_OPEN}\n{json.dumps(function)}{_CLOSE}", template, prefix="")
        return [call["function"] for call in message[CALLS]] == [function]
    except (ValueError, KeyError, TypeError):
        return False


def reading_template(own: Template | None, tools: ToolChoice, schema: dict[str, Any] | None) -> Template:
    fields = own["fields"] if own else {}
    thoughts = {name: fields[name] for name in REASONING_FIELDS if name in fields}
    template = (own or {"start_anchor_pattern": r"\Z"}) | {"fields": thoughts}
    content = {"content": "text"} if schema is None else _JSON_FIELD
    return with_fields(template, **{CALLS: _CALL_FIELD if tools.allowed else None, CONTENT: content})


class LarkRules:
    """Builds a grammar in llguidance's Lark."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rules = [r"TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]

    def starting_with(self, start: str) -> str:
        """The whole grammar."""
        return "\n".join([f"start: {start}", *self._rules])

    def arguments(self, function: Function) -> str:
        return self.json({"type": "object"} | (function.parameters or _NO_PARAMETERS))

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_LAYOUT})}")

    def literal(self, text: str) -> str:
        return " ".join(self._vocabulary.lark_items(text))

    def text_until(self, delimiter: str) -> str:
        first, *rest = self._vocabulary.lark_items(delimiter)
        if first.startswith("<["):
            return " ".join([self.text_without(delimiter), first, *rest])
        return " ".join([self.rule(f"TEXT {first}", "[lazy]"), *rest])

    def text_without(self, delimiter: str) -> str:
        """Ordinary tokens could spell a control token out, and the parser would take that for the real one."""
        pattern = re.sub(r"\W", lambda match: f"\\x{{{ord(match[0]):x}}}", delimiter)
        return self.rule(f"TEXT & ~/(?s:.*){pattern}(?s:.*)/", stem="PROSE")

    def rule(self, body: str, options: str = "", stem: str = "rule") -> str:
        """Returns its name. One in capitals is a single lexeme."""
        name = f"{stem}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


class ReplyGrammar(LarkRules):
    def text(self, template: Template, events: list[dict[str, Any]], tools: ToolChoice, schema: dict | None) -> str:
        """`events` are those of the part of the reply that the prompt holds."""
        answers = [] if tools.is_required or schema is None else [self.json(schema)]
        if tools.allowed:
            bodies = self.rule(" | ".join(map(self._call_body, tools.allowed)))
            more = "" if tools.max_calls == 1 else f' ("\\n" {self.literal(_OPEN)} {bodies})*'
            may_talk = not answers and not tools.is_required
            answers.append(f"{self.text_until(_OPEN) if may_talk else self.literal(_OPEN)} {bodies}{more}")
            answers += [self.text_without(_OPEN)] if may_talk else []
        return self.starting_with(f"{self._thought(template, events)} ({' | '.join(answers)})")

    def _thought(self, template: Template, events: list[dict[str, Any]]) -> str:
        field: dict[str, Any] = next(
            (template["fields"][name] for name in REASONING_FIELDS if name in template["fields"]), {}
        )
        opener, closer = _first(field.get("open")), _first(field.get("close"))
        kinds = [event["type"] for event in events if event["field"] in REASONING_FIELDS]
        if not closer or kinds[-1:] == ["region_close"]:
            return ""
        rest = f"{self.text_until(closer)} GAP?"
        return rest if kinds else f"({self.literal(opener)} {rest})?" if opener else ""

    def _call_body(self, function: Function) -> str:
        head = f'\n{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        return f"{json.dumps(head, ensure_ascii=False)} {self.arguments(function)} {self.literal('}' + _CLOSE)}"


def _first(delimiters: str | list[str] | None) -> str | None:
    return delimiters[0] if isinstance(delimiters, list) else delimiters
