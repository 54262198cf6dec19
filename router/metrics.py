"""Prometheus metrics. Labels hold only names that workers announced, never a client's text."""

from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from warmroute.protos.heartbeat_pb2 import EXACT
from warmroute.router.dialects import Usage
from warmroute.router.fleet import Fleet
from warmroute.router.status import worker_status

_BUCKETS_S = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 240)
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
}


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_FleetGauges(fleet))

        def counter(name: str, text: str, labels: tuple[str, ...]) -> Counter:
            return Counter(f"warmroute_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(
                f"warmroute_{name}", text, ["model"], registry=registry, buckets=_BUCKETS_S
            )

        # Each of these takes label values. They are cached since `labels` costs more than counting.
        self.requests = cache(
            counter("requests", "Requests, by how they ended.", ("model", "status")).labels
        )
        self.markers = cache(
            counter("markers", "Cache markers, by what became of them.", ("model", "fate")).labels
        )
        self.ttft = cache(
            histogram("ttft_seconds", "From arrival to a stream's first token.").labels
        )
        self.queue_wait = cache(histogram("queue_wait_seconds", "Waits for a worker.").labels)
        families = {name: counter(name, text, _WORKER) for name, text in _WORKER_COUNTERS.items()}
        self._worker = cache(
            lambda *labels: {name: family.labels(*labels) for name, family in families.items()}
        )

    def count_usage(self, model: str, worker: str, predicted_tokens: int, usage: Usage) -> None:
        counters = self._worker(model, worker)
        counters["prompt_tokens"].inc(usage.prompt_tokens)
        counters["output_tokens"].inc(usage.output_tokens)
        if usage.written_tokens:
            counters["written_tokens"].inc(sum(usage.written_tokens.values()))
        if usage.cached_tokens is not None:
            counters["cached_tokens"].inc(usage.cached_tokens)
            counters["predicted_cached_tokens"].inc(predicted_tokens)
            counters["predictions"].inc()
            counters["exact_predictions"].inc(usage.cached_tokens == predicted_tokens)

    def count_recall(self, model: str, worker: str) -> None:
        self._worker(model, worker)["recalls"].inc()

    def count_failure(self, model: str, worker: str) -> None:
        self._worker(model, worker)["worker_failures"].inc()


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
                facts = worker_status(view) | {"residency_exact": view.knowledge == EXACT}
                for name, gauge in gauges.items():
                    gauge.add_metric([pool.name, view.info.name], facts[name])
        yield queued
        yield from gauges.values()
