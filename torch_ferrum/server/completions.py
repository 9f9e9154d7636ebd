"""`/v1/completions`: continues texts or token ids."""

import codecs
from collections.abc import Sequence
from typing import Any

from torch_ferrum.runner import AsyncStream, Completion, Delta
from torch_ferrum.server.generation import ChoiceWriter, Generation, Json
from torch_ferrum.server.protocol import CompletionRequest
from torch_ferrum.server.served_model import ServedModel
from torch_ferrum.server.vocabulary import Vocabulary, finite

_DEFAULT_MAX_TOKENS = 16  # as OpenAI specifies


class TextGeneration(Generation):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: ServedModel, request: CompletionRequest) -> None:
        prompts = [model.encode(prompt, f"prompt {index}") for index, prompt in enumerate(request.prompt)]
        options = model.options(request) | {
            "max_new_tokens": model.max_new_tokens(request, prompts, _DEFAULT_MAX_TOKENS),
            "logprobs": request.logprobs,
            "prompt_logprobs": request.logprobs if request.echo else None,
            "json_schema": request.response_format.required_schema(),
        }
        self._request, self._vocabulary = request, None if request.logprobs is None else model.vocabulary
        super().__init__(model, request, prompts, options)

    def _writer(self, prompt_index: int, source: Completion | AsyncStream) -> ChoiceWriter:
        request, prompt = self._request, self._request.prompt[prompt_index]
        if not isinstance(prompt, str) and (request.echo or self._vocabulary):
            prompt = self._model.llm.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        table = self._vocabulary and _LogprobTable(self._vocabulary, len(prompt), request.skip_special_tokens)
        echoes = request.echo

        def write(delta: Delta) -> Json | None:
            nonlocal echoes
            text, logprobs = prompt + delta.text if echoes else delta.text, table and table.of_new_tokens(delta)
            if echoes and table and logprobs:
                logprobs = {name: column + logprobs[name] for name, column in table.of_prompt(source).items()}
            echoes = False
            if not (text or logprobs or delta.finish_reason):
                return None
            return {"text": text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

        return write


class _LogprobTable:
    """OpenAI's four columns. An offset counts characters from the start of the prompt, echoed or not."""

    def __init__(self, vocabulary: Vocabulary, prompt_length: int, skips_special_tokens: bool) -> None:
        self._vocabulary, self._prompt_length = vocabulary, prompt_length
        self._new_text = _Cursor(vocabulary, prompt_length, vocabulary.special if skips_special_tokens else frozenset())

    def of_new_tokens(self, delta: Delta) -> Json:
        offsets = self._new_text.pass_over(delta.token_ids)
        return self._columns(delta.token_ids, delta.logprobs, delta.top_logprobs, offsets)

    def of_prompt(self, source: Completion | AsyncStream) -> Json:
        ids, cursor = source.prompt_token_ids, _Cursor(self._vocabulary, 0, frozenset())
        offsets = cursor.pass_over(ids)
        added = max(cursor.offset - self._prompt_length, 0)  # a tokenizer puts a start token or a space in front
        offsets = [max(offset - added, 0) for offset in offsets]
        return self._columns(ids, source.prompt_logprobs, source.prompt_top_logprobs, offsets)

    def _columns(self, ids: list[int], logprobs: Any, best: Any, offsets: list[int]) -> Json:
        return {
            "tokens": [self._vocabulary.text(token) for token in ids],
            "token_logprobs": [logprob and finite(logprob) for logprob in logprobs],
            "top_logprobs": [
                None if logprob is None else self._by_text(top | {token: logprob})
                for token, logprob, top in zip(ids, logprobs, best, strict=True)
            ],
            "text_offset": offsets,
        }

    def _by_text(self, logprobs: dict[int, float]) -> dict[str, float]:
        """Of two tokens with one text, the likelier stays."""
        by_text: dict[str, float] = {}
        for token, logprob in logprobs.items():
            by_text.setdefault(self._vocabulary.text(token), finite(logprob))
        return by_text


class _Cursor:
    """The place in a text that its tokens have reached."""

    def __init__(self, vocabulary: Vocabulary, offset: int, skipped: frozenset[int]) -> None:
        self.offset, self._vocabulary, self._skipped = offset, vocabulary, skipped
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def pass_over(self, ids: Sequence[int]) -> list[int]:
        """Returns where each token starts."""
        starts = []
        for token in ids:
            starts.append(self.offset)
            if token not in self._skipped:
                self.offset += len(self._decoder.decode(self._vocabulary.bytes(token)))
        return starts
