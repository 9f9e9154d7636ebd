"""Files with a prompt on each line, as plain text or as JSON."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = ("text", "jsonl")
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


class Line(NamedTuple):
    number: int
    name: str
    """For messages."""
    record: Any
    """The line's text or JSON value, to be written beside the answer."""
    prompt: str | list[dict[str, Any]]


def read_prompts(path: str, kind: str | None) -> list[Line]:
    """`path` may be `-`. Without `kind`, the suffix decides."""
    source, data = ("standard input", sys.stdin.buffer.read()) if path == "-" else (path, Path(path).read_bytes())
    kind, lines = kind or _BY_SUFFIX.get(Path(path).suffix.lower()), []
    # Unlike text, bytes split only at real line ends, and not at the separators that Unicode allows in a JSON string.
    for number, raw in enumerate(data.splitlines(), 1):
        name = f"line {number} of {source}"
        if text := _decode(name, raw).rstrip():
            lines.append(Line(number, name, *(_from_json(name, text) if kind == "jsonl" else (text, text))))
    if not lines:
        raise ValueError(f"{source} holds no prompt")
    if kind is None and lines[0].record.lstrip().startswith("{"):
        raise ValueError(f"{lines[0].name} may be JSON or text: say which with --format jsonl or --format text")
    return lines


def _decode(name: str, raw: bytes) -> str:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 (at byte {error.start + 1}); save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds a zero byte; save the file as UTF-8 text")
    return text


def _from_json(name: str, text: str) -> tuple[Any, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"{name} is not one JSON value: {cause}") from None
    match record:
        case {"prompt": _, "messages": _}:
            raise ValueError(f'{name} has both "prompt" and "messages"')
        case str(prompt) | {"prompt": str(prompt)}:
            if not prompt:
                raise ValueError(f"{name} has an empty prompt")
            return record, prompt
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            return record, messages
    raise ValueError(
        f'{name} must be a string, {{"prompt": text}} or {{"messages": [{{"role": text, "content": text}}]}}'
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
