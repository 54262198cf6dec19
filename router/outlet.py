"""A reply's way to its client."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from warmroute.router.asgi import Header, Send, respond

if TYPE_CHECKING:
    from warmroute.router.exchange import Exchange

# Clients give up on a silent stream after a minute or more. The scheduler refuses a job that it
# expects to wait too long at once, so by the first ping the status is all but certain.
PING_S = 10.0


class Outlet:
    __slots__ = (
        "_opening",
        "_pinging",
        "_stream_type",
        "exchange",
        "headers",
        "opened",
        "own_headers",
        "send",
    )

    def __init__(self, send: Send, stream_type: bytes) -> None:
        self.send = send
        # How the request was served, which goes back with it from another region; and its id.
        self.headers: list[Header] = []
        self.own_headers: Sequence[Header] = ()
        # While it runs.
        self.exchange: Exchange | None = None
        # Whether the reply has been declared a stream, with status 200.
        self.opened = False
        self._stream_type = stream_type
        self._opening = asyncio.Lock()
        self._pinging: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def open(self) -> None:
        async with self._opening:
            if not self.opened:
                self.opened = True
                kind = (b"content-type", self._stream_type), (b"cache-control", b"no-cache")
                headers = [*kind, *self.headers, *self.own_headers]
                await self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def finish(self, rest: bytes) -> None:
        self.stop_pings()
        if self.opened:
            await self.send({"type": "http.response.body", "body": rest})
        else:
            await respond(self.send, 200, rest, (*self.headers, *self.own_headers))

    def start_pings(self, ping: bytes) -> None:
        async def keep_pinging() -> None:
            await self.open()
            while True:
                await self.send({"type": "http.response.body", "body": ping, "more_body": True})
                await asyncio.sleep(PING_S)

        def begin() -> None:
            self._pinging = asyncio.create_task(keep_pinging())

        # Most replies end before their first ping, and a timer costs less than a task.
        self._pinging = asyncio.get_running_loop().call_later(PING_S, begin)

    def stop_pings(self) -> None:
        if self._pinging:
            self._pinging.cancel()
