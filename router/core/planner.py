"""Decides which waiting jobs go now, and where.

Jobs choose in the queue's order. Each takes the worker that costs least, counting the wait for it.
If that worker is ready the job goes; if not, it keeps its place here and claims the worker, so that
the jobs behind it count on a longer wait. No plan outlives the round that made it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from operator import itemgetter

from warmroute.router.core.cost import Costs, Weights
from warmroute.router.core.rates import Rates
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# Small prefills share a step, until together they are this many times the fixed cost.
_SMALL_BATCH = 2.0


@dataclass(slots=True)
class _Slot:
    """A worker's near future."""

    wait_s: float = 0.0
    claimed_blocks: int = 0
    # Whether it can take any job now, and if not, how much more work fits in its next step.
    ready: bool = True
    spare_work: float = 0.0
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
        for view in views:
            self.survey(view)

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
        offers = []
        for view in self.open | dict.fromkeys(ticket.holders):
            if view in ticket.held:
                slot = self._slots[view]
                held = ticket.held[view] = view.match(view.digests(job), ticket.held[view])
                work = view.quote(job, held)[1]
                wait_s, recalled = slot.wait_s, None
                if slot.long and self._may_pass(ticket, work, slot):
                    # The long job pays for this one, and for being sent again.
                    passing_s = slot.recall_s + (work + 3 * self._rates.fixed_work) * view.token_s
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
        ready = view in self.open and (slot.ready or recalled or work <= slot.spare_work)
        if (fits and let_in and ready) or not self._weights.late_binding:
            return Choice(view, recalled)
        self.wanted.add(view)
        if fits and not let_in:
            # What the guard protects grows older, and the guard itself yields.
            pause_s = max(work, self._rates.request_work.value) * view.token_s / 2
            self.wake_at_s = min(self.wake_at_s, now_s + pause_s)
            return None
        self.open.pop(view, None)
        slot.long = None
        slot.wait_s += work * view.token_s
        slot.claimed_blocks += view.blocks_for(job)
        return None

    def _survey_prefill(self, view: WorkerView, ticket: Ticket, slot: _Slot) -> None:
        now_s, rates, token_s = self._now_s, self._rates, view.token_s
        # The next job sets out while the last step runs, so that the engine never waits for it.
        # Sent any sooner, it could join that step and hold up the first token.
        fixed_s = rates.fixed_work * token_s
        ready_at_s = max(ticket.sent_s + fixed_s, view.free_at_s - fixed_s)
        if self._weights.follow:
            slot.ready = ready_at_s <= now_s <= view.free_at_s + fixed_s
            if now_s < ready_at_s:
                self.wake_at_s = min(self.wake_at_s, ready_at_s)
        if slot.ready or not self._weights.recall or ticket.errand:
            return
        # The step under way runs to its end whatever we do.
        done = ticket.stored_blocks * view.block_size
        step_end = done + view.batch_tokens.value
        if step_end < len(ticket.digests) * view.block_size:
            slot.long = ticket
            slot.long_work = rates.work(int(step_end), ticket.job.prompt_tokens)
            step_s = rates.work(done, int(step_end)) * token_s
            slot.recall_s = max(ticket.progress_s + step_s - now_s, 0)

    def _may_pass(self, ticket: Ticket, work: float, slot: _Slot) -> bool:
        assert slot.long
        return (
            2 * (work + self._rates.fixed_work) < slot.long_work
            and ticket.job.priority <= slot.long.job.priority
        )
