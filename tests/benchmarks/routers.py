"""Plays one workload through one router, and through several on one port, over sim engines."""

import json
from dataclasses import asdict
from statistics import fmean

import click
import psutil
import uvloop

from tests.support.router_process import run_routers, start_module, write_line
from tests.support.watching import eventually
from warmroute.benchmarks.endpoint import open_endpoint
from warmroute.benchmarks.findings import OURS
from warmroute.benchmarks.knee import find_knee
from warmroute.benchmarks.runner import Setup, open_runner
from warmroute.benchmarks.scale import Scale, cut_sessions, head
from warmroute.benchmarks.study import load_workload, measure, speeds_around
from warmroute.benchmarks.terminal import progress_bar
from warmroute.benchmarks.workload import BenchError
from warmroute.protos.trust import PRIVATE
from warmroute.workers.engine.profile import Profile

ENGINES = 4
POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("trace")
@click.option("--routers", type=click.IntRange(2), default=4)
@click.option("--load", "loads", type=POSITIVE, multiple=True, default=(1.0, 1.25))
@click.option("--speed", "speeds", type=POSITIVE, multiple=True)
@click.option("--requests", type=click.IntRange(1), default=1200)
@click.option("--pauses", "pauses_s", type=POSITIVE, default=300.0)
@click.option("--scale-clock", type=POSITIVE, default=25.0)
@click.option("--repeats", type=click.IntRange(1), default=1)
def main(trace, routers, loads, speeds, requests, pauses_s, scale_clock, repeats):
    """Compare one router with --routers on TRACE, each run with new routers and empty caches.

    Each --load is a multiple of warmroute's own simulated knee; --speed gives speeds outright. Each
    session ends after --pauses seconds of pauses, and the first --requests that are left are sent.
    """
    scale = Scale(tokens=32, clock=scale_clock)
    try:
        workload = load_workload(trace, workers=ENGINES, seed=0, block_tokens=None, model=None)
        workload = scale.workload(head(cut_sessions(workload, pauses_s), requests))
        setup = Setup(workload, ENGINES, scale.profile(Profile()), scale.slo, scale.timeout_s, 0)
        with progress_bar() as progress:
            uvloop.run(compare(setup, routers, loads, speeds, repeats, progress))
    except BenchError as error:
        raise click.ClickException(str(error)) from error


async def compare(setup, routers, loads, speeds, repeats, progress):
    workers = await start_module("tests.support.worker_process")
    try:
        if not speeds:
            async with open_runner(setup, progress) as runner:
                knee = await find_knee(runner.run, [OURS])
            if knee is None:
                raise BenchError("This workload has no knee. Give a --speed.")
            click.echo(f"The simulated knee is speed {knee.speed:g}.")
            speeds = speeds_around(knee, loads)
        for speed in speeds:
            runs = {1: [], routers: []}
            for count in [*runs] * repeats:
                runs[count].append(await play(setup, workers, count, speed, progress))
            ttft_s = {count: fmean(run.ttft_mean_s for run in runs[count]) for count in runs}
            hits = {count: fmean(run.hit_share for run in runs[count]) for count in runs}
            click.echo(
                f"Speed {speed:g}: against one, {routers} routers have "
                f"{ttft_s[routers] / ttft_s[1] - 1:+.1%} mean TTFT and "
                f"{100 * (hits[routers] - hits[1]):+.1f} points of hit share."
            )
    finally:
        workers.kill()
        await workers.wait()


async def play(setup, workers, count, speed, progress):
    write_line(
        workers, {"secret": PRIVATE.secret, "workers": ENGINES, "profile": asdict(setup.profile)}
    )
    agents = json.loads(await workers.stdout.readline())
    async with run_routers(count, PRIVATE, agents) as team:
        for router in team.routers:
            # Opening one makes a trial request, which pays a router's first-request costs.
            async with open_endpoint(router.url) as endpoint:
                await eventually(lambda e=endpoint: in_touch(e, count))
        processes = [psutil.Process(router.process.pid) for router in team.routers]
        async with open_endpoint(team.url) as endpoint:
            before_s, _ = [cpu_s(process) for process in processes], psutil.cpu_percent()
            run, notes = await measure(setup, endpoint, f"{count} routers", speed, progress)
            busy = psutil.cpu_percent()
        spent_s = sorted(cpu_s(p) - s for p, s in zip(processes, before_s, strict=True))
    click.echo(
        f"  speed {speed:g}, {count} on the port: mean TTFT {1000 * run.ttft_mean_s:.1f} ms, "
        f"p90 {1000 * run.ttft_p90_s:.0f} ms, hit share {run.hit_share:.3f}, {run.failed} failed; "
        f"routers' CPU {' + '.join(f'{each:.1f}' for each in spent_s)} s, cores {busy:.0f}% busy"
    )
    for note in notes:
        click.echo(f"    {note}")
    return run


async def in_touch(endpoint, count):
    async with endpoint.session.get(endpoint.url / "status") as reply:
        routers = (await reply.json()).get("routers", ())
    return len(routers) == count and sum(router["leads"] for router in routers) == 1


def cpu_s(process):
    return sum(process.cpu_times()[:2])


if __name__ == "__main__":
    main()
