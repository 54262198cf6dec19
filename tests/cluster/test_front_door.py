import socket
from contextlib import ExitStack

import pytest

from warmroute.benchmarks.local_fleet import free_port
from warmroute.cluster import front_door
from warmroute.cluster.errors import UserError


@pytest.fixture
def take(monkeypatch):
    monkeypatch.setattr(front_door, "_BIND_RETRY_S", 0)
    with ExitStack() as stack:
        yield lambda port, fleet: front_door.take_port(stack, "127.0.0.1", port, fleet)


async def test_a_fleets_routers_share_a_port_and_each_gets_connections(take):
    port = free_port()
    listeners = [await take(port, "ours") for _ in range(2)]
    for _ in range(40):
        socket.create_connection(("127.0.0.1", port)).close()
    for listener in listeners:
        listener.settimeout(30)
        listener.accept()[0].close()


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("a", None), (None, "a"), (None, None)])
async def test_two_fleets_never_share_one(take, first, second):
    await take(port := free_port(), first)
    with pytest.raises(UserError, match=f"port {port} is in use"):
        await take(port, second)


async def test_nor_is_it_shared_with_a_program_that_would_allow_it(take):
    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as other,
        pytest.raises(UserError, match="is in use"),
    ):
        await take(other.getsockname()[1], "ours")
