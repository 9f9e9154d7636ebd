"""What a chat request lets the model call."""

from typing import Any, NamedTuple

from torch_ferrum.server.errors import ApiError
from torch_ferrum.server.protocol import AllowedToolsChoice, ChatRequest, Function, Tool


class ToolChoice(NamedTuple):
    shown: list[dict[str, Any]]
    """The tools that the prompt describes."""
    allowed: list[Function]
    is_required: bool
    max_calls: int | None

    @classmethod
    def of(cls, request: ChatRequest) -> "ToolChoice":
        choice, max_calls = request.tool_choice, None if request.parallel_tool_calls else 1
        by_name = {tool.function.name: tool.function for tool in request.tools}
        if len(by_name) < len(request.tools):
            raise ApiError("two tools have the same name", "tools")
        if choice == "none":
            return cls([], [], False, max_calls)
        if isinstance(choice, Tool):
            named, is_required, max_calls = [choice], True, 1
        elif isinstance(choice, AllowedToolsChoice):
            named, is_required = choice.allowed_tools.tools, choice.allowed_tools.mode == "required"
        else:
            named, is_required = request.tools, choice == "required"
        names = dict.fromkeys(tool.function.name for tool in named)
        if unknown := names.keys() - by_name.keys():
            raise ApiError(f"tool_choice names {min(unknown)!r}, which is not among the tools", "tool_choice")
        if is_required and not names:
            raise ApiError("tool_choice is required, but there are no tools", "tool_choice")
        shown = [tool.model_dump(exclude_none=True) for tool in request.tools]
        return cls(shown, [by_name[name] for name in names], is_required, max_calls)

    @property
    def restricts(self) -> bool:
        """Whether it takes a grammar to keep the model to this choice."""
        return self.is_required or len(self.allowed) < len(self.shown) or any(each.strict for each in self.allowed)
