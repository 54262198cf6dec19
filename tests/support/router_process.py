"""Routers in processes of their own that share a port, without Ray. They can be killed and frozen.

The parent writes lines of JSON: first the settings, and then each new list of peers.
"""

import asyncio
import gc
import json
import socket
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import uvicorn
import uvloop

from warmroute.protos.trust import Trust
from warmroute.router.app import Router, RouterSettings
from warmroute.router.team import TeamSettings

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]


@dataclass
class RouterProcess:
    process: asyncio.subprocess.Process
    peer_address: str
    # A port of its own, besides the shared one.
    url: str


class RouterProcesses:
    def __init__(self, trust, agents, port):
        self.url = f"http://{HOST}:{port}"
        self.routers = []
        self.processes = []
        self._settings = {"secret": trust.secret, "agents": list(agents), "port": port}

    async def add(self):
        process = await start_module(__name__)
        self.processes.append(process)
        write_line(process, self._settings)
        router = RouterProcess(process, *json.loads(await process.stdout.readline()))
        self.routers = [each for each in self.routers if each.process.returncode is None] + [router]
        for each in self.routers:
            write_line(each.process, [peer.peer_address for peer in self.routers])
        return router


@asynccontextmanager
async def run_routers(count, trust, agents):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reserved.bind((HOST, 0))
        routers = RouterProcesses(trust, agents, reserved.getsockname()[1])
        try:
            await asyncio.gather(*(routers.add() for _ in range(count)))
            yield routers
        finally:
            for process in routers.processes:
                if process.returncode is None:
                    process.kill()
                await process.wait()


async def start_module(name):
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        sys.executable, "-m", name, stdin=pipe, stdout=pipe, cwd=ROOT
    )


def write_line(process, value):
    process.stdin.write(json.dumps(value).encode() + b"\n")


async def parents_lines():
    while line := await asyncio.to_thread(sys.stdin.readline):
        yield json.loads(line)


async def _main():
    lines = parents_lines()
    given = await anext(lines)
    router = Router(RouterSettings(trust=Trust(given["secret"]), team=TeamSettings()))
    await router.start()
    router.set_agents(given["agents"])
    gc.freeze()
    own = socket.create_server((HOST, 0))
    shared = socket.create_server((HOST, given["port"]), reuse_port=True)
    config = uvicorn.Config(router, lifespan="off", ws="none", log_config=None, access_log=False)
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([own, shared]))
    print(json.dumps([router.peer_address, f"http://{HOST}:{own.getsockname()[1]}"]), flush=True)
    async for peers in lines:
        router.set_peers(peers)
    server.should_exit = server.force_exit = True
    await serving
    await router.close()


if __name__ == "__main__":
    uvloop.run(_main())
