"""How likely an idle prefix is to be asked for again, learned from the prompts seen so far.

The estimate is a hazard: of the blocks that have been idle for some time, the part that returns
each second. Blocks that are still idle count as well, or long pauses would look rarer than they
are. The history is longer than the fleet's cache, so it sees the returns that came too late.
"""

from collections.abc import Sequence
from math import exp, frexp

from warmroute.router.core.spans import Span, Spans

# Idle times are told apart by their power of two, from 2**-8 s up.
_LOWEST_POWER = -8
_BINS = 28
_EDGES_S = [0.0] + [2.0 ** (_LOWEST_POWER + index) for index in range(_BINS)]
# Both as multiples of the fleet's cache.
_HISTORY = 4
_HALF_LIFE = 16
# Beyond this the chance of no return is too small to be known.
_MOST_RETURNS = 1.6
# The history of a large fleet keeps only every few digests, so that the cache counts as no more
# blocks than this. These bound that step, the prompts that it keeps, and those that a fit reads.
_MOST_BLOCKS = 1 << 19
_MOST_STEP = 32
_MOST_PROMPTS = 1 << 17
_FITTED_PROMPTS = 4096


def _bin(idle_s: float) -> int:
    return min(max(frexp(idle_s)[1] - _LOWEST_POWER, 0), _BINS - 1) if idle_s > 0 else 0


class _Tally:
    """Blocks by how long they were idle."""

    def __init__(self, source: "_Tally | None" = None, scale: float = 1.0) -> None:
        self.blocks: list[float] = [scale * n for n in source.blocks] if source else [0.0] * _BINS
        # The part of that time which lay in the last bin that they reached.
        self.block_s: list[float] = [scale * s for s in source.block_s] if source else [0.0] * _BINS

    def add(self, blocks: int, idle_s: float) -> None:
        index = _bin(idle_s)
        self.blocks[index] += blocks
        self.block_s[index] += blocks * (idle_s - _EDGES_S[index])


class Reuse:
    def __init__(self) -> None:
        # Here a block stands for `_step` of the fleet's.
        self._step = 1
        self._capacity_blocks = 0
        self._history = Spans()
        self._returned = _Tally()
        self._ended = _Tally()
        self._hazards = [0.0] * _BINS
        self._cascades = [1.0] * _BINS
        self._uses_until_fit = 0
        self._blocks_since_fit = 0

    def resize(self, capacity_blocks: int) -> None:
        while capacity_blocks > _MOST_BLOCKS * self._step and self._step < _MOST_STEP:
            self._step *= 2
            self._history = Spans()
            self._returned, self._ended = _Tally(self._returned, 0.5), _Tally(self._ended, 0.5)
        self._capacity_blocks = capacity_blocks // self._step

    def hazard(self, span: Span, now_s: float) -> float:
        """The chance, for each second, that a span in a worker's cache is asked for now."""
        use = span.use
        return 0.0 if use is None or use.superseded else self._hazards[_bin(now_s - use.used_s)]

    def cascade(self, idle_s: float) -> float:
        """How many evictions one eviction makes, as each prefix that returns evicts another."""
        return self._cascades[_bin(idle_s)]

    def arrive(self, digests: Sequence[int], now_s: float) -> None:
        """A prompt has come, which counts as a return to all that it shares with earlier ones."""
        digests = self._thinned(digests)
        for span, blocks in self._history.take(digests):
            if not span.superseded:
                self._returned.add(blocks, now_s - span.used_s)
                self._ended.add(blocks, now_s - span.used_s)
                span.superseded = blocks > span.end - span.start
        # It is not idle until it is released, so it must not count until then.
        self._history.add(Span(digests, 0, len(digests), now_s, superseded=True))
        room = _HISTORY * self._capacity_blocks
        for span in self._history.trim(room, room, _MOST_PROMPTS):
            if not span.superseded:
                self._ended.add(span.end - span.start, now_s - span.used_s)
        self._blocks_since_fit += len(digests)
        self._uses_until_fit -= 1
        if self._uses_until_fit <= 0:
            self._fit(now_s)

    def release(self, digests: Sequence[int], now_s: float) -> Span:
        """A prompt's reply has ended, so its idle time starts."""
        digests = self._thinned(digests)
        for span, blocks in self._history.take(digests):
            span.superseded |= blocks > span.end - span.start
        span = Span(digests, 0, len(digests), now_s)
        self._history.add(span)
        return span

    def _thinned(self, digests: Sequence[int]) -> Sequence[int]:
        return digests if self._step == 1 else digests[self._step - 1 :: self._step]

    def _fit(self, now_s: float) -> None:
        # Waiting longer for a longer history keeps the cost for each request level.
        self._uses_until_fit = 16 + len(self._history) // 8
        fade = 0.5 ** (self._blocks_since_fit / (_HALF_LIFE * max(self._capacity_blocks, 1)))
        self._blocks_since_fit = 0
        self._returned, self._ended = _Tally(self._returned, fade), _Tally(self._ended, fade)
        seen = _Tally(self._ended)
        spans, each = self._history.sample(_FITTED_PROMPTS)
        for span in spans:
            if not span.superseded:
                seen.add(each * (span.end - span.start), now_s - span.used_s)
        outlasted = returns = 0.0
        for index in reversed(range(_BINS)):
            width_s = _EDGES_S[index + 1] - _EDGES_S[index]
            # A little idleness with no return is assumed, so that one early return is no law.
            assumed = 1 + self._capacity_blocks / 50
            at_risk_s = seen.block_s[index] + (outlasted + assumed) * width_s
            self._hazards[index] = self._returned.blocks[index] / at_risk_s
            outlasted += seen.blocks[index]
            # A prefix stays away for good with the chance exp(-returns).
            returns += self._hazards[index] * width_s
            self._cascades[index] = exp(min(returns, _MOST_RETURNS))
