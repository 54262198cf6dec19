"""Breaks a live fleet of sim engines under load. Fails if a client noticed more than it must."""

from collections.abc import Sequence
from math import inf

import click
import uvloop

from warmroute.benchmarks.faults.episodes import FAULTS
from warmroute.benchmarks.faults.run import run_faults
from warmroute.benchmarks.terminal import new_table, show

_COUNTS = {
    "right": "Answered rightly",
    "doomed": "Had to fail",
    "lost": "Lost",
    "twice": "Answered twice",
    "wrong": "Wrong text",
    "abroad": "Left region",
}
_TIMES = ("Longest pause, s", "Back in, s", "Exact in, s")
_LEGEND = (
    "Caught: calls that were using the part when it broke.",
    "Had to fail, and did so visibly: those on a killed router, and those of a tenant whose only",
    "region had no engine. Back and exact: until the part served again and until the last wrong",
    "prediction, from the repair of an engine or link, or the death of an agent or router.",
)


def _seconds(value: float | None) -> str:
    return "" if value is None else "never" if value == inf else f"{value:.1f}"


@click.command(help=__doc__)
@click.option(
    "--fault", "names", type=click.Choice(list(FAULTS)), multiple=True, default=list(FAULTS)
)
@click.option("--seed", type=int, default=0, show_default=True, help="Of the conversations.")
def main(names: Sequence[str], seed: int) -> None:
    result = uvloop.run(run_faults(names, seed, lambda name: click.echo(name, err=True)))
    table = new_table("Fault", ["Caught", *_COUNTS.values(), *_TIMES])
    for row in result.rows:
        counts = [row.caught, *(row.verdicts[verdict] for verdict in _COUNTS)]
        times = row.longest_pause_s, row.back_s, row.exact_s
        table.add_row(row.fault, *map(str, counts), *map(_seconds, times))
    confined = (
        f"Engines computed {result.confined_at_home} prompts of the confined tenant in its region, "
        f"and {result.confined_abroad} outside it."
    )
    problems = [line for problem in result.problems for line in problem.splitlines()]
    show(["Faults under load, on simulated engines"], [table], [*_LEGEND, confined, *problems])
    raise SystemExit(bool(problems))


if __name__ == "__main__":
    main()
