"""A job's standing with the scheduler, as the task that serves it sees it."""

import asyncio
from collections.abc import Callable

from warmroute.router.core.job import Forward, Placement, Recall, Refusal

Verdict = Placement | Forward | Recall | Refusal


class Standing:
    __slots__ = ("_waiter", "decision", "on_recall", "started")

    def __init__(self) -> None:
        # None while the job is in the queue. A placement holds only while it is this very object.
        self.decision: Placement | Forward | Refusal | None = None
        self.on_recall: Callable[[], None] | None = None
        # Whether its first token has been reported.
        self.started = False
        self._waiter: asyncio.Future[None] | None = None

    async def decided(self) -> Placement | Forward | Refusal:
        # A placement can be recalled before its waiter has had a turn.
        while self.decision is None:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        return self.decision

    def tell(self, decision: Verdict) -> None:
        if isinstance(decision, Recall):
            self.decision = None
            if self.on_recall:
                self.on_recall()
        else:
            self.decision = decision
            if self._waiter and not self._waiter.done():
                self._waiter.set_result(None)
