"""A worker's near future, as one round sees it."""

from dataclasses import dataclass
from math import inf

from warmroute.router.core.cost import Weights
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# Small prefills share a step, until together they are this many times the fixed cost.
_SMALL_BATCH = 2.0


@dataclass(slots=True)
class Slot:
    wait_s: float = 0.0
    claimed_blocks: int = 0
    # Whether it can take any job now, and if not, how much more work fits in its next step.
    ready: bool = True
    spare_work: float = 0.0
    # The guard has kept a job out, so those behind it must not slip past.
    guarded: bool = False
    # A prefill that could be recalled, the work that would be put off, and the wait until it is.
    long: Ticket | None = None
    long_work: float = 0.0
    recall_s: float = inf
    # When it will become ready though nothing else has happened, and when it will cease to be.
    opens_at_s: float = inf
    closes_at_s: float = inf


def survey(view: WorkerView, weights: Weights, rates: Rates, now_s: float) -> Slot:
    slot = Slot()
    while view.prefilling and (ticket := next(iter(view.prefilling))).give_up_s <= now_s:
        view.end_prefill(ticket, now_s)
    if not view.prefilling:
        return slot
    slot.opens_at_s = ticket.give_up_s
    # The later a prefill is, the longer it is likely to go on.
    slot.wait_s = abs(view.free_at_s - now_s)
    slot.ready = not weights.late_binding
    slot.spare_work = _SMALL_BATCH * rates.fixed_work - view.backlog_work
    if slot.ready or len(view.prefilling) > 1:
        return slot

    # An engine with no replies to write would idle between prefills, so the next job sets out
    # while the last step runs. Any sooner, it could join that step and hold up its first token.
    token_s = view.token_s
    if len(view.running) == 1:
        fixed_s = rates.fixed_work * token_s
        ready_at_s = max(ticket.sent_s + fixed_s, view.free_at_s - fixed_s)
        if now_s < ready_at_s:
            slot.opens_at_s = min(slot.opens_at_s, ready_at_s)
        elif now_s < view.free_at_s + fixed_s:
            slot.ready, slot.closes_at_s = True, view.free_at_s + fixed_s
            return slot

    if weights.recall and now_s < ticket.recallable_until_s:
        # The step under way runs to its end whatever we do.
        done = ticket.stored_blocks * view.block_size
        step_end = done + view.batch_tokens.value
        if view.batch_tokens.samples and step_end < len(ticket.digests) * view.block_size:
            slot.long = ticket
            slot.long_work = rates.work(int(step_end), ticket.job.prompt_tokens)
            step_s = rates.work(done, int(step_end)) * token_s
            slot.recall_s = max(ticket.progress_s + step_s - now_s, 0)
    return slot
