"""From OpenAI's messages to the token ids of the model's chat template."""

import contextlib
import json
from typing import Any

from torch_ferrum.runner import harmony
from torch_ferrum.server.errors import ApiError
from torch_ferrum.server.protocol import ChatRequest, Message
from torch_ferrum.server.served_model import ServedModel
from torch_ferrum.server.tools import ToolChoice


def encode_chat(model: ServedModel, request: ChatRequest, tools: ToolChoice) -> list[int]:
    messages, shown = [_message(model, message) for message in request.messages], tools.shown
    if shown and not model.template_uses("tools"):
        messages, shown = _with_system_text(messages, f"You can call these tools: {json.dumps(shown)}"), []
    return model.encode(
        messages,
        "the chat",
        tools=shown or None,
        chat_template_kwargs=_reasoning_settings(model, request.reasoning_effort) | request.chat_template_kwargs,
        continue_final_message=request.continue_final_message,
    )


def _message(model: ServedModel, message: Message) -> dict[str, Any]:
    fields = message.model_dump(exclude_none=True)
    if message.role == "developer" and "developer" not in model.chat_template:
        fields["role"] = "system"
    if not message.tool_calls:  # to some templates, even an empty list is a call
        fields.pop("tool_calls", None)
    for call in fields.get("tool_calls", ()):
        with contextlib.suppress(ValueError, TypeError, RecursionError):  # templates want the arguments as a dict
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    if message.role == "assistant":  # a reply that ran out of tokens while thinking has no content
        fields.setdefault("content", "")
    return fields


def _with_system_text(messages: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first.get('content', '')}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _reasoning_settings(model: ServedModel, effort: str | None) -> dict[str, Any]:
    if effort is None:
        return {}
    if effort == "none" and model.template_uses("enable_thinking"):
        return {"enable_thinking": False}
    if not model.template_uses("reasoning_effort") or (model.has_channels and effort not in harmony.EFFORTS):
        raise ApiError(f"the model's chat template has no reasoning_effort of {effort!r}", "reasoning_effort")
    return {"reasoning_effort": effort}
