"""Files of prompts: plain text with one on each line, JSON Lines, a JSON array, or CSV with a header."""

import contextlib
import csv
import json
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

FORMATS = ("text", "jsonl", "json", "csv")
_BY_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_DELIMITERS = ",;\t|"
_COLUMN = "prompt"
_TITLE_LINES = 5
_OPENAI_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "response_format": "json_schema",
}
_JSON_START = re.compile(r'\{|\[\s*($|["{\[])')


class Line(NamedTuple):
    number: int
    """Of the line where it starts, or its place in a JSON array."""
    name: str
    """For messages."""
    record: Any
    """The line's text, JSON value or cells, to be written beside the answer."""
    prompt: str | list[dict[str, Any]]
    options: Mapping[str, Any] = {}


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    prompt_at: int


def read_prompts(path: str, kind: str | None, column: str | None = None) -> list[Line]:
    """`path` may be `-`. Without `kind`, the suffix decides."""
    source, data = ("standard input", sys.stdin.buffer.read()) if path == "-" else (path, Path(path).read_bytes())
    kind = kind or ("csv" if column else _BY_SUFFIX.get(Path(path).suffix.lower()))
    if column and kind != "csv":
        raise ValueError(f"--column is for CSV, not for --format {kind}")
    csv.field_size_limit(2**31 - 1)
    # Unlike text, bytes split only at real line ends, and not at the separators that Unicode allows in a JSON string.
    texts = [_decode(f"line {number} of {source}", raw) for number, raw in enumerate(data.splitlines(), 1)]
    if kind not in (None, "text"):
        texts = _unfenced(texts)
    lines = [
        Line(number, f"line {number} of {source}", text, text)
        for number, text in enumerate(map(str.rstrip, texts), 1)
        if text
    ]
    if lines and kind is None:
        _refuse_other_formats(lines)
    elif lines and kind != "text":
        lines = list(_from_csv(source, texts, column or _COLUMN) if kind == "csv" else _from_json(source, texts, lines))
    if not lines:
        raise ValueError(f"{source} holds no prompt")
    return lines


def _decode(name: str, raw: bytes) -> str:
    try:
        text = raw.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 (at byte {error.start + 1}); save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds a zero byte; save the file as UTF-8 text")
    return text


def _unfenced(texts: list[str]) -> list[str]:
    """A table or JSON that was copied from a chat may still stand in its Markdown fence."""
    filled = [at for at, text in enumerate(texts) if text.strip()]
    ends = filled[:1] + filled[-1:]
    is_fenced = all(texts[at].startswith("```") for at in ends)
    return ["" if is_fenced and at in ends else text for at, text in enumerate(texts)]


def _refuse_other_formats(lines: list[Line]) -> None:
    first = lines[0].record.lstrip()
    if _JSON_START.match(first):
        raise ValueError(f"{lines[0].name} may be JSON or text: say which with --format json or --format text")
    if _header_in(first, _COLUMN):
        raise ValueError(f"{lines[0].name} may be a CSV header or text: say which with --format csv or --format text")


def _from_json(source: str, texts: list[str], lines: list[Line]) -> Iterator[Line]:
    """One value that fills the file, or one on each line."""
    try:
        whole = json.loads("\n".join(texts))
    except (ValueError, RecursionError) as error:
        if getattr(error, "msg", None) != "Extra data":
            raise _not_json(f"line {getattr(error, 'lineno', 1)} of {source}", error) from None
        for line in lines:
            try:
                record = json.loads(line.record)
            except (ValueError, RecursionError) as error:
                raise _not_json(line.name, error) from None
            yield _json_line(line.number, line.name, record)
        return
    if isinstance(whole, list) and not _is_chat(whole):
        yield from (_json_line(number, f"item {number} of {source}", item) for number, item in enumerate(whole, 1))
    else:
        yield _json_line(lines[0].number, lines[0].name, whole)


def _not_json(name: str, error: Exception) -> ValueError:
    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return ValueError(f"{name} is not one JSON value: {cause}")


def _json_line(number: int, name: str, record: Any) -> Line:
    match record:
        case {"prompt": _, "messages": _}:
            raise ValueError(f'{name} has both "prompt" and "messages"')
        case str(prompt) | {"prompt": str(prompt)}:
            if not prompt:
                raise ValueError(f"{name} has an empty prompt")
            return Line(number, name, record, prompt, _options_in(name, record))
        case {"messages": messages} | messages if _is_chat(messages):
            return Line(number, name, record, messages, _options_in(name, record))
    raise ValueError(
        f'{name} must be a string, {{"prompt": text}} or {{"messages": [{{"role": text, "content": text}}]}}'
    )


def _options_in(name: str, record: Any) -> dict[str, Any]:
    """The fields that are named like the runner's options. A null leaves the command's own value."""
    from torch_ferrum.runner import SamplingParams  # takes seconds, and needs the models extra

    fields = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    if openai_names := [key for key in _OPENAI_NAMES if key in fields]:
        raise ValueError(f'{name} has "{openai_names[0]}", which is called "{_OPENAI_NAMES[openai_names[0]]}" here')
    options = {key: value for key, value in fields.items() if key in SamplingParams.__dataclass_fields__}
    if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are strings
        options["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
    return options


def _is_chat(value: Any) -> bool:
    def is_message(each: Any) -> bool:
        return isinstance(each, dict) and "role" in each and (each.get("content") is not None or "tool_calls" in each)

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _header_in(text: str, column: str) -> Header | None:
    for delimiter in _DELIMITERS:
        with contextlib.suppress(csv.Error, ValueError):
            (cells,) = csv.reader([text], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() for cell in cells]
            at = [name.casefold() for name in names].index(column.strip().casefold())
            return Header(delimiter if len(names) > 1 else "\x1f", names, at)  # with one column, a comma is only text
    return None


def _find_header(source: str, texts: list[str], column: str) -> tuple[int, Header]:
    """A title may come before it, but no row of the table. Returns its line's number too."""
    above: list[str] = []
    for number, text in enumerate(texts, 1):
        if header := _header_in(text, column):
            rows = csv.reader(above, delimiter=header.delimiter)
            if len(header.names) == 1 or all(sum(map(bool, row)) < len(header.names) for row in rows):
                return number, header
        above += [text] if text.strip(f"{_DELIMITERS} ") else []
        if len(above) > _TITLE_LINES:
            break
    fix = "add one, name another with --column, or take each line as a prompt with --format text"
    raise ValueError(f"{source} has no header with a column {column!r}: {fix}")


def _from_csv(source: str, texts: list[str], column: str) -> Iterator[Line]:
    skipped, (delimiter, names, at) = _find_header(source, texts, column)
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"line {skipped} of {source} has two columns named {twice[0]!r}")
    rows = csv.reader(
        (f"{text}\n" for text in texts[skipped:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = skipped + 1
    try:
        for cells in rows:
            name, cells = f"line {number} of {source}", [cell.rstrip() for cell in cells]
            if any(cells[len(names) :]):
                raise ValueError(
                    f"{name} has more cells than the header: put a cell that holds {delimiter!r} in quotes"
                )
            if any(cells) and cells != names:
                if not any(cells[at : at + 1]):
                    raise ValueError(f"{name} has an empty prompt")
                pairs = enumerate(zip(names, cells, strict=False), 1)
                record = {key or f"column {place}": cell for place, (key, cell) in pairs if key or cell}
                yield Line(number, name, record, cells[at])
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {number} of {source} is not valid CSV: {error}") from None
