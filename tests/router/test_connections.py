"""Connections to engines, against a server that sends exactly the bytes that a test gives it."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from tests.support.watching import eventually
from warmroute.router import connections
from warmroute.router.connections import Connections, post_head

SIZED = b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello"
CHUNKED = b"HTTP/1.1 400 No\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"


class Server:
    def __init__(self, parts, hangs_up):
        self.parts, self.hangs_up = parts, hangs_up
        self.opened, self.open = 0, set()
        self.connections = Connections()

    async def handle(self, reader, writer):
        self.opened += 1
        self.open.add(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"Content-Length: 2\r\n\r\n{}"):
                for part in self.parts:
                    writer.write(part)
                    await asyncio.sleep(0)
                if self.hangs_up:
                    break
        writer.close()
        self.open.remove(writer)

    async def ask(self):
        connection = await self.connections.take(self.url)
        try:
            status = await connection.post(post_head(self.url, "/path", None), b"{}")
            return status, await connection.read_all()
        finally:
            self.connections.give_back(self.url, connection)


@asynccontextmanager
async def serving(*parts, hangs_up=False):
    server = Server(parts, hangs_up)
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0) as listener:
        server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield server
        server.connections.close_idle(longer_than_s=0)
        await eventually(lambda: not server.open)


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize(("reply", "status"), [(SIZED, 200), (CHUNKED, 400)])
async def test_one_connection_carries_many_replies_however_they_are_cut(reply, status, step):
    async with serving(*(reply[at : at + step] for at in range(0, len(reply), step))) as server:
        assert [await server.ask() for _ in range(3)] == [(status, b"hello")] * 3
        assert server.opened == 1


@pytest.mark.parametrize("body", [b"", b"a" * 5_000_000], ids=len)
async def test_empty_and_huge_bodies(body):
    async with serving(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body), body) as s:
        assert [await s.ask() for _ in range(2)] == [(200, body)] * 2


async def test_a_reply_that_is_cut_anywhere_or_is_not_http_is_an_error():
    cut = [reply[:end] for reply in (SIZED, CHUNKED) for end in range(len(reply))]
    for data in [*cut, b"not HTTP\r\n\r\n"]:
        async with serving(data, hangs_up=data in cut) as server:
            with pytest.raises(ConnectionError):
                await server.ask()


@pytest.mark.parametrize("cause", ["told", "hung up", "idle", "second reply"])
async def test_a_connection_that_may_be_spoiled_is_not_used_again(cause, monkeypatch):
    closing = SIZED.replace(b"OK", b"OK\r\nConnection: close")
    reply = {"told": closing, "second reply": SIZED + CHUNKED}.get(cause, SIZED)
    async with serving(reply, hangs_up=cause == "hung up") as server:
        assert await server.ask() == (200, b"hello")
        if cause == "idle":
            monkeypatch.setattr(connections, "MAX_IDLE_S", 0)
        else:
            await eventually(lambda: not server.open)
            await asyncio.sleep(0.01)
        assert await server.ask() == (200, b"hello")
        assert server.opened == 2


def test_the_head_keeps_the_engines_own_path_and_host():
    head = post_head("http://[::1]:81/a b", "/v1/completions", 0)
    assert head.startswith(b"POST /a%20b/v1/completions HTTP/1.1\r\nHost: [::1]:81\r\n")
    assert b"X-data-parallel-rank: 0\r\n" in head
