"""Tables for the terminal and for spreadsheets, in which users' text stays text."""

import csv
import io
from collections.abc import Container, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table

from warmroute.benchmarks.printable import printable


def plain_console() -> Console:
    # Names come from users and engines, so they are not read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def table(rows: Sequence[Mapping[str, str]], figures: Container[str]) -> Table:
    """Each row maps headings to cells. The columns of `figures` are aligned to the right."""
    columns = (
        Column(name, justify="right") if name in figures else Column(name, overflow="fold")
        for name in (rows[0] if rows else ())
    )
    made = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        made.add_row(*map(printable, row.values()))
    return made


def as_csv(headings: Sequence[str], rows: Sequence[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(headings)
    writer.writerows([_cell(row[heading]) for heading in headings] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:f}"
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 0.1 or not amount else f"{amount:.4f}"
