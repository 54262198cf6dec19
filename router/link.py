"""A router's stream of heartbeats from one agent."""

import asyncio
import logging
from collections.abc import Callable, Sized

import grpc

from warmroute.protos.heartbeat_pb2 import Heartbeat, WatchRequest
from warmroute.protos.heartbeat_pb2_grpc import AgentStub
from warmroute.protos.trust import PRIVATE, Trust
from warmroute.router.core.residency import StreamGap

logger = logging.getLogger(__name__)

_CHANNEL_OPTIONS = (
    # A snapshot grows with the worker's cache.
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # Its pings would double the packets, for a window that heartbeats do not need.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 22),
    # A new channel must not inherit the last one's dead connection or its backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
_FIRST_RETRY_S = 0.02
_MAX_RETRY_S = 1.0
# Silence is counted in the fleet's ticks and not in seconds, so that a router which was itself
# stalled does not blame its agents.
_MAX_SILENT_TICKS = 10
# For the whole fleet. A message costs far more than the blocks in it.
_HEARTBEATS_PER_S = 1000
# A smaller fleet gains nothing from closer heartbeats, since an engine's prefill steps are longer.
_FEW_LINKS = 25


class NameTaken(Exception):
    """The agent's predecessor is still being drained."""


class Link:
    """Calls Watch again whenever the stream breaks, has a gap or falls silent."""

    def __init__(
        self,
        address: str,
        on_heartbeat: Callable[["Link", Heartbeat], None],
        on_loss: Callable[["Link"], None],
        trust: Trust = PRIVATE,
        links: Sized = (),
    ) -> None:
        """`links` are all that this router has, now and later."""
        self.address = address
        # Its agent is being stopped, and waits for the end of this stream.
        self.leaving = False
        self._on_heartbeat = on_heartbeat
        self._on_loss = on_loss
        self._trust = trust
        self._links = links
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
            self._trust.channel(self.address, _CHANNEL_OPTIONS) as channel,
            asyncio.timeout(None) as self._cutoff,
        ):
            try:
                while await self._follow(AgentStub(channel)):
                    pass
            finally:
                self._cutoff = None
                self._on_loss(self)

    async def _follow(self, agent: AgentStub) -> bool:
        """Returns whether to call again at once, because the fleet needs another spacing."""
        links = max(len(self._links), _FEW_LINKS)
        call = agent.Watch(WatchRequest(spacing_s=links / _HEARTBEATS_PER_S))
        async for heartbeat in call:
            self._silent_ticks = 0
            self._on_heartbeat(self, heartbeat)
            if not heartbeat.snapshot:
                self._retry_s = _FIRST_RETRY_S
            resized = not 1 / 2 < max(len(self._links), _FEW_LINKS) / links < 3 / 2
            # An agent that is leaving would take the end of the call for the end of its drain.
            if resized and not self.leaving:
                call.cancel()
                return True
        return False
