"""What the scheduler is told about a request, and what it decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from warmroute.router.core.outline import Finding, Outline


@dataclass(frozen=True, slots=True)
class Share:
    """A tenant's part of the fleet."""

    tenant: str = ""
    # Of the fleet's time, against the other tenants that have work waiting.
    weight: float = 1.0
    # The most that its leases may take of the lease budget, from 0 to 1.
    leases: float = 1.0


@dataclass(frozen=True, slots=True)
class Mark:
    """Asks for a lease on a prompt's first `tokens`."""

    tokens: int
    lifetime_s: float
    # Hits do not renew a named lease, and a longer prefix does not replace it.
    name: str | None = None


@dataclass(eq=False, slots=True)
class Job:
    """One attempt to serve a request. A retry is a new job."""

    prompt_tokens: int
    # The digests of the prompt's leading full blocks, for each block size in the pool.
    digests: Mapping[int, Sequence[int]]
    # The ring key: the same on every router, and for every turn of a conversation.
    home_key: int
    adapter: str | None = None
    # Whether the caller will report the first token.
    streams: bool = True
    # Lower goes first.
    priority: int = 0
    body_bytes: int = 0
    # Workers that have already failed this request.
    avoid: frozenset[str] = field(default_factory=frozenset)
    # The other regions that may serve it: none, once it has come from one.
    regions: frozenset[str] = field(default_factory=frozenset)
    share: Share = Share()
    marks: Sequence[Mark] = ()
    # What the caller needs to send this prompt again. The core only hands it back in errands, and
    # drops it once the prefix is neither cached nor leased. Without it there is no upkeep.
    content: object = None
    # What a miss is explained from. The scheduler does not read it.
    outline: Outline | None = None


@dataclass(slots=True)
class Placement:
    """Send `job` to `worker` now."""

    job: Job
    worker: str
    predicted_cached_tokens: int
    # The marks that were granted, each cut to whole blocks.
    leases: Sequence[Mark] = ()
    # Set after a recall. The engine will count the job's own earlier work as cached, so no more
    # than this may be reported as a hit.
    most_cached_tokens: int | None = None
    # What each cached token spares the worker, at its learned pace.
    saved_token_s: float = 0.0
    # Why it will miss, added before it is acted on.
    finding: Finding | None = None


@dataclass(slots=True)
class Forward:
    """Send `job` to another region now. Report its first token and its end as for a placement."""

    job: Job
    region: str
    predicted_cached_tokens: int
    finding: Finding | None = None


@dataclass(frozen=True, slots=True)
class Recall:
    """Abort `job`, which has no output yet. It is back in the queue, and will be decided again.

    The engine keeps the blocks that it has computed, so a short prompt can pass a long one.
    """

    job: Job


@dataclass(frozen=True, slots=True)
class Refusal:
    """`job` will not be served, and the scheduler has forgotten it."""

    job: Job
    # 429 when the fleet is overloaded, 503 when no worker can serve the job.
    status: int
    reason: str
    retry_after_s: float


@dataclass(frozen=True, slots=True)
class Errand:
    """Have `worker` read the first `job.prompt_tokens` of `job.content` and write one token.

    That renews or computes the prefix. The caller must `finish` the job, with its usage if it ran.
    """

    job: Job
    worker: str
    # Why: "touch", "rewarm", "move", "replicate", "drain" or "join".
    reason: str
    # A worker to copy the blocks from, where that is cheaper than computing them.
    source: str | None = None


Decision = Placement | Forward | Recall | Refusal | Errand


@dataclass(frozen=True, slots=True)
class QueueLimits:
    max_wait_s: float = 300.0
    max_bytes: int = 1 << 30


@dataclass(frozen=True, slots=True)
class Upkeep:
    """The limits on work that no user is waiting for."""

    # Whether to keep leases, and to move and copy prefixes.
    enabled: bool = True
    # The part of each worker's cache that leases may take.
    lease_share: float = 0.5
    # The part of each worker's time that errands may take.
    time_share: float = 0.1
