"""The options of every command that generates text."""

import argparse
from pathlib import Path
from typing import Any

_NUMBERS = {
    "max_new_tokens": (int, "stop after this many tokens (default: 256)"),
    "temperature": (float, "0 is greedy (default: 0)"),
    "top_k": (int, "keep the k likeliest tokens (default: all)"),
    "top_p": (float, "keep the likeliest tokens that hold this share of the probability (default: 1)"),
    "min_p": (float, "drop tokens below this fraction of the likeliest one (default: 0)"),
    "repetition_penalty": (float, "above 1, discourages tokens seen before (default: 1)"),
    "presence_penalty": (float, "subtracted from the logit of each token written so far (default: 0)"),
    "frequency_penalty": (float, "the same, once for each time it was written (default: 0)"),
    "min_new_tokens": (int, "do not stop before this many tokens (default: 0)"),
    "seed": (int, "makes sampling repeatable"),
}


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    for name, (kind, description) in _NUMBERS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=description)
    group.add_argument("--stop", action="append", default=[], metavar="TEXT", help="stop at this text; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the model's end-of-text token")
    group.add_argument(
        "--keep-special-tokens",
        dest="skip_special_tokens",
        action="store_false",
        help="show special tokens, such as some models' thinking tags",
    )
    constraint = parser.add_argument_group("constraints").add_mutually_exclusive_group()
    constraint.add_argument("--json-schema", type=Path, metavar="FILE", help="answer in JSON that fits this schema")
    constraint.add_argument("--regex", metavar="PATTERN", help="answer with text that matches")
    constraint.add_argument("--choices", nargs="+", metavar="TEXT", help="answer with one of these")
    constraint.add_argument("--grammar", type=Path, metavar="FILE", help="answer within this Lark or GBNF grammar")


def sampling_options(args: argparse.Namespace) -> dict[str, Any]:
    from torch_ferrum.runner import SamplingParams  # takes seconds, and needs the models extra

    names = (*_NUMBERS, "stop", "ignore_eos", "skip_special_tokens", "regex", "choices")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    options |= {name: _read(path) for name in ("json_schema", "grammar") if (path := getattr(args, name))}
    SamplingParams(**options)  # a bad value should not wait for the model to load
    return options


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8; save the file as UTF-8") from None
