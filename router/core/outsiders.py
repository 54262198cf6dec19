"""The requests on an engine that this router did not send."""

from math import inf

from warmroute.protos.heartbeat_pb2 import Heartbeat

# Agents read the gauges about once a second.
_FRESH_S = 3.0
# Far more than two machines' clocks drift apart.
_DRIFT = 1e-3


class Outsiders:
    def __init__(self) -> None:
        self._count = 0
        self._stale_at_s = 0.0
        self._read_at_s: float | None = None
        self._last_excess = 0
        # The most of our own requests in flight since the last reading, and since the one before.
        self._peaks = [0, 0]
        # Our clock less the agent's, as seen in the quickest heartbeat so far.
        self._offset_s = inf
        self._offset_at_s = 0.0

    def count(self, now_s: float) -> int:
        return self._count if now_s < self._stale_at_s else 0

    def note_own(self, in_flight: int) -> None:
        self._peaks[0] = max(self._peaks[0], in_flight)

    def observe(self, heartbeat: Heartbeat, in_flight: int, now_s: float) -> bool:
        """Returns whether the count has changed."""
        load, before = heartbeat.load, self._count
        if load.read_at_s == self._read_at_s:
            return False
        self._read_at_s = load.read_at_s
        drifted_s = self._offset_s + _DRIFT * (now_s - self._offset_at_s)
        self._offset_s, self._offset_at_s = min(drifted_s, now_s - heartbeat.made_at_s), now_s
        # A reading ages from when it was made, however late it arrives.
        self._stale_at_s = load.read_at_s + self._offset_s + _FRESH_S
        # It may count requests of ours that have ended since, so two readings must agree.
        excess = max(load.running + load.waiting - max(self._peaks), 0)
        self._count, self._last_excess = min(excess, self._last_excess), excess
        self._peaks = [in_flight, self._peaks[0]]
        return self._count != before
