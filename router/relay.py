"""One call to an engine."""

import asyncio
from collections.abc import Awaitable, Callable

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.connections import Connection, post_head
from warmroute.router.dialects.engine_reply import ABORT, aborted, read_error
from warmroute.router.errors import ApiError
from warmroute.router.pool import Call, Pool

# These say that the engine is in trouble, so another one may do better.
_ENGINE_FAULTS = frozenset({500, 502, 503, 504})


class WorkerFailed(Exception):
    def __init__(self, worker: str, error: ApiError, answered: bool, reached: bool = True) -> None:
        self.worker = worker
        self.error = error
        # Whether the engine reported the failure itself, and so can still be reached.
        self.answered = answered
        # Whether the request got to the engine, and so may be what brought it down.
        self.reached = reached


class Relay:
    __slots__ = ("_lines", "_pool", "call")

    def __init__(self, pool: Pool, worker: WorkerInfo, lines: bytes = b"") -> None:
        """`lines` are further headers."""
        self._lines = lines
        self._pool = pool
        self.call = Call(worker, asyncio.timeout(None))

    async def post(
        self, path: str, body: bytes, read: Callable[[Connection], Awaitable[bytes]] | None = None
    ) -> bytes:
        """The body of the engine's 200, or what `read` makes of it. Raises ApiError if the engine
        refuses, and WorkerFailed if it fails. Cancelling this makes the engine abort."""
        pool, call, worker = self._pool, self.call, self.call.worker
        # Only the client's trace goes on: vLLM reads its rank, priority and session from others.
        rank = worker.data_parallel_rank if worker.HasField("data_parallel_rank") else None
        pool.calls.add(call)
        connection = None
        try:
            async with call.cutoff:
                connection = await pool.connections.take(worker.url)
                head = post_head(worker.url, path, rank, worker.api_key) + self._lines
                status = await connection.post(head, body)
                if status != 200:
                    raise read_error(status, await connection.read_all())
                if read:
                    return await read(connection)
                whole = await connection.read_all()
                if whole.find(ABORT) >= 0:
                    raise aborted()
                return whole
        except (OSError, EOFError):
            error = ApiError(502, f"Worker {worker.name} stopped answering.", code="worker_lost")
            raise WorkerFailed(worker.name, error, False, reached=bool(connection)) from None
        except ApiError as error:
            if error.status in _ENGINE_FAULTS:
                raise WorkerFailed(worker.name, error, answered=True) from None
            raise
        finally:
            pool.calls.remove(call)
            if connection:
                pool.connections.give_back(worker.url, connection)

    def abort(self) -> None:
        """Makes a `post` in progress fail, unless its whole reply is already here."""
        if self.call in self._pool.calls and not self.call.cutoff.expired():
            self.call.cutoff.reschedule(0)
