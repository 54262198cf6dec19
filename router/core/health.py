"""Judges which workers are hung, failing or slow, and when they may come back.

An agent only tells whether its engine's HTTP front answers. The rest shows in how jobs fare:

- *Hung*: it has jobs, but neither they nor its gauges move, and a probe goes unanswered.
- *Failing*: several jobs in a row failed on it and were then served by another worker. A request
  that fails everywhere blames nobody.
- *Slow*: several prefills in a row took many times its own usual pace while most other workers kept
  theirs, and a probe is slow too.

Call `review` about twice a second, send the probes that it asks for, and report each to `probed`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Literal, NamedTuple

from warmroute.router.core.rates import Rates

if TYPE_CHECKING:
    from warmroute.router.core.ticket import Ticket
    from warmroute.router.core.view import WorkerView

Fault = Literal["hung", "failing", "slow"]

# With its prompt it stays under one block, and so leaves the cache as it was.
PROBE_TOKENS = 8
# The least silence before a probe, and the least wait for its answer.
QUIET_S = 3.0
# The same for a worker whose pace is not known, and which may be compiling its first kernels.
_FIRST_QUIET_S = 30.0
# A step can hold all the prefill that a worker has been sent, and shows nothing until it ends.
_PATIENCE = 4
_STRIKES = 3
# An answer is late if it took this many times as long as usual, and this much more.
_SLOWDOWN, _SLACK_S = 6, 0.2
_LATE_IN_A_ROW = 4
_ANSWERS_FOR_A_PACE = 10
# A worker that stays slow for this long has a new pace, which the scheduler then learns.
_NEW_PACE_S = 600.0
# The time out before a probe. It doubles for a worker that is ejected again soon.
FIRST_REST_S, _MAX_REST_S = 1.0, 60.0


class Probe(NamedTuple):
    """Have `worker` write PROBE_TOKENS tokens, and give up after `wait_s`."""

    worker: str
    wait_s: float


@dataclass(slots=True)
class _Record:
    epoch: int | None
    # When it last showed life, or had no reason to; and when it last answered, or came back.
    alive_s: float
    good_s: float
    gauges: tuple[int, float] = (0, 0.0)
    answers: int = 0
    usual_token_s: float = 0.0
    # Both count since its last good answer.
    strikes: int = 0
    late: int = 0
    fault: Fault | None = None
    ejected_s: float = -inf
    rest_s: float = 0.0
    # Infinite while a probe is out.
    probe_at_s: float = 0.0
    # When the last probe was sent, and how long a worker that is not slow would take over it.
    probe_sent_s: float = 0.0
    probe_due_s: float = 0.0


class Health:
    def __init__(self, workers: Mapping[str, "WorkerView"], rates: Rates) -> None:
        self._workers = workers
        self._rates = rates
        # Of the workers that are present. One that is lost or restarted starts afresh.
        self._records: dict[str, _Record] = {}

    @property
    def ejected(self) -> dict[str, Fault]:
        return {name: record.fault for name, record in self._records.items() if record.fault}

    def answered(self, ticket: "Ticket", view: "WorkerView", now_s: float) -> None:
        """A job has its first token."""
        record = self._records.get(view.info.name)
        if record is None:
            return
        record.alive_s = record.good_s = now_s
        record.strikes = 0
        for name in ticket.job.avoid:
            other = self._records.get(name)
            if other and other.good_s <= ticket.arrived_s:
                other.strikes += 1
        if ticket.prefilled_s is None:
            return
        work = self._rates.fixed_work + ticket.work + ticket.work_ahead
        due_s = _SLOWDOWN * work * record.usual_token_s + _SLACK_S
        if record.answers >= _ANSWERS_FOR_A_PACE and ticket.prefilled_s - ticket.sent_s > due_s:
            record.late += 1
        elif not record.fault:
            record.answers += 1
            record.late, record.usual_token_s = 0, view.token_s

    def finished(self, ticket: "Ticket", view: "WorkerView", now_s: float) -> None:
        """A job has run to its end."""
        if not ticket.job.streams:
            self.answered(ticket, view, now_s)
        elif record := self._records.get(view.info.name):
            record.alive_s = now_s

    def review(self, now_s: float) -> list[Probe]:
        self._take_attendance(now_s)
        if all(record.fault for record in self._records.values()):
            for record in self._records.values():
                self._readmit(record, now_s)
        probes = []
        for name, record in self._records.items():
            view = self._workers[name]
            gauges = view.load.running, view.load.kv_usage
            if gauges != record.gauges or not view.running:
                record.gauges, record.alive_s = gauges, now_s
            if record.strikes >= _STRIKES:
                self._eject(record, "failing", now_s)
            if now_s < record.probe_at_s or len(self._records) == 1:
                continue
            is_quiet = now_s - record.alive_s > QUIET_S
            if record.fault or is_quiet or record.late >= _LATE_IN_A_ROW:
                probes += self._probe(view, record, now_s)
        return probes

    def probed(self, name: str, answered: bool, now_s: float) -> None:
        record = self._records.get(name)
        if record is None or record.probe_at_s < inf:
            return
        in_time = answered and now_s <= record.probe_due_s
        record.probe_at_s = now_s + FIRST_REST_S
        if record.fault:
            if in_time or (answered and record.fault != "slow"):
                self._readmit(record, now_s)
            elif answered and now_s - record.ejected_s > _NEW_PACE_S:
                record.answers = 0
                self._readmit(record, now_s)
        elif not answered and record.alive_s <= record.probe_sent_s:
            self._eject(record, "hung", now_s)
        elif not in_time and record.late >= _LATE_IN_A_ROW and self._is_exception(record):
            self._eject(record, "slow", now_s)
        else:
            record.alive_s = now_s
            # Those that stay late keep counting as such, so that a slow fleet blames nobody.
            record.late = 0 if in_time else min(record.late, 1)

    def _take_attendance(self, now_s: float) -> None:
        for name, view in self._workers.items():
            record = self._records.get(name)
            if not view.usable or view.handed_over:
                self._records.pop(name, None)
            elif record is None or record.epoch != view.epoch:
                self._records[name] = _Record(view.epoch, now_s, now_s)

    def _probe(self, view: "WorkerView", record: _Record, now_s: float) -> list[Probe]:
        # A prompt that has outlasted other workers' patience may just be that slow to compute.
        retries = max((len(ticket.job.avoid) for ticket in view.prefilling), default=0)
        step_s = _PATIENCE ** (1 + min(retries, 2)) * view.backlog_work * view.token_s
        patience_s = (QUIET_S if view.pace.evidence else _FIRST_QUIET_S) + step_s
        is_late = record.late >= _LATE_IN_A_ROW
        if not (record.fault or is_late) and now_s - record.alive_s < patience_s:
            return []
        work = PROBE_TOKENS * self._rates.fixed_work
        record.probe_at_s, record.probe_sent_s = inf, now_s
        record.probe_due_s = now_s + _SLACK_S
        record.probe_due_s += _SLOWDOWN / 2 * (work + view.backlog_work) * record.usual_token_s
        return [Probe(view.info.name, patience_s + _PATIENCE * work * view.token_s)]

    def _is_exception(self, record: _Record) -> bool:
        """When most workers are late, the cause is the load or the router."""
        others = [other for other in self._records.values() if other is not record]
        return 2 * sum(not (other.late or other.fault) for other in others) > len(others)

    def _eject(self, record: _Record, fault: Fault, now_s: float) -> None:
        if record.fault or sum(not other.fault for other in self._records.values()) < 2:
            return
        is_relapse = now_s - record.ejected_s < record.rest_s + _MAX_REST_S
        record.rest_s = min(2 * record.rest_s, _MAX_REST_S) if is_relapse else FIRST_REST_S
        record.fault, record.ejected_s, record.probe_at_s = fault, now_s, now_s + record.rest_s

    def _readmit(self, record: _Record, now_s: float) -> None:
        record.fault, record.strikes, record.late = None, 0, 0
        record.alive_s = record.good_s = now_s
