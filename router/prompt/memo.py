"""Remembers work done on a prefix of some bytes, so that only what follows it is new."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from msgspec import Raw
from stringzilla import rfind
from xxhash import xxh3_128

T = TypeVar("T")

# Below this, doing the work again costs less than remembering it.
MIN_BYTES = 2048
_ENTRY_BYTES = 600
_NOTHING = None, 0


def offsets_from_end(
    data: bytes | memoryview, marker: bytes, start: int = 0, end: int | None = None
) -> Iterator[int]:
    """Where `marker` stands in `data`, past `start`, the last first."""
    at = len(data) if end is None else end
    while (at := rfind(data, marker, start + 1, at)) > 0:
        yield at


class Prefixes:
    """Keys for the prefixes of `data`. Asked in rising order, they cost one pass in all."""

    def __init__(self, scope: Hashable, data: bytes | Raw) -> None:
        self._scope = scope
        self._data = memoryview(data)
        self._hash, self._hashed = xxh3_128(), 0
        self._keys: dict[int, Hashable] = {}

    def key(self, length: int) -> Hashable:
        if length not in self._keys:
            if length < self._hashed:
                self._hash, self._hashed = xxh3_128(), 0
            self._hash.update(self._data[self._hashed : length])
            self._hashed = length
            self._keys[length] = (self._scope, self._hash.digest())
        return self._keys[length]


class Memo(Generic[T]):
    """Safe across threads. Past `max_bytes` it forgets what was used longest ago."""

    def __init__(self, max_bytes: int) -> None:
        # With their sizes, the least recently used first.
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._max_bytes = self._room_bytes = max_bytes
        self._lock = threading.Lock()

    def longest(
        self, prefixes: Prefixes, lengths: Iterator[int], first: int = 3
    ) -> tuple[int, T | None]:
        """The longest known prefix among `lengths`, which fall, and what was kept for it."""
        # A follow-up turn adds a few messages, so the search seldom passes its first round.
        for count in (first, 12, 1024):
            batch = list(islice(lengths, count))
            keys = list(map(prefixes.key, reversed(batch)))
            for length in batch:
                if (key := keys.pop()) in self._entries and (value := self.get(key)) is not None:
                    return length, value
            if len(batch) < count:
                break
        return 0, None

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def keep(self, key: Hashable, value: T, size_bytes: int) -> None:
        size_bytes += _ENTRY_BYTES
        if size_bytes > self._max_bytes:
            return
        with self._lock:
            self._room_bytes += self._entries.pop(key, _NOTHING)[1] - size_bytes
            self._entries[key] = value, size_bytes
            while self._room_bytes < 0:
                self._room_bytes += self._entries.popitem(last=False)[1][1]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._room_bytes += self._entries.pop(key, _NOTHING)[1]
