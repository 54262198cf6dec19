"""How far away a region is, from the last few measurements. Time is an argument."""

from collections import deque
from math import inf
from statistics import median

# A shorter upload is lost in the noise of its round trip.
_LEAST_TIMED_BYTES = 64 << 10
_SAMPLES = 5
# A rate that looks bad stops the forwards that would have corrected it.
_STALE_S = 300.0


class Gauge:
    def __init__(self) -> None:
        self._round_trips_s: deque[float] = deque(maxlen=_SAMPLES)
        self._rates: deque[float] = deque(maxlen=_SAMPLES)
        self._timed_at_s = -inf

    @property
    def round_trip_s(self) -> float | None:
        """The least, since a busy router or a long upload only ever adds to one."""
        return min(self._round_trips_s, default=None)

    @property
    def upload_bytes_per_s(self) -> float | None:
        """Of a request as it is before compression, and with the time that compressing takes."""
        return median(self._rates) if self._rates else None

    def needs_upload(self, now_s: float) -> bool:
        return now_s > self._timed_at_s + _STALE_S

    def pinged(self, took_s: float) -> None:
        self._round_trips_s.append(took_s)

    def uploaded(self, size_bytes: int, took_s: float, now_s: float) -> None:
        """`took_s` runs until the other region's acknowledgement."""
        if size_bytes >= _LEAST_TIMED_BYTES and self.round_trip_s is not None:
            if self.needs_upload(now_s):
                self._rates.clear()
            self._rates.append(size_bytes / max(took_s - self.round_trip_s, 1e-3))
            self._timed_at_s = now_s
