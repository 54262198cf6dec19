"""The routing policies that the load test can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Protocol

from warmroute.benchmarks.policies import peers
from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.job import Job, Placement, Refusal
from warmroute.router.core.scheduler import Scheduler


class Policy(Protocol):
    """The calls of `Scheduler` that a run without faults makes."""

    wake_at_s: float | None

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None: ...
    def submit(self, job: Job, now_s: float) -> None: ...
    def poll(self, now_s: float) -> list[Placement | Refusal]: ...
    def first_token(self, job: Job, now_s: float) -> None: ...
    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None: ...


@dataclass(frozen=True)
class Entry:
    build: Callable[[Random], Policy]
    peer: bool = True
    # Whether it runs when no policy is named.
    default: bool = True


POLICIES = {
    "warmroute": Entry(lambda _: Scheduler(), peer=False),
    "round-robin": Entry(peers.RoundRobin),
    "least-loaded": Entry(peers.LeastLoaded),
    "dynamo": Entry(peers.Dynamo),
    "dynamo-queue": Entry(partial(peers.Dynamo, queue_batches=4)),
    "dynamo-shortest": Entry(partial(peers.Dynamo, queue_batches=4, shortest_first=True)),
    "llm-d": Entry(peers.LlmDChart),
    "llm-d-queue": Entry(partial(peers.LlmDChart, flow_control=True)),
    "llm-d-guide": Entry(peers.LlmDGuide),
    "llm-d-guide-queue": Entry(partial(peers.LlmDGuide, flow_control=True)),
    "vllm-router": Entry(peers.VllmRouter),
    "smg": Entry(peers.Smg),
    "lmetric": Entry(peers.LMetric),
    "kubeai": Entry(peers.KubeAi),
    "gorgo": Entry(peers.Gorgo),
}
