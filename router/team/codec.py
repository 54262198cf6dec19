"""Jobs and decisions as plain values. Fields go by name, so a new one needs no change here."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypedDict, TypeVar, get_args, get_type_hints

import msgspec
from cachetools import LRUCache

from warmroute.router.core.job import Job
from warmroute.router.core.spans import common_blocks
from warmroute.router.standing import Verdict

_T = TypeVar("_T")

# Of the prompts that a connection remembers. Each end has its own copy.
_MAX_DIGESTS = 1 << 20
# A prompt with fewer is as cheap to send whole.
_FEW_DIGESTS = 64

# By block size: how many digests are the same as in the last prompt, and the rest.
PackedDigests = dict[int, tuple[int, bytes]]


class Shape(Generic[_T]):
    """The fields of a dataclass, but for those that travel in some other way."""

    def __init__(self, kind: type[_T], *apart: str) -> None:
        self._kind = kind
        self._hints = {k: hint for k, hint in get_type_hints(kind).items() if k not in apart}
        self._typed: Any = TypedDict(kind.__name__, self._hints, total=False)  # type: ignore[misc]

    def pack(self, value: _T) -> dict[str, Any]:
        return {name: getattr(value, name) for name in self._hints}

    def unpack(self, fields: Any, **apart: Any) -> _T:
        return self._kind(**msgspec.convert(fields, self._typed), **apart)


JOB = Shape(Job, "digests", "content")
VERDICTS: dict[str, Shape[Any]] = {kind.__name__: Shape(kind, "job") for kind in get_args(Verdict)}


def pack_digests(digests: Sequence[int]) -> bytes:
    return array("Q", digests).tobytes()


def unpack_digests(packed: bytes) -> "array[int]":
    return array("Q", packed)


class DigestMemory:
    """Sends only what a prompt adds to the last one of its conversation.

    The two ends of a connection see the same prompts in the same order, so they forget alike.
    """

    def __init__(self) -> None:
        self._last: LRUCache[tuple[int, int], Sequence[int]] = LRUCache(_MAX_DIGESTS, len)

    def pack(self, home_key: int, digests: Mapping[int, Sequence[int]]) -> PackedDigests:
        packed = {}
        for size, whole in digests.items():
            same = common_blocks(whole, self._last.get((home_key, size), ()))
            packed[size] = same, pack_digests(whole[same:])
            self._keep(home_key, size, whole)
        return packed

    def unpack(self, home_key: int, packed: PackedDigests) -> dict[int, Sequence[int]]:
        digests: dict[int, Sequence[int]] = {}
        for size, (same, rest) in packed.items():
            whole = digests[size] = array("Q", self._last.get((home_key, size), ())[:same])
            whole.frombytes(rest)
            self._keep(home_key, size, whole)
        return digests

    def _keep(self, home_key: int, size: int, whole: Sequence[int]) -> None:
        if _FEW_DIGESTS <= len(whole) <= _MAX_DIGESTS:
            self._last[home_key, size] = whole
