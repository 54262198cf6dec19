"""The text that shows a finding."""

from dataclasses import dataclass

from warmroute.router.explain.pieces import place, text_start
from warmroute.router.explain.spans import same_start
from warmroute.router.explain.spool import Request, Spool

_BEFORE_BYTES, _AFTER_BYTES = 40, 48


@dataclass(frozen=True, slots=True)
class Example:
    request: str
    earlier_request: str
    place: str
    # The end of what the two share, and how each goes on.
    same: str
    now: str
    was: str


def example(
    spool: Spool,
    request: Request,
    kin: Request,
    places: tuple[tuple[int, int], tuple[int, int]] | None = None,
) -> Example:
    """`places` are a piece and a byte in each. The default is the first difference."""
    names = spool.where(request), spool.where(kin)
    if places is None and request.model != kin.model:
        return Example(*names, "the model", "", request.model, kin.model)
    (at, byte), (was_at, was_byte) = places or (_first_difference(request, kin),) * 2
    now, was = request.pieces[at], kin.pieces[was_at]
    byte, was_byte = max(byte, text_start(now)), max(was_byte, text_start(was))
    # Back to the start of a character.
    while byte < len(now) and now[byte] & 0xC0 == 0x80:
        byte, was_byte = byte - 1, was_byte - 1
    same = now[max(text_start(now), byte - _BEFORE_BYTES) : byte]
    texts = same, now[byte : byte + _AFTER_BYTES], was[was_byte : was_byte + _AFTER_BYTES]
    words = (text.rstrip(b"\0").decode(errors="ignore") for text in texts)
    return Example(*names, place(request.pieces, at), *words)


def _first_difference(request: Request, kin: Request) -> tuple[int, int]:
    for at, (now, was) in enumerate(zip(request.pieces, kin.pieces, strict=False)):
        if now != was:
            return at, same_start(now, was)
    return at, len(now)
