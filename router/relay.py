"""One attempt at a request: the call to an engine, and its reply passed on to the client."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

import aiohttp
from yarl import URL

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.asgi import Header, Send, respond
from warmroute.router.dialects import Request, Usage, openai, openai_reply
from warmroute.router.errors import ApiError
from warmroute.router.pool import Call

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
)
# These say that the engine is in trouble, so another one may do better.
_ENGINE_FAULTS = frozenset({500, 502, 503, 504})


class WorkerFailed(Exception):
    def __init__(self, worker: str, error: ApiError, answered: bool) -> None:
        self.worker = worker
        self.error = error
        # Whether the engine reported the failure itself, and so can still be reached.
        self.answered = answered


def engine_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # No cap on connections: waiting belongs in the scheduler. vLLM closes an idle connection
        # after 5 s, and a request sent at that moment would be lost, so ours close sooner.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
        # Twice this is all that a slow client can leave waiting here.
        read_bufsize=1 << 16,
    )


@lru_cache(maxsize=4096)
def header_value(name: str) -> bytes:
    return quote(name, safe="/:@").encode()


@lru_cache(maxsize=4096)
def _route(engine_url: str, path: str) -> URL:
    return URL(engine_url + path)


class Relay:
    __slots__ = ("_headers", "_on_first_token", "_request", "_send", "started", "usage")

    def __init__(
        self,
        request: Request,
        send: Send,
        headers: list[Header],
        on_first_token: Callable[[], None],
    ) -> None:
        self._request = request
        self._send = send
        self._headers = headers
        self._on_first_token = on_first_token
        self.usage: Usage | None = None
        # Whether the client has been sent anything, after which there can be no retry.
        self.started = False

    async def run(
        self, session: aiohttp.ClientSession, worker: WorkerInfo, calls: set[Call], body: bytes
    ) -> tuple[int, bytes]:
        """Returns, once the engine is done, the status and bytes to `finish` with. Cancelling
        this closes the connection, which makes the engine abort."""
        # None of the client's headers go on: vLLM reads its rank, priority and session from them.
        headers = {"Content-Type": "application/json"}
        if worker.HasField("data_parallel_rank"):
            headers["X-data-parallel-rank"] = str(worker.data_parallel_rank)
        url = _route(worker.url, openai.PATHS[self._request.kind])
        call = Call(worker, asyncio.timeout(None))
        calls.add(call)
        try:
            async with (
                call.cutoff,
                session.post(url, data=body, headers=headers, allow_redirects=False) as reply,
            ):
                if self._request.streams and reply.status == 200:
                    return 200, await self._stream(reply.content, call)
                whole = await reply.content.read()
                if reply.status in _ENGINE_FAULTS:
                    raise openai_reply.read_error(reply.status, whole)
                self.usage = openai_reply.read_usage(whole)
                return reply.status, whole
        except (aiohttp.ClientError, TimeoutError, EOFError):
            error = ApiError(502, f"Worker {worker.name} stopped answering.", code="worker_lost")
            raise WorkerFailed(worker.name, error, answered=False) from None
        except ApiError as error:
            if error.status in _ENGINE_FAULTS:
                raise WorkerFailed(worker.name, error, answered=True) from None
            raise
        finally:
            calls.remove(call)

    async def finish(self, status: int, rest: bytes) -> None:
        if self.started:
            await self._send({"type": "http.response.body", "body": rest})
        else:
            await respond(self._send, status, rest, self._headers)

    async def _stream(self, content: aiohttp.StreamReader, call: Call) -> bytes:
        stream = openai_reply.EventStream(keeps_usage=self._request.wants_usage)
        read, feed, send = content.readany, stream.feed, self._send
        while data := await read():
            call.silent_ticks = 0
            if not (events := feed(data)):
                continue
            if not self.started:
                self.started = True
                self._on_first_token()
                headers = [*_STREAM_HEADERS, *self._headers]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            if stream.complete:
                break
            await send({"type": "http.response.body", "body": events, "more_body": True})
        else:
            raise EOFError
        self.usage = stream.usage
        # Reading to the end keeps the connection for the next request.
        with suppress(aiohttp.ClientError):
            await content.wait_eof()
        return events
