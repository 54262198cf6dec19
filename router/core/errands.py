"""Brings prefixes to workers, a step's worth at a time, when no user needs the worker."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import inf

from warmroute.router.core.job import Errand, Job
from warmroute.router.core.rates import Mean, Rates
from warmroute.router.core.spans import Span, longest_shared
from warmroute.router.core.ticket import Ticket
from warmroute.router.core.view import WorkerView

# vLLM's default, used until a worker has shown its own.
_BATCH_TOKENS = 8192
# A user who comes during an errand waits for it. On a worker in use, it is this many fixed costs.
_SHORT_STEP = 8
# A worker with no request at all may spend this many times its share on errands.
_IDLE_BOOST = 5
# After a lull, errands may compute this part of a cache before the rate cap holds them.
_BURST = 0.25
# A worker gets no errand for this long after one has failed.
_FAILURE_PAUSE_S = 1.0
# While computing is the cheaper way, one wish in this many is copied, to see if it still is.
_COPY_TRIAL = 32

# Touches what a prompt's new blocks would evict, and tells whether there was any.
Protect = Callable[[WorkerView, Sequence[int], int, float], bool]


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
    # No more errands will be sent for it.
    over: bool = False
    sent_blocks: int = 0
    # Whether leases have been touched ahead of its next errand.
    protected: bool = False

    def digests(self, view: WorkerView) -> Sequence[int]:
        tokens = min(self.tokens, self.job.prompt_tokens - 1, view.info.context_tokens - 2)
        return view.digests(self.job)[: max(tokens, 0) // view.block_size]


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
        self._paused_until_s: dict[WorkerView, float] = defaultdict(lambda: -inf)
        # Seconds a token. Until a copy has been timed, it is taken to be the cheaper way.
        self._copy_token_s = Mean(0.0)
        self._copies_declined = 0

    def pending(self) -> Iterator[tuple[WorkerView | None, Wish]]:
        yield from ((view, wish) for view, wishes in self.wishes.items() for wish in wishes)
        yield from ((ticket.view, wish) for ticket, wish in self.running.items())

    def is_handing_over(self, view: WorkerView) -> bool:
        return any(wish.source is view and wish.reason == "drain" for _, wish in self.pending())

    def is_warming(self, view: WorkerView) -> bool:
        return any(to is view and wish.reason == "join" for to, wish in self.pending())

    def expected(self, view: WorkerView, digests: Sequence[int]) -> int:
        """How many of a prompt's leading blocks a worker has, or is to be brought."""
        wished = (wish.digests(view) for wish in self.wishes.get(view, ()))
        return max(view.match(digests), longest_shared(digests, wished))

    def call_off(self, view: WorkerView) -> None:
        for wish in self.wishes.pop(view):
            wish.over = True

    def advance(self, spare: Iterable[WorkerView], protect: Protect, now_s: float) -> float:
        """Start an errand on each `spare` worker that has one. Returns when to try again."""
        wake_at_s = inf
        for view in spare:
            wishes = self.wishes.get(view)
            while wishes and not view.prefilling:
                wish = wishes[0]
                if not wish.over and now_s < wish.deadline_s:
                    allowed_at_s = self._allowed_at_s(view, 1)
                    if now_s < allowed_at_s:
                        wake_at_s = min(wake_at_s, allowed_at_s)
                        break
                    self._step(wish, view, protect, now_s)
                    if not wish.over:
                        break
                wishes.popleft().over = True
        for wishes in self.wishes.values():
            while wishes and (wishes[0].over or wishes[0].deadline_s <= now_s):
                wishes.popleft().over = True
            if wishes:
                wake_at_s = min(wake_at_s, wishes[0].deadline_s)
        return wake_at_s

    def may_touch(self, view: WorkerView, now_s: float) -> bool:
        """Touches have a reserve, since each one that is left out costs a whole prefix."""
        return self._allowed_at_s(view, 2) <= now_s

    def send(
        self, wish: Wish, view: WorkerView, blocks: int, now_s: float, copy: bool = False
    ) -> None:
        whole, size = wish.job, view.block_size
        job = Job(
            prompt_tokens=blocks * size + 1,
            digests={size: view.digests(whole)[:blocks]},
            home_key=whole.home_key,
            adapter=whole.adapter,
            streams=False,
            share=whole.share,
            content=whole.content,
        )
        ticket = Ticket(job, now_s, errand=True, copied=copy)
        share = self._time_share if view.running else min(_IDLE_BOOST * self._time_share, 1)
        # Touches that go together share a step.
        fixed_work = self._rates.fixed_work / (1 + len(view.prefilling))
        view.start(ticket, now_s)
        spent_s = (ticket.work + fixed_work) * view.token_s
        if copy:
            spent_s = min(
                spent_s, (job.prompt_tokens - ticket.cached_tokens) * self._copy_token_s.value
            )
        self._paid_at_s[view] = max(self._paid_at_s[view], now_s) + spent_s / share
        self.running[ticket] = wish
        sender = wish.source.info.name if copy and wish.source else None
        self.started.append((ticket, Errand(job, view.info.name, wish.reason, sender)))

    def finish(self, ticket: Ticket, ran: bool, cached_tokens: int | None, now_s: float) -> Wish:
        wish = self.running.pop(ticket)
        assert ticket.view
        if not ran:
            wish.over = True
            self._paused_until_s[ticket.view] = now_s + _FAILURE_PAUSE_S
        elif ticket.copied:
            tokens = ticket.job.prompt_tokens - ticket.cached_tokens
            self._copy_token_s.add((now_s - ticket.sent_s) / tokens)
        elif cached_tokens is not None and 2 * cached_tokens < ticket.cached_tokens:
            # The engine does not keep what it is sent, so each step would start from the top.
            wish.over = True
        return wish

    def _allowed_at_s(self, view: WorkerView, bursts: int) -> float:
        if not self._time_share:
            return inf
        # A tiny cache's burst must still allow for a trip for each of its prefixes.
        work = _BURST * view.capacity_blocks * view.block_size + 8 * self._rates.fixed_work
        paid_at_s = self._paid_at_s[view] - bursts * work * view.token_s / self._time_share
        return max(paid_at_s, self._paused_until_s[view])

    def _step(self, wish: Wish, view: WorkerView, protect: Protect, now_s: float) -> None:
        digests = wish.digests(view)
        held = view.match(digests)
        # A wish whose earlier steps are evicted before its last would never end.
        if held == len(digests) or held < wish.sent_blocks:
            wish.over = True
            return
        if view.running and view.pinned_blocks + len(digests) > 0.9 * view.capacity_blocks:
            return
        can_copy = _can_copy(wish, view)
        copy = can_copy and (
            self._copy_token_s.value < view.token_s or self._copies_declined >= _COPY_TRIAL
        )
        blocks = len(digests) if copy else min(held + self._step_blocks(view), len(digests))
        if not wish.protected and protect(view, digests, blocks - held, now_s):
            wish.protected = True
            return
        if can_copy and not wish.sent_blocks:
            self._copies_declined = 0 if copy else self._copies_declined + 1
        wish.sent_blocks, wish.over, wish.protected = blocks, blocks == len(digests), False
        self.send(wish, view, blocks, now_s, copy)

    def _step_blocks(self, view: WorkerView) -> int:
        tokens = view.batch_tokens.value if view.batch_tokens.samples else _BATCH_TOKENS
        if view.running:
            tokens = min(tokens, _SHORT_STEP * self._rates.fixed_work)
        # The one token that follows the blocks must fit in the same step.
        return max(int(tokens - 1) // view.block_size, 1)


def _can_copy(wish: Wish, view: WorkerView) -> bool:
    source = wish.source
    return (
        source is not None
        and source is not view
        and source.usable
        and source.info.copies_kv
        and view.info.copies_kv
        and source.block_size == view.block_size
        and source.has(wish.digests(source))
    )


def patience_s(view: WorkerView, rates: Rates) -> float:
    """How long a wish may wait: a few times as long as computing a whole cache would take."""
    # A tiny cache still needs a trip for each of its prefixes.
    return 4 * (view.capacity_blocks * view.block_size + 100 * rates.fixed_work) * view.token_s
