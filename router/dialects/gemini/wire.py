"""Google's conventions for JSON: two spellings of each key, durations, times and errors."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from string import ascii_uppercase
from typing import Any, TypeVar

import msgspec
from msgspec.json import Decoder, encode

from warmroute.router.dialects.engine_request import decode
from warmroute.router.errors import ApiError

_T = TypeVar("_T")
_S = TypeVar("_S", bound=msgspec.Struct)
Object = dict[str, Any]

VERSIONS = "/v1(?:beta)?"
# Google's SDKs send this on every request.
KEY_HEADER = b"x-goog-api-key"

_TOP_LEVEL = Decoder(dict[str, msgspec.Raw])
_OBJECT: Decoder[Object | None] = Decoder(Object | None)
_ANY = Decoder()
_CAPITALS = {ord(capital): "_" + capital.lower() for capital in ascii_uppercase}
_LONGEST_KEY = 40
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    502: "UNAVAILABLE",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


@lru_cache(maxsize=512)
def _snake(key: str) -> str:
    return key.translate(_CAPITALS)


def _snake_keys(value: Mapping[str, _T]) -> dict[str, _T]:
    """Google takes `topK` and `top_k` alike, and its SDK sends a mix."""
    return {_snake(key[:_LONGEST_KEY]): each for key, each in value.items()}


def top_level(body: bytes | msgspec.Raw) -> dict[str, msgspec.Raw]:
    return _snake_keys(decode(_TOP_LEVEL, body))


def read(kind: type[_T], value: Object | msgspec.Raw | None, name: str) -> _T:
    """One level of a small object, as the struct `kind`."""
    if isinstance(value, msgspec.Raw):
        value = decode(_OBJECT, value, name)
    try:
        # Lax, because Google takes numbers in quotes, and its SDK sends `topK` as a float.
        return msgspec.convert(_snake_keys(value or {}), kind, strict=False)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"Invalid `{name}`: {error}") from None


def picked(kind: type[_S], fields: Mapping[str, msgspec.Raw]) -> _S:
    """The fields of a body that `kind` has, leaving the large ones unparsed."""
    names = fields.keys() & kind.__struct_fields__
    return read(kind, {name: decode(_ANY, fields[name], name) for name in names}, "body")


def as_list(value: list[_T] | _T | None) -> list[_T]:
    """Google takes a lone value in place of a list."""
    return value if isinstance(value, list) else [] if value is None else [value]


def timestamp(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def error_body(error: ApiError) -> bytes:
    usual = "INTERNAL" if error.status >= 500 else "INVALID_ARGUMENT"
    status = _STATUS_NAMES.get(error.status, usual)
    return encode({"error": {"code": error.status, "message": error.message, "status": status}})
