"""Tables for the terminal."""

from collections.abc import Container, Mapping, Sequence

from rich.console import Console
from rich.table import Column, Table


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
        made.add_row(*row.values())
    return made
