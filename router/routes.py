"""Routes, and what their handlers are given."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import Literal, TypeVar
from urllib.parse import parse_qsl

from msgspec.json import encode

from warmroute.router.asgi import Header, Receive, Scope, Send, respond, while_connected
from warmroute.router.dialects import Reply, Request
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Model
from warmroute.router.gateway import Gateway
from warmroute.router.outlet import Outlet
from warmroute.router.prompt.request import HURRIED_BYTES, most_values, value_limit
from warmroute.router.tenants import Tenant
from warmroute.router.trace import Trace, read_trace

_T = TypeVar("_T")

# nginx's status for a client that left, which only the metrics ever see.
CLIENT_LEFT = 499
# In each group the first names a conversation, and the second a branch that has its own history.
_CONVERSATION_HEADERS = (
    (b"x-claude-code-session-id", b"x-claude-code-agent-id"),
    (b"session-id", b"thread-id"),
    (b"x-session-id", b""),
)


@dataclass(slots=True)
class Visit:
    """One HTTP request. A handler answers it with `respond` or `generate`, or raises ApiError."""

    gateway: Gateway
    scope: Scope
    receive: Receive
    send: Send
    # By lower-case name.
    headers: Mapping[bytes, bytes]
    arrived_s: float
    # The named groups of the route's path.
    parameters: Mapping[str, str]
    # Set only on the routes whose access is "tenant".
    tenant: Tenant = field(init=False)
    body: bytes = b""
    # From the time that `generate` is called.
    _answer: tuple[Outlet, Reply] | None = field(default=None, init=False)
    # These two are for the metrics.
    status: int = CLIENT_LEFT
    model_name: str = ""
    trace: Trace = field(init=False)

    def __post_init__(self) -> None:
        self.trace = read_trace(self.headers, self.scope["path"])

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope.get("query_string", b"").decode("latin-1")))

    def find(self, name: str | None) -> Model:
        model = self.gateway.fleet.find(name)
        self.model_name = model.pool.name
        return model

    async def parse(self, read: Callable[[], _T], stored: bytes = b"") -> _T:
        """Runs a step that makes objects of the body's values: off the event loop if the body is
        large, and not at all if no context could hold so many. `stored` is JSON from the store that
        the step reads too."""
        if len(self.body) + len(stored) <= HURRIED_BYTES:
            return read()
        contexts = (pool.context_tokens for pool in self.gateway.fleet.pools.values())
        limit = value_limit(max(contexts, default=0))
        if await asyncio.to_thread(most_values, stored + self.body, limit) > limit:
            message = f"The request holds more than {limit} commas and brackets."
            raise ApiError(400, message, code="context_length_exceeded")
        return await asyncio.to_thread(read)

    async def respond(self, value: object, status: int = 200) -> None:
        self.status = status
        await respond(self.send, status, encode(value), self.trace.headers)

    async def generate(self, request: Request, reply: Reply) -> None:
        self.find(request.model)
        request.conversation = self._conversation() or request.conversation
        outlet = Outlet(self.send, reply.stream_type)
        request.trace, outlet.own_headers = self.trace, self.trace.headers
        self._answer = outlet, reply
        serving = self.gateway.serve(self.tenant, request, reply, outlet, self.arrived_s)
        if await while_connected(self.receive, serving):
            self.status = 200

    async def fail(self, error: ApiError, error_body: Callable[[ApiError], bytes]) -> None:
        """Sends the error as the reply, or as the last event of a stream that has begun."""
        self.status, error.request_id = error.status, self.trace.request_id.decode()
        if self._answer and self._answer[0].opened:
            outlet, reply = self._answer
            await outlet.finish(reply.error_event(error))
            return
        headers: list[Header] = [*self.trace.headers]
        if error.retry_after_s is not None:
            headers.append((b"retry-after", b"%d" % max(ceil(error.retry_after_s), 1)))
        await respond(self.send, error.status, error_body(error), headers)

    def _conversation(self) -> bytes | None:
        for session, branch in _CONVERSATION_HEADERS:
            if name := self.headers.get(session):
                return name + b"\n" + self.headers.get(branch, b"")
        return None


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    # A path, or a pattern for the whole of one.
    path: str | re.Pattern[str]
    handle: Callable[[Visit], Awaitable[None]]
    error_body: Callable[[ApiError], bytes]
    # Who may call it.
    access: Literal["tenant", "admin", "anyone"] = "tenant"
    # Where dialects share a path, a header that only this one's clients send.
    header: bytes | None = None


class Routes:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._by_path: dict[str, list[Route]] = {}
        self._by_pattern: list[tuple[re.Pattern[str], Route]] = []
        for route in sorted(routes, key=lambda route: route.header is None):
            if isinstance(route.path, str):
                self._by_path.setdefault(route.path, []).append(route)
            else:
                self._by_pattern.append((route.path, route))

    def at(self, path: str, headers: Mapping[bytes, bytes]) -> list[tuple[Route, dict[str, str]]]:
        """The routes at this path, of any method, each with its parameters."""
        found: list[tuple[Route, dict[str, str]]]
        if path in self._by_path:
            found = [(route, {}) for route in self._by_path[path]]
        else:
            matches = ((route, pattern.fullmatch(path)) for pattern, route in self._by_pattern)
            found = [(route, match.groupdict()) for route, match in matches if match]
        return [each for each in found if each[0].header is None or each[0].header in headers]
