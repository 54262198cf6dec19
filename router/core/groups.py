"""Which workers a job may go to. Most jobs are alike in that, so each answer is kept."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from math import inf

from warmroute.router.core.job import Job
from warmroute.router.core.shelter import Shelter
from warmroute.router.core.view import WorkerView

# Retries can make any number of kinds of job.
_MOST_KINDS = 256


class Group:
    __slots__ = ("bits", "settled_bits", "views")

    def __init__(self, views: list[WorkerView]) -> None:
        self.views = views
        self.bits = sum(view.bit for view in views)
        # Without those that are on their way in or out, unless all are.
        self.settled_bits = sum(view.bit for view in views if view.settled) or self.bits


class Groups:
    def __init__(self, shelter: Shelter) -> None:
        self._shelter = shelter
        self._known: dict[Hashable, Group] = {}
        self.reset([], -inf)

    def reset(self, views: Sequence[WorkerView], now_s: float) -> None:
        self._views = views
        self._known.clear()
        self._contexts = sorted({view.info.context_tokens for view in views})
        suspect = (view.suspect_until_s for view in views if now_s < view.suspect_until_s)
        self._valid_until_s = min(suspect, default=inf)

    def of(self, job: Job, now_s: float) -> Group:
        if self._valid_until_s <= now_s or len(self._known) > _MOST_KINDS:
            self.reset(self._views, now_s)
        floods = self._shelter.floods(job)
        kind = job.adapter, job.avoid, bisect_right(self._contexts, job.prompt_tokens), floods
        group = self._known.get(kind)
        if group is None:
            views = _able(job, self._views, now_s)
            group = self._known[kind] = Group(self._shelter.outside(views) if floods else views)
        return group


def _able(job: Job, views: Sequence[WorkerView], now_s: float) -> list[WorkerView]:
    serving = [view for view in views if view.serves(job)]
    # An engine refuses a prompt past its context, so such a one gets it only if all would.
    fitting = [view for view in serving if job.prompt_tokens < view.info.context_tokens] or serving
    return [view for view in fitting if view.suspect_until_s <= now_s] or fitting
