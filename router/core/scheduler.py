"""Places jobs on the worker with the longest cached prefix, less its load."""

from bisect import bisect_left

from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.router.core.job import Job, Placement, QueueLimits, Refusal
from warmroute.router.core.view import WorkerView


class Scheduler:
    def __init__(self, limits: QueueLimits = QueueLimits()) -> None:  # noqa: B008
        self.workers: dict[str, WorkerView] = {}
        self.wake_at_s: float | None = None
        self._queue: list[Job] = []
        self._placed: dict[Job, WorkerView] = {}

    @property
    def queued(self) -> int:
        return len(self._queue)

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None:
        self.workers.setdefault(name, WorkerView()).observe(heartbeat)

    def lose(self, name: str) -> None:
        if name in self.workers:
            self.workers[name].usable = False

    def suspect(self, name: str, now_s: float) -> None:
        pass

    def submit(self, job: Job, now_s: float) -> None:
        self._queue.append(job)

    def poll(self, now_s: float) -> list[Placement | Refusal]:
        jobs, self._queue = self._queue, []
        return [self._place(job) for job in jobs]

    def first_token(self, job: Job, now_s: float) -> None:
        pass

    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        if view := self._placed.pop(job, None):
            view.in_flight -= 1
        elif job in self._queue:
            self._queue.remove(job)

    def _place(self, job: Job) -> Placement | Refusal:
        options = []
        for name, view in self.workers.items():
            serves = job.adapter is None or job.adapter in view.info.adapters
            if view.usable and serves and name not in job.avoid:
                size, held = view.info.block_size, view.resident
                blocks = bisect_left(job.digests.get(size, ()), True, key=lambda d: d not in held)
                cached = min(blocks, (job.prompt_tokens - 1) // size) * size
                options.append(((job.prompt_tokens - cached) * (view.in_flight + 1), name, cached))
        if not options:
            return Refusal(job, 503, "No worker can serve this request.", 1.0)
        _, name, cached = min(options)
        self._placed[job] = self.workers[name]
        self.workers[name].in_flight += 1
        return Placement(job, name, cached)
