"""Decides how many workers a model needs, from the time that its requests spend queued.

It is pure: time is an argument. An empty queue does not say how many workers are spare, so it
remembers the most requests a second that a worker has managed, and gives up only workers that
this leaves room for. That is what keeps a steady load from swinging between two sizes.
"""

from dataclasses import dataclass
from math import ceil, inf

from warmroute.cluster.config import AutoscaleConfig

# Of the target queue time. Between this and the target, nothing changes.
_CALM_SHARE = 0.25
# Of what the remaining workers have been seen to manage.
_LOAD_SHARE = 0.8
# With fewer requests than this on each, workers are mostly idle, whatever they once managed.
_IDLE_RUNNING = 0.5
_WINDOWS_TO_CLEAR = 4


@dataclass(frozen=True)
class Reading:
    at_s: float
    workers: int
    # Requests that wait, in the router or in an engine, and those on the workers.
    waiting: int
    running: int
    # Requests given to workers so far.
    placed: int


class Autoscaler:
    def __init__(self, settings: AutoscaleConfig) -> None:
        self._settings = settings
        self._window: list[Reading] = []
        # Requests a second for one worker. Unknown until the model has been overloaded.
        self._capacity = inf
        self._is_congested = False
        self._calm_s = self._peak_rate = self._peak_running = 0.0

    def pause(self) -> None:
        """Call while workers are starting, since the queue then says nothing of their number."""
        self._window.clear()
        self._is_congested = False
        self._end_calm()

    def wanted(self, reading: Reading) -> int:
        """Call at a steady pace. The caller keeps the result within its bounds."""
        window, workers = self._window, reading.workers
        if window and window[0].workers != workers:
            self.pause()
        window.append(reading)
        first, took_s = window[0], reading.at_s - window[0].at_s
        if took_s < self._settings.up_after_s / 2:
            return workers
        placed, growth = reading.placed - first.placed, reading.waiting - first.waiting
        rate = placed / took_s
        # Little's law.
        queue_s = sum(each.waiting for each in window) / len(window) * took_s / max(placed, 1)
        running = sum(each.running for each in window) / len(window)
        self._window = [reading]
        was_congested, self._is_congested = self._is_congested, queue_s > self._settings.queue_s

        if queue_s > _CALM_SHARE * self._settings.queue_s:
            self._end_calm()
            # Neither a burst nor a backlog that will soon be cleared needs anyone new.
            will_clear = reading.waiting + _WINDOWS_TO_CLEAR * growth <= 0
            if will_clear or not (was_congested and self._is_congested):
                return workers
            self._capacity = rate / workers or self._capacity
            arrived_per_placed = (placed + growth) / max(placed, 1)
            return min(max(ceil(workers * arrived_per_placed), workers + 1), 2 * workers)

        self._capacity = max(self._capacity, rate / workers)
        self._calm_s += took_s
        self._peak_rate = max(self._peak_rate, rate)
        self._peak_running = max(self._peak_running, running)
        if self._calm_s < self._settings.down_after_s:
            return workers
        needed = self._peak_rate / (_LOAD_SHARE * self._capacity)
        if self._capacity == inf:
            needed = workers - 1
        needed = min(needed, self._peak_running / _IDLE_RUNNING)
        self._end_calm()
        return min(max(ceil(needed), ceil(workers / 2)), workers)

    def _end_calm(self) -> None:
        self._calm_s = self._peak_rate = self._peak_running = 0.0
