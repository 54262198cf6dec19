"""How often an evicted prefix is asked for again, learned from those evicted so far.

The fleet's general hazard mixes paused conversations with prompts that are read once. To decide on
a move the two must be told apart, since it is a batch of the second kind that evicts the first.
"""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from math import exp, frexp, log1p

from warmroute.router.core.job import Job
from warmroute.router.core.rates import Mean
from warmroute.router.core.reuse import Reuse
from warmroute.router.core.spans import Span

# A return counts if it comes within this many times as long as the prefix had been idle.
HORIZON = 2.0
_CONVERSATIONS = 1 << 14
_WATCHED = 1024
# The general hazard counts as this many evictions.
_PRIOR = 2

# Whether the prompt went on from an earlier one, and the power of two of its idle time.
_Kind = tuple[bool, int]


@dataclass(slots=True)
class Conversation:
    # It has had more than one turn.
    continued: bool = False
    # A conversation is moved at most once, so that it cannot bounce.
    moved: bool = False


class Returns:
    def __init__(self, reuse: Reuse) -> None:
        self._reuse = reuse
        self._conversations: OrderedDict[int, Conversation] = OrderedDict()
        self._rates: dict[_Kind, Mean] = defaultdict(lambda: Mean(0.0))
        self._watched: list[tuple[float, int, _Kind, Span]] = []
        self._order = count()

    def note(self, job: Job, now_s: float) -> None:
        """Once for each request."""
        known = self._conversations.pop(job.home_key, None)
        self._conversations[job.home_key] = Conversation(bool(known), bool(known and known.moved))
        if len(self._conversations) > _CONVERSATIONS:
            self._conversations.popitem(last=False)
        while self._watched and self._watched[0][0] <= now_s:
            _, _, kind, use = heappop(self._watched)
            self._rates[kind].add(use.superseded)

    def conversation(self, job: Job) -> Conversation:
        return self._conversations.get(job.home_key) or Conversation()

    def evicted(self, span: Span, now_s: float) -> None:
        use = span.use
        if use and not use.superseded and len(self._watched) < _WATCHED:
            until_s = now_s + HORIZON * (now_s - use.used_s)
            heappush(self._watched, (until_s, next(self._order), self._kind(span, use, now_s), use))

    def chance(self, span: Span, now_s: float) -> float:
        use = span.use
        if use is None or use.superseded:
            return 0.0
        # Hazards fall about as fast as idle time grows, and log(1 + HORIZON) is near 1.
        prior = 1 - exp(-self._reuse.hazard(span, now_s) * (now_s - use.used_s))
        seen = self._rates[self._kind(span, use, now_s)]
        return (_PRIOR * prior + seen.samples * seen.value) / (_PRIOR + seen.samples)

    def chance_within(self, span: Span, wait_s: float, now_s: float) -> float:
        if span.use is None or not wait_s:
            return 0.0
        idle_s = now_s - span.use.used_s
        if wait_s <= HORIZON * idle_s:
            return self.chance(span, now_s) * log1p(wait_s / idle_s) / log1p(HORIZON)
        # It may return now, or after a longer pause than it has had yet.
        later_s = span.use.used_s + wait_s / HORIZON
        return 1 - (1 - self.chance(span, now_s)) * (1 - self.chance(span, later_s))

    def _kind(self, span: Span, use: Span, now_s: float) -> _Kind:
        continued = span.job is not None and self.conversation(span.job).continued
        return continued, frexp(now_s - use.used_s)[1]
