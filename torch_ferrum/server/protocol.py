"""The requests that the server takes. A field that is not here is refused, so that none is silently ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        """Clients send null for what they leave out."""
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(_Fields):
    name: str = ""
    description: str = ""
    content: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, which needs it")
        return self

    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return (self.json_schema and self.json_schema.content) or {"type": "object"}


class Request(_Fields):
    """What both endpoints take."""

    model: str | None = None
    n: int = Field(1, ge=1, le=128)
    max_tokens: int | None = Field(None, ge=0)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Annotated[list[_Stop], BeforeValidator(_listed), Field(max_length=64)] = []
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""

    # Beyond OpenAI's, with vLLM's names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool = True

    @property
    def sequences(self) -> int:
        return self.n

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def is_plain(self) -> bool:
        """Whether it asks for one sequence, and no grammar."""
        return self.sequences == 1 and self.response_format.type == "text"


def _prompts(value: Any) -> Any:
    is_single = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_single else value


class CompletionRequest(Request):
    prompt: Annotated[list[Any], BeforeValidator(_prompts), Field(min_length=1)]
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: int | None = None
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError("best_of is not supported; ask for n choices with logprobs, and pick among them")
        if any(isinstance(each, list) and each and isinstance(each[0], dict) for each in self.prompt):
            raise ValueError("prompt must hold text or token ids; a chat goes to /v1/chat/completions")
        return self

    @property
    def sequences(self) -> int:
        return self.n * len(self.prompt)


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    if other := next((part for part in content if isinstance(part, dict) and part.get("type") != "text"), None):
        raise ValueError(f"a part of type {other.get('type')!r} is not supported: the model reads only text")
    return "".join(_TextPart.model_validate(part).text for part in content)


class _Echoed(_Fields):
    """Clients send replies back with fields of their own, such as parsed arguments."""

    model_config = ConfigDict(extra="ignore")


class CalledFunction(_Echoed):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(_Echoed):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_text)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(_Fields):
    name: str = Field(pattern=r"^[\w.-]+$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = Field(False, exclude=True)


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(_Fields):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1)


class AllowedToolsChoice(_Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: list[Tool] = []
    tool_choice: (
        Literal["none", "auto", "required"] | Annotated[Tool | AllowedToolsChoice, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    # These ask for nothing, or only for what the server does anyway.
    metadata: dict[str, str] = {}
    prompt_cache_key: str = ""
    safety_identifier: str = ""
    modalities: list[Literal["text"]] = []
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.max_tokens not in (None, self.token_limit):
            raise ValueError("max_tokens and max_completion_tokens differ")
        return self

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def is_plain(self) -> bool:
        return not self.tools and super().is_plain
