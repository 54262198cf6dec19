"""API dialects. Each reads a request into one routing view and a reply into one usage record."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec

Kind = Literal["chat", "completion"]


@dataclass(slots=True)
class Request:
    """What routing needs to know of a request. Only the dialect changes it."""

    kind: Kind
    # As the client spelled it, so not yet known to exist.
    model: str | None
    # The body's top level, unparsed, without the fields that a client may not set.
    fields: Mapping[str, msgspec.Raw]
    streams: bool
    # Whether the client asked for usage at the end of its stream.
    wants_usage: bool
    priority: int
    client_salt: str | None
    body_bytes: int


@dataclass(slots=True)
class Usage:
    """The engine's own count of a request's tokens."""

    prompt_tokens: int
    # None where the engine does not report it.
    cached_tokens: int | None
    output_tokens: int
