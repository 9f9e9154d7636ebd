"""Fast, proven inference kernels for PyTorch, with a small model runner."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import torch

COMMANDS = ("generate", "chat", "serve", "quantize", "check", "tune", "info")
"""Each is a module here, with its help as its docstring, `add_arguments(parser)` and `run(args) -> exit status`."""

_USER_ERRORS = (ValueError, OSError, ModuleNotFoundError, FloatingPointError, torch.OutOfMemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferrum", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name in COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    try:
        return args.run(args)
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _USER_ERRORS as error:
        print(f"ferrum: {error}", file=sys.stderr)
        return 1
