"""The CPU time that a router spends on heartbeats, through gRPC with mutual TLS.

The agents' own heartbeat service runs in another process, fed with a step's changes at a time.
"""

import asyncio
import multiprocessing
import time
from collections import deque
from dataclasses import dataclass
from multiprocessing.connection import Connection

import grpc
import uvloop

from warmroute.benchmarks.large.traffic import BLOCK_TOKENS, CACHE_TOKENS, Traffic
from warmroute.protos.heartbeat_pb2 import EXACT, GPU, Heartbeat, WorkerInfo
from warmroute.protos.heartbeat_pb2_grpc import add_AgentServicer_to_server
from warmroute.protos.trust import PRIVATE, Trust
from warmroute.router.core.job import QueueLimits, Upkeep
from warmroute.router.core.view import WorkerView
from warmroute.router.fleet import Fleet
from warmroute.router.link import Link
from warmroute.router.pool import Pool
from warmroute.workers.engine.profile import Profile
from warmroute.workers.heartbeats import Heartbeats

_CAPACITY = CACHE_TOKENS // BLOCK_TOKENS
_SETTLE_S = 3.0


@dataclass(frozen=True)
class Beats:
    core_share: float
    heartbeats_per_s: float
    # Stored by each worker, which evicts as many.
    tokens_per_s: float


class _Agent:
    def __init__(self, name: str, traffic: Traffic) -> None:
        self.service, self._traffic = Heartbeats(), traffic
        self._cache = deque(traffic.blocks(_CAPACITY))
        self.service.info = WorkerInfo(
            name=name, models=["model"], block_size=BLOCK_TOKENS, capacity_blocks=_CAPACITY
        )
        self.service.serving, self.service.knowledge = True, EXACT

    def publish(self) -> None:
        self.service.open_epoch({GPU: self._cache})

    async def prefill(self, step_tokens: int) -> None:
        step_s, blocks = step_tokens * Profile().prefill_token_s, step_tokens // BLOCK_TOKENS
        due_s = time.monotonic() + self._traffic.random.random() * step_s
        while True:
            await asyncio.sleep(due_s - time.monotonic())
            due_s += step_s
            stored = self._traffic.blocks(blocks).tolist()
            removed = [self._cache.popleft() for _ in stored]
            self._cache += stored
            change = dict.fromkeys(stored, True) | dict.fromkeys(removed, False)
            self.service.load.read_at_s = int(due_s)
            self.service.announce({GPU: change}, prefilled=True)


async def _serve(workers: int, step_tokens: int, trust: Trust, parent: Connection) -> None:
    traffic = Traffic(1, 1000)
    agents = [_Agent(f"w{number}", traffic) for number in range(workers)]
    servers, ports = [grpc.aio.server() for _ in agents], []
    for agent, server in zip(agents, servers, strict=True):
        add_AgentServicer_to_server(agent.service, server)
        ports.append(trust.listen(server, "127.0.0.1:0"))
        await server.start()
    parent.send(ports)
    await asyncio.to_thread(parent.recv)
    # One process makes every snapshot, so all at once they would fall silent for too long.
    for agent in agents:
        agent.publish()
        await asyncio.sleep(0.005)
    await asyncio.gather(*(agent.prefill(step_tokens) for agent in agents))


def _run_agents(workers: int, step_tokens: int, trust: Trust, parent: Connection) -> None:
    uvloop.run(_serve(workers, step_tokens, trust, parent))


class _CountingFleet(Fleet):
    heartbeats = 0

    def _on_heartbeat(self, link: Link, heartbeat: Heartbeat) -> None:
        self.heartbeats += 1
        super()._on_heartbeat(link, heartbeat)


async def _no_reader(*_: object) -> None:
    """These workers have no model to read prompts for."""


async def measure(workers: int, step_tokens: int, duration_s: float) -> Beats:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    agents = context.Process(target=_run_agents, args=(workers, step_tokens, PRIVATE, theirs))
    agents.start()
    theirs.close()
    Pool.open_reader = _no_reader  # type: ignore[method-assign, assignment]
    fleet = _CountingFleet(QueueLimits(), Upkeep(), {})

    def holding(blocks: int) -> list[WorkerView]:
        views = (view for pool in fleet.pools.values() for view in pool.usable())
        return [view for view in views if view.resident_blocks == blocks]

    async def until_all_hold(blocks: int) -> None:
        async with asyncio.timeout(120):
            while len(holding(blocks)) < workers:
                await asyncio.sleep(0.1)

    def counts() -> tuple[float, float, int, int]:
        if len(views := holding(_CAPACITY)) < workers:
            raise RuntimeError("The router has lost track of a worker.")
        evicted = sum(view.evicted_blocks for view in views)
        return time.monotonic(), time.process_time(), fleet.heartbeats, evicted

    try:
        fleet.set_agents([f"127.0.0.1:{port}" for port in await asyncio.to_thread(ours.recv)])
        await until_all_hold(0)
        ours.send("start")
        await until_all_hold(_CAPACITY)
        await asyncio.sleep(_SETTLE_S)
        before = counts()
        await asyncio.sleep(duration_s)
        wall_s, cpu_s, heartbeats, blocks = (b - a for a, b in zip(before, counts(), strict=True))
        return Beats(cpu_s / wall_s, heartbeats / wall_s, blocks * BLOCK_TOKENS / wall_s / workers)
    finally:
        await fleet.close()
        agents.kill()
        agents.join()
