"""Summaries go from one region's leader to another's, through whichever router was called."""

import asyncio
from contextlib import suppress
from time import monotonic

import grpc
from cachetools import TTLCache

from warmroute.protos.regions_pb2 import Empty, ModelSummaries
from warmroute.router.core.abroad import SUMMARY_S, RegionScheduler, Summaries
from warmroute.router.core.residency import StreamGap
from warmroute.router.fleet import Fleet
from warmroute.router.regions.peer import Line, Peer

_ASK = "region_summaries"
_MAX_STREAMS = 256
# After this long without being asked for, a stream starts again from a snapshot.
_FORGET_S = 10.0


class SummaryExchange:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._streams: TTLCache[str, dict[RegionScheduler, Summaries]]
        self._streams = TTLCache(_MAX_STREAMS, _FORGET_S)
        fleet.team.serve(_ASK, self._make)
        fleet.team.on_change.append(self._streams.clear)

    async def next(self, stream: str) -> ModelSummaries:
        """Raises ApiError while this region has no leader."""
        return ModelSummaries.FromString(await self._fleet.team.ask_leader(_ASK, stream))

    async def follow(self, peer: Peer, line: Line) -> None:
        while peer.line is line:
            if self._fleet.team.leads and peer.tenants:
                with suppress(StreamGap, grpc.aio.AioRpcError):
                    await self._read(peer, line)
            await asyncio.sleep(SUMMARY_S)

    def _make(self, stream: str) -> bytes:
        sources = self._streams[stream] = self._streams.get(stream, {})
        made, now_s = {}, monotonic()
        for pool in self._fleet.pools.values():
            if pool.workers:
                scheduler = pool.dispatcher.scheduler
                if scheduler not in sources:
                    sources[scheduler] = scheduler.summaries()
                made[pool.name] = sources[scheduler].next(now_s)
        return ModelSummaries(by_model=made).SerializeToString()

    async def _read(self, peer: Peer, line: Line) -> None:
        call = line.calls.Follow(Empty())
        try:
            async for summaries in call:
                line.silent_beats = 0
                peer.counts["summary_bytes"] += summaries.ByteSize()
                if not self._fleet.team.leads:
                    return
                self._observe(peer, summaries)
        finally:
            call.cancel()
            if self._fleet.team.leads:
                for pool in self._fleet.pools.values():
                    pool.dispatcher.scheduler.lose_region(peer.name, monotonic())

    def _observe(self, peer: Peer, summaries: ModelSummaries) -> None:
        round_trip_s, rate = peer.gauge.round_trip_s, peer.gauge.upload_bytes_per_s
        for model, summary in summaries.by_model.items():
            # If its offer is still on the way, the next summary is a gap.
            if pool := self._fleet.pools.get(model):
                scheduler = pool.dispatcher.scheduler
                if round_trip_s and rate:
                    scheduler.measure_region(peer.name, round_trip_s, rate)
                scheduler.observe_region(peer.name, summary, monotonic())
                pool.dispatcher.poll()
