"""Replays requests, as they were logged, through a prefix cache that never evicts.

Lengths here are *sizes*: bytes, or with a tokenizer four for each token.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, TypeVar

from msgspec import Struct
from xxhash import xxh3_64_intdigest as digest

from warmroute.router.explain.spool import Request

# How far back from a marker Anthropic looks for an earlier one's entry.
_LOOK_BACK_PIECES = 20
_MOST_PIECES, _MOST_CHUNKS = 400_000, 300_000
# Of a long run of new pieces, only the first and the last are likely to be matched in part.
_FIRST_CHUNKED, _LAST_CHUNKED = 24, 3

_V = TypeVar("_V")


def _chunks() -> tuple[list[int], list[slice]]:
    """A chunk is an engine's block of 16 tokens, or deep in a piece 1/64 of what is before it."""
    ends = [0]
    while ends[-1] < 1 << 28:
        ends.append(ends[-1] + max(64, ends[-1] // 64))
    return ends, [slice(*pair) for pair in pairwise(ends)]


_CHUNK_ENDS, _CHUNKS = _chunks()


class Recent(Generic[_V]):
    """Two generations of a map. It is several times quicker than one kept in order of use."""

    def __init__(self, most: int) -> None:
        self.new: dict[int, _V] = {}
        self.old: dict[int, _V] = {}
        self.has_forgotten = False
        self._most = most

    def get(self, key: int) -> _V | None:
        found = self.new.get(key)
        return self.old.get(key) if found is None else found

    def trim(self) -> None:
        if len(self.new) > self._most:
            self.has_forgotten = bool(self.old)
            self.old, self.new = self.new, {}


class Node(Struct, gc=False):
    """A prefix that ends with a whole piece."""

    used_s: float
    # The latest request that had it.
    number: int
    ends_request: bool = False
    # Of the entry that a marker wrote here.
    expires_s: float = float("-inf")
    lifetime_s: float = 0.0


@dataclass(slots=True)
class Match:
    """What the cache held of a request."""

    # A node for each piece, of which the first `depth` were there.
    path: list[Node]
    depth: int
    # The stretches that were there: the size at the end of each, after a 0, and each one's age.
    ends: list[float]
    ages_s: list[float]
    # The latest request with all that matched, and whether a request ended with the last piece.
    nearest: int | None
    extends: bool

    def within(self, lifetime_s: float) -> float:
        return self.ends[bisect_right(self.ages_s, lifetime_s)]


class PrefixCache:
    def __init__(self) -> None:
        self.nodes: Recent[Node] = Recent(_MOST_PIECES)
        self._chunks: Recent[Node] = Recent(_MOST_CHUNKS)

    def visit(self, request: Request, ends: list[int], number: int, now_s: float) -> Match:
        """`ends` are the sizes of the request's first 0, 1, 2... pieces."""
        self.nodes.trim()
        self._chunks.trim()
        pieces, new, old = request.pieces, self.nodes.new, self.nodes.old
        key = seed(request)
        path: list[Node] = []
        ages_s: list[float] = []
        nearest, extends = None, False
        for piece in pieces:
            longer = digest(piece, key)
            if (node := new.get(longer)) is None:
                if (node := old.get(longer)) is None:
                    break
                new[longer] = node
            key, nearest, extends = longer, node.number, node.ends_request
            path.append(node)
            ages_s.append(now_s - node.used_s)
            node.used_s, node.number = now_s, number
        depth = len(path)
        match = Match(path, depth, [*ends[: depth + 1]], ages_s, nearest, extends)
        for at in range(depth, len(pieces)):
            piece, node = pieces[at], Node(now_s, number)
            if at < depth + _FIRST_CHUNKED or at >= len(pieces) - _LAST_CHUNKED:
                link, count = key, bisect_right(_CHUNK_ENDS, len(piece)) - 1
                keys = [link := digest(piece[chunk], link) for chunk in _CHUNKS[:count]]
                if at == depth:
                    self._match_part(match, keys, (ends[at + 1] - ends[at]) / len(piece), now_s)
                self._chunks.new.update(dict.fromkeys(keys, node))
            key = digest(piece, key)
            new[key] = node
            path.append(node)
        path[-1].ends_request = True
        return match

    def _match_part(self, match: Match, keys: list[int], byte_size: float, now_s: float) -> None:
        new, old = self._chunks.new, self._chunks.old
        start, last = match.ends[-1], None
        for count, key in enumerate(keys, 1):
            if (node := new.get(key) or old.get(key)) is None:
                return
            if node is not last:
                last, match.nearest = node, node.number
                match.ages_s.append(max([now_s - node.used_s, *match.ages_s[-1:]]))
                match.ends.append(0)
            match.ends[-1] = start + _CHUNK_ENDS[count] * byte_size


def seed(request: Request) -> int:
    return digest(f"{request.model}\0{request.salt}".encode())


def use_markers(
    match: Match, markers: dict[int, float], ends: list[int], least: float, now_s: float
) -> tuple[float, dict[float, float]]:
    """Under a provider that caches only up to markers: what is read, and by lifetime written."""
    places = sorted(at for at in markers if ends[at + 1] >= least)
    read = 0
    for at in reversed(range(min(match.depth, places[-1] + 1) if places else 0)):
        node = match.path[at]
        if node.expires_s >= now_s and places[bisect_left(places, at)] - at < _LOOK_BACK_PIECES:
            node.expires_s, read = now_s + node.lifetime_s, ends[at + 1]
            break
    written: dict[float, float] = {}
    covered = read
    for at in places:
        node, lifetime_s = match.path[at], markers[at]
        node.expires_s, node.lifetime_s = max(node.expires_s, now_s + lifetime_s), lifetime_s
        if ends[at + 1] > covered:
            written[lifetime_s] = written.get(lifetime_s, 0) + ends[at + 1] - covered
            covered = ends[at + 1]
    return read, written
