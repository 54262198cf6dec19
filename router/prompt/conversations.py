"""Parses a request's messages and tools, reusing what an earlier turn's gave."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from msgspec import Raw
from msgspec.structs import replace
from stringzilla import contains, rfind

from warmroute.router.prompt import request
from warmroute.router.prompt.memo import MIN_BYTES, Memo, Prefixes, offsets_from_end
from warmroute.router.prompt.messages import Conversation
from warmroute.router.prompt.prompt import Fields, Slow
from warmroute.router.prompt.sandbox import Printable
from warmroute.router.prompt.tools import parse_tools

HURRIED_NEW_BYTES = 64 << 10
# Longer arrays are mostly media, or past any context, and would push out many others.
_MAX_BYTES = 8 << 20
# What the objects of one message, and of one further JSON value, take beside their text.
_MESSAGE_BYTES = 800
_VALUE_BYTES = 100


class Conversations:
    def __init__(self, max_bytes: int) -> None:
        self._memo: Memo[tuple[Conversation, int]] = Memo(max_bytes * 3 // 4)
        self._tools: Memo[list[dict[str, Any]]] = Memo(max_bytes // 4)

    def parse(self, data: Raw, as_parts: bool, seed: int, hurried: bool) -> Conversation:
        """The result is shared with later calls, and must not be changed."""
        if not MIN_BYTES <= len(data) <= _MAX_BYTES:
            return Conversation.parse(data, as_parts, seed)
        prefixes, view = Prefixes((seed, as_parts), data), memoryview(data)
        known_bytes, known = self._memo.longest(prefixes, _message_ends(view))
        if hurried and len(data) - known_bytes > HURRIED_NEW_BYTES:
            raise Slow
        new = bytes(view[known_bytes:])
        if known is None:
            before, size_bytes = Conversation(as_parts, seed), 0
            conversation = Conversation.parse(data, as_parts, seed)
        else:
            before, size_bytes = known
            # `data` is valid JSON, so only white space stands before this comma.
            _, comma, more = new.partition(b",")
            if not comma:
                return before
            conversation = replace(before, messages=before.messages.copy())
            conversation.extend(b"[" + more)
            self._memo.forget(prefixes.key(known_bytes))
        size_bytes += _size_bytes(new, conversation.argument_chars - before.argument_chars)
        size_bytes += _MESSAGE_BYTES * (len(conversation.messages) - len(before.messages))
        self._memo.keep(prefixes.key(rfind(view, b"}") + 1), (conversation, size_bytes), size_bytes)
        return conversation

    def tools(self, fields: Fields, seed: int, hurried: bool) -> list[dict[str, Any]] | None:
        if "tools" not in fields:
            return None
        data = fields["tools"]
        key = Prefixes(seed, data).key(len(data))
        if (tools := self._tools.get(key)) is None:
            if hurried and len(data) > HURRIED_NEW_BYTES:
                raise Slow
            if tools := parse_tools(fields):
                self._tools.keep(key, tools, _size_bytes(bytes(data), len(data)))
        return tools


def _message_ends(data: memoryview) -> Iterator[int]:
    """Guesses, the last first. A hit is sound whatever the guess, since it means that exactly these
    bytes and a closing bracket were a whole array."""
    for start in chain([len(data)], offsets_from_end(data, b'{"')):
        if end := rfind(data, b"}", max(start - 16, 0), start) + 1:
            yield end


def _size_bytes(data: bytes, printable_chars: int) -> int:
    """About the most memory that JSON `data` takes once it is parsed and printed."""
    char_bytes = 1 if data.isascii() and not contains(data, b"\\u") else 4
    chars = len(data) + Printable.GROWTH * printable_chars
    return char_bytes * chars + _VALUE_BYTES * request.most_values(data)
