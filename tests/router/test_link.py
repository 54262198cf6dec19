import asyncio

import grpc
import pytest

from tests.support.watching import eventually
from warmroute.protos.heartbeat_pb2_grpc import add_AgentServicer_to_server
from warmroute.protos.trust import PRIVATE
from warmroute.router.link import Link
from warmroute.workers.heartbeats import Heartbeats
from warmroute.workers.tasks import cancel


async def test_a_fleet_that_grows_asks_for_rarer_heartbeats_and_loses_no_worker():
    spacings_s, losses, links = [], [], [None]

    class Agent(Heartbeats):
        async def Watch(self, request, context):
            spacings_s.append(request.spacing_s)
            async for heartbeat in super().Watch(request, context):
                yield heartbeat

    server, agent = grpc.aio.server(), Agent()
    add_AgentServicer_to_server(agent, server)
    address = f"127.0.0.1:{PRIVATE.listen(server, '127.0.0.1:0')}"
    await server.start()
    task = asyncio.create_task(Link(address, lambda *_: None, losses.append, links=links).run())
    await eventually(lambda: spacings_s)
    links *= 200
    agent.announce()
    await eventually(lambda: len(spacings_s) == 2 and len(agent._backlogs) == 1)
    assert spacings_s == pytest.approx([0.025, 0.2])
    assert not losses
    await cancel(task)
    await server.stop(None)
