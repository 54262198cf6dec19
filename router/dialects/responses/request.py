"""A Responses request's settings, as a chat's fields and as a response repeats them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct
from msgspec.json import Decoder

from warmroute.router.dialects.engine_request import Name, Priority, decode
from warmroute.router.dialects.responses.tools import Declared, Tool, ToolChoice, read_tools
from warmroute.router.errors import ApiError

Object = dict[str, Any]

# Taking these silently would lose history, or skip a check that the client relies on.
_NOT_SERVED = {
    "background": "Send the request without it, and stream the reply if it is long.",
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send the prompt's text in `instructions`.",
    "context_management": "Shorten the conversation in the client.",
    "moderation": "The router has no moderation model.",
    "top_logprobs": "/v1/chat/completions has log probabilities.",
}
_EMPTY = (b"null", b"false", b"0", b"[]", b"{}")
# These mean the same in a chat. From `top_k` on they are vLLM's own.
_PASSED = (
    *("temperature", "top_p", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("top_k", "min_p", "seed", "stop", "ignore_eos", "min_tokens", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("chat_template_kwargs", "structured_outputs"),
)
_ECHO_DEFAULTS: Object = {
    "background": False,
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
    "metadata": {},
}
_ECHOED = frozenset(
    {
        *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"),
        *("previous_response_id", "prompt_cache_key", "prompt_cache_retention", "store", "text"),
        *("safety_identifier", "temperature", "tool_choice", "tools", "top_p", "user"),
    }
)
_NULL = Raw(b"null")


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    schema: Object | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _CacheOptions(Struct):
    mode: str = "implicit"
    ttl: str | None = None
    prewarm: bool = False
    comparison_response_id: Name | None = None


class Settings(Struct):
    model: Name | None = None
    instructions: str | None = None
    previous_response_id: Name | None = None
    stream: bool | None = None
    store: bool | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    prompt_cache_options: _CacheOptions | None = None
    cache_salt: Name | None = None
    priority: Priority | None = None


_TOP_LEVEL = Decoder(dict[str, Raw])
_DECODERS = {name: Decoder(kind) for name, kind in Settings.__annotations__.items()}


@dataclass(slots=True)
class Asked:
    settings: Settings
    input: Raw
    # The chat's fields, but for `messages`.
    chat: Object
    tools: Mapping[str, Declared]
    echo: Object
    prewarms: bool


def read_request(body: bytes) -> Asked:
    # Parts of it are stored and sent back without being parsed.
    if not _is_utf8(body):
        raise ApiError(400, "The request body is not valid UTF-8.")
    fields = {name: raw for name, raw in decode(_TOP_LEVEL, body).items() if raw != _NULL}
    for name in fields.keys() & _NOT_SERVED:
        if bytes(fields[name]) not in _EMPTY:
            raise _not_served(name, _NOT_SERVED[name])
    settings = Settings(
        **{name: decode(_DECODERS[name], fields[name], name) for name in fields.keys() & _DECODERS}
    )
    if "message.output_text.logprobs" in (settings.include or ()):
        raise _not_served("include", _NOT_SERVED["top_logprobs"], "`message.output_text.logprobs`")

    chat, tools = read_tools(settings.tools or (), settings.tool_choice)
    chat |= {name: fields[name] for name in _PASSED if name in fields}
    options = settings.prompt_cache_options
    prewarms = bool(options and options.prewarm)
    chat["max_tokens"] = settings.max_output_tokens
    chat["reasoning_effort"] = settings.reasoning and settings.reasoning.effort
    chat["response_format"] = _response_format(settings.text.format if settings.text else None)

    echo = _ECHO_DEFAULTS | {name: _one_line(fields[name]) for name in fields if name in _ECHOED}
    if options:
        shown = echo["prompt_cache_options"] = {"mode": options.mode, "ttl": options.ttl or "30m"}
        if options.comparison_response_id:
            shown["comparison_response_id"] = options.comparison_response_id
    return Asked(settings, fields.get("input", _NULL), chat, tools, echo, prewarms)


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _one_line(value: Raw) -> Raw:
    """A line break would end an event's data. In JSON, one can stand only between values."""
    return Raw(bytes(value).replace(b"\n", b"").replace(b"\r", b""))


def _response_format(wanted: _Format | None) -> Object | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "json_object"}
    if wanted.schema is None:
        raise ApiError(400, "A `json_schema` format needs a `schema`.", field="text.format")
    schema = {"name": wanted.name, "description": wanted.description, "schema": wanted.schema}
    return {"type": "json_schema", "json_schema": schema | {"strict": wanted.strict}}


def _not_served(field: str, advice: str, what: str | None = None) -> ApiError:
    message = f"{what or f'`{field}`'} is not served. {advice}"
    return ApiError(400, message, code="unsupported_parameter", field=field)
