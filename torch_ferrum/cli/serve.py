"""Serve a language model over HTTP, with OpenAI's API."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from torch_ferrum.cli.model import add_model_arguments, load_model

_KEY_VARIABLE = "FERRUM_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"what clients must send (default: ${_KEY_VARIABLE}, else none)")
    add("--served-model-name", metavar="NAME", help="what clients call the model (default: as in --model)")
    add("--response-template", type=Path, metavar="FILE", help="JSON that tells reasoning and tool calls from content")
    add = parser.add_argument_group("limits").add_argument
    add("--max-sequences", type=_positive, metavar="N", help="running or waiting; more get a 429 (default: 2048)")
    add("--max-body-bytes", type=_positive, metavar="N", help="a larger request gets a 413 (default: 16 MiB)")
    add("--drain-seconds", type=_positive, default=300, metavar="N", help="to finish after SIGTERM (default: 300)")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.tensor_parallel:
        raise ValueError("serve cannot use --tensor-parallel, since only one rank would get the requests")
    if not 0 <= args.port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, got {args.port}")
    api_key = os.environ.get(_KEY_VARIABLE) if args.api_key is None else args.api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise ValueError(f"the API key is empty; to serve without one, leave out --api-key and unset {_KEY_VARIABLE}")
    options: dict[str, Any] = {name: n for name in ("max_sequences", "max_body_bytes") if (n := getattr(args, name))}
    options["response_template"] = args.response_template and _read_template(args.response_template)

    # These take seconds, and need the serve extra.
    from torch_ferrum.runner.engine.transfer import is_asynchronous
    from torch_ferrum.server import create_app, gate, process

    with process.bind(args.host, args.port) as listener:
        is_local = gate.is_loopback(listener.getsockname()[0])
        if not (is_local or api_key):
            print("ferrum: without --api-key, anyone who can reach this port may use the model", file=sys.stderr)
        llm = load_model(args)
        app = create_app(llm, args.served_model_name or args.model, api_key=api_key, loopback_only=is_local, **options)
        if is_asynchronous(llm.device):  # or the first requests would wait for captures
            llm.warm_up()
        process.run(app, listener, args.drain_seconds)
    return 0


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text}")
    return int(text)


def _read_template(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
