"""The router's HTTP server and client with nothing between: the least that a request can cost it.

It reads no JSON, keeps no state and sends everything to one engine.
"""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import uvicorn

from warmroute.benchmarks.local_fleet import free_port
from warmroute.benchmarks.peer_programs import Peer, becomes_ready
from warmroute.router.asgi import Receive, Scope, Send, read_body
from warmroute.router.connections import Connections, post_head
from warmroute.router.process import tune_process

_MAX_BODY_BYTES = 1 << 26


@contextmanager
def bare_relay(engine_url: str) -> Iterator[Peer]:
    port = free_port()
    with subprocess.Popen([sys.executable, "-P", "-m", __name__, str(port), engine_url]) as process:
        try:
            if not becomes_ready(url := f"http://127.0.0.1:{port}", process):
                raise RuntimeError("The bare relay did not start.")
            yield Peer(url, psutil.Process(process.pid))
        finally:
            process.kill()


def main(port: int, engine_url: str) -> None:
    connections = Connections()

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        status, body = 200, await read_body(dict(scope["headers"]), receive, _MAX_BODY_BYTES)
        if not body:
            await send({"type": "http.response.start", "status": status, "headers": []})
        else:
            connection = await connections.take(engine_url)
            status = await connection.post(post_head(engine_url, scope["path"], None), body)
            await send({"type": "http.response.start", "status": status, "headers": []})
            while data := await connection.read():
                await send({"type": "http.response.body", "body": data, "more_body": True})
            connections.give_back(engine_url, connection)
        await send({"type": "http.response.body", "body": b""})

    tune_process()
    uvicorn.run(
        relay,
        port=port,
        lifespan="off",
        log_config=None,
        proxy_headers=False,
        timeout_keep_alive=3600,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
