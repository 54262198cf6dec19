"""Where two texts differ. `difflib` takes seconds on a long prompt, and this microseconds."""

from typing import NamedTuple

# Texts are back in step once this much is the same.
_PROBE_BYTES = 32
_MOST_SPANS = 24


class Span(NamedTuple):
    """`now[start:end]` stands where `was[was_start:was_end]` did."""

    start: int
    end: int
    was_start: int
    was_end: int


def same_start(now: bytes, was: bytes, start: int = 0, was_start: int = 0) -> int:
    """How many bytes are the same from these places on."""
    same, step, most = 0, 256, min(len(now) - start, len(was) - was_start)
    while same < most:
        step = min(step, most - same)
        ours = now[start + same : start + same + step]
        theirs = was[was_start + same : was_start + same + step]
        if ours != theirs:
            differing_bits = (int.from_bytes(ours) ^ int.from_bytes(theirs)).bit_length()
            return same + step - (differing_bits + 7) // 8
        same, step = same + step, min(2 * step, 8192)
    return same


def _same_end(now: bytes, was: bytes) -> int:
    return same_start(now[::-1], was[::-1]) if now[-1:] == was[-1:] else 0


def differences(now: bytes, was: bytes) -> list[Span]:
    start = was_start = same_start(now, was)
    tail = _same_end(now[start:], was[start:])
    now, was = now[: len(now) - tail], was[: len(was) - tail]
    spans: list[Span] = []
    while start < len(now) or was_start < len(was):
        found = _back_in_step(now, was, start, was_start) if len(spans) < _MOST_SPANS else None
        if found is None:
            return [*spans, Span(start, len(now), was_start, len(was))]
        end, was_end = found
        back = _same_end(now[start:end], was[was_start:was_end])
        spans.append(Span(start, end - back, was_start, was_end - back))
        same = same_start(now, was, end, was_end)
        start, was_start = end + same, was_end + same
    return spans


def _back_in_step(now: bytes, was: bytes, start: int, was_start: int) -> tuple[int, int] | None:
    """The pair of places that skips the least, of those tried."""
    best, least, skip = None, len(now) + len(was), 0
    while skip < least and start + skip + _PROBE_BYTES <= len(now):
        probe = now[start + skip : start + skip + _PROBE_BYTES]
        found = was.find(probe, was_start, was_start + least - skip + _PROBE_BYTES - 1)
        if found >= 0:
            best, least = (start + skip, found), skip + found - was_start
        skip += max(8, skip // 3)
    return best
