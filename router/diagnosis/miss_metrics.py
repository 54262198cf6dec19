"""The metrics of misses and evictions, which only the leader counts."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from warmroute.router.diagnosis.journal import Journal
from warmroute.router.diagnosis.verdict import HIT, REASONS
from warmroute.router.fleet import Fleet


class MissMetrics(Collector):
    def __init__(self, fleet: Fleet, journal: Journal) -> None:
        self._fleet = fleet
        self._journal = journal

    def collect(self) -> Iterator[CounterMetricFamily]:
        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"warmroute_{name}", text, labels=["model", *labels])

        requests = counter("cache_requests", "Served requests, by why they missed.", "reason")
        missed = counter("missed_tokens", "Prompt tokens that were computed, by why.", "reason")
        reusable = counter("reusable_tokens", "Prompt tokens that an endless cache would have had.")
        evicted = counter("evicted_blocks", "Blocks that left a worker's GPU cache.", "worker")
        for model, pool in self._fleet.pools.items():
            tally = self._journal.tallies[model]
            reusable.add_metric([model], tally.reusable_tokens)
            # Zeros too, or Prometheus would not see a reason's first rise.
            for reason in REASONS:
                requests.add_metric([model, reason], tally.requests.get(reason, 0))
                if reason != HIT:
                    missed.add_metric([model, reason], tally.missed_tokens.get(reason, 0))
            # Every router follows the workers, and a sum over routers must count each once.
            for view in pool.present() if pool.dispatcher.leads else ():
                evicted.add_metric([model, view.info.name], view.evicted_blocks)
        yield from (requests, missed, reusable, evicted)
