"""OpenAI's chat and completions requests, errors and model lists, which vLLM speaks too."""

from codecs import BOM_UTF8
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.json import Decoder, encode

from warmroute.protos.relearn import RELEARN_FIELDS
from warmroute.router.dialects import Kind, Request
from warmroute.router.errors import ApiError

PATHS: dict[Kind, str] = {"chat": "/v1/chat/completions", "completion": "/v1/completions"}

# These steer an engine's scheduler, cache events or transfers, so they are the router's to set.
ENGINE_CONTROLS = frozenset(
    {"cache_salt", "priority", "kv_transfer_params", "ec_transfer_params", *RELEARN_FIELDS}
)

_T = TypeVar("_T")
_Priority = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
_Name = Annotated[str, msgspec.Meta(max_length=1024)]

_TOP_LEVEL = Decoder(dict[str, Raw])
_OPTIONS: Decoder[dict[str, Raw] | None] = Decoder(dict[str, Raw] | None)
_NAME: Decoder[str | None] = Decoder(_Name | None)
_FLAG: Decoder[bool | None] = Decoder(bool | None)
_PRIORITY: Decoder[int | None] = Decoder(_Priority | None)
_TRUE = Raw(b"true")


def read_request(kind: Kind, body: bytes) -> Request:
    """Parse the top level only. The engine gets it re-encoded, so it reads the same keys as we
    do, however the client repeated or escaped them."""
    try:
        fields = _TOP_LEVEL.decode(body.removeprefix(BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The request body is not a valid JSON object: {error}") from None
    except RecursionError:
        raise ApiError(400, "The request body is nested too deeply.") from None
    options = _field(fields, "stream_options", _OPTIONS) or {}
    request = Request(
        kind=kind,
        model=_field(fields, "model", _NAME) or None,
        fields=fields,
        streams=bool(_field(fields, "stream", _FLAG)),
        wants_usage=bool(_field(options, "include_usage", _FLAG)),
        priority=_field(fields, "priority", _PRIORITY) or 0,
        client_salt=_field(fields, "cache_salt", _NAME) or None,
        body_bytes=len(body),
    )
    for name in ENGINE_CONTROLS:
        fields.pop(name, None)
    if request.streams and not request.wants_usage:
        # vLLM ignores this option until usage is asked for, which the router is about to do.
        options.pop("continuous_usage_stats", None)
        fields["stream_options"] = Raw(encode(options | {"include_usage": _TRUE}))
    return request


def _field(fields: dict[str, Raw], name: str, decoder: Decoder[_T | None]) -> _T | None:
    if name not in fields:
        return None
    try:
        return decoder.decode(fields[name])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"Invalid `{name}`: {error}", field=name) from None


def engine_body(request: Request, model: str, salt: str | None, relearn: bool) -> bytes:
    fields: dict[str, Any] = {**request.fields, "model": model}
    if salt is not None:
        fields["cache_salt"] = salt
    if relearn:
        fields |= RELEARN_FIELDS
    return encode(fields)


def error_body(error: ApiError) -> bytes:
    if error.status == 429:
        kind = "rate_limit_error"
    else:
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
    details = {"message": error.message, "type": kind, "param": error.field, "code": error.code}
    return encode({"error": details})


def model_entry(name: str, parent: str | None, context_tokens: int, created: int) -> dict[str, Any]:
    """An entry of `/v1/models`, with the two fields that vLLM adds and clients look for."""
    entry = {"id": name, "object": "model", "created": created, "owned_by": "warmroute"}
    return entry | {"parent": parent, "max_model_len": context_tokens}
