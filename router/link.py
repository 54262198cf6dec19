"""A router's stream of heartbeats from one agent."""

import asyncio
import logging
from collections.abc import Callable

import grpc

from warmroute.protos.heartbeat_pb2 import Heartbeat, WatchRequest
from warmroute.protos.heartbeat_pb2_grpc import AgentStub
from warmroute.router.core.residency import StreamGap

logger = logging.getLogger(__name__)

_CHANNEL_OPTIONS = (
    # A snapshot grows with the worker's cache.
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A new channel must not inherit the last one's dead connection or its backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
_FIRST_RETRY_S = 0.02
_MAX_RETRY_S = 1.0
# Silence is counted in the fleet's ticks and not in seconds, so that a router which was itself
# stalled does not blame its agents.
_MAX_SILENT_TICKS = 10


class NameTaken(Exception):
    """The agent's predecessor is still being drained."""


class Link:
    """Calls Watch again whenever the stream breaks, has a gap or falls silent."""

    def __init__(
        self,
        address: str,
        on_heartbeat: Callable[["Link", Heartbeat], None],
        on_loss: Callable[["Link"], None],
    ) -> None:
        self.address = address
        # Its agent is being stopped, and waits for the end of this stream.
        self.leaving = False
        self._on_heartbeat = on_heartbeat
        self._on_loss = on_loss
        self._cutoff: asyncio.Timeout | None = None
        self._silent_ticks = 0
        self._retry_s = _FIRST_RETRY_S

    def tick(self) -> None:
        self._silent_ticks += 1
        if self._silent_ticks > _MAX_SILENT_TICKS and self._cutoff and not self._cutoff.expired():
            self._cutoff.reschedule(0)

    async def run(self) -> None:
        while not self.leaving:
            try:
                await self._watch()
            except NameTaken:
                pass
            except (grpc.aio.AioRpcError, TimeoutError, StreamGap) as error:
                if self._retry_s == _FIRST_RETRY_S and not self.leaving:
                    cause = error.code() if isinstance(error, grpc.aio.AioRpcError) else error
                    logger.warning("No heartbeats from the agent at %s: %r", self.address, cause)
            except Exception:
                logger.exception("Cannot follow the agent at %s", self.address)
            await asyncio.sleep(self._retry_s)
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)

    async def _watch(self) -> None:
        self._silent_ticks = 0
        async with (
            grpc.aio.insecure_channel(self.address, _CHANNEL_OPTIONS) as channel,
            asyncio.timeout(None) as self._cutoff,
        ):
            try:
                async for heartbeat in AgentStub(channel).Watch(WatchRequest()):
                    self._silent_ticks = 0
                    self._on_heartbeat(self, heartbeat)
                    if not heartbeat.snapshot:
                        self._retry_s = _FIRST_RETRY_S
            finally:
                self._cutoff = None
                self._on_loss(self)
