"""The settings of a request and of an LLM, checked when they are made."""

import numbers
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from torch_ferrum.ops.checks import require

Settings = TypeVar("Settings", "SamplingParams", "EngineConfig")

MAX_LOGPROBS = 1024
_FLOAT32 = torch.finfo(torch.float32)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _check_integer(name: str, value: Any, least: int) -> None:
    require(is_integer(value) and value >= least, name, f"be an integer of at least {least}", value)


def _check_number(name: str, value: Any, low: float, high: float, need: str) -> None:
    require(isinstance(value, numbers.Real) and low <= float(value) <= high, name, need, value)


def _check_top_count(name: str, value: Any) -> None:
    is_count = value is None or (is_integer(value) and 0 <= value <= MAX_LOGPROBS)
    require(is_count, name, f"be None or an integer from 0 to {MAX_LOGPROBS}", value)


def from_options(kind: type[Settings], **options: Any) -> Settings:
    """`kind(**options)`, with an error for an unknown option that lists the known ones."""
    known = kind.__dataclass_fields__
    if unknown := options.keys() - known.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(known)}")
    return kind(**options)


@dataclass(frozen=True)
class SamplingParams:
    """How to continue a prompt. See `sample` for the order in which the settings apply."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = 0
    """0, -1 and None keep every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    """Without one, torch's generator supplies one for each prompt."""
    stop: str | Collection[str] = ()
    stop_token_ids: Collection[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    """Whether the new text leaves out the tokens that the tokenizer marks special."""
    logprobs: int | None = None
    """Asks for each new token's log-probability, and those of this many of the likeliest tokens."""

    def __post_init__(self) -> None:
        _check_integer("max_new_tokens", self.max_new_tokens, 0)
        _check_number("temperature", self.temperature, 0, _FLOAT32.max, "be finite and not negative")
        if self.top_k is not None:
            _check_integer("top_k", self.top_k, -1)
        _check_number("top_p", self.top_p, _FLOAT32.tiny, 1, "be above 0 and at most 1")
        _check_number("min_p", self.min_p, 0, 1, "be from 0 to 1")
        penalty = self.repetition_penalty
        _check_number("repetition_penalty", penalty, _FLOAT32.tiny, _FLOAT32.max, "be finite and positive")
        require(self.seed is None or is_integer(self.seed), "seed", "be an integer or None", self.seed)
        texts = isinstance(self.stop, Collection) and all(isinstance(s, str) and s for s in self.stop_strings)
        require(texts, "stop", "be a string or a list of strings, none of them empty", self.stop)
        ids = self.stop_token_ids
        require(isinstance(ids, Collection) and all(map(is_integer, ids)), "stop_token_ids", "be a list of ids", ids)
        skips = self.skip_special_tokens
        require(isinstance(skips, bool), "skip_special_tokens", "be True or False", skips)
        _check_top_count("logprobs", self.logprobs)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


@dataclass(frozen=True)
class EngineConfig:
    """How much work and memory an LLM takes on at once, and how it saves work."""

    max_batch: int = 256
    """Sequences in one step."""
    chunk_tokens: int = 2048
    """Tokens in one step. Longer prompts take several."""
    kv_cache_tokens: int | None = None
    """How far the KV cache may grow. By default, to 80% of the memory that is free after loading."""
    kv_cache_dtype: str | None = None
    """`int8` holds about twice as many tokens as 16 bits do. By default, the model's dtype."""
    reuse_prefixes: bool = True
    """A prompt that starts like an earlier sequence takes that part from the KV cache."""
    speculate: bool = False
    """Draft tokens from earlier text that ends alike, and verify several at once."""

    def __post_init__(self) -> None:
        _check_integer("max_batch", self.max_batch, 1)
        _check_integer("chunk_tokens", self.chunk_tokens, 1)
        if self.kv_cache_tokens is not None:
            _check_integer("kv_cache_tokens", self.kv_cache_tokens, 1)
        require(self.kv_cache_dtype in (None, "int8"), "kv_cache_dtype", "be None or int8", self.kv_cache_dtype)
        for name in ("reuse_prefixes", "speculate"):
            require(isinstance(getattr(self, name), bool), name, "be True or False", getattr(self, name))

    @property
    def max_rows(self) -> int:
        """Each sequence of a step takes at least one token."""
        return min(self.max_batch, self.chunk_tokens)
