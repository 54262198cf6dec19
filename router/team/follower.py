"""A follower's end of its connection to the leader. `leader.py` is the other."""

from dataclasses import dataclass
from itertools import count
from typing import Any, cast

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.core.job import Job, Placement
from warmroute.router.dialects import Usage
from warmroute.router.fleet import Fleet
from warmroute.router.prompt import Content
from warmroute.router.standing import Standing
from warmroute.router.team.codec import JOB, VERDICTS, DigestMemory
from warmroute.router.team.wire import Wire

# Never used twice, so that a late word on a job cannot be taken for one on another.
_numbers = count()


@dataclass(slots=True)
class _Asked:
    pool: str
    job: Job
    standing: Standing
    # The decisions that have come. The leader compares it with those that it has sent.
    heard: int = 0


class Following:
    """A `dispatcher.Leader`."""

    def __init__(self, wire: Wire, fleet: Fleet) -> None:
        self._wire = wire
        self._fleet = fleet
        self._digests = DigestMemory()
        self._numbers: dict[Job, int] = {}
        self._asked: dict[int, _Asked] = {}
        # Prompts stay here. The leader asks for the few that errands need, and says when to let go.
        self.lent: dict[int, Content] = {}
        self._workers: dict[str, WorkerInfo] = {}
        self._handlers = {
            "decided": self._decided,
            "worker": self._worker,
            "tokens": self._tokens,
            "release": self._release,
        }
        wire.handlers.update(self._handlers)  # type: ignore[arg-type]

    def close(self) -> None:
        for name in self._handlers:
            del self._wire.handlers[name]

    def take(self, pool: str, job: Job, standing: Standing) -> None:
        decision, placed = standing.decision, None
        if isinstance(decision, Placement):
            placed = decision.worker, standing.started
        elif decision:
            return
        number = self._numbers[job] = next(_numbers)
        self._asked[number] = _Asked(pool, job, standing)
        if content := cast(Content | None, job.content):
            self.lent[number] = content
        digests = self._digests.pack(job.home_key, job.digests)
        lent = content and (content.adapter, content.salt)
        self._wire.tell("submit", number, pool, JOB.pack(job), digests, lent, placed)

    def first_token(self, job: Job) -> None:
        if (number := self._numbers.get(job)) is not None:
            asked = self._asked[number]
            decision = asked.standing.decision
            worker = decision.worker if isinstance(decision, Placement) else None
            self._wire.tell("first_token", number, asked.heard, worker)

    def finish(self, job: Job, usage: Usage | None) -> None:
        if (number := self._numbers.pop(job, None)) is not None:
            self._wire.tell("finish", number, self._asked.pop(number).heard, usage)

    def suspect(self, pool: str, worker: str) -> None:
        self._wire.tell("suspect", pool, worker)

    def end_lease(self, pool: str, key: str | int) -> None:
        self._wire.tell("end_lease", pool, key)

    def _decided(self, number: int, kind: str, fields: Any) -> None:
        asked = self._asked.get(number)
        # A reply that has begun cannot be recalled. The leader will see that from `heard`.
        if asked is None or asked.standing.started:
            return
        asked.heard += 1
        decision = VERDICTS[kind].unpack(fields, job=asked.job)
        if isinstance(decision, Placement):
            pool, info = self._fleet.pools[asked.pool], self._workers[decision.worker]
            view = pool.workers.get(info.name)
            if view is None or view.info.url != info.url:
                self._fleet.introduce(pool, info)
        asked.standing.tell(decision)

    def _worker(self, packed: bytes) -> None:
        info = WorkerInfo.FromString(packed)
        self._workers[info.name] = info

    async def _tokens(self, number: int) -> bytes:
        return (await self.lent[number].tokens()).tobytes()

    def _release(self, numbers: list[int]) -> None:
        for number in numbers:
            self.lent.pop(number, None)
