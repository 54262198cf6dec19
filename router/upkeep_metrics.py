"""The metrics of errands and leases. They are apart from those of users' requests."""

from collections.abc import Iterator
from time import monotonic

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmroute.router.admin.leases import live_leases
from warmroute.router.fleet import Fleet


class UpkeepMetrics(Collector):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"warmroute_{name}", text, labels=["model", *labels])

        kind = "reason", "outcome"
        errands = counter("errands", "Calls that keep, move or copy a prefix.", *kind)
        tokens = counter("errand_tokens", "Tokens that errands computed.", *kind)
        seconds = counter("errand_seconds", "The time from errands' start to their end.", *kind)
        denied = counter("leases_denied", "Leases that were asked for and not granted.")
        displaced = counter("leases_displaced", "Leases that gave way before their time.")
        held = GaugeMetricFamily("warmroute_leases", "Leases held.", labels=["model"])
        now_s = monotonic()
        for pool in self._fleet.pools.values():
            for labels, tally in pool.errands.items():
                errands.add_metric([pool.name, *labels], tally.count)
                tokens.add_metric([pool.name, *labels], tally.computed_tokens)
                seconds.add_metric([pool.name, *labels], tally.took_s)
            leases = pool.dispatcher.scheduler.leases
            denied.add_metric([pool.name], leases.denied)
            displaced.add_metric([pool.name], leases.displaced)
            held.add_metric([pool.name], sum(1 for _ in live_leases(pool, now_s)))
        yield from (errands, tokens, seconds, denied, displaced, held)
