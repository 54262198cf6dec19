"""What sending a job to a worker costs, in seconds of everyone's time."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmroute.protos.heartbeat_pb2 import BLIND
from warmroute.router.core.job import Job
from warmroute.router.core.rates import Rates
from warmroute.router.core.reuse import Reuse
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# Past this part of its cache, one more job in flight gains a worker little more.
_WELL_FILLED = 0.5
# Even with no replies to batch, a worker that is held back loses some time.
_LEAST_GAIN = 0.05
# A job goes home unless another worker would save it more than this.
_SLIGHT_RATIO, _SLIGHT_WORK = 1.15, 64
# Enough to break a tie, as a part of the job's prefill.
_HOME_DISCOUNT = 0.001
# However short its context, a reply adds as much to a step as this part of a cache would.
_REPLY_SHARE = 0.01
# Recomputing a leased prefix elsewhere also breaks the promise of a hit.
_PROMISE = 20.0


@dataclass(frozen=True, slots=True)
class Weights:
    """Ratios without units, so that they hold on any hardware. The load test turns each off."""

    # Recomputing takes time from all who wait, as well as from the job itself.
    recompute: float = 12.0
    # The delay to each reply under way, against a delay to a first token: from the job's prefill,
    # and from its context, which every step reads.
    stall: float = 0.1
    crowding: float = 0.2
    # For recomputing what the job evicts.
    eviction: float = 0.1
    # The loss of hits that the eviction guard tolerates, against the gain from a larger batch.
    guard: float = 0.7
    # The part of a cache that long prompts leave free for short ones.
    headroom: float = 0.05
    late_binding: bool = True
    recall: bool = True


class Costs:
    def __init__(self, weights: Weights, rates: Rates, reuse: Reuse) -> None:
        self._weights = weights
        self._rates = rates
        self._reuse = reuse

    def running_s(self, ticket: Ticket, view: WorkerView, work: float, now_s: float) -> float:
        """The cost of a job's prefill and reply, once the worker has turned to it."""
        weights, rates = self._weights, self._rates
        fleet_token_s, replies = rates.pace.token_s, len(view.running)
        # An idle worker's time is taken only from those who are yet to come.
        recompute = weights.recompute if replies else weights.recompute / 3
        recompute /= 1 + ticket.sharers
        if view is ticket.home:
            # Where no events say who holds a prefix, its home most likely does.
            if view.knowledge == BLIND:
                recompute = 0.0
            # A template's opening, cached on one worker, must not draw every new prompt there.
            elif work <= _SLIGHT_RATIO * ticket.work + _SLIGHT_WORK:
                work = ticket.work * (1 - _HOME_DISCOUNT)
        token_s = view.token_s if replies else rates.idle_token_s(view.pace, now_s)
        cost_s = work * (token_s * (1 + weights.stall * replies) + recompute * fleet_token_s)
        cost_s += self.decoding_s(ticket.job, view)
        if (missed := ticket.promised_tokens // view.block_size - ticket.held[view]) > 0:
            cost_s += _PROMISE * missed * view.block_size * fleet_token_s
        if outsiders := view.outsiders.count(now_s):
            cost_s += outsiders * (rates.fixed_work + rates.request_work.value) * view.token_s
        return cost_s

    def decoding_s(self, job: Job, view: WorkerView) -> float:
        """Each step reads every reply's context, so the job slows the others and they slow it."""
        blocks = job.prompt_tokens / view.block_size + 2 * _REPLY_SHARE * view.capacity_blocks
        context = view.context_blocks + len(view.running) * blocks
        return self._weights.crowding * self._rates.decode_s.value * context / view.capacity_blocks

    def evicted(
        self, view: WorkerView, digests: Sequence[int], new_blocks: int, now_s: float
    ) -> tuple[float, float]:
        """What `new_blocks` evict: the work that it saves each second, and its idle time."""
        saving, idle_s, size = 0.0, 0.0, view.block_size
        for span, lost in view.victims(digests, new_blocks):
            if hazard := self._reuse.hazard(span, now_s):
                saving += hazard * self._rates.work((span.end - lost) * size, span.end * size)
                idle_s = idle_s or now_s - span.used_s
        return saving, idle_s

    def room_s(
        self, ticket: Ticket, view: WorkerView, held: int, work: float, claimed: int, now_s: float
    ) -> tuple[float, bool, bool]:
        """The cost of making room for a job, whether it fits, and whether the guard lets it in.

        The worker has its first `held` blocks, and jobs ahead of it want `claimed` more.
        """
        weights, rates, job = self._weights, self._rates, ticket.job
        digests, blocks, capacity = view.digests(job), view.blocks_for(job), view.capacity_blocks
        pinned, typical_work = view.pinned_blocks + claimed, rates.request_work.value
        cost_s = 0.0

        over = pinned + blocks - capacity * (1 - weights.headroom * min(work / typical_work, 1))
        crowded = now_s < view.crowded_until_s
        if not crowded:
            own = held if job.marks else min(held, ticket.promised_tokens // view.block_size)
            over += max(view.leased_blocks - view.pinned_leased_blocks - own, 0)
        if over > 0 and held and view.running:
            over -= view.pinned_prefix(digests)
        fits = over <= 0 or not view.running
        if not fits:
            cost_s += rates.decode_s.value * min(over / pinned, 4)
        if job.marks and not crowded:
            # A lease with no room here would cost this prefix or another its next hit.
            marked = max(mark.tokens for mark in job.marks) // view.block_size - held
            if view.leased_blocks + marked > view.lease_budget > 0:
                cost_s += weights.recompute * work * view.token_s

        saving, turnover_s = self.evicted(view, digests, blocks - held, now_s)
        if not saving:
            return cost_s, fits, True
        saving *= view.token_s * self._reuse.cascade(turnover_s)
        cost_s += weights.eviction * saving * turnover_s

        # One more job in flight shares each step's fixed cost, which matters less the fuller the
        # worker is. The guard weighs that against the hits which the same memory would give.
        full = min(pinned / capacity, _WELL_FILLED)
        gain = weights.guard * (rates.step_share + _LEAST_GAIN)
        excess = saving * capacity / blocks * full * (full + 0.3) / gain
        if excess <= 1:
            return cost_s, fits, True
        return cost_s + rates.decode_s.value * (1 - excess**-0.5), fits, False
