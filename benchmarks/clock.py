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

    def call_at(self, time_s: float, call: Callable[[*Ts], None], *arguments: *Ts) -> None:
        heappush(self._calls, (time_s, next(self._order), call, arguments))

    def run(self) -> None:
        while self._calls:
            self.now_s, _, call, arguments = heappop(self._calls)
            call(*arguments)
