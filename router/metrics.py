"""Prometheus metrics. Labels hold only names that workers announced, never a client's text."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import TypeVar

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from warmroute.protos.heartbeat_pb2 import EXACT
from warmroute.router.dialects import Usage
from warmroute.router.fleet import Fleet
from warmroute.router.status import worker_status

_T = TypeVar("_T")

_BUCKETS_S = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 240)
_BOUNDS = (*(str(float(bound_s)) for bound_s in _BUCKETS_S), "+Inf")
_WORKER = ("model", "worker")
_WORKER_COUNTERS = {
    "prompt_tokens": "Prompt tokens, as the engine counted them.",
    "output_tokens": "Generated tokens.",
    "cached_tokens": "Prompt tokens that the engine took from its cache.",
    "written_tokens": "Prompt tokens that were computed and leased.",
    "predicted_cached_tokens": "Prompt tokens that the router expected to be cached.",
    "predictions": "Requests for which the engine reported its cached tokens.",
    "exact_predictions": "Those whose cached tokens were exactly as predicted.",
    "worker_failures": "Attempts that a worker failed, whether or not a retry then succeeded.",
    "recalls": "Calls that were aborted before their first token, to let shorter ones pass.",
}
_WORKER_GAUGES = {
    "usable": "1 if the worker takes requests.",
    "residency_exact": "1 if the router knows exactly what the worker has cached.",
    "in_flight": "Requests that this router has on the worker.",
    "running": "Requests that the engine is running, from any client.",
    "waiting": "Requests in the engine's own queue.",
    "kv_usage": "The share of the cache that running requests hold.",
    "resident_blocks": "Blocks known to be cached.",
    "capacity_blocks": "Blocks that the cache can hold.",
    "leased_blocks": "Blocks under lease.",
    "draining": "1 from the start of the worker's drain until it is resumed or replaced.",
    "ejected": "1 while the worker is left out as hung, failing or slow.",
}


class _Count:
    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = 0

    def inc(self) -> None:
        self.value += 1


class _Times:
    __slots__ = ("counts", "sum_s")

    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS_S) + 1)
        self.sum_s = 0.0

    def observe(self, time_s: float) -> None:
        self.counts[bisect_left(_BUCKETS_S, time_s)] += 1
        self.sum_s += time_s


class _Family(dict[tuple[object, ...], _T]):
    """Call it with label values."""

    def __init__(self, make: Callable[[], _T], name: str, text: str, *labels: str) -> None:
        self._make = make
        self.name, self.text, self.labels = f"warmroute_{name}", text, labels

    def __call__(self, *values: object) -> _T:
        if values not in self:
            self[values] = self._make()
        return self[values]


class Metrics(Collector):
    """Counts are plain numbers, since prometheus_client's locks would be 5% of a short request."""

    def __init__(self, fleet: Fleet) -> None:
        self.requests = _Family(
            _Count, "requests", "Requests, by how they ended.", "model", "status"
        )
        self.markers = _Family(
            _Count, "markers", "Cache markers, by what became of them.", "model", "fate"
        )
        text = "Streams that broke off, by whether they could go on elsewhere."
        self.continuations = _Family(_Count, "continuations", text, "model", "outcome")
        text = "From arrival to a stream's first token."
        self.ttft = _Family(_Times, "ttft_seconds", text, "model")
        self.queue_wait = _Family(_Times, "queue_wait_seconds", "Waits for a worker.", "model")
        self._workers: dict[tuple[str, str], dict[str, int]] = defaultdict(
            lambda: dict.fromkeys(_WORKER_COUNTERS, 0)
        )
        self.registry = CollectorRegistry()
        self.registry.register(_FleetGauges(fleet))
        self.registry.register(self)

    def count_usage(self, model: str, worker: str, predicted_tokens: int, usage: Usage) -> None:
        counts = self._workers[model, worker]
        counts["prompt_tokens"] += usage.prompt_tokens
        counts["output_tokens"] += usage.output_tokens
        if usage.written_tokens:
            counts["written_tokens"] += sum(usage.written_tokens.values())
        if usage.cached_tokens is not None:
            counts["cached_tokens"] += usage.cached_tokens
            counts["predicted_cached_tokens"] += predicted_tokens
            counts["predictions"] += 1
            counts["exact_predictions"] += usage.cached_tokens == predicted_tokens

    def count_recall(self, model: str, worker: str) -> None:
        self._workers[model, worker]["recalls"] += 1

    def count_failure(self, model: str, worker: str) -> None:
        self._workers[model, worker]["worker_failures"] += 1

    def collect(self) -> Iterator[Metric]:
        for counts in (self.requests, self.markers, self.continuations):
            counter = CounterMetricFamily(counts.name, counts.text, labels=counts.labels)
            for values, count in counts.items():
                counter.add_metric(list(map(str, values)), count.value)
            yield counter
        for family in (self.ttft, self.queue_wait):
            histogram = HistogramMetricFamily(family.name, family.text, labels=family.labels)
            for values, times in family.items():
                buckets = list(zip(_BOUNDS, accumulate(times.counts), strict=True))
                histogram.add_metric(list(map(str, values)), buckets, times.sum_s)
            yield histogram
        for name, text in _WORKER_COUNTERS.items():
            counter = CounterMetricFamily(f"warmroute_{name}", text, labels=_WORKER)
            for labels, worker in self._workers.items():
                counter.add_metric(labels, worker[name])
            yield counter


class _FleetGauges(Collector):
    """Read from the fleet at each scrape, so they cost requests nothing and cannot drift."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        queued = GaugeMetricFamily(
            "warmroute_queued_requests", "Requests waiting in the router.", labels=["model"]
        )
        gauges = {
            name: GaugeMetricFamily(f"warmroute_worker_{name}", text, labels=_WORKER)
            for name, text in _WORKER_GAUGES.items()
        }
        for pool in self._fleet.pools.values():
            queued.add_metric([pool.name], pool.dispatcher.scheduler.queued)
            for view in pool.present():
                facts = worker_status(view)
                facts |= {"residency_exact": view.knowledge == EXACT, "ejected": view.ejected}
                for name, gauge in gauges.items():
                    gauge.add_metric([pool.name, view.info.name], facts[name])
        yield queued
        yield from gauges.values()
