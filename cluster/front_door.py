"""The routers' HTTP server. Clients reach it directly: Serve's proxy would cost milliseconds a
request, and Serve's own direct ingress gives each replica another port."""

import asyncio
import errno
import logging
import os
import resource
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn

from warmroute.cluster.errors import UserError

_BACKLOG = 8192
# Longer than a load balancer keeps an idle connection.
_KEEP_ALIVE_S = 90
# A stopping server first asks its clients to reconnect, so that none is cut as it sends.
_LAME_DUCK_S = 2
_BIND_TRIES = 20
_BIND_RETRY_S = 0.1


async def take_port(stack: ExitStack, host: str, port: int, fleet: str | None) -> socket.socket:
    """A listening socket. Those of one `fleet` share the port, and the kernel spreads connections.

    The kernel would as gladly share it with any other program of this user, so the first router
    on a machine takes it alone, and leaves a mark that only its own fleet's routers accept.
    """
    mark = f"warmroute/{port}/{fleet}/"
    listener = stack.enter_context(
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    )
    # Otherwise a predecessor's closed connections hold the port for a minute.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for _ in range(_BIND_TRIES):
        is_ours = fleet is not None and f"@{mark}" in Path("/proc/net/unix").read_text("latin-1")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_ours)
        try:
            listener.bind((host, port))
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UserError(f"cannot listen at {host}, port {port}: {error.strerror}") from None
        # A sibling may be about to leave its mark.
        await asyncio.sleep(_BIND_RETRY_S)
    else:
        raise UserError(f"port {port} is in use by another program or another fleet")
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, fleet is not None)
    listener.listen(_BACKLOG)
    if fleet is not None:
        # An abstract socket lasts as long as its process, and is seen as far as the port is.
        stack.enter_context(socket.socket(socket.AF_UNIX)).bind(
            f"\0{mark}{listener.fileno()}.{os.getpid()}"
        )
    return listener


@asynccontextmanager
async def serving(app: Any, host: str, port: int, fleet: str | None) -> AsyncIterator[None]:
    """At the end it takes no more connections, and waits for the requests in progress."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 20), most_files))
    # Its messages may quote a request.
    logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
    settings = uvicorn.Config(
        app,
        interface="asgi3",
        lifespan="off",
        ws="none",
        access_log=False,
        log_config=None,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_lame_duck=_LAME_DUCK_S,
    )
    server = uvicorn.Server(settings)
    with ExitStack() as stack:
        running = asyncio.create_task(server.serve([await take_port(stack, host, port, fleet)]))
        try:
            yield
        finally:
            server.should_exit = True
            await running
