"""Puts a chat through the model's chat template."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch_ferrum.runner import harmony

_TOOL_ROLES = ("tool", "ipython")


def has_template(tokenizer: Any) -> bool:
    """mistral_common's tokenizers have none to show, and format chats in code."""
    return bool(tokenizer.chat_template) or type(tokenizer).__name__ == "MistralCommonBackend"


def checked_messages(name: str, chat: Sequence[Any]) -> list[dict[str, Any]]:
    """The messages with their text as strings, and without the fields that OpenAI's replies set to None."""
    messages = []
    for given in chat:
        fields = given.items() if isinstance(given, Mapping) else ()
        message = {key: value for key, value in fields if value is not None}
        if not isinstance(message.get("role"), str) or not ("content" in message or message.get("tool_calls")):
            raise ValueError(f"each message of {name} must have a role and content, or a role and tool_calls")
        messages.append(message | {"content": _text_of(name, message["role"], message.get("content", ""))})
    return messages


def _text_of(name: str, role: str, content: Any) -> Any:
    if isinstance(content, str):
        return content
    parts: Sequence[Any] = content if isinstance(content, list | tuple) else [None]
    kinds = [part.get("type") if isinstance(part, Mapping) else None for part in parts]
    if all(kind == "text" and isinstance(part.get("text"), str) for kind, part in zip(kinds, parts, strict=True)):
        return "".join(part["text"] for part in parts)
    if role in _TOOL_ROLES:  # templates write a tool's result as JSON
        return content
    if others := [kind for kind in kinds if kind not in ("text", None)]:
        raise ValueError(f"{name} has a content part of type {others[0]!r}, but the model reads only text")
    raise ValueError(f'each content of {name} must be a string or a list of {{"type": "text", "text": text}}')


def token_ids(
    name: str,
    messages: list[dict[str, Any]],
    tokenizer: Any,
    tools: Sequence[Any] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    continue_final_message: bool = False,
) -> list[int]:
    """The tokens that ask for the next turn, or for more of the last."""
    if not has_template(tokenizer):
        raise ValueError(f"{name} is a chat, but the model has no chat template")
    if tools and tokenizer.chat_template and "tools" not in tokenizer.get_chat_template(tools=tools):
        raise ValueError(f"{name} has tools, but the model's chat template would not show them to it")
    if chat_template_kwargs:
        _check_variables(chat_template_kwargs, tokenizer)
    if harmony.is_spoken_by(tokenizer):
        messages, tools = harmony.for_template(messages), list(map(harmony.described, tools or ()))
    quiet = {"tokenizer_kwargs": {"verbose": False}} if tokenizer.chat_template else {}
    try:
        return tokenizer.apply_chat_template(
            messages,
            tools=list(tools) if tools else None,
            add_generation_prompt=not continue_final_message,
            continue_final_message=continue_final_message,
            return_dict=False,
            **quiet,
            **chat_template_kwargs or {},
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the model's chat template refuses {name}: {error}") from error


def _check_variables(variables: Mapping[str, Any], tokenizer: Any) -> None:
    """They may come from a server's client, who must not swap the template or change how the text is tokenized."""
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    if taken := arguments & variables.keys():
        raise ValueError(f"chat_template_kwargs takes the template's own variables, and {min(taken)!r} is not one")
