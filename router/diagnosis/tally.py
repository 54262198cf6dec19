"""Sums of what became of requests: for all time, and for each of the last few minutes' moments."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from math import log2

# The timeline holds ten minutes.
MOMENT_S = 5
MOMENTS = 120
# Times to first token are told apart to within 5%.
_STEPS_IN_A_DOUBLING = 16


class Tally:
    __slots__ = ("cached_tokens", "missed_tokens", "prompt_tokens", "requests", "reusable_tokens")

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = 0
        # What one cache that never evicts would have had.
        self.reusable_tokens = 0
        # Both by reason.
        self.requests: dict[str, int] = defaultdict(int)
        self.missed_tokens: dict[str, int] = defaultdict(int)


class Moment(Tally):
    __slots__ = ("number", "ttft_steps")

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.ttft_steps: dict[int, int] = defaultdict(int)

    def add_ttft(self, ttft_s: float) -> None:
        self.ttft_steps[round(_STEPS_IN_A_DOUBLING * log2(ttft_s + 1e-6))] += 1


class Timeline:
    def __init__(self) -> None:
        self._moments = deque([Moment(-MOMENTS)], MOMENTS)

    def at(self, now_s: float) -> Moment:
        number = int(now_s // MOMENT_S)
        if self._moments[-1].number != number:
            self._moments.append(Moment(number))
        return self._moments[-1]

    def since(self, start_s: float) -> list[Moment]:
        """Those in which anything happened."""
        return [moment for moment in self._moments if (moment.number + 1) * MOMENT_S > start_s]


def ttft_quantiles_s(moments: Iterable[Moment], parts: Iterable[float]) -> list[float | None]:
    steps: Counter[int] = Counter()
    for moment in moments:
        steps.update(moment.ttft_steps)
    rising, total = sorted(steps.items()), steps.total()

    def quantile(part: float) -> float | None:
        count = 0
        for step, more in rising:
            if (count := count + more) >= part * total:
                return round(float(2 ** (step / _STEPS_IN_A_DOUBLING)), 5)
        return None

    return list(map(quantile, parts))
