"""Judges which workers are hung, failing or slow, and when they may come back.

An agent only tells whether its engine's HTTP front answers. The rest shows in how jobs fare:

- *Hung*: it has jobs, but neither they nor its gauges move, and a probe goes unanswered.
- *Failing*: several jobs in a row failed on it and were then served by another worker. A request
  that fails everywhere blames nobody.
- *Slow*: a first token or the end of any reply is long overdue, and two probes in a row take many
  times its own usual pace, while most other workers keep theirs.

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
# Slow is this many times as long as usual, and this much more. To come back, it must do better.
_SLOWDOWN, _RECOVERY, _SLACK_S = 5, 3, 0.2
_SLOW_PROBES = 2
# In an engine that is this full, a probe may wait for room.
_FULL = 0.9
# The usual pace follows the scheduler's estimate this slowly, which a fault soon carries away.
_PACE_STEP = 0.02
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
    # When a reply last ended, or none was due.
    ended_s: float
    gauges: tuple[int, float] = (0, 0.0)
    answers: int = 0
    usual_token_s: float = 0.0
    # Since its last answer.
    strikes: int = 0
    # Both since its last timely probe.
    is_late: bool = False
    slow_probes: int = 0
    fault: Fault | None = None
    ejected_s: float = -inf
    rest_s: float = 0.0
    # Infinite while a probe is out.
    probe_at_s: float = 0.0
    # When the last probe was sent, and the prefill that has been done since.
    probe_sent_s: float = 0.0
    work_since: float = 0.0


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
        record.work_since += ticket.work
        if ticket.prefilled_s is None:
            return
        work = self._rates.fixed_work + ticket.work + ticket.work_ahead
        due_s = _SLOWDOWN * work * record.usual_token_s + _SLACK_S
        if record.answers < _ANSWERS_FOR_A_PACE:
            record.answers, record.usual_token_s = record.answers + 1, view.token_s
        elif ticket.prefilled_s - ticket.sent_s > due_s:
            record.is_late = True
        elif not record.is_late:
            record.usual_token_s += (view.token_s - record.usual_token_s) * _PACE_STEP

    def finished(self, ticket: "Ticket", view: "WorkerView", now_s: float) -> None:
        """A job has run to its end."""
        if not ticket.job.streams:
            self.answered(ticket, view, now_s)
        if record := self._records.get(view.info.name):
            record.alive_s = record.ended_s = now_s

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
            if not view.running:
                record.ended_s = now_s
            elif now_s - record.ended_s > max(QUIET_S, _SLOWDOWN * self._rates.decode_s.value):
                record.is_late |= record.answers >= _ANSWERS_FOR_A_PACE
            if record.strikes >= _STRIKES:
                self._eject(record, "failing", now_s)
            if now_s < record.probe_at_s or len(self._records) == 1:
                continue
            is_quiet = now_s - record.alive_s > QUIET_S
            if record.fault or is_quiet or record.is_late:
                probes += self._probe(view, record, now_s)
        return probes

    def probed(self, name: str, answered: bool, now_s: float) -> None:
        record = self._records.get(name)
        if record is None or record.probe_at_s < inf:
            return
        view = self._workers[name]
        work = PROBE_TOKENS * self._rates.fixed_work + record.work_since + view.backlog_work
        usual_s, took_s = work * record.usual_token_s, now_s - record.probe_sent_s - _SLACK_S
        record.probe_at_s = now_s + FIRST_REST_S
        if record.fault:
            if answered and (record.fault != "slow" or took_s <= _RECOVERY * usual_s):
                self._readmit(record, now_s)
            elif answered and now_s - record.ejected_s > _NEW_PACE_S:
                record.answers = 0
                self._readmit(record, now_s)
            return
        if not answered and record.alive_s <= record.probe_sent_s:
            self._eject(record, "hung", now_s)
            return
        record.alive_s = now_s
        is_full = view.load.kv_usage > _FULL or view.load.waiting > 1
        if record.is_late and took_s > _SLOWDOWN * usual_s and not is_full:
            record.slow_probes += 1
            if record.slow_probes >= _SLOW_PROBES and self._is_exception(record):
                self._eject(record, "slow", now_s)
            elif record.slow_probes > _SLOW_PROBES:
                record.probe_at_s = now_s + min(record.slow_probes, _MAX_REST_S)
        else:
            record.is_late, record.slow_probes, record.ended_s = False, 0, now_s

    def _take_attendance(self, now_s: float) -> None:
        for name, view in self._workers.items():
            record = self._records.get(name)
            if not view.usable or view.handed_over:
                self._records.pop(name, None)
            elif record is None or record.epoch != view.epoch:
                self._records[name] = _Record(view.epoch, now_s, now_s, now_s)

    def _probe(self, view: "WorkerView", record: _Record, now_s: float) -> list[Probe]:
        # A prompt that has outlasted other workers' patience may just be that slow to compute.
        retries = max((len(ticket.job.avoid) for ticket in view.prefilling), default=0)
        step_s = _PATIENCE ** (1 + min(retries, 2)) * view.backlog_work * view.token_s
        patience_s = (QUIET_S if view.pace.evidence else _FIRST_QUIET_S) + step_s
        if not (record.fault or record.is_late) and now_s - record.alive_s < patience_s:
            return []
        work = PROBE_TOKENS * self._rates.fixed_work
        record.probe_at_s, record.probe_sent_s, record.work_since = inf, now_s, 0.0
        if record.is_late and not record.fault:
            # It must not be taken for hung any sooner because it is late.
            patience_s += max(patience_s - (now_s - record.alive_s), 0) * bool(view.prefilling)
        return [Probe(view.info.name, patience_s + _PATIENCE * work * view.token_s)]

    def _is_exception(self, record: _Record) -> bool:
        """When most workers are slow, the cause is the load or the router."""
        others = [other for other in self._records.values() if other is not record]
        return 2 * sum(not (other.slow_probes or other.fault) for other in others) > len(others)

    def _eject(self, record: _Record, fault: Fault, now_s: float) -> None:
        if record.fault or sum(not other.fault for other in self._records.values()) < 2:
            return
        is_relapse = now_s - record.ejected_s < record.rest_s + _MAX_REST_S
        record.rest_s = min(2 * record.rest_s, _MAX_REST_S) if is_relapse else FIRST_REST_S
        record.fault, record.ejected_s, record.probe_at_s = fault, now_s, now_s + record.rest_s

    def _readmit(self, record: _Record, now_s: float) -> None:
        record.fault, record.strikes, record.is_late, record.slow_probes = None, 0, False, 0
        record.alive_s = record.good_s = record.ended_s = now_s
