"""Places the jobs of one model on its workers.

Tell it what happens, then call `poll` and act on the decisions; poll again at `wake_at_s`. Every
job that it has been given or has made must be finished, unless it was refused.
"""

from collections.abc import Container, Iterable
from math import inf

from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.board import Board
from warmroute.router.core.cost import Costs, Weights
from warmroute.router.core.groups import Groups
from warmroute.router.core.health import Health
from warmroute.router.core.job import Decision, Job, Placement, QueueLimits, Recall, Refusal, Upkeep
from warmroute.router.core.patience import Patience
from warmroute.router.core.planner import Offer, Round, ShownOffer, shown_offers
from warmroute.router.core.queue import Queue
from warmroute.router.core.rates import Rates
from warmroute.router.core.rebalancer import Rebalancer
from warmroute.router.core.residency import StreamGap
from warmroute.router.core.reuse import Reuse
from warmroute.router.core.ring import Ring
from warmroute.router.core.shelter import Shelter
from warmroute.router.core.shortlist import has_cooled, shortlist
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView
from warmroute.router.core.wide_round import WideRound

# A round looks at this many jobs, and one more for each worker, so a long queue costs no more.
_LOOK_AHEAD, _MOST_LOOK_AHEAD = 64, 192
# In a fleet up to this size, every job weighs every worker.
_NARROW = 32
# When the fleet changes, a poll shortlists again about this many waiting jobs, over the workers.
_REVISED = 512
# For the prompts that are kept so that their prefixes can be moved. Leases keep theirs besides.
_JOB_BYTES = 128 << 20
# Long enough for a dead engine's agent to say so.
_SUSPECT_S = 2.0
_DEFAULT_LIMITS, _DEFAULT_UPKEEP, _DEFAULT_WEIGHTS = QueueLimits(), Upkeep(), Weights()


class Scheduler:
    def __init__(
        self,
        limits: QueueLimits = _DEFAULT_LIMITS,
        upkeep: Upkeep = _DEFAULT_UPKEEP,
        weights: Weights = _DEFAULT_WEIGHTS,
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self.wake_at_s: float | None = None
        self.rates = Rates()
        self.health = Health(self.workers, self.rates)
        self._weights = weights
        self._reuse = Reuse()
        self._costs = Costs(weights, self.rates, self._reuse)
        self._lease_share = upkeep.lease_share if upkeep.enabled else 0.0
        self._rebalancer = Rebalancer(upkeep, self.rates, self._reuse, self._costs)
        self._errands = self._rebalancer.errands
        self.leases = self._rebalancer.leases
        self._queue = Queue()
        self._patience = Patience(limits, self._queue, self.rates)
        self._shelter = Shelter(self.rates)
        self._groups = Groups(self._shelter)
        self._board: Board | None = None
        self._tickets: dict[Job, Ticket] = {}
        # The waiting jobs whose shortlists are out of date.
        self._stale: dict[Ticket, None] = {}
        self._revised_at_once = _REVISED
        # The workers that take new jobs.
        self._views: list[WorkerView] = []
        self._ring = Ring([])
        # Those that are draining or warming, and those that a job was left waiting for.
        self._moving: list[WorkerView] = []
        self._wanted: Container[WorkerView] = ()
        self._decisions: list[Decision] = []
        self._changed = False

    @property
    def queued(self) -> int:
        return len(self._queue)

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None:
        """Raises StreamGap, after which the worker is lost until its next snapshot."""
        view = self.workers.get(name)
        if view is None:
            view = self._add_worker(name)
        try:
            self._changed |= view.observe(heartbeat, now_s)
        except StreamGap:
            self.lose(name, now_s)
            raise
        # A lease may have been evicted.
        self._changed |= bool(view.leased_blocks and heartbeat.changes)
        if view.epoch != heartbeat.epoch:
            view.epoch, view.draining, view.handed_over = heartbeat.epoch, False, False
        if view.usable != heartbeat.serving or heartbeat.HasField("worker"):
            if heartbeat.serving and not view.usable:
                view.usable_since_s = now_s
            view.usable = heartbeat.serving
            self._regroup(now_s)
            if view.usable and not view.resident_blocks and not view.warming:
                self._rebalancer.warm(view, now_s)
                self._regroup(now_s)

    def drain(self, name: str, now_s: float) -> None:
        """Hand a worker's live prefixes to others, then send it nothing more."""
        view = self.workers[name]
        if not view.draining:
            view.draining = True
            self._regroup(now_s)
            self._rebalancer.hand_over(view, now_s)

    def resume(self, name: str, now_s: float) -> None:
        view = self.workers[name]
        view.draining = view.handed_over = False
        self._regroup(now_s)

    def end_lease(self, key: str | int) -> None:
        self.leases.end(key)

    def lose(self, name: str, now_s: float) -> None:
        """Its jobs stay counted until they are finished."""
        if view := self.workers.get(name):
            view.usable = False
            self._regroup(now_s)

    def suspect(self, name: str, now_s: float) -> None:
        """A call to this worker has failed, though its heartbeats may not show it yet."""
        self.workers[name].suspect_until_s = now_s + _SUSPECT_S
        self._groups.reset(self._views, now_s)

    def set_ejected(self, names: Container[str], now_s: float) -> None:
        for name, view in self.workers.items():
            view.ejected = name in names
        self._regroup(now_s)

    def adopt(self, job: Job, worker: str, prefilled: bool, now_s: float) -> None:
        """Count a job that another scheduler has placed. It ends as any other does."""
        if view := self.workers.get(worker):
            ticket = self._tickets[job] = Ticket(job, now_s, adopted=True)
            view.start(ticket, now_s)
            if prefilled:
                ticket.prefilled_s = now_s
                view.end_prefill(ticket, now_s)
            self._changed = True

    def submit(self, job: Job, now_s: float) -> None:
        ticket = self._tickets[job] = Ticket(job, now_s)
        self._patience.arrive(ticket)
        ticket.promised_tokens = self.leases.promised_tokens(job, now_s)
        if not job.avoid and job.digests:
            self._reuse.arrive(job.digests[min(job.digests)], now_s)
        if self._enqueue(ticket, now_s):
            self.rates.request_work.add(ticket.work + 1)
            self._shelter.note(ticket, now_s)
            self._turn_away(self._patience.excess(len(self._views)))

    def poll(self, now_s: float) -> list[Decision]:
        if not (self._queue or self._moving or self.leases or any(self._errands.wishes.values())):
            self._changed, self.wake_at_s = False, None
        elif self._changed or (self.wake_at_s is not None and self.wake_at_s <= now_s):
            if self._shelter.review(self._queue, self._views, now_s):
                self._regroup(now_s)
            for _ in range(min(len(self._stale), self._revised_at_once)) if self._stale else ():
                self._requeue(next(reversed(self._stale)), now_s)
            self._changed = False
            self._turn_away(self._patience.expired(now_s))
            wake_at_s = min(self._patience.next_expiry_s, self._plan(now_s), self._keep_up(now_s))
            if self._stale:
                wake_at_s = now_s
            self.wake_at_s = wake_at_s if wake_at_s < inf else None
        decisions, self._decisions = self._decisions, []
        return decisions

    def offers(self, job: Job) -> list[ShownOffer]:
        return shown_offers(ticket) if (ticket := self._tickets.get(job)) else []

    def first_token(self, job: Job, now_s: float) -> None:
        ticket = self._tickets.get(job)
        if ticket and ticket.view:
            ticket.prefilled_s = now_s
            self.health.answered(ticket, ticket.view, now_s)
            ticket.view.end_prefill(ticket, now_s)
            self._changed = True

    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        """The counts are the engine's own, if the job ran to its end. It may be called twice."""
        ticket = self._tickets.pop(job, None)
        if ticket is None:
            return
        self._changed = True
        view = ticket.view
        if view is None:
            self._patience.leave(ticket)
            self._dequeue(ticket)
            return
        if output_tokens is not None and not ticket.errand:
            self.health.finished(ticket, view, now_s)
            if not ticket.adopted:
                view.learn(ticket, cached_tokens, output_tokens, now_s)
        kept = view.left_by(ticket, output_tokens, now_s)
        if ticket.errand:
            wish = self._errands.finish(ticket, output_tokens is not None, cached_tokens, now_s)
            kept.job, kept.use = wish.job, wish.use
            # Replies overtake each other, so the engine may have released it before any of those.
            kept.used_s = ticket.sent_s
        elif job.digests:
            kept.use = self._reuse.release(job.digests[min(job.digests)], now_s)
        view.end(ticket, kept, now_s)

    def _add_worker(self, name: str) -> WorkerView:
        view = self.workers[name] = WorkerView(self.rates, self._lease_share, len(self.workers))
        if self._board is not None:
            view.report_to(self._board.holders, self._board.touched)
        elif len(self.workers) > _NARROW:
            self._board = Board(self._costs, self._weights, self.rates)
            for each in self.workers.values():
                each.report_to(self._board.holders, self._board.touched)
        return view

    def _regroup(self, now_s: float) -> None:
        """The set of workers has changed, or what they serve."""
        present = [view for view in self.workers.values() if view.usable and not view.handed_over]
        self._views = [view for view in present if not view.ejected] or present
        staying = [view for view in self._views if not view.draining]
        if staying != self._ring.views:
            self._ring = Ring(staying)
        self._groups.reset(self._views, now_s)
        if self._board is not None:
            self._board.regroup(self._views)
        self._rebalancer.regroup(self._views, self._ring)
        self._moving = [
            view
            for view in self.workers.values()
            if view.warming or view.draining > view.handed_over
        ]
        self._reuse.resize(sum(view.capacity_blocks for view in self._views))
        for view in self._views:
            view.job_bytes = _JOB_BYTES / len(self._views)
        self._revised_at_once = max(_REVISED // (len(self._views) or 1), 2)
        self._revise(list(self._queue), now_s)
        self._changed = True

    def _enqueue(self, ticket: Ticket, now_s: float) -> bool:
        group = self._groups.of(ticket.job, now_s)
        if not group.views:
            self._refuse(ticket, 503, "No worker can serve this request.", 1.0)
            return False
        ticket.home = self._ring.home(ticket.job, len(self._tickets) - len(self._queue))
        if self._board is None:
            shortlist(ticket, group.views)
        else:
            ticket.settled_bits, ticket.claim = group.settled_bits, None
            shortlist(ticket, self._board.candidates(ticket, group, now_s))
        self._queue.add(ticket)
        self._changed = True
        return True

    def _dequeue(self, ticket: Ticket) -> None:
        self._queue.remove(ticket)
        self._stale.pop(ticket, None)

    def _requeue(self, ticket: Ticket, now_s: float) -> None:
        self._dequeue(ticket)
        self._enqueue(ticket, now_s)

    def _revise(self, tickets: list[Ticket], now_s: float) -> None:
        """Shortlist them again: a few now, and the rest in later polls or when their turn comes."""
        at_once = self._revised_at_once
        for ticket in tickets[:at_once]:
            self._requeue(ticket, now_s)
        self._stale |= dict.fromkeys(reversed(tickets[at_once:]))

    def _refuse(self, ticket: Ticket, status: int, reason: str, retry_after_s: float) -> None:
        del self._tickets[ticket.job]
        self._patience.leave(ticket)
        if ticket in self._queue:
            self._dequeue(ticket)
        self._decisions.append(Refusal(ticket.job, status, reason, retry_after_s))

    def _turn_away(self, tickets: Iterable[tuple[Ticket, str]]) -> None:
        for ticket, reason in tickets:
            self._refuse(ticket, 429, reason, self._patience.retry_after_s(len(self._views)))

    def _plan(self, now_s: float) -> float:
        self._wanted = ()
        if not self._queue:
            return inf
        plan = (
            Round(self._views, self._costs, self._weights, self.rates, now_s)
            if self._board is None
            else WideRound(self._board, self._costs, self._weights, self.rates, now_s)
        )
        self._wanted = plan.wanted
        queue, stale, revisions = self._queue, self._stale, self._revised_at_once
        seen: set[Ticket] = set()
        again = True
        while again and queue and not plan.over:
            again = False
            for ticket in queue.first(min(_LOOK_AHEAD + len(self._views), _MOST_LOOK_AHEAD)):
                if ticket in stale:
                    if (revisions := revisions - 1) < 0:
                        return now_s
                    self._requeue(ticket, now_s)
                if ticket in seen or ticket not in queue:
                    continue
                seen.add(ticket)
                views = plan.candidates(ticket)
                if views is None:
                    return plan.wake_at_s
                if views:
                    placed = self._decide(ticket, plan.choose(ticket, views), plan, seen, now_s)
                    # In a large fleet, a second look pays only if the order has changed.
                    again |= placed and (self._board is None or self._changed)
                    if plan.over:
                        break
        return plan.wake_at_s if queue else inf

    def _decide(
        self, ticket: Ticket, offer: Offer | None, plan: Round, seen: set[Ticket], now_s: float
    ) -> bool:
        """Returns whether the job was placed."""
        if offer is None:
            if has_cooled(ticket):
                self._requeue(ticket, now_s)
            return False
        view, recalled = offer.view, offer.recalled
        # A touch would only wait behind a prefill that is to be recalled.
        if not recalled and self._rebalancer.protect(ticket, view, now_s):
            self._hand_out_errands()
            plan.survey(view)
            plan.close(view)
            return False
        self._dequeue(ticket)
        if recalled:
            self._recall(recalled, view, now_s)
            seen.add(recalled)
        ticket.offers = plan.offers
        self._place(ticket, view, now_s)
        if self._queue:
            plan.survey(view)
        return True

    def _keep_up(self, now_s: float) -> float:
        """Give spare time to errands, and end the drains and joins that are over."""
        wishes = self._errands.wishes
        for view in [view for view, own in wishes.items() if not own]:
            del wishes[view]
        # The review of leases may add wishes before this is read.
        spare = (v for v in self._views if v in wishes and v not in self._wanted)
        wake_at_s = self._rebalancer.keep_up(spare, now_s)
        self._hand_out_errands()
        for view in self._moving:
            if view.draining > view.handed_over and not self._errands.is_handing_over(view):
                view.handed_over = True
            elif view.warming and not self._errands.is_warming(view):
                view.warming = False
            else:
                continue
            self._regroup(now_s)
            wake_at_s = now_s
        return wake_at_s

    def _hand_out_errands(self) -> None:
        for ticket, errand in self._errands.started:
            self._tickets[ticket.job] = ticket
            self._decisions.append(errand)
        self._errands.started.clear()

    def _place(self, ticket: Ticket, view: WorkerView, now_s: float) -> None:
        job = ticket.job
        self._patience.leave(ticket)
        view.start(ticket, now_s)
        self._queue.charge(job.share.tenant, ticket.work + self.rates.fixed_work)
        most = ticket.most_cached_tokens
        predicted = ticket.cached_tokens if most is None else min(ticket.cached_tokens, most)
        leases = self._rebalancer.placed(ticket, view, now_s)
        # A blind worker's hit is not predicted, and is most often most of the prompt.
        hit = predicted or job.prompt_tokens or 1
        token_s = view.token_s * self.rates.work(0, hit) / hit
        self._decisions.append(Placement(job, view.info.name, predicted, leases, most, token_s))
        if self._queue and ticket.stored_blocks < len(ticket.digests):
            brought = ticket.digests[ticket.stored_blocks]
            self._revise(self._queue.missing(brought, _LOOK_AHEAD), now_s)

    def _recall(self, ticket: Ticket, view: WorkerView, now_s: float) -> None:
        if ticket.most_cached_tokens is None:
            ticket.most_cached_tokens = ticket.cached_tokens
        view.recall(ticket, now_s)
        self._decisions.append(Recall(ticket.job))
        self._patience.come_back(ticket)
        self._enqueue(ticket, now_s)
