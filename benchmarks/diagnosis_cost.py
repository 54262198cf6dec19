"""The CPU time that explaining misses adds to the router's, for each request.

Two routers get the same requests in turn, in front of engines that do no work. One explains misses
and the other does not, and they swap in each round. Both hash each message, as part of reading it.
Only the router's own process is counted, without Ray. Linux only.
"""

import asyncio
import secrets
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import aiohttp
import click
import psutil
import uvicorn
import uvloop
from rich import box
from rich.console import Console
from rich.table import Column, Table

from warmroute.benchmarks import MODEL
from warmroute.benchmarks.local_fleet import free_port
from warmroute.benchmarks.overhead_cases import CASES, Case, ChatWriter, Post
from warmroute.benchmarks.peer_programs import Peer, becomes_ready
from warmroute.benchmarks.stub_engine import run_stub
from warmroute.protos.trust import Trust
from warmroute.router import gateway
from warmroute.router.app import Router, RouterSettings
from warmroute.router.process import tune_process
from warmroute.workers.agent import run_agents

MEASURED = (
    CASES["1k"],
    CASES["1k-follow-up"],
    replace(CASES["400k"], conversations=4),
    replace(CASES["400k-follow-up"], conversations=1),
)
_ENGINES = 2
_SETTLE_S = 0.1


async def _serve(port: int, secret: str, agents: Sequence[str]) -> None:
    router = Router(RouterSettings(trust=Trust(secret)))
    await router.start()
    router.set_agents(agents)
    witnesses, names = router.fleet.witnesses, vars(gateway)
    outline = names["outline"]

    def switch(is_on: bool) -> None:
        names["outline"] = outline if is_on else lambda *_: None
        witnesses[:] = [router.journal] if is_on else []

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, switch, True)
    loop.add_signal_handler(signal.SIGUSR2, switch, False)
    tune_process()
    config = uvicorn.Config(router, port=port, lifespan="off", log_config=None, proxy_headers=False)
    await uvicorn.Server(config).serve()


@asynccontextmanager
async def _router(writer: ChatWriter) -> AsyncIterator[Peer]:
    secret, port, addresses = secrets.token_hex(), free_port(), []
    async with AsyncExitStack() as stack:
        for number in range(_ENGINES):
            url = await stack.enter_async_context(run_stub(MODEL, writer.prompts, 0))
            agents = run_agents(f"w{number}", url, trust=Trust(secret))
            addresses += [agent.address for agent in await stack.enter_async_context(agents)]
        command = [sys.executable, "-P", "-m", "warmroute.benchmarks.diagnosis_cost", "--serve"]
        process = stack.enter_context(subprocess.Popen([*command, str(port), secret, *addresses]))
        stack.callback(process.kill)
        url = f"http://127.0.0.1:{port}"
        if not await asyncio.to_thread(becomes_ready, f"{url}/health", process):
            raise click.ClickException("A router did not start.")
        yield Peer(url, psutil.Process(process.pid))


async def _round(
    session: aiohttp.ClientSession, on: Peer, off: Peer, posts: tuple[list[Post], list[Post]]
) -> tuple[float, float]:
    """The CPU time for each measured request, with diagnosis and without."""

    async def send(some: list[Post]) -> list[float]:
        await asyncio.sleep(_SETTLE_S)
        for at, (path, body) in enumerate(some):
            for router in (on, off) if at % 2 else (off, on):
                async with session.post(router.url + path, data=body) as reply:
                    text = await reply.read()
                if reply.status != 200 or ("x-warmroute-cache" in reply.headers) != (router is on):
                    raise click.ClickException(f"A router answered {reply.status}: {text[:300]!r}")
        await asyncio.sleep(_SETTLE_S)
        # Linux's clock of a process's CPU time.
        return [time.clock_gettime(~router.process.pid << 3 | 2) for router in (on, off)]

    on.process.send_signal(signal.SIGUSR1)
    off.process.send_signal(signal.SIGUSR2)
    before_s, after_s = await send(posts[0]), await send(posts[1])
    return (after_s[0] - before_s[0]) / len(posts[1]), (after_s[1] - before_s[1]) / len(posts[1])


async def measure(cases: Sequence[Case], rounds: int) -> dict[str, list[tuple[float, float]]]:
    """By case, each round's CPU time for a request, with diagnosis and without."""
    writer = ChatWriter(MODEL, None)
    async with _router(writer) as one, _router(writer) as other, aiohttp.ClientSession() as session:
        pairs = [(one, other), (other, one)]
        for pair in pairs:  # To warm them up.
            await _round(session, *pair, writer.round(cases[0]))
        return {
            case.title: [
                await _round(session, *pairs[at % 2], writer.round(case)) for at in range(rounds)
            ]
            for case in cases
        }


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(2), default=8, show_default=True)
def main(rounds: int) -> None:
    names = "without, µs", "with, µs", "added", "least", "most"
    columns = (Column(name, justify="right") for name in names)
    title = f"The router's CPU time for a request, mean of {rounds} rounds"
    table = Table(Column(), *columns, title=title, box=box.SIMPLE_HEAD)
    for case, rounds_s in uvloop.run(measure(MEASURED, rounds)).items():
        on_s, off_s = map(statistics.fmean, zip(*rounds_s, strict=True))
        added = [on / off - 1 for on, off in rounds_s]
        shares = (f"{share:+.1%}" for share in (on_s / off_s - 1, min(added), max(added)))
        table.add_row(case, f"{off_s * 1e6:,.0f}", f"{on_s * 1e6:,.0f}", *shares)
    Console().print(table)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        uvloop.run(_serve(int(sys.argv[2]), sys.argv[3], sys.argv[4:]))
    else:
        main()
