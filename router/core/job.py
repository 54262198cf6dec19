"""A request as the scheduler sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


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


@dataclass(frozen=True, slots=True)
class Placement:
    """Send `job` to `worker` now."""

    job: Job
    worker: str
    predicted_cached_tokens: int


@dataclass(frozen=True, slots=True)
class Refusal:
    """`job` will not be served, and the scheduler has forgotten it."""

    job: Job
    # 429 when the fleet is overloaded, 503 when no worker can serve the job.
    status: int
    reason: str
    retry_after_s: float


@dataclass(frozen=True, slots=True)
class QueueLimits:
    max_wait_s: float = 240.0
    max_bytes: int = 1 << 30
