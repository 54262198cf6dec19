"""From a request's markers to the scheduler's marks, and from its leases to what clients see."""

from collections.abc import Sequence
from dataclasses import replace

from warmroute.router.core.job import Mark, Placement
from warmroute.router.dialects import Marker, Usage


def as_marks(markers: Sequence[Marker], tokens: Sequence[int | None], least: int) -> list[Mark]:
    """A named lease is asked for outright, so it has no minimum length."""
    return [
        Mark(count, marker.lifetime_s, marker.name)
        for marker, count in zip(markers, tokens, strict=True)
        if count and (count >= least or marker.name)
    ]


def fates(
    markers: Sequence[Marker], tokens: Sequence[int | None], placement: Placement, block_size: int
) -> list[str]:
    """What became of each marker."""

    def fate(marker: Marker, count: int | None) -> str:
        if count is None:
            return "unplaced"
        if count < block_size or Mark(count, marker.lifetime_s, marker.name) not in asked:
            return "short"
        covered = any(
            lease.tokens > count - block_size and lease.lifetime_s >= marker.lifetime_s
            for lease in placement.leases
        )
        return "granted" if covered else "refused"

    asked = placement.job.marks
    return list(map(fate, markers, tokens))


def as_reported(usage: Usage, placement: Placement) -> Usage:
    """The engine's counts, less the hits on a recalled job's own work, with what was leased."""
    cached_tokens, most = usage.cached_tokens, placement.most_cached_tokens
    if most is None and not placement.job.marks:
        return usage
    if cached_tokens is not None and most is not None:
        cached_tokens = min(cached_tokens, most)
    written: dict[float, int] = {}
    counted = cached_tokens or 0
    # A token under several leases counts once, for the longest lifetime.
    for lease in sorted(placement.leases, key=lambda lease: -lease.lifetime_s):
        if (new := min(lease.tokens, usage.prompt_tokens) - counted) > 0:
            written[lease.lifetime_s] = written.get(lease.lifetime_s, 0) + new
            counted += new
    return replace(usage, cached_tokens=cached_tokens, written_tokens=written, amended=True)
