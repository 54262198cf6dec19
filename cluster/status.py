"""`warmroute status`."""

import json
from typing import Any

import click

from warmroute.cluster.client import Admin
from warmroute.cluster.tables import plain_console, table

_FIGURES = "requests", "cached tokens", "leased"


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
        console.print(table([_row(worker) for worker in model["workers"]], _FIGURES))


def _readiness(part: dict[str, Any]) -> str:
    return "ready" if part["ready"] else "not ready"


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
