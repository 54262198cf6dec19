"""The workers of one base model, with its queue and its prompt reader."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import aiohttp

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.connections import Connections
from warmroute.router.core.job import Errand, QueueLimits, Upkeep
from warmroute.router.core.view import WorkerView
from warmroute.router.dispatcher import Dispatcher, Witness
from warmroute.router.prompt import PromptReader
from warmroute.router.relay import Relay

logger = logging.getLogger(__name__)

_REOPEN_S = 5.0
# A worker may be lost only for a moment, or have lost only its agent, so its calls are cut when
# they too have been silent for this many of the fleet's ticks.
_GRACE_TICKS = 6


@dataclass(slots=True)
class ErrandTally:
    count: int = 0
    computed_tokens: int = 0
    took_s: float = 0.0


class Pool:
    def __init__(
        self,
        name: str,
        limits: QueueLimits,
        upkeep: Upkeep,
        start_errand: Callable[["Pool", Errand], None],
        witnesses: Sequence[Witness],
    ) -> None:
        self.name = name
        self.dispatcher = Dispatcher(name, limits, upkeep, partial(start_errand, self), witnesses)
        self.workers = self.dispatcher.scheduler.workers
        # The workers that were drained and taken away, and so are not down.
        self.departed: set[str] = set()
        # By region, what each other region that serves this model says of it.
        self.offers: dict[str, WorkerInfo] = {}
        # By reason and outcome.
        self.errands: dict[tuple[str, str], ErrandTally] = defaultdict(ErrandTally)
        self.calls: set[Relay] = set()
        self.connections = Connections()
        self.reader: PromptReader | None = None
        # Why the reader has not opened.
        self.problem: str | None = None
        self.block_sizes: frozenset[int] = frozenset()
        self.context_tokens = 0

    @property
    def ready(self) -> bool:
        served_abroad = bool(self.offers) and not self.workers
        return self.reader is not None and (any(self.usable()) or served_abroad)

    def present(self) -> Iterator[WorkerView]:
        return (view for name, view in self.workers.items() if name not in self.departed)

    def usable(self) -> Iterator[WorkerView]:
        """As in the scheduler, ejected workers count when there is no other."""
        views = [view for view in self.workers.values() if view.usable and not view.handed_over]
        return iter([view for view in views if not view.ejected] or views)

    def infos(self) -> list[WorkerInfo]:
        return [*(view.info for view in self.workers.values()), *self.offers.values()]

    def any_worker(self) -> WorkerInfo:
        """A live worker if there is one, and one that will stay."""
        for view in self.workers.values():
            if view.usable and not (view.draining or view.ejected):
                return view.info
        return next((view.info for view in self.usable()), None) or self.infos()[0]

    def describe(self) -> None:
        """Called when a worker joins or changes."""
        self.block_sizes = frozenset(info.block_size for info in self.infos())
        own = [view.info for view in self.workers.values()]
        self.context_tokens = max(info.context_tokens for info in own or self.offers.values())

    async def open_reader(self, session: aiohttp.ClientSession, chat_template: str | None) -> None:
        """A reader that is already there serves until the new one is open."""
        while True:
            try:
                self.reader = await PromptReader.open(self.any_worker(), session, chat_template)
                self.problem = None
                return
            except Exception as error:
                self.problem = f"{type(error).__name__}: {error}"
                logger.warning("Cannot read prompts for %s yet: %s", self.name, self.problem)
                await asyncio.sleep(_REOPEN_S)

    def cut_stranded_calls(self) -> None:
        """Called on each tick. A frozen engine keeps its connections open, so nothing else would
        end these calls."""
        for call in self.calls:
            view = self.workers[call.worker.name]
            if view.usable and not view.ejected and view.info.url == call.worker.url:
                call.silent_ticks = 0
                continue
            call.silent_ticks += 1
            if call.silent_ticks > _GRACE_TICKS:
                call.abort()
