"""Answer a prompt with a language model."""

import argparse
import sys
import time

from torch_ferrum.cli.model import add_model_arguments, is_first_rank, load_model

_OPTIONS = {
    "max_new_tokens": (int, "stop after this many tokens (default: 256)"),
    "temperature": (float, "0 is greedy (default: 0)"),
    "top_k": (int, "keep the k likeliest tokens (default: all)"),
    "top_p": (float, "keep the likeliest tokens that hold this share of the probability (default: 1)"),
    "min_p": (float, "drop tokens below this fraction of the likeliest one (default: 0)"),
    "repetition_penalty": (float, "above 1, discourages tokens seen before (default: 1)"),
    "seed": (int, "makes sampling repeatable"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    add_model_arguments(parser)
    group = parser.add_argument_group("sampling")
    for name, (kind, description) in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=description)
    group.add_argument("--stop", action="append", default=[], metavar="TEXT", help="stop at this text; may be repeated")
    group.add_argument("--ignore-eos", action="store_true", help="go on past the model's end-of-text token")


def run(args: argparse.Namespace) -> int:
    from torch_ferrum.runner import Options  # takes seconds, and needs the models extra

    text = sys.stdin.read().removeprefix("\ufeff").replace("\r\n", "\n") if args.prompt == "-" else args.prompt
    if not text:
        raise ValueError("the prompt is empty")
    options = {name: value for name in (*_OPTIONS, "stop", "ignore_eos") if (value := getattr(args, name)) is not None}
    Options(**options)  # a bad value should not wait for the model to load
    llm = load_model(args)
    is_chat = llm.tokenizer.chat_template and not args.raw
    stream = llm.stream([{"role": "user", "content": text}] if is_chat else text, **options)
    if not is_first_rank(args):
        list(stream)
        return 0

    start = time.perf_counter()
    first_at, first_count = start, 0
    for piece in stream:
        if not first_count:
            first_at, first_count = time.perf_counter(), len(stream.token_ids)
        print(piece, end="", flush=True)
    end, count = time.perf_counter(), len(stream.token_ids)
    print(flush=True)

    rate = (count - first_count) / (end - first_at) if count > first_count else count / (end - start)
    prompt = f"{len(stream.prompt_token_ids)} prompt tokens in {(first_at if first_count else end) - start:.2f} s"
    print(f"[{llm.device}: {prompt}, {count} new tokens at {rate:.1f} tokens/s]", file=sys.stderr)
    return 0
