"""What the store holds. Times are seconds since the Unix epoch."""

from dataclasses import dataclass, field

CACHE, RESPONSE, USE = "cache", "response", "use "
# No other version is as high, so nothing undoes a delete.
DELETED = 1e300
# How long past its record's expiry a delete is remembered, for a region that is cut off.
REMEMBER_S = 90 * 86400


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


@dataclass(frozen=True, slots=True)
class Change:
    """The latest that is known of one record. Between regions, the higher version wins."""

    tenant: str
    id: str
    # CACHE, RESPONSE, or USE and a region's name: when that region last used the cache `id`.
    kind: str
    # When a cache was updated or used, or when a response expires. Or DELETED.
    version: float
    # When the record expires.
    ends_s: float
    # When this change may be forgotten.
    expires_s: float

    @property
    def key(self) -> tuple[str, str, str]:
        return self.tenant, self.id, self.kind

    @classmethod
    def of(cls, record: NamedCache | StoredResponse) -> "Change":
        end_s = record.expires_s
        if isinstance(record, StoredResponse):
            return cls(record.tenant, record.id, RESPONSE, end_s, end_s, end_s)
        # Its life may have been shortened, and a longer-lived copy must not bring it back.
        return cls(record.tenant, record.id, CACHE, record.updated_s, end_s, end_s + REMEMBER_S)


@dataclass(frozen=True, slots=True)
class Copy:
    """A record for another region: a response, or a cache with its content."""

    response: StoredResponse | None = None
    cache: NamedCache | None = None
    content: bytes = field(default=b"", repr=False)

    @property
    def change(self) -> Change:
        record = self.response or self.cache
        assert record
        return Change.of(record)


@dataclass(slots=True)
class Tally:
    """A prompt's tokens are each read from the cache, written to it under a lease, or neither."""

    read_tokens: int = 0
    written_tokens: int = 0
    uncached_tokens: int = 0
    output_tokens: int = 0
    requests: int = 1
    # Of a worker's time, that computing the read tokens would have taken.
    saved_s: float = 0.0

    def add(self, other: "Tally") -> None:
        self.read_tokens += other.read_tokens
        self.written_tokens += other.written_tokens
        self.uncached_tokens += other.uncached_tokens
        self.output_tokens += other.output_tokens
        self.requests += other.requests
        self.saved_s += other.saved_s


@dataclass(frozen=True, slots=True)
class HourOfUsage:
    tenant: str
    model: str
    hour_s: int
    tally: Tally
