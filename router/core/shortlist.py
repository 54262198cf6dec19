"""Works out where a waiting job could go, and what it would take there."""

from collections.abc import Iterable

from warmroute.protos.heartbeat_pb2 import BLIND
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# The busy workers that a job may wait for.
_HOLDERS = 3


def shortlist(ticket: Ticket, candidates: Iterable[WorkerView]) -> None:
    """Fill in what a ticket, which has its home, needs in order to wait for one of `candidates`."""
    job, known = ticket.job, ticket.held
    held, works, moving, blocks = {}, {}, False, 0
    for view in candidates:
        # Many have as much as the one before.
        blocks = held[view] = view.match(view.digests(job), known.get(view, blocks))
        works[view] = view.quote(job, blocks)[1]
        moving = moving or not view.settled
    views = sorted(works, key=works.__getitem__)
    # A worker on its way in or out takes only the jobs that no other is as ready for.
    if moving and (settled := [view for view in views if view.settled]):
        least = works[settled[0]]
        views = [view for view in views if works[view] < least] + settled
        held = {view: held[view] for view in views}
    best, home = views[0], ticket.home
    ticket.held, ticket.work, cold_work = held, works[best], works[views[-1]]
    holders = ticket.holders = [view for view in views[:_HOLDERS] if works[view] < cold_work]
    digests, blocks = best.digests(job), held[best]
    ticket.missing = digests[blocks] if blocks < len(digests) else None
    if home in held and home.knowledge == BLIND:
        holders.append(home)
    # With many requests on the same prefix, one more copy of it would serve them too.
    repeated, ticket.sharers = best.context_blocks - best.pinned_blocks, 0
    if len(digests) / 2 < blocks <= repeated and best.pinned_prefix(digests) >= blocks:
        ticket.sharers = repeated // blocks


def has_cooled(ticket: Ticket) -> bool:
    """Whether much of what a waiting job counted on has been evicted."""
    if not ticket.holders:
        return False
    view = ticket.holders[0]
    return view.quote(ticket.job, ticket.held[view])[1] > 1.25 * ticket.work
