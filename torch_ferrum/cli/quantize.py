"""Pack a float checkpoint's weights, and save the result as a new checkpoint."""

import argparse
import sys

from torch_ferrum.cli.model import add_checkpoint_arguments
from torch_ferrum.quant.rounding import SCHEMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="where to save; it must be new or empty")
    group = add_checkpoint_arguments(parser)
    group.add_argument("--quantize", choices=SCHEMES, default="int4", help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    from torch_ferrum.runner import LLM  # takes seconds, and needs the models extra
    from torch_ferrum.runner.loader.saving import check_target

    folder = check_target(args.folder)
    options = {"revision": args.revision, "adapter": args.adapter, "progress": sys.stderr.isatty()}
    # Speculation loads a checkpoint's layer for drafting, if it has one, so that it is saved too.
    LLM(args.model, args.device, args.dtype, args.quantize, speculate=True, **options).save(folder)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"saved {size / 1e6:,.0f} MB of weights to {args.folder}", file=sys.stderr)
    return 0
