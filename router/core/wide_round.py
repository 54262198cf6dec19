"""A round in a fleet so large that a job cannot weigh every worker, nor a round every job.

A job weighs those that hold its prefix, its home, and the best few on the board. One that chooses
to wait is not asked again until its worker could take it, or until much of the wait is over: its
claim just counts again. A round stops after a few jobs have weighed, and the next goes on at once.
"""

from collections.abc import Iterable, Sequence
from itertools import islice
from math import inf

from warmroute.router.core.board import Board
from warmroute.router.core.cost import Costs, Weights
from warmroute.router.core.planner import Offer, Round
from warmroute.router.core.rates import Rates
from warmroute.router.core.slot import Slot
from warmroute.router.core.ticket import Claim, Ticket
from warmroute.router.core.view import WorkerView

_JOBS = 2
# Of the open workers: how many a job weighs from the whole fleet, and from each set of holders.
_OPEN = 4
_OPEN_HOLDERS = 2
# How far to look for a busy worker that no job has claimed.
_SOONEST = 8
# More workers have more different room to offer, so more jobs are tried.
_WORKERS_A_TRY = 8
# So that rounds reach the end of the jobs that they look at before the first must weigh again.
_LEAST_STANDING_S = 0.02


class WideRound(Round):
    def __init__(
        self, board: Board, costs: Costs, weights: Weights, rates: Rates, now_s: float
    ) -> None:
        super().__init__((), costs, weights, rates, now_s)
        board.refresh(now_s)
        self._board, self._jobs_left = board, _JOBS
        self.wake_at_s = board.turning.least
        self._most_without_room = max(self._most_without_room, len(board) // _WORKERS_A_TRY)
        self._judge_calm(len(board), len(board.ready.keys), board.pinned_share)
        self._closed: set[WorkerView] = set()
        # The claims on workers that this round has not had to survey.
        self._standing: dict[WorkerView, list[Claim]] = {}
        # By set of workers and whether guards yield: the best open ones, and the most work that
        # any could take.
        self._picks: dict[tuple[int, bool], tuple[list[WorkerView], float]] = {}
        self._picked: set[WorkerView] = set()

    @property
    def over(self) -> bool:
        board = self._board
        return self._no_room >= 2 * self._most_without_room or not (
            board.ready.keys or board.ajar.keys
        )

    def survey(self, view: WorkerView) -> Slot:
        self._board.refresh(self._now_s)
        self._picks.clear()
        self._closed.discard(view)
        return super().survey(view)

    def close(self, view: WorkerView) -> None:
        self._open.pop(view, None)
        self._closed.add(view)
        if view in self._picked:
            self._picks.clear()

    def candidates(self, ticket: Ticket) -> Sequence[WorkerView] | None:
        claim, board = ticket.claim, self._board
        if claim and self._now_s < claim.until_s:
            view = claim.view
            if (
                view.changes == claim.changes
                or view in self._closed
                or not (view in board.ready.keys or ticket.work <= -board.ajar.keys.get(view, inf))
            ):
                self._stand(claim)
                return ()
        overdue = self._no_room > 0 and self._is_overdue(ticket)
        if self._no_room >= self._most_without_room and not overdue:
            return ()
        picks, most_work = self._picks.get((ticket.settled_bits, overdue)) or self._pick(
            ticket.settled_bits, overdue
        )
        if ticket.work > most_work:
            return ()
        if not self._jobs_left:
            self.wake_at_s = self._now_s
            return None
        views = dict.fromkeys((*ticket.holders, *picks))
        for bits in ticket.holding:
            if bits & bits - 1:
                open_holders = board.open(bits & ticket.settled_bits, _OPEN_HOLDERS, self._closed)
                views |= dict.fromkeys(open_holders)
        if ticket.home in ticket.held:
            views[ticket.home] = None
        self._look_at(views)
        takers = self._takers(ticket, [view for view in views if view in self._open])
        if not takers:
            return ()
        self._jobs_left -= 1
        busy = islice(board.busy.among(ticket.settled_bits, self._now_s), _SOONEST)
        soonest = list(islice((view for view in busy if view not in self.wanted), 1))
        self._look_at(soonest)
        weighed = list(dict.fromkeys((*takers, *ticket.holders, *soonest)))
        # Most workers have the same opening, such as a system prompt, or none.
        guess = min(filter(None, ticket.held.values()), default=0)
        for view in weighed:
            ticket.held.setdefault(view, guess)
        return weighed

    def _look_at(self, views: Iterable[WorkerView]) -> None:
        for view in views:
            if view not in self._slots:
                slot = super().survey(view)
                for claim in self._standing.get(view, ()):
                    self._count(claim, slot)

    def _pick(self, bits: int, overdue: bool) -> tuple[list[WorkerView], float]:
        board, closed = self._board, self._closed
        if self._no_room and not overdue:
            closed = closed | {view for view, slot in self._slots.items() if slot.guarded}
        views = board.open(bits, _OPEN, closed)
        most_work = -board.ajar.keys.get(views[0], -inf) if views else -inf
        self._picked.update(views)
        picks = self._picks[bits, overdue] = views, most_work
        return picks

    def _claim(self, ticket: Ticket, offer: Offer, ready: bool) -> None:
        view = offer.view
        standing_s = max(self._own_s(ticket) / 4, offer.wait_s / 2, _LEAST_STANDING_S)
        ticket.claim = Claim(
            view=view,
            until_s=self._now_s + standing_s,
            work_s=offer.work * view.token_s,
            blocks=view.blocks_for(ticket.job),
            ready=ready,
            guards=ready and offer.fits,
            changes=view.changes,
        )
        self._stand(ticket.claim)

    def _stand(self, claim: Claim) -> None:
        view = claim.view
        self.wanted.add(view)
        if claim.ready:
            self._no_room += 1
            # Any other worker may have room by then.
            self.wake_at_s = min(self.wake_at_s, claim.until_s)
        if claim.guards:
            self._look_at((view,))
            self._picks.clear()
        elif view not in self._closed:
            self.close(view)
        if slot := self._slots.get(view):
            self._count(claim, slot)
        else:
            self._standing.setdefault(view, []).append(claim)

    def _count(self, claim: Claim, slot: Slot) -> None:
        slot.wait_s += claim.work_s
        slot.claimed_blocks += claim.blocks
        if claim.guards:
            slot.guarded = True
        else:
            slot.long = None
            self._open.pop(claim.view, None)
