"""What `quantize=` loses: the mean KL divergence from the float model, beside GGUF files of the same model.

Each file is compared with the largest scheme that is no larger. All run on our kernels, so only their weights differ.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.isolation import Job
from benchmarks.options import Options
from benchmarks.report import Ratio, Row
from torch_ferrum.runner import LLM

SCHEMES = ("int4", "int5", "int6")
_PASSAGES, _TOKENS = 4, 256


def jobs(options: Options, model: str, files: Sequence[Path], text: Path) -> Iterator[Job]:
    yield Job(f"{Path(model).name}/divergence", lambda row: _measure(model, files, text, options.device, row))


def _measure(model: str, files: Sequence[Path], text: Path, device: torch.device, row: Row) -> None:
    llm = LLM(model, device, "float32")
    ids = llm.tokenizer(text.read_text("utf-8"), verbose=False).input_ids
    if len(ids) < _PASSAGES * _TOKENS:
        raise ValueError(f"{text} must have {_PASSAGES * _TOKENS} tokens or more, got {len(ids)}")
    passages = [ids[at * len(ids) // _PASSAGES :][:_TOKENS] for at in range(_PASSAGES)]
    exact, sizes, row.unit = _log_probabilities(llm, passages), {}, "millinats"
    for name, source in (dict.fromkeys(SCHEMES, model) | {file.stem: str(file) for file in files}).items():
        del llm
        llm = LLM(source, device, "float32", name if source == model else None)
        row.figures[name] = 1e3 * float((exact.exp() * (exact - _log_probabilities(llm, passages))).sum(-1).mean())
        sizes[name] = llm._model.weight_bytes
    row.notes += [f"{name} takes {size / 1e6:,.1f} MB" for name, size in sizes.items()]
    for peer in (file.stem for file in files):
        if fitting := [scheme for scheme in SCHEMES if sizes[scheme] <= sizes[peer]]:
            ratio = row.figures[fitting[-1]] / row.figures[peer]
            row.ratios.append(Ratio(f"{fitting[-1]} / {peer}", ratio, 1, at_most=True))


def _log_probabilities(llm: LLM, passages: list[list[int]]) -> torch.Tensor:
    return torch.cat([llm.logits(passage).log_softmax(-1) for passage in passages])
