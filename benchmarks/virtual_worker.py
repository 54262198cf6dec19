"""The built-in engine's batcher and an agent's heartbeats, in virtual time."""

from bisect import bisect_left
from collections.abc import Callable
from random import Random

from warmroute.benchmarks.clock import Clock
from warmroute.protos.heartbeat_pb2 import Heartbeat, WorkerInfo
from warmroute.workers.engine.batcher import Batcher, Sequence, Step, Stored
from warmroute.workers.engine.profile import Profile

# From the end of an engine's step to the router: ZMQ, the agent's coalescing, then gRPC.
HEARTBEAT_DELAY_S = (0.005, 0.025)


class VirtualWorker:
    """Runs of equal decode steps are taken in one stride, which an arrival cuts short."""

    def __init__(
        self,
        name: str,
        profile: Profile,
        block_size: int,
        clock: Clock,
        random: Random,
        on_output: Callable[[Sequence], None],
        on_heartbeat: Callable[["VirtualWorker", Heartbeat], None],
    ) -> None:
        self.name = name
        self.batcher = Batcher(profile, block_size)
        self._clock = clock
        self._random = random
        self._on_output = on_output
        self._on_heartbeat = on_heartbeat
        self._step: Step | None = None
        self._started_s = 0.0
        self._heartbeats = 0
        self._delivered_s = 0.0
        self._reported_load = (0, 0)
        # A new epoch for each start under the same name.
        self.epoch = 0
        self.adapters: list[str] = []

    def snapshot(self) -> Heartbeat:
        info = WorkerInfo(
            name=self.name,
            block_size=self.batcher.block_size,
            capacity_blocks=self.batcher.pool.capacity_blocks,
            context_tokens=self.batcher.context_tokens,
            adapters=self.adapters,
        )
        return Heartbeat(epoch=self.epoch, snapshot=True, worker=info, serving=True)

    def add(self, sequence: Sequence) -> None:
        self.batcher.add(sequence)
        if self._step is None:
            self._start_step()
        else:
            self._cut_short(self._step)

    def remove(self, sequence: Sequence) -> None:
        self.batcher.remove(sequence)
        if self._step is not None:
            self._cut_short(self._step)

    def _end_s(self, step: Step, repeats: int) -> float:
        return self._started_s + step.duration_s(self.batcher.profile, repeats)

    def _start_step(self) -> None:
        step = self._step = self.batcher.plan()
        self._started_s = self._clock.now_s
        if step is None:
            self._report([], self._started_s)
            return
        end_s = self._end_s(step, step.repeats)
        self._clock.call_at(end_s, self._end_step, step, step.repeats)
        changed = []
        for event in step.events:
            if isinstance(event, Stored):
                changed += event.sequence.digests[event.first : event.last]
            else:
                changed += event.digests
        # vLLM publishes a step's events when the step has run.
        self._report(changed, end_s if step.repeats == 1 else self._end_s(step, 1))

    def _cut_short(self, step: Step) -> None:
        repeats = bisect_left(
            range(step.repeats), self._clock.now_s, lo=1, key=lambda n: self._end_s(step, n)
        )
        if repeats < step.repeats:
            step.repeats = repeats
            self._clock.call_at(self._end_s(step, repeats), self._end_step, step, repeats)

    def _end_step(self, step: Step, repeats: int) -> None:
        if repeats != step.repeats:
            return
        for sequence in self.batcher.complete(step, repeats):
            if sequence.finished or sequence.output_tokens == 1:
                self._on_output(sequence)
        self._start_step()

    def _report(self, changed: list[int], made_at_s: float) -> None:
        batcher = self.batcher
        load = (len(batcher.running), len(batcher.waiting))
        if not changed and load == self._reported_load:
            return
        self._reported_load = load
        self._heartbeats += 1
        heartbeat = Heartbeat(
            epoch=self.epoch, sequence=self._heartbeats, made_at_s=made_at_s, serving=True
        )
        heartbeat.load.running, heartbeat.load.waiting = load
        heartbeat.load.kv_usage = batcher.kv_usage
        heartbeat.load.read_at_s = made_at_s
        if changed:
            heartbeat.changes.add(
                stored=[digest for digest in changed if digest in batcher.pool],
                removed=[digest for digest in changed if digest not in batcher.pool],
            )
        delay_s = self._random.uniform(*HEARTBEAT_DELAY_S)
        self._delivered_s = max(self._delivered_s, made_at_s + delay_s)
        self._clock.call_at(self._delivered_s, self._on_heartbeat, self, heartbeat)
