"""A rate limit on things whose cost is known only afterwards. Time is an argument."""


class Allowance:
    """A token bucket that holds a minute's worth, and may go into debt."""

    __slots__ = ("_at_s", "_level", "per_minute")

    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        self._level = float(per_minute)
        self._at_s = float("-inf")

    def wait_s(self, now_s: float) -> float:
        """How long until there is one unit to spend: 0 if there is now."""
        self._refill(now_s)
        return max(0.0, (1 - self._level) * 60 / self.per_minute)

    def spend(self, amount: int, now_s: float) -> None:
        """A negative amount is given back."""
        self._refill(now_s)
        self._level = min(self._level - amount, self.per_minute)

    def level(self, now_s: float) -> float:
        self._refill(now_s)
        return self._level

    def lower_to(self, level: float, now_s: float) -> None:
        self._level = min(self.level(now_s), level)

    def _refill(self, now_s: float) -> None:
        earned = (now_s - self._at_s) * self.per_minute / 60
        self._level = min(self._level + earned, self.per_minute)
        self._at_s = now_s
