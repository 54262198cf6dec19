"""Publishes KV events over ZMQ as vLLM does, and replays recent ones on request."""

import asyncio
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import zmq
import zmq.asyncio

from warmroute.workers.events import END_OF_REPLAY, SEQUENCE_BYTES, Event, encode_batch
from warmroute.workers.tasks import cancel

REPLAY_BATCHES = 10_000


class Publisher:
    def __init__(self, context: zmq.asyncio.Context, folder: str, replay_batches: int) -> None:
        self.endpoint = f"ipc://{folder}/events"
        self.replay_endpoint = f"ipc://{folder}/replay"
        self._recent: deque[list[bytes]] = deque(maxlen=replay_batches)
        self.next_sequence = 0
        # A PUB socket drops what it cannot queue, so sending never waits.
        self._live = context.socket(zmq.PUB)
        self._live.bind(self.endpoint)
        self._replay = context.socket(zmq.ROUTER)
        # So does a ROUTER, which must therefore have room for a whole replay.
        self._replay.sndhwm = 2 * (replay_batches + 1)
        self._replay.bind(self.replay_endpoint)

    def publish(self, events: Sequence[Event]) -> None:
        frames = [b"", self.next_sequence.to_bytes(SEQUENCE_BYTES), encode_batch(events)]
        self.next_sequence += 1
        self._recent.append(frames)
        self._live.send_multipart(frames)

    async def serve_replays(self) -> None:
        while True:
            client, *_, start = await self._replay.recv_multipart()
            wanted = [frames for frames in self._recent if frames[1] >= start]
            for frames in (*wanted, [b"", END_OF_REPLAY, b""]):
                await self._replay.send_multipart([client, b"", *frames])


@asynccontextmanager
async def run_publisher(replay_batches: int = REPLAY_BATCHES) -> AsyncIterator[Publisher]:
    # Events hold prompt tokens, so their sockets live in a folder that only we can enter.
    with tempfile.TemporaryDirectory(prefix="warmroute-") as folder:
        context = zmq.asyncio.Context()
        try:
            publisher = Publisher(context, folder, replay_batches)
            replays = asyncio.create_task(publisher.serve_replays())
            try:
                yield publisher
            finally:
                await cancel(replays)
        finally:
            context.destroy(linger=0)
