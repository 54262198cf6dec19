"""Remembers work done on a prefix of some bytes, so that only what follows it is new."""

import threading
from collections.abc import Hashable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache
from xxhash import xxh3_128

T = TypeVar("T")

# Below this, doing the work again costs less than remembering it.
MIN_BYTES = 2048
_ENTRY_BYTES = 600


def offsets_from_end(
    data: bytes, marker: bytes, start: int = 0, end: int | None = None
) -> Iterator[int]:
    """Where `marker` stands in `data`, past `start`, the last first."""
    at = len(data) if end is None else end
    while (at := data.rfind(marker, start + 1, at)) > 0:
        yield at


class Prefixes:
    """Keys for the prefixes of `data`. Asked in rising order, they cost one pass in all."""

    def __init__(self, scope: Hashable, data: bytes) -> None:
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
        self._entries: LRUCache[Hashable, tuple[T, int]] = LRUCache(max_bytes, itemgetter(1))
        self._lock = threading.Lock()

    def longest(
        self, prefixes: Prefixes, lengths: Iterator[int], first: int = 6
    ) -> tuple[int, T | None]:
        """The longest known prefix among `lengths`, which fall, and what was kept for it."""
        # A follow-up turn adds a few messages, so the search seldom passes its first round.
        for count in (first, 1024):
            batch = list(islice(lengths, count))
            keys = [prefixes.key(length) for length in reversed(batch)]
            with self._lock:
                for length, key in zip(batch, reversed(keys), strict=True):
                    if key in self._entries:
                        return length, self._entries[key][0]
        return 0, None

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            return self._entries[key][0] if key in self._entries else None

    def keep(self, key: Hashable, value: T, size_bytes: int) -> None:
        size_bytes += _ENTRY_BYTES
        if size_bytes <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = (value, size_bytes)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)
