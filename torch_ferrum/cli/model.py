"""The options of every command that loads a model."""

import argparse
import os
import sys
from typing import TYPE_CHECKING, Any

from torch_ferrum.quant.rounding import ACTIVATION_FORMATS, SCHEMES

if TYPE_CHECKING:
    from torch_ferrum.runner import LLM

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> Any:
    """Returns their group."""
    group = parser.add_argument_group("model")
    group.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hub name, a folder or a .gguf file (default: %(default)s)"
    )
    group.add_argument("--revision", help="a branch, tag or commit of a model on the Hub")
    group.add_argument("--adapter", metavar="LORA", help="merge this PEFT adapter: a folder or a Hub name")
    group.add_argument("--device", help="such as cpu, cuda, cuda:1 or mps (default: cuda if it has kernels, else cpu)")
    group.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], help="default: the checkpoint's")
    return group


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_checkpoint_arguments(parser)
    group.add_argument("--quantize", choices=SCHEMES, help="pack a float checkpoint's weights while it loads")
    group.add_argument(
        "--activations",
        choices=ACTIVATION_FORMATS,
        help="how far packed products may round their input (default: as the checkpoint declares)",
    )
    group.add_argument("--kv-cache-dtype", choices=["int8"], help="default: the model's dtype")
    group.add_argument(
        "--speculate", action="store_true", help="draft with the model's MTP layer, or from earlier text"
    )
    group.add_argument("--draft-model", metavar="MODEL", help="draft tokens with this smaller model")
    group.add_argument("--batch-invariant", action="store_true", help="give a prompt the same bits in any batch")
    group.add_argument("--tensor-parallel", action="store_true", help="split the model among the processes of torchrun")


def is_first_rank(args: argparse.Namespace) -> bool:
    """All ranks get the same results, so only one prints them."""
    return not args.tensor_parallel or os.environ.get("RANK", "0") == "0"


def load_model(args: argparse.Namespace) -> "LLM":
    from torch_ferrum.runner import LLM  # takes seconds, and needs the models extra

    names = ("activations", "revision", "adapter", "kv_cache_dtype", "speculate", "draft_model", "tensor_parallel")
    options = {name: getattr(args, name) for name in (*names, "batch_invariant")}
    options["progress"] = sys.stderr.isatty() and is_first_rank(args)
    return LLM(args.model, args.device, args.dtype, args.quantize, **options)


def can_chat(llm: "LLM") -> bool:
    from torch_ferrum.runner.chat import has_template

    return has_template(llm.tokenizer)
