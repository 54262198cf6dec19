"""Finds a request's *kin*: earlier ones that have much of its text, though not as a prefix."""

from xxhash import xxh3_64_intdigest as digest

from warmroute.router.explain.cache import Match, Recent, seed
from warmroute.router.explain.pieces import ASSISTANT
from warmroute.router.explain.spool import Request

_MOST_KEYS = 300_000
# A client may add a few blocks to its last message, and leave them out of the history.
_LAST_PIECES = 3
# Anything shorter is said in many conversations.
_LEAST_PIECE_BYTES, _LEAST_TEXT_BYTES, _LEAST_SENTENCE_BYTES = 40, 256, 24
_SENTENCES = 4


class Kin:
    def __init__(self) -> None:
        # The latest request with each key.
        self._latest: Recent[int] = Recent(_MOST_KEYS)

    def meet(self, request: Request, kinds: bytes, match: Match, number: int) -> list[int | None]:
        """Remembers the request. Returns the likeliest kin first, with gaps and repeats."""
        self._latest.trim()
        pieces, find = request.pieces, self._latest.get
        head = len(kinds) - len(kinds.lstrip(b"TS"))
        link = 0
        histories = [link := digest(piece, link) for piece in pieces[head:]]
        keys = histories[-_LAST_PIECES:]
        found: list[int | None] = []
        if (opening := kinds.find(ASSISTANT)) >= 0:
            keys += map(digest, filter(_is_telling, pieces[-_LAST_PIECES:]))
            # The same history behind another head, or else the same last turn in another history.
            missed = max(match.depth, head)
            alone = map(digest, filter(_is_telling, reversed(pieces[missed:])))
            for wanted in (reversed(histories[missed - head :]), alone):
                found.append(next((n for n in map(find, wanted) if n is not None), None))
        found.append(match.nearest)
        if opening < 0 or found[0] is None:
            end = head if match.depth < head else len(pieces) if opening < 0 else opening
            text = max(pieces[match.depth : end], key=len, default=b"")
            if len(text) >= _LEAST_TEXT_BYTES:
                samples = _samples(text, seed(request))
                found += map(find, samples)
                keys += samples
        self._latest.new.update(dict.fromkeys(keys, number))
        return found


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
