"""Answer a prompt, or a file of them, with a language model."""

import argparse
import itertools
import json
import sys
import time
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from torch_ferrum.cli.answers import ShownReply, has_channels, in_channels
from torch_ferrum.cli.model import add_model_arguments, can_chat, is_first_rank, load_model
from torch_ferrum.cli.prompts import FORMATS, Line, read_prompts
from torch_ferrum.cli.sampling import add_sampling_arguments, sampling_options
from torch_ferrum.cli.terminal import show

if TYPE_CHECKING:
    from torch_ferrum.runner import LLM, Completion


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
    from torch_ferrum.runner.config import CONSTRAINTS  # takes seconds, and needs the models extra

    text = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n") if args.prompt == "-" else args.prompt
    if not text:
        raise ValueError("the prompt is empty")
    llm = load_model(args)
    reply = ShownReply(llm, _as_asked(text, llm, args), options)
    stream = reply.stream
    if not is_first_rank(args):
        list(stream)
        return

    start = time.perf_counter()
    first_at, first_count = start, 0
    for _ in reply:
        if not first_count:
            first_at, first_count = time.perf_counter(), len(stream.token_ids)
    end, count = time.perf_counter(), len(stream.token_ids)
    show("\n")
    if stream.finish_reason == "length" and options.keys() & CONSTRAINTS:
        print("[cut short by --max-new-tokens or by the model's context]", file=sys.stderr)

    rate = (count - first_count) / (end - first_at) if count > first_count else count / (end - start)
    prompt = f"{len(stream.prompt_token_ids)} prompt tokens in {(first_at if first_count else end) - start:.2f} s"
    print(f"[{llm.device}: {prompt}, {count} new tokens at {rate:.1f} tokens/s]", file=sys.stderr)


def _answer_file(args: argparse.Namespace, options: dict[str, Any]) -> None:
    """Every line is checked before the first runs. Each answer is written once those before it are."""
    lines = read_prompts(args.prompts, args.format, args.column)
    llm = load_model(args)
    prompts = [_as_asked(line.prompt, llm, args) for line in lines]
    splits = [_splits(llm, prompt, {**options, **line.options}) for line, prompt in zip(lines, prompts, strict=True)]
    to_split = {line.number for line in itertools.compress(lines, splits)}
    with_marks = {"skip_special_tokens": False}
    params = [{**line.options, **with_marks} if line.number in to_split else line.options or None for line in lines]
    results = llm.completions(prompts, params=params, names=[line.name for line in lines], **options)
    if not is_first_rank(args):
        list(results)
        return

    start, count = time.perf_counter(), 0
    asked = [*itertools.chain(*([line] * line.options.get("n", 1) for line in lines))]
    for line, result in zip(asked, tqdm(results, total=len(asked), unit="answer", disable=None), strict=True):
        record = _record_of(line, result) | (_by_channel(llm, result) if line.number in to_split else {})
        with tqdm.external_write_mode():
            # Half a surrogate pair, which JSON allows and UTF-8 does not, goes back to being an escape.
            sys.stdout.buffer.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
            sys.stdout.buffer.flush()
        count += len(result.token_ids)
    rate = count / (time.perf_counter() - start)
    print(f"[{llm.device}: {len(lines)} prompts, {count} new tokens at {rate:.1f} tokens/s]", file=sys.stderr)


def _splits(llm: "LLM", prompt: Any, options: dict[str, Any]) -> bool:
    return options.get("skip_special_tokens") is not False and has_channels(llm, prompt, options)


def _by_channel(llm: "LLM", result: "Completion") -> dict[str, str]:
    pieces = list(in_channels([result.text], llm.tokenizer.decode(result.prompt_token_ids)))
    kinds = {"text": False, "reasoning": True}
    return {
        name: "".join(each.as_text() for each in pieces if each.is_reasoning == kind) for name, kind in kinds.items()
    }


def _record_of(line: Line, result: "Completion") -> dict[str, Any]:
    record = {"line": line.number, "input": line.record, "text": result.text, "finish_reason": result.finish_reason}
    for prefix in ("", "prompt_"):
        if getattr(result, f"{prefix}logprobs") is not None:
            record |= {
                prefix + name: getattr(result, prefix + name) for name in ("token_ids", "logprobs", "top_logprobs")
            }
    return record


def _as_asked(prompt: Any, llm: "LLM", args: argparse.Namespace) -> Any:
    is_question = isinstance(prompt, str) and can_chat(llm) and not args.raw
    return [{"role": "user", "content": prompt}] if is_question else prompt
