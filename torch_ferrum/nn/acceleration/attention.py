"""Takes the place of transformers' SDPA function, whose arguments it mirrors."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_ferrum.nn.acceleration.calls import attempt, can_run, wins
from torch_ferrum.nn.acceleration.padding import KeyRanges, Sequences
from torch_ferrum.nn.acceleration.symbols import UnprovenError, true_name
from torch_ferrum.ops.attention import MAX_HEAD_SIZE

MARK, ALWAYS = "_ferrum_attention", "_ferrum_always"
_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"


def is_sdpa(function: Any) -> bool:
    return function is registered or true_name(function) == _SDPA


def unless_registered(function: Any) -> Any:
    """Transformers' own function in the place of ours."""
    return _transformers_sdpa if function is registered else function


def _transformers_sdpa(*args: Any, **options: Any) -> Any:
    return sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward(*args, **options)


def registered(module: Any, *args: Any, **options: Any) -> tuple[Tensor, None]:
    """For transformers' table of functions. It passes on the calls of models that were not accelerated."""
    if getattr(module, MARK, None) is None or torch.jit.is_tracing():
        return _transformers_sdpa(module, *args, **options)
    return Attention(vars(module).get(ALWAYS, False), _transformers_sdpa)(module, *args, **options), None


@dataclass(eq=False)
class Attention:
    always: bool
    sdpa: Callable[..., tuple[Tensor, None]]
    may_skip_padding: bool = False
    """Whether its mask is worth reading for `KeyRanges`."""

    def __call__(
        self,
        module: Any,
        /,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *more: Any,
        _key_ranges: KeyRanges | Sequences | None = None,
        **options: Any,
    ) -> Tensor:
        if not (more or options.get("dropout")) and options.get("softcap") is None and options.get("cache") is None:
            attended = self._attend(module, query, key, value, attention_mask, _key_ranges, options)
            if attended is not None:
                return attended
        if type(attention_mask) is Sequences:
            raise UnprovenError
        return self.sdpa(module, query, key, value, attention_mask, *more, **options)[0]

    def _attend(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        ranges: KeyRanges | Sequences | None,
        options: dict[str, Any],
    ) -> Tensor | None:
        if not can_run(query, (key, value)) or query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
            return None
        (batch, _, queries, _), (key_batch, _, keys, size) = query.shape, key.shape
        scale, is_causal = options.get("scaling"), options.get("is_causal")
        if key_batch != batch or size > MAX_HEAD_SIZE:
            return None
        is_causal = queries > 1 and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
        causal = is_causal and mask is None
        if (bias := options.get("position_bias")) is not None:
            if causal or mask is not None or bias.dtype is not query.dtype:
                return None
            mask = bias
        attended = None if ranges is None else ranges.attend(query, key, value, scale)
        if attended is not None or type(mask) is Sequences:
            return attended
        facts = {"masked": mask is not None, "causal": is_causal}
        if not (self.always or is_dynamo_compiling() or wins("attention", query, key, **facts)):
            return None
        if mask is not None:
            fits = mask.ndim == 4 and mask.dtype in (torch.bool, query.dtype) and mask.shape[3] == keys
            if not fits or (mask.requires_grad and torch.is_grad_enabled()):
                return None
        if causal and queries > keys:
            return None
        if causal and queries < keys:  # SDPA aligns the first query with the first key; a static cache has unused ones
            key, value = key[:, :, :queries], value[:, :, :queries]
        attended = attempt("flash_attention", query, key, value, causal, scale, None, mask)
        return None if attended is None else attended.transpose(1, 2)
