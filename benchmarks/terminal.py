"""The load test's table and progress bar."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn
from rich.table import Column, Table

from warmroute.benchmarks.findings import FIGURES, Findings
from warmroute.benchmarks.printable import printable

_STYLES = {"ours": "bold cyan", "best": "bold", "ratio": "cyan", "floor": "dim"}


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(
        "{task.description}",
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )


def new_table(first_heading: str, headings: Iterable[str]) -> Table:
    """Each heading is broken after its first word, to keep the columns narrow."""
    columns = [Column(heading.replace(" ", "\n", 1), justify="right") for heading in headings]
    return Table(first_heading, *columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)


def show(heading: Sequence[str], tables: Iterable[Table], remarks: Iterable[str]) -> None:
    # Names come from files, so they are never markup. A narrow window must not cut a figure.
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    console.print(*map(printable, heading), sep="\n")
    for table in tables:
        console.print()
        console.print(table)
    console.print()
    console.print(*map(printable, remarks), sep="\n")


def show_findings(findings: Findings) -> None:
    tables = []
    for speed in findings.speeds:
        table = new_table(f"Speed {speed:g}", (figure.heading for figure in FIGURES))
        for row in findings.rows(speed):
            table.add_row(row.label, *row.cells, style=_STYLES.get(row.kind))
        tables.append(table)
    show([findings.title, findings.setting], tables, findings.remarks())
