"""All that the scheduler knows of one job, from its arrival to its end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from warmroute.router.core.job import Job
from warmroute.router.core.spans import Span

if TYPE_CHECKING:
    from warmroute.router.core.planner import Offer
    from warmroute.router.core.view import WorkerView


@dataclass(slots=True)
class Claim:
    """A job's choice to wait for a worker, which in a large fleet stands for a while."""

    view: "WorkerView"
    until_s: float
    work_s: float
    blocks: int
    # Whether it waits for room and not for a prefill, and if so, whether only for the guard.
    ready: bool
    guards: bool
    # The worker's count of changes at the time.
    changes: int


@dataclass(eq=False, slots=True)
class Ticket:
    job: Job
    arrived_s: float
    # Whether the scheduler made the job itself, and if so, whether another worker sends its blocks.
    errand: bool = False
    copied: bool = False
    # Another scheduler placed it, so its times are not known.
    adopted: bool = False
    recallable_until_s: float = -inf
    # Set once it has been recalled.
    most_cached_tokens: int | None = None

    # While it waits: the blocks that each worker was last seen to have, and those with the most.
    held: dict["WorkerView", int] = field(default_factory=dict)
    holders: Sequence["WorkerView"] = ()
    home: "WorkerView | None" = None
    # In a large fleet `held` has only some workers. These are the bits of all that it may weigh
    # besides, and of those that have its prefix, by how much of it.
    settled_bits: int = 0
    holding: Sequence[int] = ()
    claim: Claim | None = None
    # How much of its prompt a lease has promised as a hit.
    promised_tokens: int = 0
    # The worker whose leases were last touched on its account.
    protected: "WorkerView | None" = None
    # About how many jobs in flight have the prefix that it has found.
    sharers: int = 0
    # The first block that no worker has. A job that brings it makes this one cheaper.
    missing: int | None = None
    # The least work that it needs anywhere; once placed, the work that it needs there.
    work: float = 0.0

    # Once placed.
    view: "WorkerView | None" = None
    offers: Sequence["Offer"] = ()
    # The spans that it has pushed out of the view, and will out of the engine unless it is aborted.
    shed: Sequence[Span] = ()
    digests: Sequence[int] = ()
    cached_tokens: int = 0
    # With room for the reply.
    blocks: int = 0
    leased_blocks: int = 0
    sent_s: float = 0.0
    # What the engine had yet to prefill for others when this was sent.
    work_ahead: float = 0.0
    # The leading blocks that the engine has reported, and when it last reported more.
    stored_blocks: int = 0
    progress_s: float = 0.0
    # When to stop waiting for a sign that its prefill is over.
    give_up_s: float = 0.0
    prefilled_s: float | None = None
