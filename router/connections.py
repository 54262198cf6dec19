"""Keep-alive HTTP connections that carry generations to engines.

They are httptools' parser on a bare transport, since a general client's work on each request and
chunk would be a quarter of the router's. A reply must have a length or be chunked, as vLLM's are.
"""

import asyncio
from collections import defaultdict, deque
from functools import lru_cache
from time import monotonic
from typing import cast

import httptools
from yarl import URL

# In pieces, a long body need not be copied.
Body = bytes | tuple[bytes | memoryview, ...]

# vLLM closes an idle connection after 5 s, and a request sent at that moment would be lost.
MAX_IDLE_S = 3.0
# Past this, an engine is not read from until its client has caught up.
_MAX_UNREAD_BYTES = 1 << 17


@lru_cache(maxsize=4096)
def post_head(engine_url: str, path: str, rank: int | None, api_key: str = "") -> bytes:
    """The lines of a request's head that every call to a worker has."""
    url = URL(engine_url + path)
    lines = [f"POST {url.raw_path} HTTP/1.1", f"Host: {url.host_port_subcomponent}"]
    if rank is not None:
        lines.append(f"X-data-parallel-rank: {rank}")
    if api_key:
        lines.append(f"Authorization: Bearer {api_key}")
    return "\r\n".join([*lines, "Content-Type: application/json", ""]).encode()


class Connection(asyncio.Protocol):
    """Carries one request at a time. Its coroutines raise ConnectionError if the reply is cut."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self.idle_since_s = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._loop = asyncio.get_running_loop()
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._status = 0
        self._ended = True
        self._keeps_alive = False
        self._waiter: asyncio.Future[None] | None = None

    @property
    def reusable(self) -> bool:
        return self._keeps_alive and not self._unread and not self._transport.is_closing()

    async def post(self, head: bytes, body: Body) -> int:
        """Returns the reply's status, once its body has begun."""
        self._ended = self._keeps_alive = False
        if not self._transport.is_closing():
            pieces = (body,) if isinstance(body, bytes) else body
            head = b"%bContent-Length: %d\r\n\r\n" % (head, sum(map(len, pieces)))
            self._transport.writelines((head, *pieces))
        await self._news()
        return self._status

    async def read(self) -> bytes:
        """What has come of the body, or nothing at its end."""
        if not (self._unread or self._ended):
            await self._news()
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        data = b"".join(self._unread)
        self._unread, self._unread_bytes = [], 0
        return data

    async def read_all(self) -> bytes:
        parts = []
        while data := await self.read():
            parts.append(data)
        return b"".join(parts)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        else:
            if self._unread_bytes > _MAX_UNREAD_BYTES:
                self._transport.pause_reading()
            if self._unread or self._ended:
                self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._wake()

    def on_message_begin(self) -> None:
        # Otherwise a reply that nobody asked for would go to the next request's client.
        if self._ended:
            raise ConnectionError

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._unread.append(body)
        self._unread_bytes += len(body)

    def on_message_complete(self) -> None:
        self._ended, self._keeps_alive = True, self._parser.should_keep_alive()

    def _news(self) -> asyncio.Future[None]:
        if self._transport.is_closing():
            raise ConnectionResetError
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter is None or self._waiter.done():
            return
        if self._unread or self._ended:
            self._waiter.set_result(None)
        else:
            self._waiter.set_exception(ConnectionResetError())


class Connections:
    """There is no cap on their number: waiting belongs in the scheduler."""

    def __init__(self) -> None:
        # By engine, the most recently used last.
        self._idle: defaultdict[str, deque[Connection]] = defaultdict(deque)

    async def take(self, engine_url: str) -> Connection:
        idle = self._idle[engine_url]
        while idle:
            connection = idle.pop()
            if connection.reusable and monotonic() - connection.idle_since_s < MAX_IDLE_S:
                return connection
            connection.close()
        url = URL(engine_url)
        assert url.raw_host and url.port
        _, connection = await asyncio.get_running_loop().create_connection(
            Connection, url.raw_host, url.port, ssl=url.scheme == "https"
        )
        return connection

    def give_back(self, engine_url: str, connection: Connection) -> None:
        """One whose reply has not ended is closed, which makes its engine abort."""
        if connection.reusable:
            connection.idle_since_s = monotonic()
            self._idle[engine_url].append(connection)
        else:
            connection.close()

    def close_idle(self, longer_than_s: float = MAX_IDLE_S) -> None:
        since_s = monotonic() - longer_than_s
        for engine_url, idle in list(self._idle.items()):
            while idle and idle[0].idle_since_s <= since_s:
                idle.popleft().close()
            if not idle:
                del self._idle[engine_url]
