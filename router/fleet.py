"""The router's view of its fleet: which agents it follows, and which models they serve."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from time import monotonic
from typing import NamedTuple

import aiohttp

from warmroute.protos.heartbeat_pb2 import Heartbeat, WorkerInfo
from warmroute.protos.trust import PRIVATE, Trust
from warmroute.router.checkups import keep_checking
from warmroute.router.connections import MAX_IDLE_S
from warmroute.router.core.job import Errand, QueueLimits, Upkeep
from warmroute.router.core.residency import StreamGap
from warmroute.router.dispatcher import Leader, Witness
from warmroute.router.errands import run_errand
from warmroute.router.errors import ApiError
from warmroute.router.link import Link, NameTaken
from warmroute.router.pool import Pool
from warmroute.router.tasks import Tasks
from warmroute.router.team import Team

# One timer serves every link and call, so neither heartbeats nor chunks have to set one.
TICK_S = 0.5
# How long requests wait in a new router: for the list of agents, for a model to be ready, and once
# one is, for the rest of the agents.
_LISTING_S = 2.0
_JOINING_S = 10.0
_STRAGGLING_S = 0.5
_JOINING_POLL_S = 0.005


class Model(NamedTuple):
    """What a name in a request stands for."""

    pool: Pool
    adapter: str | None


class Fleet:
    def __init__(
        self,
        limits: QueueLimits,
        upkeep: Upkeep,
        chat_templates: Mapping[str, str],
        trust: Trust = PRIVATE,
    ) -> None:
        self.team = Team(trust)
        self.witnesses: list[Witness] = []
        # While another router leads, the agents that it follows. Their drains are not over.
        self.leaders_agents: Collection[str] = ()
        self._leader: Leader | None = None
        self.pools: dict[str, Pool] = {}
        # By every name that a client may use: base models, their aliases, and adapters.
        self.models: dict[str, Model] = {}
        # For the prompt readers' questions to engines.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=MAX_IDLE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._trust = trust
        self._limits = limits
        self._upkeep = upkeep
        self._chat_templates = chat_templates
        self._links: dict[str, tuple[Link, asyncio.Task[None]]] = {}
        # The pool and worker that each link last announced, and the link that speaks for each.
        # While a worker is replaced, two agents announce it, and the newer one counts.
        self._announced: dict[Link, tuple[Pool, str]] = {}
        self._speakers: dict[tuple[Pool, str], Link] = {}
        # The links that have neither given a snapshot nor failed.
        self._unheard: set[Link] = set()
        self._joining_since_s: float | None = monotonic()
        self._openings: dict[Pool, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._tasks.spawn(self._tick())

    @property
    def ready(self) -> bool:
        return any(pool.ready and pool.workers for pool in self.pools.values())

    @property
    def agents(self) -> list[str]:
        return list(self._links)

    @property
    def joining(self) -> bool:
        """Whether a request had better wait, since what it needs is about to be ready."""
        if self._joining_since_s is None:
            return False
        waited_s = monotonic() - self._joining_since_s
        if not self._links:
            joining = waited_s < _LISTING_S and not self.pools
        elif any(not (pool.reader or pool.problem) for pool in self.pools.values()):
            joining = waited_s < _JOINING_S
        else:
            joining = bool(self._unheard) and waited_s < (
                _STRAGGLING_S if self.ready else _JOINING_S
            )
        if not joining:
            self._joining_since_s = None
        return joining

    async def joined(self) -> None:
        while self.joining:
            await asyncio.sleep(_JOINING_POLL_S)

    def set_agents(self, addresses: Collection[str]) -> None:
        for address, (link, task) in list(self._links.items()):
            if link.leaving and address in addresses:
                # It is staying after all. A new link undoes whatever the drain has done.
                self._drop(link, task)
            link.leaving = address not in addresses
        for address in set(addresses) - self._links.keys():
            link = Link(address, self._on_heartbeat, self._on_loss, self._trust, self._links)
            self._links[address] = link, self._tasks.spawn(link.run())
            self._unheard.add(link)
        if self._unheard and not self.ready:
            self._joining_since_s = monotonic()

    def offer(self, region: str, infos: Sequence[WorkerInfo]) -> None:
        """Another region serves these models."""
        for info in infos:
            self._pool_of(info).offers[region] = info
        self._list_models()

    def introduce(self, pool: Pool, worker: WorkerInfo) -> None:
        """The leader has placed a job on a worker whose own word has not come yet."""
        pool.dispatcher.observe(worker.name, Heartbeat(snapshot=True, worker=worker))
        self._list_models()

    def lead(self) -> None:
        self._leader = None
        for pool in self.pools.values():
            pool.dispatcher.lead()

    def follow(self, leader: Leader | None) -> None:
        self._leader = leader
        for pool in self.pools.values():
            pool.dispatcher.follow(leader)

    def find(self, name: str | None) -> Model:
        if name in self.models:
            return self.models[name]
        if not self.models:
            raise ApiError(503, "No worker has joined yet.", retry_after_s=1)
        if name is not None:
            message = f"The model `{name}` does not exist. GET /v1/models lists those that do."
            raise ApiError(404, message, code="model_not_found", field="model")
        if len(self.pools) > 1:
            raise ApiError(400, "`model` is required, since several are served.", field="model")
        return self.models[next(iter(self.pools))]

    async def close(self) -> None:
        await self.team.close()
        for pool in self.pools.values():
            pool.dispatcher.close()
        await self._tasks.close()
        for pool in self.pools.values():
            pool.connections.close_idle(longer_than_s=0)
        await self._session.close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            for link, _ in self._links.values():
                link.tick()
            self._see_off()
            for pool in self.pools.values():
                pool.cut_stranded_calls()
                pool.connections.close_idle()

    def _see_off(self) -> None:
        """Drains the workers that are leaving. Ending a link is what lets its engine stop."""
        draining: dict[Pool, list[str]] = {}
        for link, task in list(self._links.values()):
            if not link.leaving:
                continue
            worker = self._announced.get(link)
            if worker is None or self._speakers.get(worker) is not link:
                self._drop(link, task)
                continue
            pool, name = worker
            view, leads = pool.workers[name], self.team.leads
            drained = view.drained if leads else link.address not in self.leaders_agents
            if drained or not view.usable:
                pool.departed.add(name)
                self._drop(link, task)
            elif leads:
                draining.setdefault(pool, []).append(name)
        for pool, names in draining.items():
            pool.dispatcher.drain(names)

    def _drop(self, link: Link, task: asyncio.Task[None]) -> None:
        del self._links[link.address]
        task.cancel()
        self._on_loss(link)

    def _start_errand(self, pool: Pool, errand: Errand) -> None:
        self._tasks.spawn(run_errand(pool, errand))

    def _on_heartbeat(self, link: Link, heartbeat: Heartbeat) -> None:
        if heartbeat.snapshot:
            self._unheard.discard(link)
            worker = self._pool_of(heartbeat.worker), heartbeat.worker.name
            speaker = self._speakers.get(worker, link)
            if speaker is not link and speaker.leaving:
                raise NameTaken
            if self._announced.get(link) != worker:
                self._on_loss(link)  # Its engine may have come back with another model.
            self._announced[link] = worker
            self._speakers[worker] = link
            worker[0].departed.discard(worker[1])
        pool, name = worker = self._announced[link]
        if worker not in self._speakers:
            raise StreamGap  # The agent that displaced this one is gone.
        if self._speakers[worker] is link:
            pool.dispatcher.observe(name, heartbeat)
            if heartbeat.HasField("worker"):
                self._list_models()

    def _on_loss(self, link: Link) -> None:
        self._unheard.discard(link)
        worker = self._announced.pop(link, None)
        if worker is not None and self._speakers.get(worker) is link:
            del self._speakers[worker]
            pool, name = worker
            pool.dispatcher.lose(name)
            if link.leaving:
                pool.dispatcher.resume([name])

    def _pool_of(self, worker: WorkerInfo) -> Pool:
        name = worker.models[0]
        pool = self.pools.get(name)
        if pool is None:
            pool = Pool(name, self._limits, self._upkeep, self._start_errand, self.witnesses)
            self.pools[name] = pool
            self._tasks.spawn(keep_checking(pool))
            if not self.team.leads:
                pool.dispatcher.follow(self._leader)
        elif pool.workers or not worker.url:
            return pool
        else:
            # Other regions' offers made the pool, so its reader had no engine to compare with.
            self._openings[pool].cancel()
        names = (*worker.models, worker.model_source)
        template = next(filter(None, map(self._chat_templates.get, names)), None)
        self._openings[pool] = self._tasks.spawn(pool.open_reader(self._session, template))
        return pool

    def _list_models(self) -> None:
        """Lost workers' names stay listed, so that an outage is a 503 to retry and not a 404."""
        self.models = {name: Model(pool, None) for name, pool in self.pools.items()}
        for pool in self.pools.values():
            pool.describe()
            for info in pool.infos():
                for alias in info.models:
                    self.models.setdefault(alias, Model(pool, None))
                for adapter in info.adapters:
                    self.models.setdefault(adapter, Model(pool, adapter))
