"""`warmroute status`."""

import json
from datetime import UTC, datetime
from typing import Any

import click

from warmroute.benchmarks.printable import printable
from warmroute.cluster.client import Admin
from warmroute.cluster.tables import plain_console, table

_FIGURES = "requests", "cached tokens", "leased", "round trip", "upload", "sent", "received"


def show_status(admin: Admin, as_json: bool) -> None:
    status = admin.status()
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    console = plain_console()
    console.print(f"Region {status['region']} at {admin.url}: {_readiness(status)}")
    if status["store_problem"]:
        console.print(f"The store cannot be used: {status['store_problem']}")
    for model in status["models"]:
        console.print(f"\n{model['name']}: {_readiness(model)}, {model['queued']} queued")
        for key in ("aliases", "adapters"):
            if model[key]:
                console.print(f"{key}: {', '.join(model[key])}")
        if model["problem"]:
            console.print(f"problem: {model['problem']}")
        if model["workers"]:
            console.print(table([_row(worker) for worker in model["workers"]], _FIGURES))
        else:
            console.print("Only other regions serve it.")
    if regions := status.get("regions"):
        expiry = datetime.fromtimestamp(status["certificate_expires_s"], UTC)
        console.print(f"\nOther regions. This one's certificate is valid until {expiry:%Y-%m-%d}.")
        console.print(table(list(map(_region_row, regions)), _FIGURES))
        for region in regions:
            if region["problem"]:
                console.print(printable(f"{region['name']}: {region['problem']}"))


def _readiness(part: dict[str, Any]) -> str:
    return "ready" if part["ready"] else "not ready"


def _region_row(region: dict[str, Any]) -> dict[str, str]:
    round_trip_s, rate = region["round_trip_s"], region["upload_bytes_per_s"]
    return {
        "region": region["name"],
        "state": "connected" if region["connected"] else "cut off",
        "round trip": f"{round_trip_s * 1000:.0f} ms" if round_trip_s else "?",
        "upload": f"{rate / 1e6:.1f} MB/s" if rate else "?",
        "sent": f"{region['forwarded']:,}",
        "received": f"{region['received']:,}",
        "address": region["address"],
    }


def _row(worker: dict[str, Any]) -> dict[str, str]:
    held, room, leased = (
        f"{worker[f'{kind}_blocks'] * worker['block_size']:,}"
        for kind in ("resident", "capacity", "leased")
    )
    return {
        "worker": worker["name"],
        "state": worker["state"],
        "residency": worker["knowledge"],
        "requests": str(worker["in_flight"]),
        "cached tokens": f"{'?' if worker['knowledge'] == 'blind' else held} of {room}",
        "leased": leased,
        "engine": worker["url"],
    }
