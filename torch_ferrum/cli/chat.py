"""Hold a conversation with a language model. Ctrl-C cuts an answer short, and Ctrl-D ends the conversation."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from torch_ferrum.cli.answers import ShownReply
from torch_ferrum.cli.model import add_model_arguments, can_chat, load_model
from torch_ferrum.cli.sampling import add_sampling_arguments, sampling_options
from torch_ferrum.cli.terminal import show

_CLEAR = "/clear"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_model_arguments(parser)
    add_sampling_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.tensor_parallel:
        raise ValueError("chat cannot use --tensor-parallel, since only one rank would read what you type")
    options = sampling_options(args)
    llm = load_model(args)
    if not can_chat(llm):
        raise ValueError(f"{args.model} has no chat template; continue a text with `ferrum generate`")
    opening = [{"role": "system", "content": args.system}] if args.system else []
    history = opening
    for question in _questions():
        if question.strip() == _CLEAR:
            history = opening
            continue
        asked = [*history, {"role": "user", "content": question}]
        try:
            reply = ShownReply(llm, asked, options)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            print(f"ferrum: {error}. {_CLEAR} starts a new conversation.", file=sys.stderr)
            continue
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(reply.stream):
            list(reply)
        show("\n")
        if reply.stream.finish_reason == "length":
            print("[cut short by --max-new-tokens or by the model's context]", file=sys.stderr)
        # A SentencePiece model's first word comes with a space, which the template puts there itself.
        history = [*asked, {"role": "assistant", "content": reply.answer.removeprefix(" ")}]
    return 0


def _questions() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        import readline  # noqa: F401  gives `input` editing and a history

        print(f"{_CLEAR} starts a new conversation, and Ctrl-D ends it.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if is_typed else "").removeprefix("\ufeff").removesuffix("\r")).strip():
                yield line
