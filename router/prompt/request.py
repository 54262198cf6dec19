"""The fields of a request that decide its tokens, with the types that vLLM accepts."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from warmroute.router.prompt.prompt import Fields, PromptError

T = TypeVar("T")

# A larger body is not read on the event loop.
HURRIED_BYTES = 1 << 20
# Parsing holds the GIL, and takes time and memory by the value. A longer context raises this.
MAX_VALUES = 500_000


class Options(Struct):
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    # vLLM leaves room for one output token when it truncates to the context, unless this is 0.
    max_tokens: int | None = None


class ChatOptions(Options):
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # Set by the caller from `parse_tools`, whose result is worth remembering.
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class CompletionOptions(Options):
    add_special_tokens: bool = True
    suffix: str | None = None


class _Batch(Struct, array_like=True):
    first: Raw


OptionsT = TypeVar("OptionsT", bound=Options)
_TOKENS = msgspec.json.Decoder(list[Annotated[int, Meta(ge=0, lt=1 << 32)]], strict=False)
_BATCH = msgspec.json.Decoder(_Batch)
_OPENS_BATCH = re.compile(rb'\[\s*["\[]')
_SLICE_BYTES = 1 << 20
_TEXT = msgspec.json.Decoder(str)
ITEMS = msgspec.json.Decoder(list[Raw])
# Lax, because vLLM too takes "true" for true and 5.0 for 5.
_OPTIONS: dict[type, dict[str, "msgspec.json.Decoder[Any]"]] = {
    kind: {
        field.name: msgspec.json.Decoder(field.type, strict=False)
        for field in msgspec.structs.fields(kind)
        if field.name != "tools"
    }
    for kind in (ChatOptions, CompletionOptions)
}


def decode(decoder: "msgspec.json.Decoder[T]", data: bytes | Raw, name: str) -> T:
    try:
        return decoder.decode(data)
    except RecursionError:
        raise PromptError(f"`{name}` is nested too deeply") from None
    except ValueError as error:
        raise PromptError(f"`{name}` is not valid: {error}") from None


def options(kind: type[OptionsT], fields: Fields) -> OptionsT:
    decoders = _OPTIONS[kind]
    options = kind()
    for name in fields:
        if name in decoders:
            setattr(options, name, decode(decoders[name], fields[name], name))
    return options


def required(fields: Fields, name: str) -> Raw:
    if name not in fields:
        raise PromptError(f"`{name}` is required")
    return fields[name]


def as_fields(body: Mapping[str, Any]) -> Fields:
    return {name: Raw(msgspec.json.encode(value)) for name, value in body.items()}


def first_prompt(fields: Fields) -> bytes:
    """The JSON of a completion's prompt, or of the first in its batch."""
    data = bytes(required(fields, "prompt"))
    return bytes(decode(_BATCH, data, "prompt").first) if _OPENS_BATCH.match(data) else data


def text_or_tokens(data: bytes) -> str | list[int]:
    if data.startswith(b"["):
        return decode(_TOKENS, data, "prompt")
    return decode(_TEXT, data, "prompt")


def value_limit(context_tokens: int) -> int:
    return max(MAX_VALUES, 4 * context_tokens)


def most_values(data: bytes, enough: float = math.inf) -> int:
    """An upper bound on the values in JSON `data`. Counting stops once it passes `enough`."""
    count = 0
    # By the slice, so that other threads get the GIL in between.
    for at in range(0, len(data), _SLICE_BYTES):
        piece = data[at : at + _SLICE_BYTES]
        count += len(piece) - len(piece.translate(None, b",[{"))
        if count > enough:
            break
    return count
