"""A `generateContent` request, as a chat request."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec import Raw, Struct

from warmroute.router.dialects.engine_request import thinking_switch
from warmroute.router.dialects.gemini.contents import as_messages
from warmroute.router.dialects.gemini.tools import json_schema, tool_fields
from warmroute.router.dialects.gemini.wire import Object, read
from warmroute.router.errors import ApiError

Fields = Mapping[str, Raw]

# What a named cache holds beside contents, and so a request that uses one may not.
PREAMBLE = ("system_instruction", "tools", "tool_config")


class _Generation(Struct):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_output_tokens: int | None = None
    stop_sequences: list[str] | None = None
    candidate_count: int | None = None
    response_logprobs: bool | None = None
    response_modalities: list[str] | None = None
    response_mime_type: str | None = None
    response_schema: Object | None = None
    response_json_schema: Object | None = None
    thinking_config: Object | None = None


class _Thinking(Struct):
    include_thoughts: bool | None = None
    thinking_budget: int | None = None
    thinking_level: str | None = None


@dataclass(slots=True)
class Translated:
    chat: Object
    shows_thoughts: bool


def prompt_fields(fields: Fields, cache: Fields | None = None) -> Object:
    """The chat's `messages`, `tools` and `tool_choice`, behind those of a named cache."""
    contents = [fields.get("contents")]
    if cache is not None:
        if any(
            bytes(fields[key]) not in (b"null", b"[]", b"{}") for key in fields.keys() & PREAMBLE
        ):
            raise ApiError(
                400,
                "A request with `cachedContent` cannot set `systemInstruction`, `tools` or "
                "`toolConfig`. Put them in the cache.",
            )
        contents.insert(0, cache.get("contents"))
        fields = cache
    messages = as_messages(fields.get("system_instruction"), contents)
    return {"messages": messages, **tool_fields(fields.get("tools"), fields.get("tool_config"))}


def translate(fields: Fields, cache: Fields | None) -> Translated:
    chat = prompt_fields(fields, cache)
    if all(message["role"] == "system" for message in chat["messages"]):
        raise ApiError(400, "`contents` is required, and must not be empty.")
    config = read(_Generation, fields.get("generation_config"), "generationConfig")
    if (config.candidate_count or 1) != 1:
        raise ApiError(400, "`candidateCount` must be 1. Send a request for each candidate.")
    if config.response_logprobs:
        raise ApiError(400, "`responseLogprobs` is not served here. /v1/chat/completions has them.")
    if any(modality.upper() != "TEXT" for modality in config.response_modalities or ()):
        raise ApiError(400, "`responseModalities` may hold only TEXT.")
    chat |= {
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "seed": config.seed,
        "presence_penalty": config.presence_penalty,
        "frequency_penalty": config.frequency_penalty,
        "max_tokens": config.max_output_tokens,
        "stop": config.stop_sequences,
        **_format(config),
    }
    if not config.thinking_config:
        return Translated(chat, shows_thoughts=False)
    thinking = read(_Thinking, config.thinking_config, "thinkingConfig")
    if thinking.thinking_budget is not None:
        chat["chat_template_kwargs"] = thinking_switch(thinking.thinking_budget != 0)
    if thinking.thinking_level not in (None, "THINKING_LEVEL_UNSPECIFIED"):
        chat["reasoning_effort"] = str(thinking.thinking_level).lower()
    return Translated(chat, bool(thinking.include_thoughts))


def _format(config: _Generation) -> Object:
    schema = config.response_json_schema
    if config.response_schema is not None:
        schema = json_schema(config.response_schema, "responseSchema")
    match config.response_mime_type or "text/plain":
        case "text/plain" if schema is None:
            return {}
        case "application/json" if schema is None:
            return {"response_format": {"type": "json_object"}}
        case "application/json":
            named = {"name": "response", "schema": schema}
            return {"response_format": {"type": "json_schema", "json_schema": named}}
        case "text/x.enum" if schema and isinstance(schema.get("enum"), list):
            return {"structured_outputs": {"choice": list(map(str, schema["enum"]))}}
    raise ApiError(
        400,
        "`responseMimeType` must be `text/plain` without a schema, `application/json`, or "
        "`text/x.enum` with an enum for a schema.",
    )
