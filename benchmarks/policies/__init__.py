"""The routing policies that the load test can run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from random import Random
from typing import Protocol

from warmroute.benchmarks.policies import peers
from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.abroad import RegionScheduler
from warmroute.router.core.cost import Weights
from warmroute.router.core.job import Decision, Job, Upkeep


class Policy(Protocol):
    """The calls of `Scheduler` that a run without faults makes."""

    wake_at_s: float | None

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None: ...
    def submit(self, job: Job, now_s: float) -> None: ...
    def poll(self, now_s: float) -> Sequence[Decision]: ...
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
    # With several regions, each serves only the requests that enter it.
    confined: bool = False


def _without(weights: Weights) -> Entry:
    return Entry(lambda _: RegionScheduler(weights=weights), peer=False)


# A tuned entry has the settings, among those its program offers, that did best in a search on the
# public traces. Where the traces disagree, a rule has several.
_TIGHT_DYNAMO = partial(peers.Dynamo, prefill_scale=4, queue_batches=0.01)

POLICIES = {
    "warmroute": Entry(lambda _: RegionScheduler(), peer=False),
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
    "vllm-router-kv": Entry(peers.LMetric),
    "smg": Entry(peers.Smg),
    "lmetric": Entry(peers.LMetric),
    "kubeai": Entry(peers.KubeAi),
    "gorgo": Entry(peers.Gorgo),
    "gorgo-tuned": Entry(partial(peers.Gorgo, queue_weight=0.3, trip_weight=3100)),
    "vllm-router-tuned": Entry(partial(peers.VllmRouter, holder_share=0.6)),
    "smg-tuned": Entry(
        partial(peers.Smg, holder_share=0.6, overload_protection=False, events=True)
    ),
    "llm-d-tuned": Entry(partial(peers.LlmDChart, queue_weight=0)),
    "llm-d-guide-tuned": Entry(partial(peers.LlmDGuide, holder_share=0.3, penalty_s=8)),
    "dynamo-tuned-fifo": Entry(partial(_TIGHT_DYNAMO, overlap_credit=3)),
    "dynamo-tuned": Entry(partial(_TIGHT_DYNAMO, overlap_credit=3, shortest_first=True)),
    "dynamo-sticky": Entry(partial(_TIGHT_DYNAMO, overlap_credit=10, shortest_first=True)),
}

# warmroute with one mechanism off. These run only when they are named.
ABLATIONS = {
    "no-late-binding": _without(Weights(late_binding=False, recall=False)),
    "no-recall": _without(Weights(recall=False)),
    "no-guard": _without(Weights(guard=inf)),
    "no-eviction-cost": _without(Weights(eviction=0)),
    "no-recompute-cost": _without(Weights(recompute=0)),
    "no-decode-cost": _without(Weights(stall=0, crowding=0)),
    "no-headroom": _without(Weights(headroom=0)),
    "no-rebalancing": Entry(lambda _: RegionScheduler(upkeep=Upkeep(enabled=False)), peer=False),
}
# With several regions these run as well.
CONFINED = {f"{name}-confined": replace(entry, confined=True) for name, entry in POLICIES.items()}
ENTRIES = POLICIES | ABLATIONS | CONFINED
