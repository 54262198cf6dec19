"""Keeps the names that clients give to their media apart, tenant by tenant.

vLLM caches an image under its part's `uuid`, whatever the salt. Left alone, a tenant that sent a
name which another had used would be answered about the other's image.
"""

import hmac
import re
from collections.abc import Mapping
from typing import Any

from msgspec import Raw
from msgspec.json import Decoder, encode

from warmroute.router.dialects.engine_request import decode

# Where chat, embedding and scoring requests can have content parts.
_FIELDS = frozenset(
    {"messages", "input", "query", "queries", "documents", "items"}
    | {"text_1", "text_2", "data_1", "data_2"}
)
_ESCAPED_LETTER = re.compile(rb"\\u00(?:75|69|64)")
_ANY: Decoder[Any] = Decoder()


def may_name_media(text: bytes) -> bool:
    """Whether `with_own_media` would have to parse this JSON."""
    # For so short a needle, `rfind` is more than twice as fast as `in`.
    escapes = text.rfind(b"\\u00") >= 0
    return text.rfind(b'"uuid"') >= 0 or bool(escapes and _ESCAPED_LETTER.search(text))


def with_own_media(fields: Mapping[str, Raw], salt: str) -> Mapping[str, Raw]:
    for name in _FIELDS.intersection(fields):
        if may_name_media(bytes(fields[name])):
            value = decode(_ANY, fields[name], name)
            _rename(value, salt.encode())
            fields = {**fields, name: Raw(encode(value))}
    return fields


def _rename(value: Any, salt: bytes) -> None:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            if value.get("uuid") is not None:
                value["uuid"] = hmac.digest(salt, encode(value["uuid"]), "sha256").hex()
            # Nothing else is entered: in a tool's arguments, `uuid` is the user's own word.
            pending.append(value.get("content"))
