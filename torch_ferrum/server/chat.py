"""`/v1/chat/completions`: answers a chat."""

from typing import Any

from torch_ferrum.runner import AsyncStream, Completion, Delta
from torch_ferrum.server import grammar
from torch_ferrum.server.chat_prompt import encode_chat
from torch_ferrum.server.errors import ApiError
from torch_ferrum.server.generation import ChoiceWriter, Generation, Json
from torch_ferrum.server.protocol import ChatRequest
from torch_ferrum.server.replies import CALLS, CONTENT, ReplyParser, Template, delimiters_of, with_fields
from torch_ferrum.server.served_model import ServedModel
from torch_ferrum.server.tools import ToolChoice
from torch_ferrum.server.vocabulary import Vocabulary, finite


class ChatGeneration(Generation):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        tokenizer, tools = model.llm.tokenizer, ToolChoice.of(request)
        schema = request.response_format.required_schema()
        is_constrained = tools.restricts or schema is not None
        if tools.allowed and not tools.is_required:
            _check_can_choose(model, is_constrained)
        if tools.is_required and not grammar.is_own_call_format(tokenizer, model.response_template):
            tools = tools._replace(max_calls=1)  # in a strange format, a model goes on calling instead of ending
        ids = encode_chat(model, request, tools)
        options = model.options(request) | {
            "max_new_tokens": model.max_new_tokens(request, [ids], model.llm.generation_config.get("max_new_tokens")),
            "logprobs": request.top_logprobs if request.logprobs else None,
        }
        self._tools, self._vocabulary = tools, model.vocabulary if request.logprobs else None
        self._continues = request.continue_final_message
        self._template: Template | None = model.response_template
        if is_constrained:
            self._template = grammar.reading_template(self._template, tools, schema)
        elif self._template and not tools.allowed:
            self._template = with_fields(self._template, **{CALLS: None})
        if self._template:
            if model.has_special_token(delimiters_of(self._template)):
                options["skip_special_tokens"] = False
            self._prompt = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            begun = tokenizer.get_response_parser(self._template, prefix=self._prompt).initial_events
            if is_constrained:
                options["grammar"] = grammar.ReplyGrammar(model.vocabulary).text(self._template, begun, tools, schema)
        super().__init__(model, request, [ids], options)

    def _writer(self, prompt_index: int, source: Completion | AsyncStream) -> ChoiceWriter:
        tokenizer, tools, parser = self._model.llm.tokenizer, self._tools, None
        if self._template:
            parser = ReplyParser(tokenizer, self._template, self._prompt, tools.shown, tools.max_calls)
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
