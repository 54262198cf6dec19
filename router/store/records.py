"""What the store holds. Times are seconds since the Unix epoch."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class NamedCache:
    tenant: str
    id: str
    model: str
    display_name: str
    tokens: int
    created_s: float
    updated_s: float
    expires_s: float


@dataclass(frozen=True, slots=True)
class StoredResponse:
    tenant: str
    id: str
    # The response that this one continues, whose content it does not repeat.
    previous_id: str | None
    expires_s: float
    content: bytes = field(repr=False)
    # What only a look-up of this one response needs. A conversation's turns come without it.
    body: bytes = field(default=b"", repr=False)


@dataclass(slots=True)
class Tally:
    """A prompt's tokens are each read from the cache, written to it under a lease, or neither."""

    read_tokens: int = 0
    written_tokens: int = 0
    uncached_tokens: int = 0
    output_tokens: int = 0
    requests: int = 1

    def add(self, other: "Tally") -> None:
        self.read_tokens += other.read_tokens
        self.written_tokens += other.written_tokens
        self.uncached_tokens += other.uncached_tokens
        self.output_tokens += other.output_tokens
        self.requests += other.requests


@dataclass(frozen=True, slots=True)
class HourOfUsage:
    tenant: str
    model: str
    hour_s: int
    tally: Tally
