"""Lines a request up with an earlier one, to see what it would share with each cause put right."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from warmroute.router.explain.causes import VAGUE, Cause
from warmroute.router.explain.changes import Change, changes
from warmroute.router.explain.pieces import ASSISTANT, SYSTEM, TEXT, TOOL, kinds_of, text_start
from warmroute.router.explain.spans import same_start
from warmroute.router.explain.spool import Request

_TOOL_NAME = re.compile(rb'"name":"([^"]*)"')
# A shorter piece may be equal by chance.
_TELLING_BYTES = 32
_NO_PLACES: list[int] = []


@dataclass(slots=True)
class Break:
    cause: Cause
    # The size that is shared before it, once the breaks before it are put right.
    shared: float
    # The piece and the byte in each request.
    place: tuple[int, int]
    was_place: tuple[int, int]
    # For history, the sizes that a fix would send again, and would no longer send.
    restored: float = 0
    dropped: float = 0


class Alignment:
    def __init__(self, request: Request, kin: Request, size: Callable[[bytes], int]) -> None:
        self.breaks: list[Break] = []
        self.shared = 0.0
        # For each of the kin's pieces that has its like: what is shared up to its end, and how
        # many breaks come before that.
        self.reach: dict[int, tuple[float, int]] = {}
        self._now, self._was, self._size = request.pieces, kin.pieces, size
        self._kinds, self._was_kinds = kinds_of(self._now), kinds_of(self._was)
        # Just past the last messages that are alike.
        self._last_alike: tuple[int, int] | None = None

        if request.model != kin.model:
            self._break(Cause.MODEL_SWITCH, 0, 0)
        tools, self.head = _sections(self._kinds)
        was_tools, was_head = _sections(self._was_kinds)
        self._tools(tools, was_tools)
        self._walk(range(tools, self.head), range(was_tools, was_head), self._instructions)
        # What is shared of the tools and the system prompt.
        self.head_shared = self.shared
        self._walk(range(self.head, len(self._now)), range(was_head, len(self._was)), self._history)

    @cached_property
    def continues(self) -> bool:
        """Whether the request is a later turn of the kin's conversation."""
        if self._last_alike is None:
            return False
        at, was_at = self._last_alike
        return ASSISTANT in self._kinds[at:] and ASSISTANT not in self._was_kinds[was_at:]

    def end_at(self, stops: Callable[[Break], bool]) -> None:
        """Nothing is shared past the first break that `stops`."""
        for count, each in enumerate(self.breaks):
            if stops(each):
                self.shared = each.shared
                del self.breaks[count:]
                return

    def _break(self, cause: Cause, at: int, was_at: int) -> Break:
        at, was_at = min(at, len(self._now) - 1), min(was_at, len(self._was) - 1)
        same = same_start(self._now[at], self._was[was_at])
        self.breaks.append(made := Break(cause, self.shared, (at, same), (was_at, same)))
        return made

    def _alike(self, at: int, was_at: int, found: list[Change] | None = None) -> None:
        piece = self._now[at]
        if found:
            byte_size, done = self._size(piece) / len(piece), 0
            for change in found:
                self.shared += max(0, change.start - done) * byte_size
                places = (at, change.at), (was_at, change.was_at)
                self.breaks.append(Break(change.cause, self.shared, *places))
                done = max(done, change.end)
            self.shared += (len(piece) - done) * byte_size
        else:
            self.shared += self._size(piece)
        self.reach[was_at] = self.shared, len(self.breaks)
        if at >= self.head:
            self._last_alike = at + 1, was_at + 1

    def _tools(self, count: int, was_count: int) -> None:
        if self._now[:count] == self._was[:was_count]:
            for at in range(count):
                self._alike(at, at)
            return
        names = list(map(_tool_name, self._now[:count]))
        was_names = list(map(_tool_name, self._was[:was_count]))
        places = {name: at for at, name in enumerate(was_names)}
        cause = Cause.TOOL_ORDER if set(names) == places.keys() else Cause.TOOLS_CHANGED
        in_step = True
        for at, name in enumerate(names):
            if in_step and was_names[at : at + 1] != [name]:
                in_step = False
                self._break(cause, at, at)
            if (was_at := places.get(name)) is not None:
                now, was = self._now[at], self._was[was_at]
                found = [] if now == was else _tool_changes(now, was)
                self._alike(at, was_at, found)
        if in_step and was_count > count:
            self._break(cause, count, count)
        if was_count:
            self.reach[was_count - 1] = self.shared, len(self.breaks)

    def _walk(self, ours: range, theirs: range, gap: Callable[[range, range], None]) -> None:
        at, was_at, now, was = ours.start, theirs.start, self._now, self._was
        while at < ours.stop or was_at < theirs.stop:
            if at < ours.stop and was_at < theirs.stop and now[at] == was[was_at]:
                self._alike(at, was_at)
                at, was_at = at + 1, was_at + 1
                continue
            end, was_end = self._next_alike(range(at, ours.stop), range(was_at, theirs.stop))
            gap(range(at, end), range(was_at, was_end))
            at, was_at = end, was_end

    @cached_property
    def _was_places(self) -> dict[bytes, list[int]]:
        places: dict[bytes, list[int]] = {}
        for at, piece in enumerate(self._was):
            if len(piece) >= _TELLING_BYTES:
                places.setdefault(piece, []).append(at)
        return places

    def _next_alike(self, ours: range, theirs: range) -> tuple[int, int]:
        for at in ours if theirs else ():
            places = self._was_places.get(self._now[at], _NO_PLACES)
            index = bisect_left(places, theirs.start)
            if index < len(places) and (was_at := places[index]) < theirs.stop:
                while at > ours.start and was_at > theirs.start:
                    if self._now[at - 1] != self._was[was_at - 1]:
                        break
                    at, was_at = at - 1, was_at - 1
                return at, was_at
        return ours.stop, theirs.stop

    def _instructions(self, ours: range, theirs: range) -> None:
        for at, was_at in zip(ours, theirs, strict=False):
            self._alike(at, was_at, _changes(self._now[at], self._was[was_at]))
        if len(ours) != len(theirs):
            paired = min(len(ours), len(theirs))
            self._break(Cause.RETRIEVAL, ours.start + paired, theirs.start + paired)

    def _history(self, ours: range, theirs: range) -> None:
        is_last = ours.stop == len(self._now) and theirs.stop == len(self._was)
        if not is_last and len(ours) != len(theirs):
            self._rewritten(ours, theirs)
            return
        for at, was_at in zip(ours, theirs, strict=False):
            now, was, kind = self._now[at], self._was[was_at], self._kinds[at]
            if is_last and kind != self._was_kinds[was_at]:
                return
            found = _changes(now, was)
            if is_last and sum(change.end - change.start for change in found) > 0.8 * len(now):
                return
            is_opening = self._kinds.find(ASSISTANT, 0, at) < 0
            if kind in (SYSTEM, TEXT) or VAGUE.isdisjoint(change.cause for change in found):
                self._alike(at, was_at, found)
            elif is_opening and (is_last or any(map(_is_headed, found))):
                self._alike(at, was_at, list(map(_in_message, found)))
            else:
                self._edited(at, was_at, found)

    def _edited(self, at: int, was_at: int, found: list[Change]) -> None:
        first, start = len(self.breaks), self.shared
        self._alike(at, was_at, [change._replace(cause=Cause.REWRITTEN) for change in found])
        kept, made = self.shared - start, self.breaks[first]
        made.restored = self._size(self._was[was_at]) - kept
        made.dropped = self._size(self._now[at]) - kept

    def _rewritten(self, ours: range, theirs: range) -> None:
        kinds = self._kinds[ours.start : ours.stop] + self._was_kinds[theirs.start : theirs.stop]
        if not kinds.strip(b"S"):
            self._break(Cause.RETRIEVAL, ours.start, theirs.start)
            return
        made = self._break(Cause.REWRITTEN, ours.start, theirs.start)
        made.restored = sum(self._size(self._was[at]) for at in theirs)
        made.dropped = sum(self._size(self._now[at]) for at in ours)


def _sections(kinds: bytes) -> tuple[int, int]:
    """Where the tools end, and where the system prompt does."""
    return len(kinds) - len(kinds.lstrip(bytes([TOOL]))), len(kinds) - len(kinds.lstrip(b"TS"))


def _tool_name(tool: bytes) -> bytes:
    return found[1] if (found := _TOOL_NAME.search(tool)) else tool


def _tool_changes(now: bytes, was: bytes) -> list[Change]:
    if len(now) == len(was) and sorted(now.split(b'"')[1::2]) == sorted(was.split(b'"')[1::2]):
        at = same_start(now, was)
        return [Change(Cause.KEY_ORDER, at, at, at, at)]
    return [
        change._replace(cause=Cause.TOOLS_CHANGED) if change.cause in VAGUE else change
        for change in _changes(now, was)
    ]


def _changes(now: bytes, was: bytes) -> list[Change]:
    """Of two pieces' texts, with places counted from the pieces' starts."""
    skip, was_skip = text_start(now), text_start(was)
    return [
        Change(cause, at + skip, was_at + was_skip, start + skip, end + skip)
        for cause, at, was_at, start, end in changes(now[skip:], was[was_skip:])
    ]


def _is_headed(change: Change) -> bool:
    return change.cause is Cause.RETRIEVAL and change.start < change.at


def _in_message(change: Change) -> Change:
    """In a user's message, a long passage is retrieval only under a heading that says so."""
    is_plain = change.cause is Cause.RETRIEVAL and not _is_headed(change)
    return change._replace(cause=Cause.CHANGING_TEXT) if is_plain else change
