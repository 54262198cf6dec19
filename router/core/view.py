"""What a router believes about one worker: its cache, and the jobs that it has been sent."""

from collections.abc import Iterator, Sequence
from itertools import islice
from math import inf

from warmroute.protos.heartbeat_pb2 import (
    BLIND,
    CPU,
    DISK,
    GPU,
    Heartbeat,
    Knowledge,
    Load,
    WorkerInfo,
)
from warmroute.router.core.holders import Holders, landmarks
from warmroute.router.core.job import Job
from warmroute.router.core.outsiders import Outsiders
from warmroute.router.core.pinned import Pinned
from warmroute.router.core.rates import Mean, Pace, Rates
from warmroute.router.core.residency import Residency, held_blocks, reusable_tokens
from warmroute.router.core.spans import Span, Spans, common_blocks, longest_shared
from warmroute.router.core.ticket import Ticket

# The work of loading a token from a slower tier. These are assumed, not learned.
_LOAD_WORK: dict[int, float] = {CPU: 0.1, DISK: 0.4}
# A reply can overtake the heartbeat that reports its blocks, but not by this long.
_REPORT_GRACE_S = 1.0
# A prefill that is this late is stuck on something else, such as fetching an image.
_PATIENCE = 4
_MIN_PATIENCE_S = 1.0


class WorkerView:
    def __init__(self, rates: Rates, lease_share: float, number: int = 0) -> None:
        # Stands for it in a set of workers.
        self.bit = 1 << number
        self.info = WorkerInfo()
        self.epoch: int | None = None
        self.load = Load()
        self.knowledge: Knowledge = BLIND
        self.usable = False
        self.usable_since_s = -inf
        # It hands over its prefixes and then takes no more jobs.
        self.draining = False
        self.handed_over = False
        # It has just joined, and is being given the hot prefixes.
        self.warming = False
        # It is hung, failing or slow, and takes no jobs until it passes a probe.
        self.ejected = False
        # A call to it has just failed, so others go first until then.
        self.suspect_until_s = -inf
        self.block_size = self.capacity_blocks = 1
        self.residency = Residency()
        self.evicted_blocks = 0
        self.outsiders = Outsiders()
        self.pace = Pace(rates.pace.token_s)
        # How much of a prompt the engine computes in a step.
        self.batch_tokens = Mean(0.0)
        # Every job in flight, and in order of sending, those that have no first token yet.
        self.running: dict[Ticket, None] = {}
        self.prefilling: dict[Ticket, None] = {}
        # The work of those prefills, and when it should be done.
        self.backlog_work = 0.0
        self.free_at_s = 0.0
        # The blocks of the jobs in flight: summed, and with shared ones counted once.
        self.context_blocks = 0
        self.pinned_blocks = 0
        # The rest of the cache, in the order in which the engine will evict it.
        self.idle = Spans()
        # The memory that the jobs of those spans may take.
        self.job_bytes = inf
        # The spans that the last job pushed out.
        self.shed: list[Span] = []
        # The blocks under lease, and how many of them jobs in flight hold.
        self.leased_blocks = 0
        self.pinned_leased_blocks = 0
        # Until then the fleet has more marks than room, and keeps no memory free for leases.
        self.crowded_until_s = -inf
        # Counts whatever could change what it is ready for, or what a job would cost.
        self.changes = 0
        # In a large fleet: where to tell of those changes, and of the blocks that it has.
        self._touched: dict[WorkerView, None] = {}
        self._holders: Holders | None = None
        self._pinned = Pinned()
        # The last match, until blocks or promises change.
        self._matched: Sequence[int] | None = None
        self._matched_blocks = 0
        self._lease_share = lease_share
        self._rates = rates
        # Prompts that the engine is to store, so that their siblings can follow before any event,
        # each with the time at which to stop expecting that.
        self._promised: dict[Ticket, tuple[Sequence[int], float]] = {}

    @property
    def in_flight(self) -> int:
        return len(self.running)

    @property
    def resident_blocks(self) -> int:
        return len(self.residency.blocks)

    @property
    def settled(self) -> bool:
        return not (self.draining or self.warming)

    @property
    def drained(self) -> bool:
        return self.handed_over and not self.running

    @property
    def lease_budget(self) -> int:
        return int(self._lease_share * self.capacity_blocks)

    @property
    def token_s(self) -> float:
        return (self.pace if self.pace.evidence else self._rates.pace).token_s

    def report_to(self, holders: Holders, touched: dict["WorkerView", None]) -> None:
        self._holders, self._touched = holders, touched
        holders.add(self.bit, self._landmarks())

    def serves(self, job: Job) -> bool:
        info = self.info
        return (job.adapter is None or job.adapter in info.adapters) and not (
            job.avoid and info.name in job.avoid
        )

    def digests(self, job: Job) -> Sequence[int]:
        return job.digests.get(self.block_size, ())

    def match(self, digests: Sequence[int], guess: int = 0) -> int:
        """The leading blocks that are on the GPU, or on their way. A right `guess` saves time."""
        # A job asks when it is shortlisted, when it chooses and when it starts.
        if digests is self._matched:
            return self._matched_blocks
        resident = self.residency.blocks
        if guess and (guess > len(digests) or digests[guess - 1] not in resident):
            guess = 0
        held = held_blocks(digests, resident, guess)
        if self._promised:
            held = longest_shared(digests, [other for other, _ in self._promised.values()], held)
        self._matched, self._matched_blocks = digests, held
        return held

    def has(self, digests: Sequence[int]) -> bool:
        return self.match(digests, len(digests)) == len(digests)

    def quote(self, job: Job, blocks: int) -> tuple[int, float]:
        """The cached tokens and the work of a job whose first `blocks` are on the GPU."""
        size, load_work = self.block_size, 0.0
        for tier in self.residency.offloaded:
            held = self.residency.tiers[tier]
            before, blocks = blocks, held_blocks(self.digests(job), held, blocks)
            load_work += (blocks - before) * size * _LOAD_WORK[tier]
        cached_tokens = reusable_tokens(blocks, size, job.prompt_tokens)
        return cached_tokens, load_work + self._rates.work(cached_tokens, job.prompt_tokens)

    def blocks_for(self, job: Job) -> int:
        """What a job holds on average, halfway through its reply."""
        tokens = job.prompt_tokens + int(self._rates.output_tokens.value) // 2
        return tokens // self.block_size + 1

    def pinned_prefix(self, digests: Sequence[int]) -> int:
        """How many of a prompt's leading blocks the jobs in flight hold already."""
        return self._pinned.shared_blocks(digests)

    def victims(self, digests: Sequence[int], new_blocks: int) -> Iterator[tuple[Span, int]]:
        """What making room for a prompt's `new_blocks` evicts: spans, and how much of each tail."""
        new_blocks -= self.capacity_blocks - self.pinned_blocks - self.idle.blocks
        for span in self.idle if new_blocks > 0 else ():
            start = span.start
            if start < len(digests) and digests[start] == span.digests[start]:
                start = min(common_blocks(digests, span.digests, start), span.end)
            new_blocks -= span.output_blocks
            if new_blocks <= 0:
                return
            if blocks := min(new_blocks, span.end - start):
                yield span, blocks
                new_blocks -= blocks

    def observe(self, heartbeat: Heartbeat, now_s: float) -> bool:
        """Returns whether a prefill has moved on. Raises StreamGap."""
        snapshot, holders = heartbeat.snapshot, self._holders
        if snapshot:
            for ticket in list(self._promised):
                self._break_promise(ticket)
            if holders is not None:
                holders.remove(self.bit, self._landmarks())
        self.residency.apply(heartbeat)
        self._matched = None
        if heartbeat.HasField("worker"):
            info = self.info = heartbeat.worker
            self.block_size = max(info.block_size, 1)
            # An engine that does not say is never taken to be full.
            self.capacity_blocks = info.capacity_blocks or 1 << 20
        self.load, self.knowledge = heartbeat.load, heartbeat.knowledge
        if snapshot:
            self._touch()
            self.outsiders = Outsiders()
            for span in list(self.idle):
                if span.digests[span.start] not in self.residency.blocks:
                    self.idle.drop(span)
        if self.outsiders.observe(heartbeat, len(self.running), now_s):
            self._touch()
        stored = False
        for change in heartbeat.changes:
            if change.tier == GPU:
                stored = stored or bool(change.stored)
                self.evicted_blocks += len(change.removed)
            if holders is not None:
                gone = landmarks(change.removed, self.block_size)
                holders.remove(self.bit, self._not_held(gone) if self.residency.offloaded else gone)
                holders.add(self.bit, landmarks(change.stored, self.block_size))
        for ticket, (digests, until_s) in list(self._promised.items()):
            if stored and digests[-1] in self.residency.blocks:
                del self._promised[ticket]
            elif until_s <= now_s:
                self._break_promise(ticket)
        return stored and self._follow_prefills(now_s)

    def start(self, ticket: Ticket, now_s: float) -> None:
        job, rates, token_s = ticket.job, self._rates, self.token_s
        digests = ticket.digests = self.digests(job)
        for late in [other for other, (_, until_s) in self._promised.items() if until_s <= now_s]:
            self._break_promise(late)
        ticket.stored_blocks = held = self.match(digests, ticket.held.get(self, 0))
        ticket.cached_tokens, ticket.work = self.quote(job, held)
        if self.knowledge == BLIND:
            if self is ticket.home and not job.streams:
                # Nothing will tell us when this is over, and most prompts sent home are warm.
                ticket.work = 0.0
        elif held < len(digests) or (digests and digests[-1] not in self.residency.blocks):
            self._promised[ticket] = digests, inf
            if self._holders is not None:
                self._holders.add(self.bit, landmarks(digests[held:], self.block_size))

        ticket.view, ticket.sent_s, ticket.progress_s = self, now_s, now_s
        ticket.work_ahead = max(self.free_at_s - now_s, 0) / token_s
        self.free_at_s = max(self.free_at_s, now_s + rates.fixed_work * token_s)
        self.free_at_s += ticket.work * token_s
        ticket.give_up_s = self.free_at_s
        if job.streams or (self.knowledge != BLIND and held + 1 < len(digests)):
            ticket.give_up_s += _PATIENCE * (self.free_at_s - now_s) + _MIN_PATIENCE_S
        self.prefilling[ticket] = None
        self.backlog_work += ticket.work

        ticket.blocks = self.blocks_for(job)
        shared = self._pinned.add(digests)
        self.running[ticket] = None
        self.outsiders.note_own(len(self.running))
        self.context_blocks += ticket.blocks
        self.pinned_blocks += ticket.blocks - shared
        self.idle.take(digests, shared)
        ticket.shed = self.shed = self._trim()
        self._touch()

    def count_leased(self, ticket: Ticket, blocks: int) -> None:
        self.pinned_leased_blocks += blocks - ticket.leased_blocks
        ticket.leased_blocks = blocks

    def end_prefill(self, ticket: Ticket, now_s: float) -> None:
        if ticket in self.prefilling:
            del self.prefilling[ticket]
            self.backlog_work = self.backlog_work - ticket.work if self.prefilling else 0.0
            self.free_at_s = now_s + self.backlog_work * self.token_s
            self._touch()

    def left_by(self, ticket: Ticket, output_tokens: int | None, now_s: float) -> Span:
        """What a job leaves in the cache. `output_tokens` is None if it was cut short."""
        job = ticket.job
        kept = Span(ticket.digests, 0, ticket.stored_blocks, now_s, job=job)
        if output_tokens is not None or ticket.prefilled_s is not None:
            kept.end = len(ticket.digests)
            blocks = (job.prompt_tokens + (output_tokens or 0)) // self.block_size
            kept.output_blocks = max(blocks - kept.end, 0)
        return kept

    def end(self, ticket: Ticket, kept: Span, now_s: float) -> None:
        """`kept` is what the job leaves in the cache."""
        self.end_prefill(ticket, now_s)
        del self.running[ticket]
        ticket.view = None
        self.count_leased(ticket, 0)
        kept.start = self._pinned.remove(ticket.digests)
        self.context_blocks -= ticket.blocks
        self.pinned_blocks -= ticket.blocks - kept.start
        self.idle.add(kept)
        if kept.end < len(ticket.digests):
            self._restore(ticket.shed)
        ticket.shed = ()
        self._trim()
        self.idle.drop_jobs(self.job_bytes)
        if ticket in self._promised:
            if kept.end < len(ticket.digests):
                self._break_promise(ticket, kept.end)
            if kept.end:
                self._promised[ticket] = ticket.digests[: kept.end], now_s + _REPORT_GRACE_S
        self._touch()

    def recall(self, ticket: Ticket, now_s: float) -> None:
        """The step under way still runs, and its blocks stay."""
        size, stored = self.block_size, ticket.stored_blocks
        done = min(stored + int(self.batch_tokens.value) // size, len(ticket.digests))
        self.end(ticket, Span(ticket.digests, 0, done, now_s, use=Span((), 0, 0, now_s)), now_s)
        step_s = self._rates.work(stored * size, done * size) * self.token_s
        self.free_at_s = ticket.progress_s + step_s

    def learn(
        self, ticket: Ticket, cached_tokens: int | None, output_tokens: int, now_s: float
    ) -> None:
        """Time a job that has run to its end."""
        rates, prefilled_s = self._rates, ticket.prefilled_s
        rates.output_tokens.add(output_tokens)
        rates.full_steps.add(max(output_tokens, 1) * ticket.blocks / self.capacity_blocks)
        rates.decode_s.add(now_s - (prefilled_s or ticket.sent_s))
        if prefilled_s is None and output_tokens <= 1:
            prefilled_s = now_s
        if prefilled_s is not None and prefilled_s > ticket.sent_s:
            tokens = ticket.job.prompt_tokens
            cached = min(ticket.cached_tokens if cached_tokens is None else cached_tokens, tokens)
            took_s = prefilled_s - ticket.sent_s
            rates.learn_prefill(self.pace, cached, tokens, ticket.work_ahead, took_s)
            self.pace.learned_s = now_s

    def _touch(self) -> None:
        self.changes += 1
        self._matched = None
        self._touched[self] = None

    def _landmarks(self) -> list[int]:
        tiers = self.residency.tiers.values()
        return [mark for tier in tiers for mark in landmarks(tier.array(), self.block_size)]

    def _not_held(self, digests: list[int]) -> list[int]:
        return [digest for digest in digests if not self.residency.anywhere(digest)]

    def _break_promise(self, ticket: Ticket, kept_blocks: int = 0) -> None:
        digests, _ = self._promised.pop(ticket)
        self._matched = None
        if self._holders is not None:
            unkept = digests[max(self.match(digests), kept_blocks) :]
            self._holders.remove(self.bit, self._not_held(landmarks(unkept, self.block_size)))

    def _restore(self, shed: Sequence[Span]) -> None:
        """A job has ended before the engine evicted all that it was expected to."""
        for span in (*islice(self.idle, 1), *reversed(shed)):
            self.idle.restore(span, held_blocks(span.digests, self.residency.blocks))

    def _trim(self) -> list[Span]:
        return self.idle.trim(self.capacity_blocks - self.pinned_blocks, self.capacity_blocks)

    def _follow_prefills(self, now_s: float) -> bool:
        moved = False
        for ticket in list(self.prefilling):
            before = ticket.stored_blocks
            stored = held_blocks(ticket.digests, self.residency.blocks, before)
            if stored == before:
                continue
            moved |= stored == len(ticket.digests) or not self.batch_tokens.samples
            ticket.stored_blocks, ticket.progress_s = stored, now_s
            self._touch()
            if stored < len(ticket.digests):
                if len(self.prefilling) == 1:
                    self.batch_tokens.add((stored - before) * self.block_size)
                    left = self._rates.work(stored * self.block_size, ticket.job.prompt_tokens)
                    self.free_at_s = now_s + left * self.token_s
            elif not ticket.job.streams:
                # An agent does not hurry to report a single block, so that says little of the pace.
                if stored - before > 1:
                    ticket.prefilled_s = now_s
                self.end_prefill(ticket, now_s)
        return moved
