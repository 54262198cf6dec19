"""Replays a log in order of time: as it was, and with each cause of a miss put right."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from math import inf
from random import Random

from warmroute.router.explain.alignment import Alignment, Break
from warmroute.router.explain.cache import Match, PrefixCache, Recent, use_markers
from warmroute.router.explain.causes import VAGUE, Cause
from warmroute.router.explain.examples import Example, example
from warmroute.router.explain.kin import Kin
from warmroute.router.explain.ledger import MOST_CAUSES, Ledger, Rung
from warmroute.router.explain.pieces import BYTES_PER_TOKEN, assistant_turns, kinds_of
from warmroute.router.explain.spool import Request, Spool
from warmroute.router.money.bill import Bill
from warmroute.router.money.providers import DEFAULT_LIFETIMES_S

# This many misses are all examined. Of the next as many, one in two is; then one in three.
EXAMINED_IN_FULL = 4000
_MOST_KIN = 3
_LEAST_LOSS_TOKENS = 48
# A prefix this far under the minimum would cost more once lengthened, even if always read.
_WORTH_PADDING = 1 / 8
# Users say like things. A first message is a template only if this much of it is fixed.
_TEMPLATE_TOKENS, _TEMPLATE_SHARE = 256, 0.5
# A block that changes this early is the changing part, and not fixed text with a change in it.
_OPENING_BYTES = 512


@dataclass(slots=True)
class _Turn:
    """A request that is being replayed."""

    request: Request
    number: int
    now_s: float
    size: int
    # Tokens for each unit of size.
    scale: float
    match: Match
    min_tokens: int
    lifetime_s: float


class Replay:
    def __init__(self, spool: Spool, bill: Bill, size: Callable[[bytes], int]) -> None:
        self.ledger = Ledger()
        self.cache = PrefixCache()
        self.providers: Counter[str] = Counter()
        self.expired_tokens = 0.0
        # From the log's own usage: requests counted by it, and its prompt and cached tokens.
        self.counted_requests = self.logged_tokens = self.logged_cached_tokens = 0
        self.misses = 0
        # The causes that were seen between two turns of one conversation.
        self.in_conversation: set[Cause] = set()
        self._examples: dict[Cause, tuple[float, Callable[[], Example]]] = {}
        self._spool, self._bill, self._size = spool, bill, size
        self._kin = Kin()
        # By request, how much longer it would be if history were only appended to.
        self._grown: Recent[float] = Recent(100_000)
        self._random = Random(0)
        # Two requests are given to be compared, so any difference is of interest.
        self._is_pair = len(spool) == 2
        self._least_tokens = 4 if self._is_pair else _LEAST_LOSS_TOKENS
        self._previous: int | None = None

    def example(self, cause: Cause) -> Example:
        return self._examples[cause][1]()

    def step(self, number: int) -> None:
        request, now_s = self._spool[number], self._spool.times_s[number]
        ends = [0, *accumulate(map(self._size, request.pieces))]
        match = self.cache.visit(request, ends, number, now_s)
        lifetime_s = request.lifetime_s or DEFAULT_LIFETIMES_S[request.provider]
        markers = request.markers and {at: s or lifetime_s for at, s in request.markers.items()}
        if markers and lifetime_s < inf:
            lifetime_s = max(markers.values())
        least = self._bill.min_tokens(request.model, request.provider)
        scale = self._scale(request, ends[-1])
        turn = _Turn(request, number, now_s, ends[-1], scale, match, least, lifetime_s)

        tokens, shared, live = ends[-1] * scale, match.ends[-1] * scale, match.within(lifetime_s)
        if request.needs_markers:
            read, by_lifetime = use_markers(match, markers, ends, least / scale, now_s)
            written = {each_s: size * scale for each_s, size in by_lifetime.items()}
        else:
            read = live if live * scale >= least else 0
            written = {lifetime_s: tokens - read * scale} if tokens >= least else {}
        is_marked_later = bool(markers) and max(markers) >= match.depth
        rung = self._rung(turn, shared, live * scale, read * scale, is_marked_later)
        self.ledger.add(tokens, rung)
        self.expired_tokens += shared - live * scale
        self.providers[request.provider] += 1
        self._bill.add(
            (request.model, request.provider),
            (tokens, rung.read, request.usage[2] or 0),
            written,
            [end * scale for end in match.ends],
            match.ages_s,
        )
        if rung.rule and match.nearest is not None:
            self._show(rung.rule, rung.barred, request, match.nearest)
        self._look_for_causes(turn, rung)
        self._previous = number

    def _scale(self, request: Request, size: int) -> float:
        logged, cached, _ = request.usage
        if logged and cached is not None:
            self.logged_tokens += logged
            self.logged_cached_tokens += cached
        # A count that is far from the text's is of something more, such as stored history.
        if logged and 0.5 <= logged * BYTES_PER_TOKEN / size <= 2:
            self.counted_requests += 1
            return logged / size
        return 1 / BYTES_PER_TOKEN

    def _rung(self, turn: _Turn, shared: float, live: float, read: float, is_late: bool) -> Rung:
        """`live` is what is shared and has not expired."""
        if live - read < self._least_tokens:
            return Rung(shared, read)
        if live >= turn.min_tokens:
            rule = Cause.MARKER_LATE if is_late else Cause.MARKER_MISSING
            return Rung(shared, read, rule, live - read)
        if live < turn.min_tokens * _WORTH_PADDING:
            return Rung(shared, read)
        return Rung(shared, read, Cause.TOO_SHORT, live, turn.min_tokens - live)

    def _show(
        self, cause: Cause, tokens: float, request: Request, kin: int, at: Break | None = None
    ) -> None:
        """Keeps the case that lost the most."""
        if cause not in self._examples or tokens > self._examples[cause][0]:
            places = at and (at.place, at.was_place) if cause is not Cause.MODEL_SWITCH else None
            shown = partial(example, self._spool, request, self._spool[kin], places)
            self._examples[cause] = tokens, shown

    def _look_for_causes(self, turn: _Turn, rung: Rung) -> None:
        match, kinds = turn.match, kinds_of(turn.request.pieces)
        candidates = self._kin.meet(turn.request, kinds, match, turn.number)
        is_next_turn = match.extends and assistant_turns(kinds[match.depth :]) <= 1
        if not is_next_turn and turn.size * turn.scale - rung.shared >= self._least_tokens:
            self.misses += 1
            weight = 1 + self.misses // EXAMINED_IN_FULL
            is_drawn = self._random.random() * weight < 1
            if is_drawn and self._examine(turn, rung, [*candidates, self._previous], weight):
                return
        if match.extends and match.nearest is not None and self._grown.new:
            self._note_history(turn, match.nearest, (), [], 1)

    def _examine(self, turn: _Turn, rung: Rung, candidates: list[int | None], weight: int) -> bool:
        """Whether a cause was found."""
        best: tuple[int, Request, Alignment] | None = None
        most = rung.shared / turn.scale + self._least_tokens / turn.scale
        for number in [n for n in dict.fromkeys(candidates) if n is not None][:_MOST_KIN]:
            kin = self._spool[number]
            if kin.salt != turn.request.salt:
                continue
            alignment = Alignment(turn.request, kin, self._size)
            self._prune(alignment, turn)
            if alignment.shared > most:
                # A later candidate must be clearly better, since it is the less likely.
                best, most = (number, kin, alignment), alignment.shared * 1.02
                if alignment.continues and alignment.shared > 0.9 * sum(
                    map(self._size, kin.pieces)
                ):
                    break
        if best is None or not best[2].breaks:
            return False
        self._climb(turn, rung, *best, weight)
        return True

    def _prune(self, alignment: Alignment, turn: _Turn) -> None:
        """Ends the alignment at the first break that no fix would be right for, or worth it."""
        is_related = alignment.continues or self._is_pair
        for count, each in enumerate(alignment.breaks):
            behind = (alignment.shared - each.shared) * turn.scale
            is_real = behind >= self._least_tokens
            if each.cause in (Cause.MODEL_SWITCH, Cause.REWRITTEN):
                is_real &= is_related
            elif each.cause in VAGUE and each.place[0] >= alignment.head and not is_related:
                is_real = behind >= max(_TEMPLATE_TOKENS, _TEMPLATE_SHARE * turn.size * turn.scale)
            if not is_real:
                alignment.shared = each.shared
                del alignment.breaks[count:]
                # What lay behind the breaks before it is now less.
                self._prune(alignment, turn)
                return

    def _climb(
        self, turn: _Turn, logged: Rung, number: int, kin: Request, found: Alignment, weight: int
    ) -> None:
        firsts: dict[Cause, int] = {}
        for count, each in enumerate(found.breaks):
            firsts.setdefault(each.cause, count)
        counts = [*firsts.values(), len(found.breaks)][: MOST_CAUSES + 1]
        causes = tuple(firsts)[:MOST_CAUSES]
        is_live = turn.now_s - self._spool.times_s[number] <= turn.lifetime_s
        reaches = [found.reach[at] for at in kin.markers if at in found.reach]
        is_late = any(
            at not in found.reach or found.reach[at][1] > counts[-1] for at in kin.markers
        )
        rungs = [logged]
        for count in counts[1:]:
            size = found.breaks[count].shared if count < len(found.breaks) else found.shared
            shared = max(size * turn.scale, logged.shared)
            read = live = shared if is_live else logged.read + logged.barred
            if turn.request.needs_markers:
                marked = [size for size, breaks in reaches if breaks <= count and is_live]
                read = max(marked, default=0) * turn.scale
            read = max(read if read >= turn.min_tokens else 0, logged.read)
            rungs.append(self._rung(turn, shared, live, read, is_late))
        # No marker can be put inside a block.
        is_inside = logged.rule is Cause.MARKER_LATE and found.breaks[0].place[1] > _OPENING_BYTES
        causes_rule = (is_inside or logged.rule is Cause.TOO_SHORT) and rungs[
            -1
        ].rule != logged.rule
        self.ledger.add_ladder(causes, rungs, weight, causes_rule)
        for cause, count, rung in zip(causes, counts, rungs, strict=False):
            self._show(
                cause, rungs[-1].shared - rung.shared, turn.request, number, found.breaks[count]
            )
        if rule := rungs[-1].rule:
            self._show(rule, 0, turn.request, number)
        if found.continues:
            self.in_conversation.update(causes)
            self._note_history(turn, number, causes, found.breaks, weight)

    def _note_history(
        self, turn: _Turn, kin: int, causes: tuple[Cause, ...], breaks: list[Break], weight: int
    ) -> None:
        restored = (self._grown.get(kin) or 0.0) + sum(b.restored for b in breaks) * turn.scale
        if restored:
            grown = restored - sum(b.dropped for b in breaks) * turn.scale
            self._grown.trim()
            self._grown.new[turn.number] = grown
            self.ledger.add_history(causes, weight * restored, weight * grown)
