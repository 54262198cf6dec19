"""Works out where a waiting job could go, and what it would take there."""

from collections.abc import Iterable

from warmroute.protos.heartbeat_pb2 import BLIND
from warmroute.router.core.job import Job
from warmroute.router.core.ring import Ring
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# The busy workers that a job may wait for.
_HOLDERS = 3


def able(job: Job, views: Iterable[WorkerView], now_s: float) -> list[WorkerView]:
    serving = [view for view in views if view.serves(job)]
    # An engine refuses a prompt past its context, so such a one gets it only if all would.
    fitting = [view for view in serving if job.prompt_tokens < view.info.context_tokens] or serving
    return [view for view in fitting if view.suspect_until_s <= now_s] or fitting


def shortlist(ticket: Ticket, views: list[WorkerView], ring: Ring, in_flight: int) -> None:
    """Fill in what a ticket needs in order to wait for one of `views`."""
    job, known = ticket.job, ticket.held
    held = {view: view.match(view.digests(job), known.get(view, 0)) for view in views}
    works = {view: view.quote(job, blocks)[1] for view, blocks in held.items()}
    views = sorted(views, key=works.__getitem__)
    # A worker on its way in or out takes only the jobs that no other is as ready for.
    if settled := [view for view in views if not (view.draining or view.warming)]:
        least = works[settled[0]]
        views = [view for view in views if works[view] < least] + settled
    ticket.held = {view: held[view] for view in views}
    ticket.work, cold_work = works[views[0]], works[views[-1]]
    holders = ticket.holders = [view for view in views[:_HOLDERS] if works[view] < cold_work]
    digests, blocks = views[0].digests(job), held[views[0]]
    ticket.missing = digests[blocks] if blocks < len(digests) else None
    home = ticket.home = ring.home(job, in_flight)
    if home in ticket.held and home.knowledge == BLIND:
        holders.append(home)
    # With many requests on the same prefix, one more copy of it would serve them too.
    best, ticket.sharers = views[0], 0
    repeated = best.context_blocks - best.pinned_blocks
    if len(digests) / 2 < blocks <= repeated and best.pinned_prefix(digests) >= blocks:
        ticket.sharers = repeated // blocks


def has_cooled(ticket: Ticket) -> bool:
    """Whether much of what a waiting job counted on has been evicted."""
    if not ticket.holders:
        return False
    view = ticket.holders[0]
    return view.quote(ticket.job, ticket.held[view])[1] > 1.25 * ticket.work
