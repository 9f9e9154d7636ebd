"""Holds new text to a JSON schema, a regular expression, a list of choices or a grammar, through llguidance."""

import functools
import json
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from torch_ferrum.runner.config import SamplingParams

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_KEPT_GRAMMARS = 64
# Given the choice, small models write white space without end.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """How far one request has come in its grammar."""

    def __init__(self, start: "LLMatcher", vocabulary: int) -> None:
        self._start, self.vocabulary = start, vocabulary
        self.error = ""

    @functools.cached_property
    def matcher(self) -> "LLMatcher":
        """Made on first use, so that requests that wait take no memory."""
        return self._start.deep_copy()

    def accept(self, token: int) -> str | None:
        """Returns the finish reason, once the text can go no further."""
        self.matcher.consume_token(token)
        if not self.matcher.is_stopped():
            return None
        self.error = self.matcher.get_error()
        return "constraint failed" if self.error else "stop"

    def after_each(self, drafts: Sequence[int]) -> list["Constraint | None"]:
        """As it would be after each draft token. Those that cannot be accepted get None."""
        states: list[Constraint | None] = []
        state = self
        for token in drafts[: self.matcher.validate_tokens(list(drafts))]:
            state = Constraint(state.matcher, self.vocabulary)
            state.accept(token)
            states.append(state)
        return states + [None] * (len(drafts) - len(states))

    def reset(self) -> None:
        vars(self).pop("matcher", None)


class ConstraintCompiler:
    def __init__(self, tokenizer: Callable[[], Any], vocabulary: int, end_tokens: frozenset[int]) -> None:
        self._tokens = functools.cache(functools.partial(_token_trie, tokenizer, vocabulary, end_tokens))
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(functools.partial(_compile, self._tokens))
        self._first_use = threading.Lock()

    def constraint_of(self, params: SamplingParams) -> Constraint | None:
        if not (kind := params.constraint_kind):
            return None
        with self._first_use:  # the trie takes a second to build, which threads that come together must not repeat
            vocabulary = self._tokens().vocab_size
        return Constraint(self._compile(kind, _source(kind, getattr(params, kind))), vocabulary)


def fill_bitmasks(constraints: Sequence[Constraint | None], rows: numpy.ndarray) -> None:
    """Writes a bit for each token that may come next into each row of bytes. None allows all."""
    from llguidance.numpy import fill_next_token_bitmask_par

    words = rows.view(numpy.int32)
    needed = max((-(-each.vocabulary // 32) for each in constraints if each), default=0)
    # A tokenizer may have more tokens than its model.
    target = words if needed <= words.shape[1] else numpy.empty((len(words), needed), numpy.int32)
    target[[row for row, each in enumerate(constraints) if not each]] = -1
    if matchers := [(each.matcher, row) for row, each in enumerate(constraints) if each]:
        fill_next_token_bitmask_par(_workers(), matchers, target)
    if target is not words:
        words[:] = target[:, : words.shape[1]]


@functools.cache
def _workers() -> "LLExecutor":
    return _llguidance().LLExecutor()


def _llguidance() -> Any:
    try:
        import llguidance.hf
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("constraints need llguidance: pip install 'torch_ferrum[constraints]'") from error
    return llguidance


def _token_trie(load_tokenizer: Callable[[], Any], vocabulary: int, end_tokens: frozenset[int]) -> "LLTokenizer":
    library, tokenizer = _llguidance(), load_tokenizer()
    if not (ends := sorted(token for token in end_tokens if 0 <= token < vocabulary)):
        raise ValueError("constraints need a model with an end token")
    try:
        return library.hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), ends)
    except ValueError as error:
        raise ValueError(f"constraints do not work with this model's tokenizer: {error}") from None


def _source(kind: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return json.dumps(_schema_of(value) if isinstance(value, type) else value, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{kind} is not JSON: {error}") from None


@functools.lru_cache(_KEPT_GRAMMARS)
def _schema_of(model: Any) -> Any:
    return model.model_json_schema()


def _compile(tokens: Callable[[], "LLTokenizer"], kind: str, source: str) -> "LLMatcher":
    library, trie = _llguidance(), tokens()
    try:
        if kind == "json_schema":
            grammar = library.LLMatcher.grammar_from_json_schema(source, defaults=JSON_LAYOUT)
        elif kind == "choices":  # as one terminal, since the parser takes only 2,000 alternatives
            choices = " | ".join(map(json.dumps, json.loads(source)))
            grammar = library.LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
        else:
            grammar = library.grammar_from(kind, source)
        # Verbose errors quote the text so far, and end up in logs.
        matcher = library.LLMatcher(trie, grammar, log_level=0, limits=library.LLParserLimits(verbose_errors=False))
    except ValueError as error:
        raise ValueError(f"{kind} cannot be enforced: {error}") from None
    matcher.compute_bitmask()  # finds a grammar that no text fits, and does work that every copy would repeat
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError(f"{kind} cannot be enforced: {problem}")
    return matcher
