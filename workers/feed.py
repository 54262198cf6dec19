"""One connection to an engine's ZMQ publisher, with replay to fill in what it missed."""

import asyncio
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from warmroute.workers.discovery import EventSource
from warmroute.workers.events import END_OF_REPLAY, SEQUENCE_BYTES

# A lost batch shows only when a later one comes, so a quiet publisher is asked.
_QUIET_MS = 1000
_REPLAY_WAIT_MS = 2000

Batch = tuple[int, bytes]


class Feed:
    """Yields batches with their sequence numbers, which rise, and skip only what is gone."""

    def __init__(self, source: EventSource) -> None:
        self._source = source
        self._next_sequence = 0
        # Whether the last replay ran to its end.
        self.replayed = False
        self._context = zmq.asyncio.Context()
        self._context.ipv6 = "[" in source.endpoint
        self._context.linger = 0
        self._live = self._context.socket(zmq.SUB)
        self._live.subscribe(b"")
        # Pings reveal a machine that vanished without closing its connections.
        self._live.heartbeat_ivl = 2000
        self._live.heartbeat_timeout = 10_000
        self._monitor = self._live.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )

    def close(self) -> None:
        self._live.disable_monitor()
        self._context.destroy()

    async def connect(self) -> None:
        """Waits for the publisher, however long it takes."""
        self._live.connect(self._source.endpoint)
        while True:
            notice = parse_monitor_message(await self._monitor.recv_multipart())
            if notice["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return

    async def replay(self) -> AsyncIterator[Batch]:
        """All that the engine still has, from the first batch not yet yielded."""
        self.replayed = False
        if self._source.replay_endpoint is None:
            return
        # A socket of its own, so that a late answer cannot be taken for the next one.
        with self._context.socket(zmq.DEALER) as dealer:
            dealer.connect(self._source.replay_endpoint)
            await dealer.send_multipart([b"", self._next_sequence.to_bytes(SEQUENCE_BYTES)])
            while await dealer.poll(_REPLAY_WAIT_MS):
                # Older releases send no topic before these two.
                *_, number, payload = await dealer.recv_multipart()
                if number == END_OF_REPLAY:
                    self.replayed = True
                    return
                if await self._advance(sequence := int.from_bytes(number)):
                    yield sequence, payload

    async def follow(self) -> AsyncIterator[Batch]:
        """Ends when the connection breaks: whoever answers next may be another engine."""
        poller = zmq.asyncio.Poller()
        poller.register(self._live, zmq.POLLIN)
        poller.register(self._monitor, zmq.POLLIN)
        while self._monitor not in (ready := dict(await poller.poll(_QUIET_MS))):
            if not ready:
                async for batch in self.replay():
                    yield batch
                continue
            *_, number, payload = await self._live.recv_multipart()
            if (sequence := int.from_bytes(number)) > self._next_sequence:
                async for batch in self.replay():
                    yield batch
            if await self._advance(sequence):
                yield sequence, payload

    async def _advance(self, sequence: int) -> bool:
        # A socket with a backlog never suspends its reader, which would hold up heartbeats.
        await asyncio.sleep(0)
        if sequence < self._next_sequence:
            return False
        self._next_sequence = sequence + 1
        return True
