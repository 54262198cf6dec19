"""Splits a chat's body into its fields, passing over the messages that an earlier turn had."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Raw
from stringzilla import offset_within, rfind

from warmroute.router.errors import ApiError
from warmroute.router.prompt.memo import Memo, Prefixes

Split = Callable[[bytes], dict[str, Raw]]

# A turn is filed under a few of its bytes, at the last multiple of this that its messages reach.
_STRIDE_BYTES = 16 << 10
_SAMPLE_BYTES = 128
# For less, looking costs as much as parsing.
_MIN_BYTES = 4 * _STRIDE_BYTES
_MEMO_BYTES = 8 << 20


class _Turn(NamedTuple):
    # Where `messages` begins in the body, and where its last message ends.
    start: int
    end: int
    # Of the body up to `end`.
    key: Hashable


_TURNS: Memo[_Turn] = Memo(_MEMO_BYTES)


def split_chat(body: bytes, split: Split, tenant: str) -> dict[str, Raw]:
    """What `split` gives for the body, or raises."""
    if len(body) < _MIN_BYTES:
        return split(body)
    prefixes = Prefixes(tenant, body)
    fields = None
    if (turn := _earlier_turn(body, tenant)) and prefixes.key(turn.end) == turn.key:
        # An error is found again below, at its true place.
        with suppress(ApiError):
            fields = _split_after(turn, body, split)
    fields = fields or split(body)
    messages = memoryview(fields.get("messages", b""))
    # It lies elsewhere if `split` has read a copy of the body, as it does to leave out a BOM.
    if bytes(messages[:1]) == b"[" and (start := offset_within(messages, body)) >= 0:
        end = start + rfind(messages, b"}") + 1
        if end - start >= _STRIDE_BYTES and body[end : start + len(messages)].strip() == b"]":
            _TURNS.keep(_label(body, tenant, end), _Turn(start, end, prefixes.key(end)), 0)
    return fields


def _split_after(turn: _Turn, body: bytes, split: Split) -> dict[str, Raw]:
    short = b"%b[{}%b" % (body[: turn.start], body[turn.end :])
    fields = split(short)
    # Unless the body has the key again, further on.
    if offset_within(memoryview(fields["messages"]), short) == turn.start:
        end = turn.end + len(fields["messages"]) - len(b"[{}")
        fields["messages"] = Raw(memoryview(body)[turn.start : end])
    return fields


def _earlier_turn(body: bytes, tenant: str) -> _Turn | None:
    for at in range(len(body), _STRIDE_BYTES - 1, -_STRIDE_BYTES):
        if turn := _TURNS.get(_label(body, tenant, at)):
            return turn
    return None


def _label(body: bytes, tenant: str, reach: int) -> Hashable:
    at = reach - reach % _STRIDE_BYTES
    return tenant, at, hash(body[at - _SAMPLE_BYTES : at])
