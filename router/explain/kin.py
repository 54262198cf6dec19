"""Finds a request's *kin*: earlier ones that have much of its text, though not as a prefix."""

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh3_64_intdigest as digest

from warmroute.router.explain.cache import Match, Recent, seed
from warmroute.router.explain.pieces import ASSISTANT, TOOL
from warmroute.router.explain.spool import Request

_MOST_KEYS = 300_000
# A client may add a few blocks to its last message, and leave them out of the history.
_LAST_PIECES = 3
# Anything shorter is said in many conversations.
_LEAST_PIECE_BYTES, _LEAST_TEXT_BYTES, _LEAST_SENTENCE_BYTES = 40, 256, 24
_SENTENCES = 4


class Found(NamedTuple):
    # The likeliest first, with gaps and repeats.
    candidates: list[int | None]
    # The closest request with the very same model, and with the same tools too.
    same_model: int | None
    same_tools: int | None


class Kin:
    def __init__(self) -> None:
        # The latest request with each key.
        self._latest: Recent[int] = Recent(_MOST_KEYS)

    def meet(self, request: Request, kinds: bytes, match: Match, number: int) -> Found:
        """Also remembers the request."""
        self._latest.trim()
        pieces, find, model = request.pieces, self._latest.get, seed(request)
        head = len(kinds) - len(kinds.lstrip(b"TS"))
        link = 0
        histories = [link := digest(piece, link) for piece in pieces[head:]]
        keys = histories[-_LAST_PIECES:]
        found: list[int | None] = []
        # Keys of which one may be the end of an earlier turn.
        turns: list[int] = []
        if (opening := kinds.find(ASSISTANT)) >= 0:
            keys += map(digest, filter(_is_telling, pieces[-_LAST_PIECES:]))
            # The same history behind another head, or else the same last turn in another history.
            missed = max(match.depth, head)
            whole = histories[missed - head :][::-1]
            alone = [digest(piece) for piece in reversed(pieces[missed:]) if _is_telling(piece)]
            found += _first(map(find, whole)), _first(map(find, alone))
            turns = whole + alone
        found.append(match.nearest)
        if opening < 0 or found[0] is None:
            end = head if match.depth < head else len(pieces) if opening < 0 else opening
            text = max(pieces[match.depth : end], key=len, default=b"")
            if len(text) >= _LEAST_TEXT_BYTES:
                samples = _samples(text, model)
                found += map(find, samples)
                keys += samples
        alike, last = [], digest(pieces[-1])
        tools = b"".join(pieces[: kinds.count(TOOL)])
        for scope in (model, digest(tools, model)) if tools else (model,):
            alike.append(_first(map(find, [*map(scope.__xor__, turns), scope])))
            keys += scope, scope ^ link, scope ^ last
        self._latest.new.update(dict.fromkeys(keys, number))
        return Found(found, alike[0], alike[-1])


def _first(numbers: Iterable[int | None]) -> int | None:
    for number in numbers:
        if number is not None:
            return number
    return None


def _is_telling(piece: bytes) -> bool:
    return len(piece) >= _LEAST_PIECE_BYTES


def _samples(text: bytes, model: int) -> list[int]:
    """Keys that a change to part of a text is unlikely to alter all of."""
    middle = len(text) // 2
    sentences = text.replace(b". ", b"\n").split(b"\n")
    keys = sorted([digest(each, model) for each in sentences if len(each) >= _LEAST_SENTENCE_BYTES])
    return [
        digest(text[-64:], model),
        digest(text[middle : middle + 64], model),
        *keys[:_SENTENCES],
    ]
