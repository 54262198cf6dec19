"""Virtual time: calls run in order of their time, and no real time passes between them."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVarTuple

Ts = TypeVarTuple("Ts")


class Clock:
    def __init__(self) -> None:
        self.now_s = 0.0
        self._calls: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = count()

    @property
    def next_s(self) -> float | None:
        return self._calls[0][0] if self._calls else None

    def call_at(self, time_s: float, call: Callable[[*Ts], None], *arguments: *Ts) -> None:
        heappush(self._calls, (time_s, next(self._order), call, arguments))

    def run(self, until_s: float | None = None) -> None:
        while self._calls and (until_s is None or self._calls[0][0] <= until_s):
            self.now_s, _, call, arguments = heappop(self._calls)
            call(*arguments)
        self.now_s = max(self.now_s, until_s or 0.0)
