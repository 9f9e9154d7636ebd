"""Answer a prompt, or a file of them, with a language model."""

import argparse
import json
import sys
import time
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from torch_ferrum.cli.model import add_model_arguments, can_chat, is_first_rank, load_model
from torch_ferrum.cli.prompts import FORMATS, read_prompts
from torch_ferrum.cli.sampling import add_sampling_arguments, sampling_options
from torch_ferrum.cli.terminal import show

if TYPE_CHECKING:
    from torch_ferrum.runner import LLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="the text, or - to read it from standard input")
    source.add_argument(
        "--prompts", metavar="FILE", help="text, JSON or CSV with many prompts (- is standard input); writes JSON Lines"
    )
    parser.add_argument("--format", choices=FORMATS, help="of --prompts (default: by the file's suffix, else text)")
    parser.add_argument("--column", metavar="NAME", help="the CSV column that holds the prompts (default: prompt)")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> int:
    answer = _answer_one if args.prompts is None else _answer_file
    answer(args, sampling_options(args))
    return 0


def _answer_one(args: argparse.Namespace, options: dict[str, Any]) -> None:
    text = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n") if args.prompt == "-" else args.prompt
    if not text:
        raise ValueError("the prompt is empty")
    llm = load_model(args)
    stream = llm.stream(_as_asked(text, llm, args), **options)
    if not is_first_rank(args):
        list(stream)
        return

    start = time.perf_counter()
    first_at, first_count = start, 0
    for piece in stream:
        if not first_count:
            first_at, first_count = time.perf_counter(), len(stream.token_ids)
        show(piece)
    end, count = time.perf_counter(), len(stream.token_ids)
    show("\n")

    rate = (count - first_count) / (end - first_at) if count > first_count else count / (end - start)
    prompt = f"{len(stream.prompt_token_ids)} prompt tokens in {(first_at if first_count else end) - start:.2f} s"
    print(f"[{llm.device}: {prompt}, {count} new tokens at {rate:.1f} tokens/s]", file=sys.stderr)


def _answer_file(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Every line is checked before the first runs. Each answer is written once those before it are."""
    lines = read_prompts(args.prompts, args.format, args.column)
    llm = load_model(args)
    results = llm.completions([llm.encode(_as_asked(line.prompt, llm, args), line.name) for line in lines], **options)
    if not is_first_rank(args):
        list(results)
        return

    start, count = time.perf_counter(), 0
    for line, result in zip(lines, tqdm(results, total=len(lines), unit="prompt", disable=None), strict=True):
        record = {"line": line.number, "input": line.record, "text": result.text, "finish_reason": result.finish_reason}
        with tqdm.external_write_mode():
            # Half a surrogate pair, which JSON allows and UTF-8 does not, goes back to being an escape.
            sys.stdout.buffer.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            sys.stdout.buffer.flush()
        count += len(result.token_ids)
    rate = count / (time.perf_counter() - start)
    print(f"[{llm.device}: {len(lines)} prompts, {count} new tokens at {rate:.1f} tokens/s]", file=sys.stderr)


def _as_asked(prompt: Any, llm: "LLM", args: argparse.Namespace) -> Any:
    is_question = isinstance(prompt, str) and can_chat(llm) and not args.raw
    return [{"role": "user", "content": prompt}] if is_question else prompt
