"""`/v1/chat/completions`: answers a chat."""

import functools
from collections.abc import Callable
from typing import Any

from torch_ferrum.runner import AsyncStream, Completion, Delta
from torch_ferrum.runner.text import decode
from torch_ferrum.server import grammar
from torch_ferrum.server.chat_prompt import encode_chat
from torch_ferrum.server.errors import ApiError
from torch_ferrum.server.generation import ChoiceWriter, Generation, Json
from torch_ferrum.server.harmony import ChannelGrammar, ChannelParser
from torch_ferrum.server.protocol import ChatRequest
from torch_ferrum.server.replies import CALLS, CONTENT, ReplyParser, delimiters_of, with_fields
from torch_ferrum.server.served_model import ServedModel
from torch_ferrum.server.tools import ToolChoice
from torch_ferrum.server.vocabulary import Vocabulary, finite

Reading = tuple[Callable[[], ReplyParser | ChannelParser | None], Json]
"""What makes a parser for each reply, and the options of `generate` that it needs."""


class ChatGeneration(Generation):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        tools, schema = ToolChoice.of(request), request.response_format.required_schema()
        if not model.has_channels:
            tools = _as_template_allows(model, tools, schema)
        ids = encode_chat(model, request, tools)
        options = model.options(request) | {
            "max_new_tokens": model.max_new_tokens(request, [ids], model.llm.generation_config.get("max_new_tokens")),
            "logprobs": request.top_logprobs if request.logprobs else None,
        }
        self._vocabulary = model.vocabulary if request.logprobs else None
        self._continues = request.continue_final_message
        self._new_parser, more = (_by_channels if model.has_channels else _by_template)(model, ids, tools, schema)
        super().__init__(model, request, [ids], options | more)

    def _writer(self, prompt_index: int, source: Completion | AsyncStream) -> ChoiceWriter:
        parser = self._new_parser()
        opening: Json = {"role": "assistant"}
        # A SentencePiece model's first word comes with a space, which the chat template puts there itself.
        space = "" if self._continues else " "

        def write(delta: Delta) -> Json | None:
            nonlocal opening, space
            text, reason = delta.text.removeprefix(space), delta.finish_reason
            message = parser.feed(delta.text, reason) if parser else {CONTENT: text} if text else {}
            message, opening, space = opening | message, {}, "" if delta.text else space
            logprobs = self._vocabulary and _logprobs(self._vocabulary, delta)
            if not (message or logprobs or reason):
                return None
            has_called = reason == "stop" and parser and parser.calls
            return {"delta": message, "logprobs": logprobs, "finish_reason": CALLS if has_called else reason}

        return write

    def _whole_choice(self, fields: Json) -> Json:
        message = fields.pop("delta")
        for call in message.get(CALLS, ()):
            del call["index"]
        return {"message": {CONTENT: None if CALLS in message else "", "refusal": None} | message, **fields}


def _by_channels(model: ServedModel, ids: list[int], tools: ToolChoice, schema: Json | None) -> Reading:
    prompt, is_constrained = decode(model.llm.tokenizer, ids, False), tools.restricts or schema is not None
    options: Json = {"skip_special_tokens": False}
    if is_constrained:
        options["grammar"] = ChannelGrammar(model.vocabulary).text(prompt, tools, schema)
    return functools.partial(ChannelParser, prompt, tools, is_constrained), options


def _by_template(model: ServedModel, ids: list[int], tools: ToolChoice, schema: Json | None) -> Reading:
    tokenizer, template = model.llm.tokenizer, model.response_template
    if is_constrained := tools.restricts or schema is not None:
        template = grammar.reading_template(template, tools, schema)
    elif template and not tools.allowed:
        template = with_fields(template, **{CALLS: None})
    if not template:
        return lambda: None, {}
    options: Json = {"skip_special_tokens": False} if model.has_special_token(delimiters_of(template)) else {}
    prompt = decode(tokenizer, ids, False)
    begun = tokenizer.get_response_parser(template, prefix=prompt).initial_events
    if is_constrained:
        options["grammar"] = grammar.ReplyGrammar(model.vocabulary).text(template, begun, tools, schema)
    return functools.partial(ReplyParser, tokenizer, template, prompt, tools.shown, tools.max_calls), options


def _as_template_allows(model: ServedModel, tools: ToolChoice, schema: Json | None) -> ToolChoice:
    if tools.allowed and not tools.is_required:
        _check_can_choose(model, tools.restricts or schema is not None)
    if tools.is_required and not grammar.is_own_call_format(model.llm.tokenizer, model.response_template):
        return tools._replace(max_calls=1)  # in a strange format, a model goes on calling instead of ending
    return tools


def _check_can_choose(model: ServedModel, is_constrained: bool) -> None:
    """To call a tool of its own accord, the model writes its own format."""
    template, way_out = model.response_template, "set tool_choice to required, or name a tool"
    if not (template and CALLS in template["fields"]):
        raise ApiError(f"the model has no response template that reads its tool calls; {way_out}", "tool_choice")
    if is_constrained and not grammar.is_own_call_format(model.llm.tokenizer, template):
        cause = "strict tools, allowed_tools and response_format cannot be enforced in this model's own format of calls"
        raise ApiError(f"{cause}; {way_out}", "tool_choice")


def _logprobs(vocabulary: Vocabulary, delta: Delta) -> Json:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        return {"token": vocabulary.text(token), "logprob": finite(logprob), "bytes": list(vocabulary.bytes(token))}

    assert delta.logprobs is not None and delta.top_logprobs is not None
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
        for token, logprob, top in zip(delta.token_ids, delta.logprobs, delta.top_logprobs, strict=True)
    ]
    if delta.finish_reason == "stop" and vocabulary.special.intersection(delta.token_ids[-1:]):
        content.pop()  # the token that ends the turn is no part of the message
    return {"content": content, "refusal": None}
