"""Parses a request's messages and tools, reusing what an earlier turn's gave."""

from dataclasses import replace
from itertools import chain
from typing import Any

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

    def parse(self, data: bytes, as_parts: bool, seed: int, hurried: bool) -> Conversation:
        """The result is shared with later calls, and must not be changed."""
        if not MIN_BYTES <= len(data) <= _MAX_BYTES:
            return Conversation.parse(data, as_parts, seed)
        prefixes = Prefixes((seed, as_parts), data)
        # These only guess where messages end. A hit is sound whatever the guess, since it means
        # that exactly these bytes and a closing bracket were a whole array.
        starts = chain([len(data)], offsets_from_end(data, b'{"'))
        ends = (data.rfind(b"}", max(at - 16, 0), at) + 1 for at in starts)
        known_bytes, known = self._memo.longest(prefixes, filter(None, ends))
        new = data[known_bytes:]
        if hurried and len(new) > HURRIED_NEW_BYTES:
            raise Slow
        if known is None:
            before, size_bytes = Conversation(as_parts, seed), 0
            conversation = Conversation.parse(data, as_parts, seed)
        else:
            before, size_bytes = known
            items = request.decode(request.ITEMS, b"[0" + new, "messages")[1:]
            if not items:
                return before
            conversation = replace(before, messages=before.messages.copy())
            conversation.extend(items)
            self._memo.forget(prefixes.key(known_bytes))
        size_bytes += _size_bytes(new, conversation.argument_chars - before.argument_chars)
        size_bytes += _MESSAGE_BYTES * (len(conversation.messages) - len(before.messages))
        self._memo.keep(prefixes.key(data.rfind(b"}") + 1), (conversation, size_bytes), size_bytes)
        return conversation

    def tools(self, fields: Fields, seed: int, hurried: bool) -> list[dict[str, Any]] | None:
        if "tools" not in fields:
            return None
        data = bytes(fields["tools"])
        prefixes = Prefixes(seed, data)
        _, tools = self._tools.longest(prefixes, iter([len(data)]))
        if tools is None:
            if hurried and len(data) > HURRIED_NEW_BYTES:
                raise Slow
            if tools := parse_tools(fields):
                self._tools.keep(prefixes.key(len(data)), tools, _size_bytes(data, len(data)))
        return tools


def _size_bytes(data: bytes, printable_chars: int) -> int:
    """About the most memory that JSON `data` takes once it is parsed and printed."""
    char_bytes = 1 if data.isascii() and b"\\u" not in data else 4
    chars = len(data) + Printable.GROWTH * printable_chars
    return char_bytes * chars + _VALUE_BYTES * request.most_values(data)
