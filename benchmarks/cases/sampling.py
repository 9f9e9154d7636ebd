"""Token selection from float32 logits. Names give rows x vocabulary."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import torch_ferrum
from benchmarks.cases.case import Case, Inputs, WrongOutput, calling, close_to, random
from benchmarks.peers import flashinfer

VOCABULARY, TOP_K, TOP_P = 128256, 50, 0.9


def _ours(logits: Tensor) -> Callable[[], Tensor]:
    seeds = torch.arange(len(logits), device=logits.device)
    top_k, top_p = torch.full_like(seeds, TOP_K), torch.full_like(seeds, TOP_P, dtype=torch.float32)
    return functools.partial(torch_ferrum.sample, logits, seeds, top_k=top_k, top_p=top_p)


def _nucleus(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The best tokens, and their probabilities with zeros beyond top-p."""
    best, tokens = logits.topk(TOP_K)
    weights = best.softmax(-1, dtype=torch.float32)
    return tokens, weights * (weights.cumsum(-1) - weights < TOP_P)


def _torch_sample(logits: Tensor) -> Tensor:
    tokens, weights = _nucleus(logits)
    return tokens.gather(-1, (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True))[:, 0]


def _in_nucleus(logits: Tensor) -> Callable[[Tensor], None]:
    tokens, weights = _nucleus(logits)
    least = logits.gather(-1, tokens).where(weights > 0, torch.inf).amin(-1)  # by value, as 16-bit logits often tie

    def check(drawn: Tensor) -> None:
        if not (logits.gather(-1, drawn[:, None])[:, 0] >= least).all():
            raise WrongOutput("drew a token that top-k and top-p exclude")

    return check


def selection(
    device: torch.device, rows: int, vocabulary: int = VOCABULARY, dtype: torch.dtype = torch.float32
) -> Iterator[Case]:
    def make() -> Inputs:
        return (random(device, dtype, rows, vocabulary, scale=3),)

    shape, moved = f"{rows}x{vocabulary}", rows * vocabulary * dtype.itemsize
    judged = device.type == "cuda" and rows == 1
    argmax = functools.partial(torch.argmax, dim=-1)
    peers = {"torch": calling(argmax)}
    yield Case(
        f"argmax/{shape}", make, calling(torch_ferrum.argmax), peers, close_to(argmax), moved, 0, 5 if judged else None
    )

    sample = functools.partial(flashinfer.sample, top_k=TOP_K, top_p=TOP_P)
    peers = {"torch": calling(_torch_sample), **flashinfer.offer(device, sample)}
    target, against = (4, [flashinfer.NAME]) if judged else (None, [])
    yield Case(f"sample/{shape}", make, _ours, peers, _in_nucleus, moved, 0, target, against)


def cases(device: torch.device) -> Iterator[Case]:
    for rows in (1, 64):
        yield from selection(device, rows)
