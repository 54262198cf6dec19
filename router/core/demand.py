"""The prefixes that many requests share, and what it costs them that few workers have each."""

from collections import OrderedDict
from collections.abc import Iterator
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
    hits: int = 0
    # What its requests have lost, and would not have with one more copy.
    regret_s: float = 0.0
    used_s: float = 0.0


class Demand:
    def __init__(self) -> None:
        self._hits: OrderedDict[int, int] = OrderedDict()
        self._hot: OrderedDict[int, Hot] = OrderedDict()

    def __iter__(self) -> Iterator[Hot]:
        """The most hit first."""
        return iter(sorted(self._hot.values(), key=lambda hot: -hot.hits))

    def hit(self, digest: int, job: Job, tokens: int) -> Hot | None:
        """`job` has found its first `tokens` cached, and `digest` ends them."""
        hot = self._hot.pop(digest, None)
        if hot is None:
            hits = self._hits[digest] = self._hits.pop(digest, 0) + 1
            if len(self._hits) > _TRACKED:
                self._hits.popitem(last=False)
            if hits < _HOT_HITS:
                return None
            hot = Hot(job, tokens)
        self._hot[digest] = hot
        if len(self._hot) > _MOST_HOT:
            self._hot.popitem(last=False)
        hot.hits += 1
        return hot
