"""One tenant's recent prompts, as digests and hashes, and the ways to find one again.

The digests form a tree in which each block belongs to the latest prompt that had it. So a record
is always older than the one that it branches from, and the oldest can be dropped at any time.
"""

from collections import deque
from collections.abc import Iterator

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from warmroute.router.core.outline import HASH_BYTES, Finding, Outline

# What a record takes beside its digests and message hashes, with its keys.
_RECORD_BYTES = 1400
# How many messages a turn may add, such as results of parallel tool calls, and still be known.
_MOST_NEW_MESSAGES = 24


class Record(Struct, gc=False):
    outline: Outline
    model: str
    finding: Finding
    # The tokens that have digests, which stop at an image.
    digested_tokens: int
    # The packed digests of its last blocks, which no later prompt has had.
    tail: bytes = b""
    # Where it went, and when. There is no worker if that was another region.
    worker: str | None = None
    placed_s: float = 0.0
    predicted_tokens: int = 0
    running: bool = True
    # False if it ended before the engine had read it.
    computed: bool = True
    # The longest lease on it.
    lifetime_s: float = 0.0
    # The last digest of the prefix that it shares with other conversations, and that one's length.
    shared_digest: int = 0
    shared_tokens: int = 0


class History:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._records: deque[Record] = deque()
        # By the first digest of their tails.
        self._branches: dict[bytes, Record] = {}
        # The latest with each reply id, ending or landmark.
        self._keyed: dict[int, Record] = {}

    def get(self, key: int) -> Record | None:
        return self._keyed.get(key)

    def take(self, digests: bytes) -> tuple[int, Record | None]:
        """How many leading blocks earlier prompts had, and the latest prompt that had them all.
        The blocks are no longer theirs, so `add` must follow."""
        branches, at, last = self._branches, 0, None
        while record := branches.pop(digests[at : at + HASH_BYTES], None):
            shared = _shared_bytes(record.tail, digests, at)
            if tail := record.tail[shared:]:
                branches[tail[:HASH_BYTES]] = record
            record.tail, at, last = tail, at + shared, record
        self.size_bytes -= at
        return at // HASH_BYTES, last

    def continued(self, outline: Outline) -> Record | None:
        """The prompt that ended with messages which this one has near its end."""
        count = len(outline.messages) // HASH_BYTES
        for end in range(count, max(count - _MOST_NEW_MESSAGES, outline.system_count), -1):
            if record := self._keyed.get(_ending(outline, end)):
                return record
        return None

    def resembling(self, outline: Outline) -> Iterator[Record]:
        """Prompts whose tools or instructions are much like this one's."""
        return filter(None, map(self._keyed.get, outline.landmarks))

    def add(self, record: Record) -> None:
        self._records.append(record)
        if record.tail:
            self._branches[record.tail[:HASH_BYTES]] = record
        for key in _keys(record.outline):
            self._keyed[key] = record
        self.size_bytes += _size_bytes(record)

    def forget(self, size_bytes: int) -> None:
        """Drops about this much, the oldest first."""
        left_bytes, keyed = self.size_bytes - size_bytes, self._keyed
        while self._records and self.size_bytes > left_bytes:
            record = self._records.popleft()
            if record.tail:
                del self._branches[record.tail[:HASH_BYTES]]
            for key in _keys(record.outline):
                if keyed.get(key) is record:
                    del keyed[key]
            self.size_bytes -= _size_bytes(record)
        if not self._records:
            # A dict never gives back its room.
            self._branches, self._keyed = {}, {}


def _shared_bytes(tail: bytes, digests: bytes, at: int) -> int:
    """How much of `tail` stands in `digests` from `at`. A digest covers all that came before it."""
    low, high = 0, min(len(tail), len(digests) - at) // HASH_BYTES
    # Most prompts hold all of an earlier one.
    middle = high
    while low < high:
        start = (middle - 1) * HASH_BYTES
        if digests.startswith(tail[start : start + HASH_BYTES], at + start):
            low = middle
        else:
            high = middle - 1
        middle = (low + high + 1) // 2
    return low * HASH_BYTES


def _ending(outline: Outline, end: int) -> int:
    """Two messages where there are two, since many conversations say "yes" or "go on"."""
    start = max(end - 2, outline.system_count)
    return xxh3_64_intdigest(outline.messages[start * HASH_BYTES : end * HASH_BYTES], outline.scope)


def _keys(outline: Outline) -> tuple[int, ...]:
    count = len(outline.messages) // HASH_BYTES
    if count > outline.system_count:
        return outline.reply, _ending(outline, count), *outline.landmarks
    return outline.reply, *outline.landmarks


def _size_bytes(record: Record) -> int:
    return _RECORD_BYTES + len(record.tail) + len(record.outline.messages)
