"""`warmroute bench`. The work is imported late, so that `--help` is instant."""

import os
from pathlib import Path
from typing import Any

import click

API_KEY_VARIABLE = "WARMROUTE_BENCH_API_KEY"


class _Positive(click.ParamType[float]):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = click.FLOAT.convert(value, param, ctx)
        if not 1e-6 <= number <= 1e6:
            self.fail(f"{value} is not between 0.000001 and 1000000.", param, ctx)
        return number


def _split(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [part.strip().lower() for value in values for part in value.split(",") if part.strip()]


def _speeds(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[float]:
    return sorted({_Positive().convert(part, param, ctx) for part in _split(ctx, param, values)})


def _writable(_ctx: click.Context, _param: click.Parameter, path: Path | None) -> Path | None:
    """Checked now, so that a long run is not lost at its end."""
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{path.parent} is not a folder that can be written to.")
    return path


_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.argument("trace", required=False)
@click.option(
    "--scenario",
    metavar="NAME",
    help="Simulate one of: leases, marked, drain, restart, hot-prefix, join, eviction, steady, "
    "flood. TRACE may then be left out.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    default=8,
    metavar="N",
    help="Simulated workers. A generator's load grows with them.",
)
@click.option(
    "--regions",
    type=click.IntRange(1, 16),
    default=1,
    metavar="N",
    help="Split the workers over regions 70 to 150 ms apart. TRACE is then `agents` if left out.",
)
@click.option(
    "--speed",
    "speeds",
    multiple=True,
    callback=_speeds,
    metavar="S[,S]...",
    help="Divides arrival times; several make a sweep.  [default: 1]",
)
@click.option(
    "--knee",
    is_flag=True,
    help="Find the best peer's highest speed in SLO; run at 0.5, 1 and 1.25 times it.",
)
@click.option(
    "--policy",
    "policies",
    multiple=True,
    callback=_split,
    metavar="P[,P]...",
    help="What to simulate.  [default: warmroute and every peer]",
)
@click.option(
    "--profile",
    metavar="NAME|FILE|URL",
    help="The engine's speed and cache size; a URL is timed live.  [default: 8b-h100]",
)
@click.option(
    "--save-profile",
    type=_OUTPUT,
    callback=_writable,
    help="Write that profile as JSON. TRACE may then be left out.",
)
@click.option(
    "--url",
    metavar="URL",
    help="Replay live against this OpenAI-compatible endpoint, with the API key in "
    f"${API_KEY_VARIABLE}.",
)
@click.option(
    "--api",
    type=click.Choice(["chat", "completions"]),
    default="chat",
    help="The route for live requests.",
)
@click.option(
    "--served-model",
    metavar="NAME",
    help="The model for live requests.  [default: the first that is listed]",
)
@click.option(
    "--model",
    metavar="NAME|FOLDER",
    help="Tokenize a request log for this model.  [default: estimate]",
)
@click.option(
    "--block-tokens",
    type=click.IntRange(1, 1 << 16),
    metavar="N",
    help="The block size of a file.  [default: 512 for a trace, 64 for a log]",
)
@click.option("--requests", type=click.IntRange(1), metavar="N", help="Use only the first N rows.")
@click.option(
    "--scale-tokens",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Divide all lengths by N.",
)
@click.option(
    "--scale-clock",
    type=_Positive(),
    default=1.0,
    help="Divide all times by this, pauses and the SLO included.",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=_Positive(),
    metavar="SECONDS",
    help="How long a client waits for a token.  [default: 300 / --scale-clock]",
)
@click.option("--seed", type=int, default=0, help="Seeds the generators and the simulation.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--report", type=_OUTPUT, callback=_writable, help="Write an HTML page of plots.")
def bench(**options: Any) -> None:
    """Load-test routing policies in virtual time, or a live endpoint.

    TRACE is a JSONL trace or request log, plain or gzipped, or one of the generators:
    chat, agents, documents, hot-prompt, no-reuse.
    """
    if options["regions"] > 1:
        if options["scenario"] is not None or options["url"] or options["scale_clock"] != 1:
            raise click.UsageError("--regions cannot go with --scenario, --url or --scale-clock.")
        if options["regions"] > options["workers"]:
            raise click.UsageError("Each region needs a worker: raise --workers.")
        options["trace"] = options["trace"] or "agents"
    if options["scenario"] is not None:
        unfit = any(options[name] for name in ("knee", "policies", "url", "report"))
        if (
            unfit
            or options["speeds"][1:]
            or options["scale_tokens"] > 1
            or options["scale_clock"] != 1
        ):
            raise click.UsageError(
                "--scenario takes one speed, and cannot go with --knee, --policy, --url, --report "
                "or --scale-*."
            )
    elif options["trace"] is None and options["save_profile"] is None:
        raise click.UsageError("Give a TRACE: a file, or a generator such as `chat`.")
    if options["knee"] and options["speeds"]:
        raise click.UsageError("--knee chooses the speeds, so --speed cannot be given with it.")
    if options["url"] and (options["knee"] or options["policies"]):
        raise click.UsageError("--knee and --policy are for simulations, and cannot go with --url.")

    from warmroute.benchmarks.command import Options, run
    from warmroute.benchmarks.workload import BenchError

    try:
        run(Options(**options, api_key=os.environ.get(API_KEY_VARIABLE, "").strip()))
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from error
