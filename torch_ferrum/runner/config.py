"""The settings of a request and of an LLM, checked when they are made."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from torch_ferrum.invariance import is_batch_invariant
from torch_ferrum.ops.checks import require

Settings = TypeVar("Settings", "SamplingParams", "EngineConfig")

MAX_LOGPROBS = 1024
MAX_SAMPLES = 2**16
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
CHAT_OPTIONS = ("tools", "chat_template_kwargs", "continue_final_message")
_REQUEST_INTEGERS = ("max_new_tokens", "min_new_tokens", "top_k", "seed", "n", "logprobs", "prompt_logprobs")
_LIMIT_INTEGERS = ("max_batch", "chunk_tokens", "long_chunk_tokens", "kv_cache_tokens", "state_snapshots")
_FLOAT32 = torch.finfo(torch.float32)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _use_python_integers(settings: object, names: Sequence[str]) -> None:
    """NumPy's overflow, and lack some of `int`'s methods."""
    for name in names:
        if is_integer(value := getattr(settings, name)):
            object.__setattr__(settings, name, int(value))


def _check_integer(name: str, value: Any, least: int) -> None:
    require(is_integer(value) and value >= least, name, f"be an integer of at least {least}", value)


def _check_number(name: str, value: Any, low: float, high: float, need: str) -> None:
    require(isinstance(value, numbers.Real) and low <= float(value) <= high, name, need, value)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_list(value: object, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(is_item, value))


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
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    n: int = 1
    """Results for each prompt. With a seed, they get that and the next ones."""
    min_new_tokens: int = 0
    """No stop token or string ends the text before it has this many tokens."""
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that is among the new ones."""
    frequency_penalty: float = 0.0
    """Subtracted once for each time that it is."""
    json_schema: Any = None
    """A dict, its JSON, or a pydantic model."""
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    """In llguidance's Lark, or GBNF."""
    tools: Sequence[Any] | None = None
    """JSON schemas or functions, for the chat template."""
    chat_template_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        _use_python_integers(self, _REQUEST_INTEGERS)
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
        require(not isinstance(self.ignore_eos, str), "ignore_eos", "be True or False", self.ignore_eos)
        for name in ("skip_special_tokens", "continue_final_message"):
            require(isinstance(getattr(self, name), bool), name, "be True or False", getattr(self, name))
        _check_top_count("logprobs", self.logprobs)
        _check_top_count("prompt_logprobs", self.prompt_logprobs)
        require(is_integer(self.n) and 0 < self.n <= MAX_SAMPLES, "n", f"be an integer from 1 to {MAX_SAMPLES}", self.n)
        self._check_penalties()
        self._check_constraint()
        tools, variables = self.tools, self.chat_template_kwargs
        are_tools = tools is None or _is_list(tools, lambda tool: isinstance(tool, dict) or callable(tool))
        require(are_tools, "tools", "be a list of JSON schemas or functions", tools)
        are_named = variables is None or (isinstance(variables, Mapping) and _is_list([*variables], _is_text))
        require(are_named, "chat_template_kwargs", "be a dict with strings as keys", variables)

    def _check_penalties(self) -> None:
        least, most = self.min_new_tokens, self.max_new_tokens
        _check_integer("min_new_tokens", least, 0)
        if least > most:
            raise ValueError(f"min_new_tokens must be at most max_new_tokens, which is {most}, got {least}")
        _check_number("presence_penalty", self.presence_penalty, -2, 2, "be from -2 to 2")
        _check_number("frequency_penalty", self.frequency_penalty, -2, 2, "be from -2 to 2")
        if (biases := self.logit_bias) is not None:
            is_by_id = isinstance(biases, Mapping) and all(map(is_integer, biases))
            require(is_by_id, "logit_bias", "be a dict with integer token ids as keys", biases)
            for bias in biases.values():
                _check_number("logit_bias", bias, -math.inf, _FLOAT32.max, "hold finite numbers or -inf")

    def _check_constraint(self) -> None:
        if not (kind := self.constraint_kind):
            return
        if others := [name for name in CONSTRAINTS if name != kind and getattr(self, name) is not None]:
            raise ValueError(f"{kind} and {others[0]} cannot be combined: a request takes one constraint")
        value = getattr(self, kind)
        if kind == "json_schema":
            is_schema = isinstance(value, dict | str) or (
                isinstance(value, type) and hasattr(value, "model_json_schema")
            )
            require(is_schema, kind, "be a dict, a JSON string or a pydantic model", value)
        elif kind == "choices":
            require(_is_list(value, _is_text) and len(value) > 0, kind, "be a list of one or more strings", value)
        else:
            require(_is_text(value), kind, "be a string", value)

    @functools.cached_property
    def constraint_kind(self) -> str | None:
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @functools.cached_property
    def chat_options(self) -> dict[str, Any]:
        """Those that are set."""
        return {name: value for name in CHAT_OPTIONS if (value := getattr(self, name))}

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
    long_chunk_tokens: int | None = None
    """The same while a single prompt fills the step and nothing decodes. By default, `chunk_tokens`."""
    kv_cache_tokens: int | None = None
    """How far the KV cache may grow. By default, to 80% of the memory that is free after loading."""
    kv_cache_dtype: str | None = None
    """`int8` holds about twice as many tokens as 16 bits do. By default, the model's dtype."""
    reuse_prefixes: bool = True
    """A prompt that starts like an earlier sequence takes that part from the KV cache."""
    speculate: bool = False
    """Verify several tokens at once, drafted by the checkpoint's multi-token prediction or else from earlier text."""
    state_snapshots: int | None = None
    """Copies of recurrent states that are kept for `reuse_prefixes`. By default, a tenth of the caches' memory."""
    batch_invariant: bool = field(default_factory=is_batch_invariant)
    """A sequence's logits have the same bits in any batch. By default, only for an LLM made in such a block."""

    def __post_init__(self) -> None:
        _use_python_integers(self, _LIMIT_INTEGERS)
        _check_integer("max_batch", self.max_batch, 1)
        _check_integer("chunk_tokens", self.chunk_tokens, 1)
        if self.long_chunk_tokens is not None:
            _check_integer("long_chunk_tokens", self.long_chunk_tokens, self.chunk_tokens)
        if self.kv_cache_tokens is not None:
            _check_integer("kv_cache_tokens", self.kv_cache_tokens, 1)
        if self.state_snapshots is not None:
            _check_integer("state_snapshots", self.state_snapshots, 0)
        require(self.kv_cache_dtype in (None, "int8"), "kv_cache_dtype", "be None or int8", self.kv_cache_dtype)
        for name in ("reuse_prefixes", "speculate", "batch_invariant"):
            require(isinstance(getattr(self, name), bool), name, "be True or False", getattr(self, name))

    @property
    def max_tokens(self) -> int:
        return self.long_chunk_tokens or self.chunk_tokens

    @property
    def max_rows(self) -> int:
        """Each sequence of a step takes at least one token."""
        return min(self.max_batch, self.chunk_tokens)
