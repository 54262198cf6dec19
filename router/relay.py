"""One call to an engine."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.router.connections import Body, Connection, post_head
from warmroute.router.dialects.engine_reply import ABORT, aborted, read_error
from warmroute.router.errors import ApiError

if TYPE_CHECKING:
    from warmroute.router.pool import Pool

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
    __slots__ = (
        *("_aborted", "_connecting", "_connection", "_lines", "_pool"),
        *("may_move", "silent_ticks", "worker"),
    )

    def __init__(self, pool: "Pool", worker: WorkerInfo, lines: bytes = b"") -> None:
        """`lines` are further headers."""
        self.worker = worker
        # Whoever reads the reply zeroes this whenever the engine sends something.
        self.silent_ticks = 0
        # Tells whether another worker could take over, if this one is ejected. It is asked once.
        self.may_move: Callable[[], Awaitable[bool]] | None = None
        self._lines = lines
        self._pool = pool
        self._aborted = False
        self._connecting: asyncio.Task[Any] | None = None
        self._connection: Connection | None = None

    async def post(
        self, path: str, body: Body, read: Callable[[Connection], Awaitable[bytes]] | None = None
    ) -> bytes:
        """The body of the engine's 200, or what `read` makes of it. Raises ApiError if the engine
        refuses, and WorkerFailed if it fails. Cancelling this makes the engine abort."""
        pool, worker = self._pool, self.worker
        # Only the client's trace goes on: vLLM reads its rank, priority and session from others.
        rank = worker.data_parallel_rank if worker.HasField("data_parallel_rank") else None
        pool.calls.add(self)
        connection = None
        try:
            connection = self._connection = await self._connect()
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
            pool.calls.remove(self)
            self._connection = self.may_move = None
            if connection:
                pool.connections.give_back(worker.url, connection)

    def abort(self) -> None:
        """Makes a `post` in progress fail, unless its whole reply is already here.

        Its task is left to pass on what has come, since text that was read and never sent would be
        missing from a continued stream.
        """
        if self._connection:
            self._connection.close()
        elif self._connecting and not self._aborted:
            self._aborted = self._connecting.cancel()

    async def _connect(self) -> Connection:
        task = self._connecting = asyncio.current_task()
        try:
            return await self._pool.connections.take(self.worker.url)
        except asyncio.CancelledError:
            if self._aborted and task and not task.uncancel():
                raise ConnectionAbortedError from None
            raise
        finally:
            self._connecting = None
