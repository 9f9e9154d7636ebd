"""One prompt on its way through the engine."""

import sys
from dataclasses import dataclass, field

import numpy

from torch_ferrum.runner.config import SamplingParams
from torch_ferrum.runner.constraints import Constraint
from torch_ferrum.runner.engine.logprobs import Logprobs
from torch_ferrum.runner.models.rope import RopeSwitch
from torch_ferrum.runner.text import TextStream

NEVER = sys.maxsize


@dataclass(slots=True)
class BlockTable:
    """A request's pages in one pool, by position."""

    pages: list[int]
    first: int = 0
    """The pages before this one have left the window, and belong to the request no more."""


def _needs(params: SamplingParams) -> frozenset[str]:
    needs = {
        "noise": params.temperature,
        "seen": params.repetition_penalty != 1,
        "counts": params.presence_penalty or params.frequency_penalty,
        "logit_bias": params.logit_bias,
        "stops": params.min_new_tokens,
        "mask": params.constraint_kind,
        "logprobs": params.logprobs is not None,
    }
    return frozenset(name for name, is_needed in needs.items() if is_needed)


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]
    """The prompt, then the new tokens that have reached the host."""
    max_length: int
    params: SamplingParams
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    text: TextStream | None = None
    constraint: Constraint | None = None
    group: int = 0
    """The samples of one prompt have the same, and share its pages even without prefix caching."""
    first_scored: int = 1
    """The position at which `prompt_logprobs` start."""
    rope_switch: RopeSwitch | None = None
    finish_reason: str | None = None
    """`stop`, `length`, `cancelled`, or a fault: `not finite` or `constraint failed`."""
    prompt_logprobs: Logprobs = field(init=False)
    logprobs: Logprobs = field(init=False)
    """Of the new tokens. They are written first, so there may be more of them."""

    needs: frozenset[str] = field(init=False)
    """What the sampler must do for it beyond greedy decoding."""
    prompt_length: int = field(init=False)
    length: int = field(init=False)
    """Also counts the tokens that queued steps will draw, unless those verify drafts."""
    cached: int = 0
    """Tokens that are in the KV cache once those steps have run."""
    tables: list[BlockTable] = field(default_factory=list)
    """One for each pool, while it runs."""
    capacity: int = 0
    """The positions that all of its tables reach."""
    page_hashes: list[bytes] = field(default_factory=list)
    is_long: bool = False
    """Whether its keys have the angles of a sequence beyond `rope_switch`."""
    slot: int = 0
    """Where its recurrent states are, while it runs."""
    next_snapshot: int = NEVER
    """No step takes it past this position, at which its states are copied for later prompts."""
    row: int | None = None
    """Its row in the latest step, if that drew its last token, which then waits on the device."""

    def __post_init__(self) -> None:
        self.prompt_length = self.length = len(self.tokens)
        self._choose_rope()
        self.needs = _needs(self.params)
        self.logprobs, self.prompt_logprobs = Logprobs(self.params.logprobs), Logprobs(self.params.prompt_logprobs)
        if self.length >= self.max_length:  # no new tokens were asked for
            if self.unscored:
                self.max_length += 1  # it runs like any other, and ends with its last score
            else:
                self.finish_reason = "length"

    @property
    def unscored(self) -> range:
        """The positions of the prompt whose log-probabilities are wanted, and have not reached the host."""
        if self.prompt_logprobs.top is None:
            return range(0)
        return range(self.first_scored + len(self.prompt_logprobs.best), self.prompt_length)

    @property
    def room(self) -> int:
        """How many more tokens its pages, its length, its next snapshot and its RoPE allow in the cache."""
        room = min(self.capacity, self.max_length - 1, self.next_snapshot) - self.cached
        if self.rope_switch and not self.is_long:
            return min(room, self.rope_switch.short_context - self.cached)
        return room

    @property
    def has_outgrown_rope(self) -> bool:
        """If so, it must leave the device, and compute all its keys anew."""
        return self.rope_switch is not None and not self.is_long and self.length > self.rope_switch.short_context

    @property
    def fault(self) -> Exception | None:
        if self.finish_reason == "not finite":
            return FloatingPointError(
                f"the logits after token {len(self.tokens)} are not finite: the weights are damaged, or the model "
                "overflows this dtype (bfloat16 and float32 reach further than float16)"
            )
        if self.finish_reason == "constraint failed" and self.constraint:
            return ValueError(f"{self.params.constraint_kind} cannot be enforced: {self.constraint.error}")
        return None

    def raise_fault(self) -> None:
        if fault := self.fault:
            raise fault

    def leave_device(self) -> None:
        self.tables, self.capacity, self.cached, self.row = [], 0, 0, None
        self.next_snapshot = NEVER
        self._choose_rope()

    def _choose_rope(self) -> None:
        if self.is_long != (is_long := self.rope_switch is not None and self.length > self.rope_switch.short_context):
            self.page_hashes, self.is_long = [], is_long

    def accept(self, token: int) -> None:
        """Takes the next token from the device. Steps queued before a stop was seen still bring some."""
        if self.finish_reason:
            return
        if token < 0:
            self.finish_reason = "not finite"
            return
        self.tokens.append(token)
        reason = "stop" if token in self.stop_tokens else "length" if len(self.tokens) == self.max_length else None
        if self.constraint:
            reason = self.constraint.accept(token) or reason
        if self.text:
            if token not in self.stop_tokens:
                self.text.push(token, len(self.tokens) - self.prompt_length > self.params.min_new_tokens)
            if reason:
                self.text.close()
            if self.text.stopped and reason != "constraint failed":
                reason = "stop"
        if reason:
            self.finish_reason = reason
            if self.constraint:
                self.constraint.reset()  # for its memory

    def accept_scores(self, position: int, values: numpy.ndarray, ids: numpy.ndarray) -> None:
        """Takes the log-probabilities of some of the prompt's tokens."""
        if numpy.isnan(values).any():
            self.finish_reason = "not finite"
            return
        self.prompt_logprobs.write(position - self.first_scored, values, ids)
        self._end_if_scored()

    def _end_if_scored(self) -> None:
        if not (self.unscored or self.params.max_new_tokens):
            self.finish_reason = "length"

    def rewind(self) -> None:
        """Forgets all that is on the device. Accepts the new tokens again, as the last may be half accepted."""
        if self.finish_reason:
            return
        self.tokens, new_tokens = self.tokens[: self.prompt_length], self.tokens[self.prompt_length :]
        self.text = self.text and self.text.blank()
        if self.constraint:
            self.constraint.reset()
        for token in new_tokens:
            self.accept(token)
        self._end_if_scored()
        self.length = len(self.tokens)
        self.leave_device()
