"""The other regions, as `/status` and `/metrics` show them."""

from collections.abc import Collection, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmroute.router.regions.peer import Peer

_PREFIX = "warmroute_region_"
# By the key in a region's status: the metric's name and text.
_GAUGES = {
    "connected": ("connected", "1 if the region can be reached."),
    "round_trip_s": ("round_trip_seconds", "The measured round trip to the region."),
    "upload_bytes_per_s": ("upload_bytes_per_second", "The measured rate of requests' uploads."),
}
_COUNTERS = {
    "received": ("received", "Requests that the region has forwarded here."),
    "summary_bytes": ("summary_bytes", "Bytes of the region's summaries, before framing and TLS."),
}
COUNTS = ("forwarded", "failed", *_COUNTERS)


def peer_status(peer: Peer) -> dict[str, Any]:
    return {
        "name": peer.name,
        "connected": peer.line is not None,
        "problem": peer.problem,
        "address": peer.address,
        "round_trip_s": peer.gauge.round_trip_s,
        "upload_bytes_per_s": peer.gauge.upload_bytes_per_s,
        "models": peer.models,
        "in_flight": peer.line.trips if peer.line else 0,
        **{key: peer.counts[key] for key in COUNTS},
    }


class RegionMetrics(Collector):
    def __init__(self, peers: Collection[Peer], expires_s: float) -> None:
        self._peers = peers
        self._expires_s = expires_s

    def collect(self) -> Iterator[Metric]:
        regions = list(map(peer_status, self._peers))
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, (name, text) in table.items():
                family = kind(_PREFIX + name, text, labels=["region"])
                for region in regions:
                    if region[key] is not None:
                        family.add_metric([region["name"]], region[key])
                yield family
        forwards = CounterMetricFamily(
            _PREFIX + "forwards", "Requests sent to the region.", labels=["region", "outcome"]
        )
        for region in regions:
            forwards.add_metric([region["name"], "served"], region["forwarded"])
            forwards.add_metric([region["name"], "failed"], region["failed"])
        yield forwards
        yield GaugeMetricFamily(
            _PREFIX + "certificate_expiry_timestamp_seconds",
            "When this region's certificate or its authority expires.",
            self._expires_s,
        )
