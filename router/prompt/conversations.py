"""Parses a `messages` array, reusing what an earlier turn's array gave."""

from dataclasses import replace
from itertools import chain

from warmroute.router.prompt import request
from warmroute.router.prompt.memo import MIN_BYTES, Memo, Prefixes, offsets_from_end
from warmroute.router.prompt.messages import Conversation
from warmroute.router.prompt.prompt import Slow

_HURRIED_NEW_BYTES = 64 << 10
# What the objects of one message, and of one further JSON value, take beside their text.
_MESSAGE_BYTES = 800
_VALUE_BYTES = 100


class Conversations:
    def __init__(self, max_bytes: int) -> None:
        self._memo: Memo[tuple[Conversation, int]] = Memo(max_bytes)

    def parse(self, data: bytes, as_parts: bool, seed: int, hurried: bool) -> Conversation:
        """The result is shared with later calls, and must not be changed."""
        if len(data) < MIN_BYTES:
            return Conversation.parse(data, as_parts, seed)
        prefixes = Prefixes((seed, as_parts), data)
        # These only guess where messages end. A hit is sound whatever the guess, since it means
        # that exactly these bytes and a closing bracket were a whole array.
        starts = chain([len(data)], offsets_from_end(data, b'{"'))
        ends = (data.rfind(b"}", max(at - 16, 0), at) + 1 for at in starts)
        known_bytes, known = self._memo.longest(prefixes, filter(None, ends))
        new = data[known_bytes:]
        if hurried and len(new) > _HURRIED_NEW_BYTES:
            raise Slow
        if known is None:
            conversation, size_bytes = Conversation.parse(data, as_parts, seed), 0
            added = len(conversation.messages)
        else:
            conversation, size_bytes = known
            items = request.decode(request.ITEMS, b"[0" + new, "messages")[1:]
            if not items:
                return conversation
            conversation = replace(conversation, messages=conversation.messages.copy())
            conversation.extend(items)
            added = len(items)
            self._memo.forget(prefixes.key(known_bytes))
        char_bytes = 1 if new.isascii() and b"\\u" not in new else 4
        size_bytes += char_bytes * len(new) + _MESSAGE_BYTES * added
        size_bytes += _VALUE_BYTES * request.most_values(new)
        self._memo.keep(prefixes.key(data.rfind(b"}") + 1), (conversation, size_bytes), size_bytes)
        return conversation
