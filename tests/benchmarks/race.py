"""`make race`: the live race over weightless vLLM engines, which only the tests can start."""

import asyncio
import json
from dataclasses import asdict

import click

from tests.support.vllm import weightless_fleet
from warmroute.benchmarks.race import ENTRANTS, run_race, show_race
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scale import Scale, cut_sessions, head
from warmroute.benchmarks.study import load_workload
from warmroute.benchmarks.terminal import progress_bar
from warmroute.benchmarks.workload import BenchError
from warmroute.workers.engine.profile import Profile

ENGINES = 4
BLOCK_SIZE = 16
# vllm-router reads events only over TCP. With port 0, vLLM binds VLLM_HOST_IP, which is loopback.
EVENTS = {
    "enable_kv_cache_events": True,
    "publisher": "zmq",
    "endpoint": "tcp://*:0",
    "replay_endpoint": "tcp://*:0",
}
POSITIVE = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("trace", default="agents")
@click.option("--router", "routers", type=click.Choice(list(ENTRANTS)), multiple=True)
@click.option("--load", "loads", type=POSITIVE, multiple=True, default=(0.75, 1.25))
@click.option("--speed", "speeds", type=POSITIVE, multiple=True)
@click.option("--requests", type=click.IntRange(1), default=1200)
@click.option("--pauses", "pauses_s", type=POSITIVE, default=600.0)
@click.option("--scale-clock", type=POSITIVE, default=25.0)
@click.option("--json", "json_file", type=click.File("w", lazy=False))
def main(trace, routers, loads, speeds, requests, pauses_s, scale_clock, json_file):
    """Race every router, or each --router, on TRACE.

    Each --load is a multiple of the simulated knee; --speed gives speeds outright. Each session
    ends after --pauses seconds of pauses, and the first --requests of what is left are sent.
    """
    scale = Scale(tokens=32, clock=scale_clock)
    profile = scale.profile(Profile())
    try:
        workload = load_workload(trace, workers=ENGINES, seed=0, block_tokens=None, model=None)
        workload = scale.workload(head(cut_sessions(workload, pauses_s), requests))
        setup = Setup(workload, ENGINES, profile, scale.slo, scale.timeout_s, seed=0)
        click.echo(f"Starting {ENGINES} engines", err=True)
        with start_engines(profile) as engines, progress_bar() as progress:
            race = asyncio.run(
                run_race(
                    setup,
                    [engine.url for engine in engines],
                    routers or [name for name, entrant in ENTRANTS.items() if entrant.default],
                    speeds=speeds,
                    knee_multiples=loads,
                    progress=progress,
                    on_heat=announce,
                )
            )
    except BenchError as error:
        raise click.ClickException(str(error)) from error
    show_race(setup, race)
    if json_file:
        json.dump(asdict(race), json_file, indent=2)


def start_engines(profile):
    return weightless_fleet(
        ENGINES,
        profile=profile,
        block_size=BLOCK_SIZE,
        capacity_blocks=profile.cache_tokens // BLOCK_SIZE,
        context_tokens=profile.context_tokens,
        extra_arguments=("--kv-events-config", json.dumps(EVENTS)),
    )


def announce(heat):
    live = heat.live
    click.echo(
        f"{live.policy} at speed {live.speed:g}: hit share {live.hit_share:.3f}, "
        f"mean TTFT {live.ttft_mean_s:.3f} s, {live.failed} failed; "
        f"simulated {heat.predicted.hit_share:.3f}, {heat.predicted.ttft_mean_s:.3f} s; "
        f"trip {1000 * heat.frictions.trip_s:.1f} ms, {heat.duration_s:.0f} s, "
        f"cores {heat.busy_share:.0%} busy",
        err=True,
    )


if __name__ == "__main__":
    main()
