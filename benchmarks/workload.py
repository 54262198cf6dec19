"""What a load test sends: sizes, shared prefixes and arrival times, with no text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.router.core.job import Mark

# A length read from a file.
TokenCount = Annotated[int, msgspec.Meta(ge=0, le=100_000_000)]


class BenchError(Exception):
    """A load test cannot go on. The message names the cause."""


@dataclass(frozen=True, slots=True)
class Request:
    prompt_tokens: int
    output_tokens: int
    # One 64-bit id a block, the last possibly partial. Equal ids mean an equal prefix.
    blocks: Sequence[int]
    # At speed 1; speed divides it. None when the request follows another.
    arrival_s: float | None = None
    # The index of the earlier request that must end, served or failed, before this one is sent.
    after: int | None = None
    # The pause that follows `after`. Speed leaves it alone.
    delay_s: float = 0.0
    session: str | None = None
    # Only scenarios set these.
    marks: Sequence[Mark] = ()
    tenant: str = ""
    adapter: str | None = None
    # Where it enters a fleet of several regions.
    region: int = 0

    @property
    def conversation(self) -> int:
        """Stands in for the first user message, which a workload does not mark."""
        if self.session is not None:
            return xxh3_64_intdigest(self.session.encode())
        # The first block is often a system prompt.
        return self.blocks[:2][-1]


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    block_tokens: int
    # In the order of their source, which need not be the order of arrival.
    requests: Sequence[Request]
    # What had to be assumed or estimated, for whoever reads the results.
    notes: Sequence[str] = ()
