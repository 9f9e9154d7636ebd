"""The options that need a value for each token of each row: penalties, logit bias and `min_new_tokens`."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ferrum.ops.sampling import penalize
from torch_ferrum.runner.engine.logprobs import as_indices
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.engine.transfer import upload

Settings = dict[str, Tensor]
"""Each has a value, or a row of values, for every row of a step. Greedy decoding has none."""

_NEVER = 1e30
"""Finite, so that a constraint that allows only banned tokens still finds one."""


class Table(NamedTuple):
    dtype: torch.dtype
    entries: Callable[[Request], Mapping[int, float]]
    """Those of a request's row that are not zero."""


def _seen(request: Request) -> Mapping[int, float]:
    return dict.fromkeys(request.tokens, 1)


def _counts(request: Request) -> Mapping[int, float]:
    return Counter(request.tokens[request.prompt_length :])


def _bias(request: Request) -> Mapping[int, float]:
    return {token: min(max(bias, -_NEVER), _NEVER) for token, bias in (request.params.logit_bias or {}).items()}


def _stops(request: Request) -> Mapping[int, float]:
    return dict.fromkeys(request.stop_tokens, 1)


TABLES = {
    "seen": Table(torch.bool, _seen),
    "counts": Table(torch.float32, _counts),
    "logit_bias": Table(torch.float32, _bias),
    "stops": Table(torch.bool, _stops),
}
HISTORIES = ("seen", "counts")
"""The tables that each draw changes."""


def fill(table: Tensor, entries: list[Mapping[int, float]]) -> None:
    """Overwrites the table, which has a row for each mapping."""
    table.zero_()
    width = table.shape[1]
    if places := [row * width + token for row, each in enumerate(entries) for token in each if 0 <= token < width]:
        values = [value for each in entries for token, value in each.items() if 0 <= token < width]
        is_pinned = table.is_cuda
        staged = torch.tensor(values, dtype=table.dtype, device="cpu", pin_memory=is_pinned)
        table.view(-1)[upload(places, table.device)] = staged.to(table.device, non_blocking=is_pinned)


def _new_scores(logits: Tensor) -> Tensor:
    """A replay on the CPU writes to this in place. An op's own result, it would allocate and then copy."""
    return torch.empty_like(logits, dtype=torch.float32)


def apply(logits: Tensor, settings: Settings) -> tuple[Tensor, dict[str, Any]]:
    """Applies, in vLLM's order, the settings that `ops.sample` does not know. Returns the scores and the others."""
    rest = dict(settings)
    if "logit_bias" in rest:
        logits = torch.add(logits, rest.pop("logit_bias"), out=_new_scores(logits))
    if "stops" in rest:
        is_early = rest.pop("stops") & (rest.pop("tokens_owed") > 0)[:, None]
        logits = _new_scores(logits).copy_(logits).masked_fill_(is_early, -_NEVER)
    if "counts" in rest:
        counts, frequency, presence = map(rest.pop, ("counts", "frequency_penalty", "presence_penalty"))
        logits = penalize(logits, counts, frequency, presence, rest.pop("repetition_penalty", None), rest.get("seen"))
    return logits, rest


def note_drawn(settings: Settings, tokens: Tensor) -> None:
    """`ops.sample` marks `seen` itself."""
    if "counts" in settings:
        ids = as_indices(tokens, settings["counts"].shape[1])
        settings["counts"].scatter_add_(1, ids, torch.ones_like(ids, dtype=torch.float32))
    if "tokens_owed" in settings:
        settings["tokens_owed"].sub_(1)


def note_drafts(settings: Settings, ids: Tensor, counts: Tensor) -> None:
    """Each row of `ids` has a token that is noted already, `counts` draft tokens, and copies of the last of them."""
    if "seen" in settings:
        settings["seen"].scatter_(1, ids, True)
    if "counts" in settings:
        columns = torch.arange(ids.shape[1], device=ids.device)
        settings["counts"].scatter_add_(1, ids.long(), ((columns > 0) & (columns <= counts[:, None])).float())
