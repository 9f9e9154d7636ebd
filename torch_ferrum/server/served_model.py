"""An `LLM` with what the server has found out about it."""

import functools
import time
from typing import Any

from torch_ferrum.runner import LLM, SamplingParams, harmony
from torch_ferrum.server import replies
from torch_ferrum.server.errors import ApiError
from torch_ferrum.server.protocol import Request
from torch_ferrum.server.vocabulary import Vocabulary

_CONFIGURED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_PASSED_ON = (*_CONFIGURED, "logit_bias", "seed", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens")


class ServedModel:
    def __init__(self, llm: LLM, name: str, response_template: replies.Template | None = None) -> None:
        self.llm, self.name, self._created = llm, name, int(time.time())
        self.chat_template = str(llm.tokenizer.chat_template or "")
        self.has_channels = not response_template and harmony.is_spoken_by(llm.tokenizer)
        self.response_template = response_template or replies.template_of(llm)
        if self.response_template:
            llm.tokenizer.get_response_parser(self.response_template, prefix="")  # checks it
        self._is_suspect = False
        self._defaults = _sampling_defaults(llm.generation_config)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.llm.tokenizer, self.llm.config.vocab_size)

    def has_special_token(self, text: str) -> bool:
        return any(token in text for token in self._special_tokens)

    @functools.cached_property
    def _special_tokens(self) -> list[str]:
        return [token.content for token in self.llm.tokenizer.added_tokens_decoder.values() if token.special]

    def template_uses(self, variable: str) -> bool:
        """Without a template, the tokenizer formats chats in code, and refuses what it does not know."""
        return not self.chat_template or variable in self.chat_template

    def description(self) -> dict[str, Any]:
        known = {"id": self.name, "object": "model", "created": self._created, "owned_by": "ferrum"}
        return known | {"max_model_len": self.llm.context_length}

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise ApiError(f"this server has the model {self.name!r}, not {name!r}", "model", 404, "model_not_found")

    def failure(self, error: Exception) -> ApiError:
        reported = ApiError.of(error)
        self._is_suspect |= reported.status >= 500
        return reported

    async def check_health(self) -> None:
        """A device may fail for good. So after a failure, the model must give a token to count as well again."""
        if self._is_suspect:
            try:
                await self.llm.agenerate([[0]], 1)
            except Exception as error:
                raise ApiError(f"the model fails with {type(error).__name__}", status=503) from None
            self._is_suspect = False

    def options(self, request: Request) -> dict[str, Any]:
        """Those of `LLM.generate` that both endpoints take."""
        given = {name: getattr(request, name) for name in _PASSED_ON} | {"min_new_tokens": request.min_tokens}
        if request.top_p == 0:  # leaves only the best token
            given |= {"top_p": 1, "temperature": 0}
        return self._defaults | {name: value for name, value in given.items() if value is not None}

    def encode(self, prompt: Any, name: str, **chat_options: Any) -> list[int]:
        try:
            return self.llm.encode(prompt, name, **chat_options)
        except ValueError as error:
            is_too_long = str(error).endswith(f"holds {self.llm.context_length}")
            raise ApiError(str(error), code="context_length_exceeded" if is_too_long else None) from None

    def max_new_tokens(self, request: Request, prompts: list[list[int]], default: int | None) -> int:
        longest, context = max(map(len, prompts)), self.llm.context_length
        room = context + 1 - longest  # the last new token needs no position
        if request.token_limit is None:
            return default or room
        if request.token_limit > room:
            message = f"max_tokens is {request.token_limit}, but a prompt of {longest} tokens leaves room for {room}"
            raise ApiError(f"{message} in the context of {context}", "max_tokens", code="context_length_exceeded")
        return request.token_limit


def _sampling_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """The model's own, and else OpenAI's."""
    defaults = {name: config[name] for name in _CONFIGURED if config.get(name) is not None}
    defaults.setdefault("temperature", 1.0)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ValueError as error:
        raise ValueError(f"the model's generation config is not valid: {error}") from None
    return defaults
