"""One attempt at a request: the call to an engine, and its reply passed on to the client."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.asgi import Header, Send, respond
from warmroute.router.connections import Connection, post_head
from warmroute.router.dialects import Request, Usage, openai, openai_reply
from warmroute.router.errors import ApiError
from warmroute.router.pool import Call, Pool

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


@lru_cache(maxsize=4096)
def header_value(name: str) -> bytes:
    return quote(name, safe="/:@").encode()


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

    async def run(self, pool: Pool, worker: WorkerInfo, body: bytes) -> tuple[int, bytes]:
        """Returns, once the engine is done, the status and bytes to `finish` with. Cancelling
        this closes the connection, which makes the engine abort."""
        # None of the client's headers go on: vLLM reads its rank, priority and session from them.
        rank = worker.data_parallel_rank if worker.HasField("data_parallel_rank") else None
        head = post_head(worker.url, openai.PATHS[self._request.kind], rank)
        call = Call(worker, asyncio.timeout(None))
        pool.calls.add(call)
        connection = None
        try:
            async with call.cutoff:
                connection = await pool.connections.take(worker.url)
                status = await connection.post(head, body)
                if self._request.streams and status == 200:
                    return 200, await self._stream(connection, call)
                whole = await connection.read_all()
                if status in _ENGINE_FAULTS:
                    raise openai_reply.read_error(status, whole)
                self.usage = openai_reply.read_usage(whole)
                return status, whole
        except (OSError, EOFError):
            error = ApiError(502, f"Worker {worker.name} stopped answering.", code="worker_lost")
            raise WorkerFailed(worker.name, error, answered=False) from None
        except ApiError as error:
            if error.status in _ENGINE_FAULTS:
                raise WorkerFailed(worker.name, error, answered=True) from None
            raise
        finally:
            pool.calls.remove(call)
            if connection:
                pool.connections.give_back(worker.url, connection)

    async def finish(self, status: int, rest: bytes) -> None:
        if self.started:
            await self._send({"type": "http.response.body", "body": rest})
        else:
            await respond(self._send, status, rest, self._headers)

    async def _stream(self, connection: Connection, call: Call) -> bytes:
        stream = openai_reply.EventStream(keeps_usage=self._request.wants_usage)
        read, feed, send = connection.read, stream.feed, self._send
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
        with suppress(ConnectionError):
            await connection.read_all()
        return events
