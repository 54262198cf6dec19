"""Brings prefixes to workers, a step's worth at a time, when no user needs the worker."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf

from warmroute.router.core.job import Errand, Job
from warmroute.router.core.rates import Mean, Rates
from warmroute.router.core.spans import Span
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# vLLM's default, used until a worker has shown its own.
_BATCH_TOKENS = 8192
# A worker with no request at all may spend this many times its share on errands.
_IDLE_BOOST = 5
# After a lull, errands may compute this part of a cache before the rate cap holds them.
_BURST = 0.25


@dataclass(eq=False, slots=True)
class Wish:
    """A worker should come to hold the first `tokens` of `job`."""

    job: Job
    tokens: int
    reason: str
    source: WorkerView | None = None
    # The prompt's entry in the fleet's history.
    use: Span | None = None
    # A wish that has found no idle time by then is dropped.
    deadline_s: float = inf
    sent_blocks: int = 0

    def digests(self, view: WorkerView) -> Sequence[int]:
        return view.digests(self.job)[
            : min(self.tokens, self.job.prompt_tokens - 1) // view.block_size
        ]


class Errands:
    def __init__(self, time_share: float, rates: Rates) -> None:
        self.wishes: dict[WorkerView, deque[Wish]] = defaultdict(deque)
        self.running: dict[Ticket, Wish] = {}
        # Those that the scheduler has yet to hand out.
        self.started: list[tuple[Ticket, Errand]] = []
        self._time_share = time_share
        self._rates = rates
        # When each worker will have earned back the time that it has spent.
        self._paid_at_s: dict[WorkerView, float] = defaultdict(lambda: -inf)
        # Seconds a token. Until a copy has been timed, it is taken to be the cheaper way.
        self._copy_token_s = Mean(0.0)

    def wished_blocks(self, view: WorkerView) -> int:
        return sum(wish.tokens for wish in self.wishes.get(view, ())) // view.block_size

    def pending(self) -> Iterable[tuple[WorkerView | None, Wish]]:
        yield from ((view, wish) for view, wishes in self.wishes.items() for wish in wishes)
        yield from ((ticket.view, wish) for ticket, wish in self.running.items())

    def advance(self, spare: Iterable[WorkerView], now_s: float) -> float:
        """Start an errand on each `spare` worker that has one. Returns when to try again."""
        wake_at_s = inf
        for wishes in self.wishes.values():
            while wishes and wishes[0].deadline_s <= now_s:
                wishes.popleft()
            if wishes:
                wake_at_s = min(wake_at_s, wishes[0].deadline_s)
        for view in spare:
            wishes = self.wishes[view]
            while wishes and not view.prefilling:
                burst_s = _BURST * view.capacity_blocks * view.block_size * view.token_s
                allowed_at_s = self._paid_at_s[view] - burst_s / self._time_share
                if now_s < allowed_at_s:
                    wake_at_s = min(wake_at_s, allowed_at_s)
                    break
                if not self._step(wishes[0], view, now_s):
                    break
                if wishes[0].sent_blocks >= len(wishes[0].digests(view)):
                    wishes.popleft()
        return wake_at_s

    def send(self, wish: Wish, view: WorkerView, blocks: int, now_s: float, copy: bool) -> None:
        source, size = wish.job, view.block_size
        job = Job(
            prompt_tokens=blocks * size + 1,
            digests={size: view.digests(source)[:blocks]},
            home_key=source.home_key,
            adapter=source.adapter,
            streams=False,
            share=source.share,
            content=source.content,
        )
        ticket = Ticket(job, now_s, errand=True, copied=copy)
        share = self._time_share if view.running else min(_IDLE_BOOST * self._time_share, 1)
        view.start(ticket, now_s)
        spent_s = (ticket.work + self._rates.fixed_work) * view.token_s
        if copy:
            spent_s = (job.prompt_tokens - ticket.cached_tokens) * self._copy_token_s.value
        self._paid_at_s[view] = max(self._paid_at_s[view], now_s) + spent_s / share
        self.running[ticket] = wish
        sender = wish.source.info.name if copy and wish.source else None
        self.started.append((ticket, Errand(job, view.info.name, wish.reason, sender)))

    def finish(self, ticket: Ticket, ran: bool, now_s: float) -> Wish:
        if ticket.copied and ran:
            tokens = ticket.job.prompt_tokens - ticket.cached_tokens
            self._copy_token_s.add((now_s - ticket.sent_s) / tokens)
        return self.running.pop(ticket)

    def _step(self, wish: Wish, view: WorkerView, now_s: float) -> bool:
        """False if the worker has no room for the wish yet."""
        digests = wish.digests(view)
        held = wish.sent_blocks = max(view.match(digests), wish.sent_blocks)
        if held >= len(digests):
            return True
        if view.running and view.pinned_blocks + len(digests) > 0.9 * view.capacity_blocks:
            return False
        source = wish.source
        copy = (
            source is not None
            and source.usable
            and source.info.copies_kv
            and view.info.copies_kv
            and self._copy_token_s.value < view.token_s
            and source.has(wish.digests(source))
        )
        batch_tokens = view.batch_tokens.value if view.batch_tokens.samples else _BATCH_TOKENS
        # The one token that follows the blocks must fit in the same step.
        step_blocks = max(int(batch_tokens - 1) // view.block_size, 1)
        wish.sent_blocks = len(digests) if copy else min(held + step_blocks, len(digests))
        self.send(wish, view, wish.sent_blocks, now_s, copy)
        return True
