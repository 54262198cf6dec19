"""A connection between two routers. Either end tells or asks the other things, by name."""

import asyncio
import inspect
import logging
import traceback
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, cast

from msgspec import msgpack

from warmroute.router.errors import ApiError

logger = logging.getLogger(__name__)

Handler = Callable[..., Any]

_SIZE_BYTES = 4


async def call(handler: Handler, *arguments: Any) -> Any:
    result = handler(*arguments)
    return await result if inspect.isawaitable(result) else result


def log_failure(name: str, error: Exception) -> None:
    # Without the message, which may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("Another router's `%s` failed with %s:\n%s", name, type(error).__name__, frames)


def _lost() -> ApiError:
    return ApiError(503, "The router that was to answer has gone.", retry_after_s=1)


class Wire(asyncio.Protocol):
    """Messages arrive in order. One whose name nothing handles is dropped."""

    def __init__(
        self,
        shared: Mapping[str, Handler],
        on_open: Callable[["Wire"], None],
        on_close: Callable[["Wire"], None],
    ) -> None:
        # For this connection alone. They go before the shared ones.
        self.handlers: dict[str, Handler] = {"ask": self._asked, "answer": self._answered}
        self.closed = False
        self.silent_ticks = 0
        self._shared = shared
        self._on_open, self._on_close = on_open, on_close
        self._buffer = bytearray()
        self._numbers = count()
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    def tell(self, name: str, *arguments: Any) -> None:
        if not self._transport.is_closing():
            frame = msgpack.encode((name, *arguments))
            self._transport.write(len(frame).to_bytes(_SIZE_BYTES) + frame)

    async def ask(self, name: str, *arguments: Any) -> Any:
        """Raises the handler's ApiError, or a 503 if the connection ends first."""
        if self.closed:
            raise _lost()
        number = next(self._numbers)
        answer = self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            self.tell("ask", number, name, arguments)
            return await answer
        finally:
            del self._questions[number]

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._transport.abort()
        for answer in self._questions.values():
            if not answer.done():
                answer.set_exception(_lost())
        self._on_close(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_open(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self.silent_ticks = 0
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _SIZE_BYTES and not self.closed:
            end = _SIZE_BYTES + int.from_bytes(buffer[:_SIZE_BYTES])
            if len(buffer) < end:
                return
            name, *arguments = msgpack.decode(buffer[_SIZE_BYTES:end])
            del buffer[:end]
            try:
                if handler := self._handler(name):
                    handler(*arguments)
            except Exception as error:
                log_failure(name, error)

    def _handler(self, name: str) -> Handler | None:
        return self.handlers.get(name) or self._shared.get(name)

    def _asked(self, number: int, name: str, arguments: list[Any]) -> None:
        task = asyncio.create_task(self._answer(number, name, arguments))
        self._answering.add(task)
        task.add_done_callback(self._answering.discard)

    async def _answer(self, number: int, name: str, arguments: list[Any]) -> None:
        try:
            if (handler := self._handler(name)) is None:
                raise _lost()
            self.tell("answer", number, await call(handler, *arguments), None)
        except ApiError as error:
            self.tell("answer", number, None, vars(error))
        except Exception as error:
            log_failure(name, error)
            failure = ApiError(500, "Another router failed. Its log says where.")
            self.tell("answer", number, None, vars(failure))

    def _answered(self, number: int, result: Any, error: dict[str, Any] | None) -> None:
        answer = self._questions.get(number)
        if answer is None or answer.done():
            return
        if error:
            answer.set_exception(ApiError(**error))
        else:
            answer.set_result(result)
