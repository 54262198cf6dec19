"""All that the scheduler knows of one job, from its arrival to its end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from warmroute.router.core.job import Job

if TYPE_CHECKING:
    from warmroute.router.core.view import WorkerView


@dataclass(eq=False, slots=True)
class Ticket:
    job: Job
    arrived_s: float
    # Whether the scheduler made the job itself, and if so, whether another worker sends its blocks.
    errand: bool = False
    copied: bool = False
    # Another scheduler placed it, so its times are not known.
    adopted: bool = False
    # Set once it has been recalled.
    most_cached_tokens: int | None = None

    # While it waits: the blocks that each worker was last seen to have, and those with the most.
    held: dict["WorkerView", int] = field(default_factory=dict)
    holders: Sequence["WorkerView"] = ()
    home: "WorkerView | None" = None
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
