"""The cache controls of a chat request: OpenAI's own, and Anthropic's as gateways pass them on."""

from collections.abc import Iterator
from typing import Any, Literal

import stringzilla
from msgspec import Raw, Struct
from msgspec.json import Decoder, encode

from warmroute.router.dialects import TOOLS, Marker, Request
from warmroute.router.dialects.engine_request import Name, decode, one_token_fields, optional

MAX_MARKERS = 4
LIFETIMES_S = {"5m": 300.0, "30m": 1800.0, "1h": 3600.0, "12h": 43_200.0, "24h": 86_400.0}


class CacheControl(Struct, gc=False):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class _Breakpoint(Struct):
    mode: Literal["explicit"]
    ttl: Literal["30m", "12h"] | None = None


class _Options(Struct):
    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: Literal["30m", "12h"] | None = None
    prewarm: bool = False


class _Role(Struct):
    role: str | None = None


_FIELDS = frozenset(
    {"cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)
_ITEMS = Decoder(list[Raw])
_OBJECT = Decoder(dict[str, Raw])
_ROLE = Decoder(_Role)
_CONTROL: Decoder[CacheControl | None] = Decoder(CacheControl | None)
_BREAKPOINT: Decoder[_Breakpoint | None] = Decoder(_Breakpoint | None)
_OPTIONS: Decoder[_Options | None] = Decoder(_Options | None)
_KEY: Decoder[str | None] = Decoder(Name | None)
_RETENTION: Decoder[str | None] = Decoder(Literal["in_memory", "in-memory", "24h"] | None)


def read_cache_controls(request: Request, body: bytes | None = None) -> None:
    """Sets the request's markers and conversation, and takes their fields out of it.

    Clients move markers on every turn, so without them a turn's bytes extend the last one's.
    `body` is the JSON that the fields came from, if that is at hand to be searched.
    """
    marks_parts = body is None or _has_marker(body)
    if "messages" not in request.fields or (not marks_parts and _FIELDS.isdisjoint(request.fields)):
        return
    fields = dict(request.fields)
    options = optional(fields, "prompt_cache_options", _OPTIONS)
    if options and options.prewarm:
        fields, request.loose_max_tokens = one_token_fields(fields), None
    request.fields = fields
    extended = optional(fields, "prompt_cache_retention", _RETENTION) == "24h"
    automatic = optional(fields, "cache_control", _CONTROL)
    if key := optional(fields, "prompt_cache_key", _KEY):
        request.conversation = key.encode()
    for name in _FIELDS:
        fields.pop(name, None)
    if not (marks_parts or options or extended or automatic):
        return

    lifetime_s = LIFETIMES_S[(options and options.ttl) or ("24h" if extended else "30m")]
    finder = _Finder(lifetime_s)
    if marks_parts and "tools" in fields and _has_marker(fields["tools"]):
        tools = decode(_ITEMS, fields["tools"], "tools")
        fields["tools"] = Raw(encode([finder.take(t, TOOLS, at) for at, t in enumerate(tools)]))
    messages = decode(_ITEMS, fields["messages"], "messages")
    if marks_parts and (marked := list(_marked(messages))):
        for at in marked:
            messages[at] = finder.take_all(messages[at], at)
        fields["messages"] = Raw(encode(messages))

    markers = finder.markers
    implicit = options.mode == "implicit" if options else extended or finder.saw_breakpoint
    if implicit and (latest := _last_input(messages)) is not None:
        markers.append(Marker(lifetime_s, latest))
    if automatic and messages:
        markers.append(Marker(LIFETIMES_S[automatic.ttl], len(messages) - 1))
    request.markers = list(dict.fromkeys(markers))[-MAX_MARKERS:]


def _has_marker(data: bytes | Raw) -> bool:
    # In text, the closing quote would be escaped.
    view, contains = memoryview(data), stringzilla.contains
    return bool(contains(view, b'cache_control"') or contains(view, b'cache_breakpoint"'))


def _marked(messages: list[Raw]) -> Iterator[int]:
    return (at for at, message in enumerate(messages) if _has_marker(message))


def _last_input(messages: list[Raw]) -> int | None:
    for at in reversed(range(len(messages))):
        if decode(_ROLE, messages[at], "messages").role in ("user", "tool"):
            return at
    return None


class _Finder:
    def __init__(self, lifetime_s: float) -> None:
        self.markers: list[Marker] = []
        self.saw_breakpoint = False
        self._lifetime_s = lifetime_s

    def take_all(self, message: Raw, at: int) -> Raw:
        """A message without its markers, on its parts or on itself."""
        fields: dict[str, Any] = decode(_OBJECT, message, "messages")
        if "content" in fields and memoryview(fields["content"])[0] == ord("["):
            parts = decode(_ITEMS, fields["content"], "messages")
            last = len(parts) - 1
            fields["content"] = [
                self.take(part, at, None if index == last else index)
                for index, part in enumerate(parts)
            ]
        self._note(fields, at, None)
        return Raw(encode(fields))

    def take(self, item: Raw, message: int, part: int | None) -> Raw:
        if memoryview(item)[0] != ord("{") or not _has_marker(item):
            return item
        fields = decode(_OBJECT, item, "tools" if message == TOOLS else "messages")
        self._note(fields, message, part)
        return Raw(encode(fields))

    def _note(self, fields: dict[str, Raw], message: int, part: int | None) -> None:
        if control := optional(fields, "cache_control", _CONTROL):
            self.markers.append(Marker(LIFETIMES_S[control.ttl], message, part))
        if point := optional(fields, "prompt_cache_breakpoint", _BREAKPOINT):
            self.saw_breakpoint = True
            lifetime_s = LIFETIMES_S[point.ttl] if point.ttl else self._lifetime_s
            self.markers.append(Marker(lifetime_s, message, part))
        fields.pop("cache_control", None)
        fields.pop("prompt_cache_breakpoint", None)
