"""`warmroute usage`."""

import json
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from warmroute.cluster.client import Admin, admin_command
from warmroute.cluster.errors import UserError
from warmroute.cluster.explain_command import price_options

_HOUR_S = 3600


def _moment_s(context: click.Context, option: click.Parameter, given: str | None) -> int | None:
    """The store counts by the hour, so a time stands for the start of its hour."""
    if given is None:
        return None
    text = given.strip().upper()
    if ago := re.fullmatch(r"(\d{1,5}) ?([HD])", text):
        moment_s = time.time() - int(ago[1]) * _HOUR_S * (24 if ago[2] == "D" else 1)
    else:
        try:
            moment = datetime.fromisoformat(f"{text}-01" if len(text) == 7 else text)
        except ValueError:
            forms = "2027-01, 2027-01-31, 2027-01-31T09:00, 24h or 7d"
            raise click.BadParameter(f"{given!r} is not like {forms}") from None
        moment_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return max(0, int(moment_s) // _HOUR_S * _HOUR_S)


def _written(time_s: int | None) -> str | None:
    return None if time_s is None else time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(time_s))


@admin_command
@click.option(
    "--since",
    "since_s",
    metavar="TIME",
    callback=_moment_s,
    help="Like 2027-01, 2027-01-31T09:00 (UTC) or 7d (ago). Default: from the first request.",
)
@click.option(
    "--until", "until_s", metavar="TIME", callback=_moment_s, help="Not included. Default: now."
)
@click.option("--tenant", metavar="NAME", help="Only this tenant.")
@click.option("--model", metavar="NAME", help="Only this model.")
@price_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV in place of a table.")
def usage(
    admin: Admin,
    since_s: int | None,
    until_s: int | None,
    price_path: Path | None,
    price_flags: tuple[str, ...],
    as_json: bool,
    as_csv: bool,
    **wanted: str | None,
) -> None:
    """Show tokens, GPU time saved and charges by tenant and model."""
    from warmroute.cluster import tables
    from warmroute.cluster.price_file import read_overrides
    from warmroute.router.money.chargeback import COLUMNS, charged, total

    if as_json and as_csv:
        raise UserError("give --json or --csv, not both")
    if since_s is not None and until_s is not None and until_s <= since_s:
        raise UserError("--until must be in a later hour than --since")
    prices = read_overrides(price_path, price_flags)
    query = f"since_s={since_s or 0}" + ("" if until_s is None else f"&until_s={until_s}")
    rows = [
        charged(row, prices)
        for row in admin.call("GET", f"/admin/usage?{query}")["usage"]
        if all(name in (None, row[key]) for key, name in wanted.items())
    ]
    since, until = _written(since_s), _written(until_s)
    if as_json:
        report = {"since": since, "until": until, "usage": rows, "total": total(rows)}
        click.echo(json.dumps(report, indent=2))
    elif as_csv:
        click.echo(tables.as_csv(COLUMNS, rows), nl=False)
    else:
        whose = "".join(f"of the {key} {name} " for key, name in wanted.items() if name is not None)
        scope = f"{whose}from {since or 'the first request'} until {until or 'now'}"
        _show(rows, total(rows), scope)


def _show(rows: list[dict[str, Any]], total: dict[str, Any], scope: str) -> None:
    from warmroute.cluster.tables import as_money, plain_console, table

    def cells(row: dict[str, Any]) -> dict[str, str]:
        saved_s = row["gpu_saved_s"]
        kinds = "read", "written", "uncached", "output"
        return {
            "tenant": row["tenant"] or "(none)",
            "model": row["model"],
            "requests": f"{row['requests']:,}",
            **{kind: f"{row[f'{kind}_tokens']:,}" for kind in kinds},
            "hit share": f"{row['hit_share']:.0%}",
            "GPU saved": f"{saved_s / _HOUR_S:,.1f} h" if saved_s > _HOUR_S else f"{saved_s:.1f} s",
        } | {
            name.replace("_", " "): "no price" if row[name] is None else as_money(row[name])
            for name in ("charge", "uncached_charge")
            if total["charge"] is not None
        }

    console = plain_console()
    if not rows:
        console.print(f"No usage {scope}.")
        return
    lines = [*map(cells, rows), cells(total | {"tenant": "Total", "model": ""})]
    console.print(f"Usage {scope}")
    console.print(table(lines, list(lines[0])[2:]))
    if any(row["charge"] is None for row in rows):
        console.print("To charge for a model, give its `input` price with --price or --prices.")
