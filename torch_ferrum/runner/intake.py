"""Checks a call's prompts and options, and makes requests of them. Nothing runs until all have passed."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_ferrum.ops import checks
from torch_ferrum.runner import text
from torch_ferrum.runner.config import SamplingParams, from_options, is_integer
from torch_ferrum.runner.constraints import ConstraintCompiler
from torch_ferrum.runner.engine.request import Request
from torch_ferrum.runner.models.architecture import Architecture
from torch_ferrum.runner.text import Prompt

_SCORING = SamplingParams(max_new_tokens=0, prompt_logprobs=0)


class Intake:
    def __init__(
        self,
        shape: Architecture,
        context: tuple[str, int],
        tokenizer: Callable[[], Any],
        end_tokens: frozenset[int],
        suppressed: Any,
    ) -> None:
        """`context` is what limits a sequence, and to how many tokens. `suppressed` tokens are never drawn."""
        are_ids = isinstance(suppressed, list) and all(map(is_integer, suppressed))
        checks.require(are_ids, "the model's suppress_tokens", "be a list of token ids", suppressed)
        self._bans = {token: -math.inf for token in suppressed if 0 <= token < shape.vocabulary}
        self._shape, self._context, self._tokenizer, self._end_tokens = shape, context, tokenizer, end_tokens
        self._constraints = ConstraintCompiler(tokenizer, shape.vocabulary, end_tokens)
        self._groups = itertools.count(1)

    def encode(self, name: str, prompt: Prompt, params: SamplingParams) -> list[int]:
        answers_now = params.constraint_kind not in (None, "grammar")  # that can spell out special tokens itself
        return self._checked(name, text.encode(name, prompt, self._tokenizer, params.chat_options, answers_now))

    def batch(self, prompts: Sequence[Prompt], options: dict[str, Any]) -> list[Request]:
        prompts = _listed("prompts", prompts)
        shared = {"params": None, "names": None, "seed": None} | options
        lengths, seeds, owns, names = (
            _per_prompt(name, shared.pop(name), len(prompts)) for name in ("max_new_tokens", "seed", "params", "names")
        )
        requests: list[Request] = []
        checked: dict[str, SamplingParams] = {}
        for index, (prompt, length, seed, own) in enumerate(zip(prompts, lengths, seeds, owns, strict=True)):
            name, common = names[index] or f"prompt {index}", {"max_new_tokens": length, "seed": seed} | shared
            if own is not None:
                checks.require(isinstance(own, Mapping), "params", "hold a dict for each prompt", own)
                with _blamed_on(name):
                    params = self._params({**common, **own})
            elif (key := repr((length, seed))) in checked:
                params = checked[key]
            else:
                params = checked[key] = self._params(common)
            requests += self._samples(name, prompt, params)
        return requests

    def stream(self, prompt: Prompt, options: dict[str, Any]) -> Request:
        params = self._params(options)
        checks.require(params.n == 1, "n", "be 1 in a stream", params.n)
        return self._samples("the prompt", prompt, params, streams=True)[0]

    def _samples(self, name: str, prompt: Prompt, params: SamplingParams, streams: bool = False) -> list[Request]:
        """The `n` requests of one prompt."""
        ids = self.encode(name, prompt, params)
        # The last new token is never fed back, so it needs no position.
        max_length = min(len(ids) + params.max_new_tokens, self._context[1] + 1)
        stops = frozenset(params.stop_token_ids).union(() if params.ignore_eos else self._end_tokens)
        group = next(self._groups) if params.n > 1 else 0
        own: dict[str, Any] = {"stop_tokens": stops, "group": group, "rope_switch": self._shape.rope_switch}
        requests = [Request(list(ids), max_length, params, **own) for _ in range(params.n)]
        for index, request in enumerate(requests):
            request.constraint = self._constraints.constraint_of(params)
            if params.temperature:
                seed = torch.randint(2**63 - 1, (), device="cpu") if params.seed is None else int(params.seed) + index
                request.seed = int(seed)
            if streams or params.stop_strings:
                request.text = text.TextStream(self._tokenizer(), params.stop_strings, ids, params.skip_special_tokens)
        return requests

    def scoring(self, prompts: Sequence[Prompt], continuations: Sequence[str | Sequence[int]]) -> list[Request]:
        prompts, continuations = _listed("prompts", prompts), _listed("continuations", continuations)
        requests = []
        for index, continuation in enumerate(_per_prompt("continuations", continuations, len(prompts))):
            if not index or not _is_same_prompt(prompts[index], prompts[index - 1]):  # the choices of one question
                prompt = self.encode(f"prompt {index}", prompts[index], _SCORING)
            ids = prompt + text.encode_after(f"continuation {index}", prompt, continuation, self._tokenizer)
            self._checked(f"prompt {index} with its continuation", ids)
            switch = self._shape.rope_switch
            requests.append(Request(ids, len(ids), _SCORING, first_scored=len(prompt), rope_switch=switch))
        return requests

    def _params(self, options: dict[str, Any]) -> SamplingParams:
        """Also checked for what only the model can tell."""
        params = from_options(SamplingParams, **options)
        self._check_vocabulary("stop_token_ids", params.stop_token_ids)
        self._check_vocabulary("logit_bias", params.logit_bias or ())
        self._constraints.constraint_of(params)
        if self._bans:
            return dataclasses.replace(params, logit_bias={**(params.logit_bias or {}), **self._bans})
        return params

    def _checked(self, name: str, ids: list[int]) -> list[int]:
        limit, length = self._context
        if len(ids) > length:
            raise ValueError(f"{name} has {len(ids)} tokens, but the {limit} holds {length}")
        self._check_vocabulary(name, ids)
        return ids

    def _check_vocabulary(self, name: str, ids: Collection[int]) -> None:
        size = self._shape.vocabulary
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise ValueError(f"{name} has the token id {token}, outside the vocabulary of 0 to {size - 1}")


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None


def _is_same_prompt(one: Prompt, other: Prompt) -> bool:
    return one is other or (isinstance(one, str) and isinstance(other, str) and one == other)


def _listed(name: str, items: Any) -> list[Any]:
    if isinstance(items, Mapping):  # such as a message, or a tokenizer's result
        raise TypeError(f"expected a list of {name}, got a mapping with the keys {', '.join(map(repr, items))}")
    items = [items] if isinstance(items, str) else list(items)
    if items and isinstance(items[0], int | Mapping):
        raise TypeError(f"expected a list of {name}; put a single chat or list of token ids in a list")
    return items


def _per_prompt(name: str, value: Any, prompts: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple | range):
        return [value] * prompts
    checks.require(len(value) == prompts, name, f"have one value for each of the {prompts} prompts", len(value))
    return value
