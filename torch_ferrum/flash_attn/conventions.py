"""Translates between FlashAttention's conventions and our ops'."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ferrum.ops import checks

UNLIMITED = 2**31 - 1
"""A lookahead past the end of any sequence."""


class Options(NamedTuple):
    """Under the names that `paged_attention` gives them."""

    scale: float | None
    window: int | None
    sinks: Tensor | None
    softcap: float | None
    lookahead: int

    @classmethod
    def of(
        cls, scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, s_aux: Tensor | None
    ) -> "Options":
        """`window_size` counts keys to the left and right of the query's own. `causal` overrides its right side."""
        checks.require(len(window_size) == 2, "window_size", "be a pair (left, right)", window_size)
        left, right = window_size
        lookahead = 0 if causal else UNLIMITED if right < 0 else right
        return cls(scale, None if left < 0 else left + 1, s_aux, None if softcap <= 0 else softcap, lookahead)

    @property
    def causal(self) -> bool:
        """Whether a query's position limits what it sees."""
        return self.window is not None or self.lookahead != UNLIMITED


def refuse_unsupported(alibi_slopes: Tensor | None, dropout_p: float = 0.0) -> None:
    if dropout_p != 0:
        raise NotImplementedError(f"torch_ferrum.flash_attn is for inference: dropout_p must be 0, got {dropout_p}")
    if alibi_slopes is not None:
        raise NotImplementedError(
            "torch_ferrum.flash_attn does not take alibi_slopes. Pass the bias as the mask of flash_attention"
        )


def check_layout(q: Tensor, leading: tuple[str, ...], **others: Tensor) -> None:
    """Names a wrong rank in the caller's terms. The ops check the sizes."""
    checks.tensor("q", q, (*leading, "nheads", "headdim"), *checks.FLOATS)
    for name, tensor in others.items():
        checks.tensor(name, tensor, (*leading, "nheads_k", "headdim"), q.dtype)


def even_boundaries(batch: int, length: int, device: torch.device) -> Tensor:
    """The `cu_seqlens` of sequences of one length."""
    if length == 0:
        return torch.zeros(batch + 1, dtype=torch.int32, device=device)
    return torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=device)


def softmax_lse(lse: Tensor) -> Tensor:
    """From `[..., tokens, heads]` to FlashAttention's `[..., heads, tokens]`, with +inf for a row that saw no key."""
    return lse.mT.contiguous().nan_to_num(math.nan, math.inf, math.inf)
