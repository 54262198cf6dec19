"""Reads clients' JSON, and writes the bodies that engines get."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import Decoder, encode

from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.router.connections import Body
from warmroute.router.dialects import Request
from warmroute.router.errors import ApiError

_T = TypeVar("_T")
Name = Annotated[str, msgspec.Meta(max_length=1024)]
Priority = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]

_NO_OBJECT = re.compile(r"Expected `object`, got `\w+`")
_UNCOPIED_BYTES = 16 << 10
_STREAM = {"stream": Raw(b"true"), "stream_options": Raw(b'{"include_usage":true}')}
# These shape only the output, and some would make a call for one token slow or invalid.
_OUTPUT_FIELDS = frozenset(
    {"max_completion_tokens", "min_tokens", "n", "response_format", "structured_outputs"}
)


def decode(decoder: "Decoder[_T]", data: bytes | Raw, name: str | None = None) -> _T:
    """A body, or its field `name`. Raises ApiError, naming the cause."""
    try:
        return decoder.decode(data.removeprefix(BOM_UTF8) if isinstance(data, bytes) else data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if name:
            raise ApiError(400, f"Invalid `{name}`: {error}", field=name) from None
        if isinstance(error, msgspec.ValidationError) and not _NO_OBJECT.fullmatch(str(error)):
            raise ApiError(400, f"The request is not valid: {error}") from None
        raise ApiError(400, f"The request body is not a valid JSON object: {error}") from None
    except RecursionError:
        raise ApiError(400, "The request body is nested too deeply.") from None


def optional(fields: Mapping[str, Raw], name: str, decoder: "Decoder[_T | None]") -> _T | None:
    return decode(decoder, fields[name], name) if name in fields else None


def chat_fields(values: Mapping[str, Any], streams: bool) -> dict[str, Raw]:
    """`Request.fields` for a translated request. Values that are None are left out."""
    try:
        fields = {
            name: value if isinstance(value, Raw) else Raw(encode(value))
            for name, value in values.items()
            if value is not None
        }
    except RecursionError:
        raise ApiError(400, "The request body is nested too deeply.") from None
    return fields | _STREAM if streams else fields


def thinking_switch(is_on: bool) -> dict[str, bool]:
    """For `chat_template_kwargs`. Templates know the switch by one name or the other."""
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)


def for_one_token(request: Request) -> Request:
    """With `one_token_fields`, and not streamed."""
    fields = {k: v for k, v in one_token_fields(request.fields).items() if k not in _STREAM}
    return replace(request, fields=fields, streams=False, loose_max_tokens=None)


def one_token_fields(asked: Mapping[str, Raw]) -> dict[str, Raw]:
    """The least work that leaves the prompt cached, since engines refuse to write no token."""
    fields = {name: value for name, value in asked.items() if name not in _OUTPUT_FIELDS}
    fields["max_tokens"] = Raw(b"1")
    # A forced call cannot be written in one token. Only "none" can change the prompt.
    if fields.get("tool_choice") != Raw(b'"none"'):
        fields.pop("tool_choice", None)
    return fields


def engine_body(request: Request, model: str, salt: str | None, relearn: bool) -> Body:
    fields: dict[str, Any] = {**request.fields, "model": model}
    if salt is not None:
        fields["cache_salt"] = salt
    if relearn:
        fields |= RELEARN_FIELDS
    if request.body_bytes < _UNCOPIED_BYTES or "messages" not in fields:
        return encode(fields)
    messages = memoryview(fields.pop("messages"))
    return b'%b,"messages":' % encode(fields)[:-1], messages, b"}"
