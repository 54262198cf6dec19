"""What a router believes about one worker."""

from warmroute.protos.heartbeat_pb2 import GPU, Heartbeat, Load, WorkerInfo
from warmroute.router.core.residency import StreamGap


class WorkerView:
    def __init__(self) -> None:
        self.info = WorkerInfo()
        self.load = Load()
        self.knowledge = 0
        self.usable = False
        self.in_flight = 0
        self.resident: set[int] = set()
        self._next: tuple[int, int] | None = None

    @property
    def resident_blocks(self) -> int:
        return len(self.resident)

    def observe(self, beat: Heartbeat) -> None:
        if beat.snapshot:
            self.resident = set()
        elif (beat.epoch, beat.sequence) != self._next:
            self.usable = False
            raise StreamGap
        self._next = (beat.epoch, beat.sequence + 1)
        if beat.HasField("worker"):
            self.info = beat.worker
        self.load, self.knowledge, self.usable = beat.load, beat.knowledge, beat.serving
        for change in beat.changes:
            if change.tier == GPU:
                self.resident.difference_update(change.removed)
                self.resident.update(change.stored)
