"""Decides which waiting jobs go now, and where.

Jobs choose in the queue's order. Each takes the worker that costs least, counting the wait for it.
If that worker is ready the job goes; if not, it keeps its place here and claims the worker, so that
the jobs behind it count on a longer wait. No plan outlives the round that made it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nsmallest
from math import inf
from operator import itemgetter

from warmroute.router.core.cost import Costs, Weights
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# Small prefills share a step, until together they are this many times the fixed cost.
_SMALL_BATCH = 2.0
# A prefill is recalled only if what is left of it is this many times the job that would pass.
_PASSING = 3.0
# In a calm fleet it must also be this many times the usual prefill.
_CALM_PASSING = 6.0
# The part of that rest which counts as a delay to the passing job's reply.
_INTERLEAVING = 0.6
# Once this many jobs have found no room, the longer ones behind them are not tried. As many again
# are, if the guard must yield to them.
_MOST_WITHOUT_ROOM = 6


@dataclass(slots=True)
class _Slot:
    """A worker's near future."""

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


@dataclass(slots=True)
class Choice:
    view: WorkerView
    # The job that must make way first.
    recalled: Ticket | None = None


class Round:
    def __init__(
        self,
        views: Iterable[WorkerView],
        costs: Costs,
        weights: Weights,
        rates: Rates,
        now_s: float,
    ) -> None:
        self._costs, self._weights, self._rates, self._now_s = costs, weights, rates, now_s
        # When a job that must wait might be able to go, though nothing else has happened.
        self.wake_at_s = inf
        self._slots: dict[WorkerView, _Slot] = {}
        # The workers that some job could go to now.
        self.open: dict[WorkerView, None] = {}
        # Those that a job is waiting for.
        self.wanted: set[WorkerView] = set()
        self._no_room = 0
        for view in views:
            self.survey(view)
        # A reply that has passed a prefill is then stalled by it. In a calm fleet, where waits are
        # rare, only a very long prefill is worth that.
        calm = 2 * sum(slot.ready for slot in self._slots.values()) >= len(self._slots) and (
            4 * sum(view.pinned_blocks / view.capacity_blocks for view in self._slots)
            < len(self._slots)
        )
        self._least_long_work = _CALM_PASSING * rates.request_work.value if calm else 0.0

    def survey(self, view: WorkerView) -> None:
        """Called again whenever a worker has been sent something."""
        now_s, slot = self._now_s, _Slot()
        self._slots[view] = slot
        while view.prefilling and (ticket := next(iter(view.prefilling))).give_up_s <= now_s:
            view.end_prefill(ticket, now_s)
        if view.prefilling:
            self.wake_at_s = min(self.wake_at_s, ticket.give_up_s)
            # The later a prefill is, the longer it is likely to go on.
            slot.wait_s = abs(view.free_at_s - now_s)
            slot.ready = not self._weights.late_binding
            slot.spare_work = _SMALL_BATCH * self._rates.fixed_work - view.backlog_work
            if len(view.prefilling) == 1 and not slot.ready:
                self._survey_prefill(view, ticket, slot)
        if slot.ready or slot.spare_work > 0 or slot.long:
            self.open[view] = None
        else:
            self.open.pop(view, None)

    def choose(self, ticket: Ticket) -> Choice | None:
        """None if the job is to wait."""
        job, costs, now_s = ticket.job, self._costs, self._now_s
        own_s = max(ticket.work, self._rates.request_work.value) * self._rates.pace.token_s
        overdue = now_s - ticket.arrived_s > self._weights.patience * own_s
        if self._no_room >= (2 if overdue else 1) * _MOST_WITHOUT_ROOM:
            return None
        views = [
            view
            for view in self.open
            if (overdue or not self._slots[view].guarded)
            and self._could_take(ticket, self._slots[view])
        ]
        if not views:
            return None
        offers = []
        for view in dict.fromkeys((*views, *ticket.holders, *self._soonest())):
            if view in ticket.held:
                slot = self._slots[view]
                held = ticket.held[view] = view.match(view.digests(job), ticket.held[view])
                work = view.quote(job, held)[1]
                wait_s, recalled = slot.wait_s, None
                if self._may_pass(ticket, work, slot):
                    # The long job waits for this one and is sent again, then stalls its reply.
                    passing_s = slot.recall_s + (work + 3 * self._rates.fixed_work) * view.token_s
                    passing_s += _INTERLEAVING * slot.long_work * view.token_s
                    if passing_s < wait_s:
                        wait_s, recalled = passing_s, slot.long
                cost_s = wait_s + costs.running_s(ticket, view, work, now_s)
                offers.append((cost_s, view, slot, held, work, recalled))

        # Room is dear to reckon and can only add to a cost, so most offers never need it.
        best_s, best = inf, None
        for cost_s, view, slot, held, work, recalled in sorted(offers, key=itemgetter(0)):
            if cost_s >= best_s:
                break
            room_s, fits, let_in = costs.room_s(
                ticket, view, held, work, slot.claimed_blocks, now_s
            )
            if cost_s + room_s < best_s:
                best_s, best = cost_s + room_s, (view, slot, work, recalled, fits, let_in)
        if best is None:
            return None

        view, slot, work, recalled, fits, let_in = best
        let_in = overdue or (let_in and not slot.guarded)
        ready = view in self.open and (slot.ready or recalled or work <= slot.spare_work)
        if (fits and let_in and ready) or not self._weights.late_binding:
            return Choice(view, recalled)
        self.wanted.add(view)
        self._no_room += bool(ready)
        if fits and ready:
            # What the guard protects grows older, so it is asked again.
            slot.guarded = True
            self.wake_at_s = min(self.wake_at_s, now_s + own_s / 4)
        else:
            self.open.pop(view, None)
            slot.long = None
        slot.wait_s += work * view.token_s
        slot.claimed_blocks += view.blocks_for(job)
        return None

    def _survey_prefill(self, view: WorkerView, ticket: Ticket, slot: _Slot) -> None:
        now_s, rates, token_s = self._now_s, self._rates, view.token_s
        # An engine with no replies to write would idle between prefills, so the next job sets out
        # while the last step runs. Any sooner, it could join that step and hold up its first token.
        fixed_s = rates.fixed_work * token_s
        ready_at_s = max(ticket.sent_s + fixed_s, view.free_at_s - fixed_s)
        if len(view.running) == 1:
            slot.ready = ready_at_s <= now_s <= view.free_at_s + fixed_s
            if now_s < ready_at_s:
                self.wake_at_s = min(self.wake_at_s, ready_at_s)
        if slot.ready or not self._weights.recall or ticket.errand:
            return
        # The step under way runs to its end whatever we do.
        done = ticket.stored_blocks * view.block_size
        step_end = done + view.batch_tokens.value
        if view.batch_tokens.samples and step_end < len(ticket.digests) * view.block_size:
            slot.long = ticket
            slot.long_work = rates.work(int(step_end), ticket.job.prompt_tokens)
            step_s = rates.work(done, int(step_end)) * token_s
            slot.recall_s = max(ticket.progress_s + step_s - now_s, 0)

    def _soonest(self) -> list[WorkerView]:
        """The busy worker that will be free first, which may be worth waiting for."""
        busy = (view for view, slot in self._slots.items() if not slot.ready)
        return nsmallest(1, busy, key=lambda view: self._slots[view].wait_s)

    def _could_take(self, ticket: Ticket, slot: _Slot) -> bool:
        work = ticket.work
        return slot.ready or work <= slot.spare_work or self._may_pass(ticket, work, slot)

    def _may_pass(self, ticket: Ticket, work: float, slot: _Slot) -> bool:
        return (
            slot.long is not None
            and slot.long_work > self._least_long_work
            and _PASSING * (work + self._rates.fixed_work) < slot.long_work
            # A priority orders only its own tenant's jobs.
            and (
                ticket.job.priority <= slot.long.job.priority
                or ticket.job.share != slot.long.job.share
            )
        )
