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
from warmroute.router.explain.kin import Found, Kin
from warmroute.router.explain.ledger import MOST_CAUSES, Ledger, Rung
from warmroute.router.explain.pieces import BYTES_PER_TOKEN, assistant_turns, kinds_of
from warmroute.router.explain.spool import Request, Spool
from warmroute.router.money.bill import Bill
from warmroute.router.money.providers import DEFAULT_LIFETIMES_S

# This many misses are all examined. Of the next as many, one in two is; then one in three.
# A long request counts as several.
EXAMINED_IN_FULL, _MISS_BYTES = 4000, 50_000
_MOST_KIN = 3
_LEAST_LOSS_TOKENS = 48
# A prefix this far under the minimum would cost more once lengthened, even if always read.
_WORTH_PADDING = 1 / 8
# Users say like things. A first message is a template only if this much of it is fixed.
_TEMPLATE_TOKENS, _TEMPLATE_SHARE = 256, 0.5
# A block that changes this early is the changing part, and not fixed text with a change in it.
_OPENING_BYTES = 512
# These take few values, so while one stays unfixed a request may still match an older one.
_RECURRING = (Cause.MODEL_SWITCH, Cause.TOOL_ORDER, Cause.KEY_ORDER, Cause.TOOLS_CHANGED)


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
        # By request, when it or any of its kin last came. They share the list.
        self._head_used_s: Recent[list[float]] = Recent(100_000)
        self._random = Random(0)
        # Two requests are given to be compared, so any difference is of interest.
        self._is_pair = len(spool) == 2
        self._least_tokens = 16 if self._is_pair else _LEAST_LOSS_TOKENS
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
            places = (at.place, at.was_place) if at and cause is not Cause.MODEL_SWITCH else None
            shown = partial(example, self._spool, request, self._spool[kin], places)
            self._examples[cause] = tokens, shown

    def _look_for_causes(self, turn: _Turn, rung: Rung) -> None:
        match, kinds = turn.match, kinds_of(turn.request.pieces)
        kin = self._kin.meet(turn.request, kinds, match, turn.number)
        is_next_turn = match.extends and assistant_turns(kinds[match.depth :]) <= 1
        if not is_next_turn and turn.size * turn.scale - rung.shared >= self._least_tokens:
            self.misses += 1 + turn.size // _MISS_BYTES
            weight = 1 + self.misses // EXAMINED_IN_FULL
            is_drawn = self._random.random() * weight < 1
            if is_drawn and self._examine(turn, rung, kin, weight):
                return
        if match.extends and match.nearest is not None and self._grown.new:
            self._note_history(turn, match.nearest, (), [], 1)

    def _examine(self, turn: _Turn, rung: Rung, found: Found, weight: int) -> bool:
        """Whether a cause was found."""
        candidates = *found.candidates, self._previous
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
        number, kin, alignment = best
        causes = self._climb(turn, rung, number, kin, alignment, weight)
        if alignment.continues:
            self.in_conversation.update(causes)
        other = found.same_model if causes[0] is Cause.MODEL_SWITCH else found.same_tools
        if causes[0] in _RECURRING and other is not None:
            has_history = self._detour(turn, rung, causes[0], other, weight)
            causes = causes[has_history:]
        if alignment.continues:
            self._note_history(turn, number, causes, alignment.breaks, weight)
        return True

    def _detour(self, turn: _Turn, logged: Rung, around: Cause, number: int, weight: int) -> bool:
        """Returns whether the other request is of the same conversation."""
        other = self._spool[number]
        alignment = Alignment(turn.request, other, self._size)
        self._prune(alignment, turn)
        if alignment.breaks:
            firsts, rungs = self._ladder(turn, logged, number, other, alignment)
            self.ledger.add_detour(around, tuple(firsts), rungs, weight)
        return alignment.continues

    def _prune(self, alignment: Alignment, turn: _Turn) -> None:
        """Ends the alignment at the first break that no fix would be right for, or worth it."""
        template = max(_TEMPLATE_TOKENS, _TEMPLATE_SHARE * turn.size * turn.scale)

        def behind(each: Break) -> float:
            return (alignment.shared - each.shared) * turn.scale

        if not (alignment.continues or self._is_pair):
            alignment.end_at(lambda each: each.cause in (Cause.MODEL_SWITCH, Cause.REWRITTEN))
        if not alignment.continues:
            alignment.end_at(
                lambda each: (
                    each.cause in VAGUE
                    and each.place[0] >= alignment.head
                    and behind(each) < template
                )
            )
        alignment.end_at(lambda each: behind(each) < self._least_tokens)

    def _ladder(
        self, turn: _Turn, logged: Rung, number: int, kin: Request, found: Alignment
    ) -> tuple[dict[Cause, Break], list[Rung]]:
        """Each cause's first break, and the rungs."""
        firsts: dict[Cause, int] = {}
        for count, each in enumerate(found.breaks):
            firsts.setdefault(each.cause, count)
        counts = [*firsts.values(), len(found.breaks)][: MOST_CAUSES + 1]
        unexpired = self._unexpired(turn, number, found)
        reaches = [found.reach[at] for at in kin.markers if at in found.reach]
        is_late = any(
            at not in found.reach or found.reach[at][1] > counts[-1] for at in kin.markers
        )
        rungs = [logged]
        for count in counts[1:]:
            size = found.breaks[count].shared if count < len(found.breaks) else found.shared
            shared = max(size * turn.scale, logged.shared)
            read = live = max(min(size, unexpired) * turn.scale, logged.read + logged.barred)
            if turn.request.needs_markers:
                marked = [size for size, breaks in reaches if breaks <= count and size <= unexpired]
                read = max(marked, default=0) * turn.scale
            read = max(read if read >= turn.min_tokens else 0, logged.read)
            rungs.append(self._rung(turn, shared, live, read, is_late))
        return {found.breaks[at].cause: found.breaks[at] for at in counts[:-1]}, rungs

    def _climb(
        self, turn: _Turn, logged: Rung, number: int, kin: Request, found: Alignment, weight: int
    ) -> tuple[Cause, ...]:
        firsts, rungs = self._ladder(turn, logged, number, kin, found)
        causes = tuple(firsts)
        # No marker can be put inside a block.
        is_inside = logged.rule is Cause.MARKER_LATE and found.breaks[0].place[1] > _OPENING_BYTES
        causes_rule = (is_inside or logged.rule is Cause.TOO_SHORT) and rungs[
            -1
        ].rule != logged.rule
        self.ledger.add_ladder(causes, rungs, weight, causes_rule)
        for (cause, first), rung in zip(firsts.items(), rungs, strict=False):
            self._show(cause, rungs[-1].shared - rung.shared, turn.request, number, first)
        if rule := rungs[-1].rule:
            self._show(rule, 0, turn.request, number)
        return causes

    def _unexpired(self, turn: _Turn, kin: int, found: Alignment) -> float:
        """The most that could still be cached. Once it is fixed, the head of a prompt is kept warm
        by all the conversations that have it."""
        kin_s = self._spool.times_s[kin]
        head_used_s = self._head_used_s.get(kin) or [kin_s]
        is_warm = turn.now_s - head_used_s[0] <= turn.lifetime_s
        head_used_s[0] = turn.now_s
        self._head_used_s.trim()
        self._head_used_s.new |= {kin: head_used_s, turn.number: head_used_s}
        return inf if turn.now_s - kin_s <= turn.lifetime_s else found.head_shared * is_warm

    def _note_history(
        self, turn: _Turn, kin: int, causes: tuple[Cause, ...], breaks: list[Break], weight: int
    ) -> None:
        restored = (self._grown.get(kin) or 0.0) + sum(b.restored for b in breaks) * turn.scale
        if restored:
            grown = restored - sum(b.dropped for b in breaks) * turn.scale
            self._grown.trim()
            self._grown.new[turn.number] = grown
            self.ledger.add_history(causes, weight * restored, weight * grown)
