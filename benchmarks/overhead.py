"""The CPU time and latency that warmroute, smg and vllm-router each add to a request.

All get the same requests, one at a time, in front of engines that do no work. An unseen prompt
shares no message with any before it. A follow-up repeats a conversation and adds up to 1 KB. Chunks
are measured on 100 streams at once, of 100 tokens a second. Further tables have the stall that a
long prompt causes another stream, and the cost of each of warmroute's dialects. Linux only.
"""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import aiohttp
import click
import uvloop
from rich import box
from rich.console import Console
from rich.table import Column, Table

from warmroute.benchmarks import MODEL, overhead_start
from warmroute.benchmarks.bare_relay import bare_relay
from warmroute.benchmarks.local_fleet import LocalFleet, local_fleet
from warmroute.benchmarks.overhead_cases import CASES, Case, ChatWriter, Post
from warmroute.benchmarks.overhead_dialects import DIALECTS
from warmroute.benchmarks.overhead_stalls import CHUNKS_PER_PROMPT, stalls_s
from warmroute.benchmarks.peer_programs import PROGRAMS, peer_program
from warmroute.benchmarks.stub_engine import run_stub

OURS, DIRECT = "warmroute", "direct"
REPLICA, AGENTS = "(replica)", "(agents)"
BARE, TOKENIZER = "(bare)", "(tokenizer)"
_DIALECT_CASES = ("1k", "32k-follow-up", "400k-follow-up", "chunk")
_ENGINES = 2
_TOKEN_S = 0.01
# Time for the heartbeats that a request causes to arrive, and be counted with it.
_SETTLE_S = 0.05
_IDLE_S = 2.0

# By case, then by column: a figure in seconds for each round.
Figures = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Target:
    name: str
    url: str
    # The processes that each column of the CPU table sums.
    pids: dict[str, list[int]]

    def cpu_s(self) -> dict[str, float]:
        # Linux's clock of a process's CPU time. /proc rounds the same count to 10 ms.
        return {
            column: sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
            for column, pids in self.pids.items()
        }


def _our_pids(fleet: LocalFleet) -> dict[str, list[int]]:
    processes = fleet.processes()
    agents = [each.pid for each in processes if "".join(each.cmdline()).endswith(":worker")]
    others = [each.pid for each in processes if each.pid not in agents]
    return {OURS: others, REPLICA: [fleet.router_process().pid], AGENTS: agents}


@asynccontextmanager
async def run_targets(
    writer: ChatWriter, peers: Sequence[str], arguments: Sequence[str] = ()
) -> AsyncIterator[list[Target]]:
    """Each router over engines of its own, and an engine with no router."""
    async with AsyncExitStack() as stack:

        async def engines() -> list[str]:
            stubs = [run_stub(writer.model, writer.prompts, _TOKEN_S) for _ in range(_ENGINES)]
            return [await stack.enter_async_context(stub) for stub in stubs]

        targets = [Target(DIRECT, (await engines())[0], {})]
        # Started in a thread, since they wait for the engines on this loop.
        ours = local_fleet(*arguments, *(f"--attach={url}" for url in await engines()))
        fleet = await asyncio.to_thread(stack.enter_context, ours)
        targets.append(Target(OURS, fleet.url, _our_pids(fleet)))
        for name in peers:
            program = peer_program(name, await engines(), "--policy", "cache_aware")
            peer = await asyncio.to_thread(stack.enter_context, program)
            pids = [each.pid for each in (peer.process, *peer.process.children(recursive=True))]
            targets.append(Target(name, peer.url, {name: pids}))
        bare = await asyncio.to_thread(stack.enter_context, bare_relay((await engines())[0]))
        yield [*targets, Target(BARE, bare.url, {BARE: [bare.process.pid]})]


async def _ask(session: aiohttp.ClientSession, url: str, post: Post, case: Case) -> float:
    """The time to the reply's first bytes."""
    headers = {"Content-Type": "application/json"}
    started_s = time.perf_counter()
    async with session.post(url + post.path, data=post.body, headers=headers) as reply:
        data = await reply.content.readany()
        first_s = time.perf_counter() - started_s
        data += await reply.content.read()
    # Responses repeats the text at the end.
    if reply.status != 200 or data.count(b'" word"') < case.output_tokens:
        raise click.ClickException(f"{url} answered {reply.status}: {data[:500]!r}")
    return first_s


async def _round(
    session: aiohttp.ClientSession, target: Target, case: Case, posts: tuple[list[Post], list[Post]]
) -> tuple[dict[str, float], float]:
    """CPU time by column for each request or chunk, and the median latency."""
    earlier, measured = posts
    for post in earlier:
        await _ask(session, target.url, post, case)
    await asyncio.sleep(_SETTLE_S)
    before_s = target.cpu_s()
    asks = (_ask(session, target.url, post, case) for post in measured)
    times_s = await asyncio.gather(*asks) if case.per_chunk else [await ask for ask in asks]
    await asyncio.sleep(_SETTLE_S)
    units = len(measured) * case.output_tokens
    cpu_s = {name: (after_s - before_s[name]) / units for name, after_s in target.cpu_s().items()}
    return cpu_s, statistics.median(times_s)


async def measure_dialects(
    target: Target, column: str, writer: ChatWriter, cases: Sequence[Case], rounds: int
) -> Figures:
    """One of the target's columns of CPU time, by dialect. Dialects take turns in each round."""
    cpu: Figures = defaultdict(lambda: defaultdict(list))
    async with aiohttp.ClientSession() as session:
        for case in [*cases] * rounds:
            for dialect in DIALECTS:
                cpu_s, _ = await _round(session, target, case, writer.round(case, dialect))
                cpu[case.title][dialect].append(cpu_s[column])
    return cpu


async def measure(
    targets: Sequence[Target], writer: ChatWriter, cases: Sequence[Case], rounds: int
) -> tuple[Figures, Figures]:
    """CPU time for each request or chunk, and median latency. Routers take turns in each round."""
    cpu: Figures = defaultdict(lambda: defaultdict(list))
    latency: Figures = defaultdict(lambda: defaultdict(list))
    async with aiohttp.ClientSession() as session:
        for case in [*cases] * rounds:
            posts = writer.round(case)
            for target in targets:
                cpu_s, latency_s = await _round(session, target, case, posts)
                if not case.per_chunk:
                    latency[case.title][target.name].append(latency_s)
                for column, each_s in cpu_s.items():
                    cpu[case.title][column].append(each_s)
            cpu[case.title][TOKENIZER].append(0 if case.per_chunk else writer.tokenize_s)
    for columns in latency.values():
        direct_s = statistics.median(columns.pop(DIRECT))
        for name in columns:
            columns[name] = [each_s - direct_s for each_s in columns[name]]
    return cpu, latency


async def measure_stalls(targets: Sequence[Target], writer: ChatWriter, case: Case) -> Figures:
    """The longest delay to a running stream's chunks during each of the case's prompts."""
    _, posts = writer.round(case)
    stream = writer.timed_stream(CHUNKS_PER_PROMPT * len(posts))
    each: dict[str, list[float]] = {}
    async with aiohttp.ClientSession() as session:
        for target in targets:
            prompts = [partial(_ask, session, target.url, post, case) for post in posts]
            each[target.name] = await stalls_s(target.url + stream.path, stream.body, prompts)
    return {"Median prompt": each, "Worst prompt": {name: [max(each[name])] for name in each}}


async def _idle_shares(targets: Sequence[Target]) -> dict[str, float]:
    before_s = [target.cpu_s() for target in targets]
    await asyncio.sleep(_IDLE_S)
    return {
        column: (after_s - start_s[column]) / _IDLE_S
        for target, start_s in zip(targets, before_s, strict=True)
        for column, after_s in target.cpu_s().items()
    }


def _table(title: str, figures: Figures) -> Table:
    """With warmroute's figure over that of the best peer, if it has them."""
    columns = list(next(iter(figures.values())))
    compares = OURS in columns
    names = [*columns, "over best"] if compares else columns
    headings = (Column(name, justify="right", no_wrap=True) for name in names)
    table = Table(Column(no_wrap=True), *headings, title=title, box=box.SIMPLE_HEAD, padding=0)
    for case, rounds_s in figures.items():
        medians_s = {column: statistics.median(rounds_s[column]) for column in columns}
        cells = [f"{each_s * 1e6:,.0f}" for each_s in medians_s.values()]
        if compares:
            cells.append(f"{medians_s[OURS] / min(medians_s[peer] for peer in PROGRAMS):.2f}")
        table.add_row(case, *cells)
    return table


async def _report(
    console: Console, targets: Sequence[Target], writer: ChatWriter, names: list[str], rounds: int
) -> None:
    await measure(targets, writer, [CASES["1k"]], rounds=1)  # To warm them up.
    cpu, latency = await measure(targets, writer, [CASES[name] for name in names], rounds)
    idle = await _idle_shares(targets)
    console.print(_table(f"CPU time in µs, median of {rounds} rounds", cpu))
    console.print(
        f"{OURS} sums the router's replica, Ray's processes and the command, idle work and all. "
        "The agents run beside the engines, and are not in that sum. "
        f"{BARE} is the router's HTTP server and client with nothing between. "
        f"{TOKENIZER} is the new text's tokenizing alone, in a loop."
    )
    console.print("Idle, of a core:", ", ".join(f"{name} {idle[name]:.1%}" for name in idle), "\n")
    if latency:
        console.print(_table("Latency added to the first token in µs, median", latency))
    if "400k" in names:
        stalls = await measure_stalls(targets, writer, CASES["400k"])
        tokens = statistics.median(len(prompt.tokens) for prompt in writer.prompts.values())
        title = f"A stream's longest stall in µs, during an unseen prompt of {tokens:,.0f} tokens"
        console.print(_table(title, stalls))
    if cases := [CASES[name] for name in names if name in _DIALECT_CASES]:
        ours = next(target for target in targets if target.name == OURS)
        dialects = await measure_dialects(ours, REPLICA, writer, cases, rounds)
        console.print(_table("The replica's CPU time in µs, by dialect", dialects))
        console.print("`marked` is Anthropic with cache markers on the last two messages.")
        console.print("`stored` is Responses with `store` on, writing each whole input to SQLite.")


@click.command(help=__doc__)
@click.option(
    "--case",
    "names",
    type=click.Choice([*CASES, "start"]),
    multiple=True,
    default=[*CASES, "start"],
    help="`start` times `--help` and `up --engine sim`.",
)
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--model", default=MODEL, show_default=True, help="Only its tokenizer is loaded.")
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="In place of the model's own.",
)
def main(names: Sequence[str], rounds: int, model: str, chat_template: Path | None) -> None:
    console = Console(width=110)

    async def run(cases: list[str]) -> None:
        writer = ChatWriter(model, chat_template.read_text("utf-8-sig") if chat_template else None)
        arguments = [f"--chat-template={chat_template}"] if chat_template else []
        async with run_targets(writer, list(PROGRAMS), arguments) as targets:
            await _report(console, targets, writer, cases, rounds)

    if cases := [name for name in names if name in CASES]:
        uvloop.run(run(cases))
    if "start" in names:
        console.print(f"`warmroute --help` takes {overhead_start.help_s():.2f} s.")
        console.print(f"`warmroute up --engine sim` is ready in {overhead_start.up_s():.1f} s.")


if __name__ == "__main__":
    main()
