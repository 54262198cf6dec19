"""The prefixes that many requests share, and what it costs them that few workers have each."""

from collections import OrderedDict
from dataclasses import dataclass

from warmroute.router.core.job import Job

# Each turn of a conversation goes on from a new place, so only a shared prefix is met this often.
_HOT_HITS = 3
_TRACKED = 1024
# Each hot prefix keeps one prompt alive.
_MOST_HOT = 64


@dataclass(eq=False, slots=True)
class Hot:
    job: Job
    tokens: int
    used_s: float
    # Both fade.
    hits: float = 0.0
    # What its requests have lost, and would not have with one more copy.
    regret_s: float = 0.0


class Demand:
    def __init__(self) -> None:
        self._hits: OrderedDict[int, int] = OrderedDict()
        self._hot: OrderedDict[int, Hot] = OrderedDict()

    def hottest(self) -> list[Hot]:
        return sorted(self._hot.values(), key=lambda hot: -hot.hits)

    def hit(
        self, digest: int, job: Job, tokens: int, half_life_s: float, now_s: float
    ) -> Hot | None:
        """`job` has found its first `tokens` cached, and `digest` ends them."""
        hot = self._hot.pop(digest, None)
        if hot is None:
            hits = self._hits[digest] = self._hits.pop(digest, 0) + 1
            if len(self._hits) > _TRACKED:
                self._hits.popitem(last=False)
            if hits < _HOT_HITS:
                return None
            hot = Hot(job, tokens, now_s)
        self._hot[digest] = hot
        if len(self._hot) > _MOST_HOT:
            self._hot.popitem(last=False)
        # A trickle must never add up to a copy.
        fade = 0.5 ** ((now_s - hot.used_s) / half_life_s)
        hot.used_s, hot.hits, hot.regret_s = now_s, fade * hot.hits + 1, fade * hot.regret_s
        return hot

    def forget(self, before_s: float) -> None:
        while self._hot and next(iter(self._hot.values())).used_s < before_s:
            self._hot.popitem(last=False)
