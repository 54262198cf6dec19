"""`warmroute status`."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPException
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table

from warmroute.cluster import ADMIN_KEY_VARIABLE
from warmroute.cluster.errors import UserError


class NotAllowed(OSError):
    """The server wants a key, or another one."""


def get_json(url: str, timeout_s: float = 5, key: str | None = None) -> Any:
    """Raises OSError, with a short cause, if the server does not answer with JSON."""
    # A proxy named in the environment is for the internet, not for a fleet's own servers.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url)
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with opener.open(request, timeout=timeout_s) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        kind = NotAllowed if error.code in (401, 403) else OSError
        raise kind(f"it answered {error.code} {error.reason}") from None
    except urllib.error.URLError as error:
        raise OSError(getattr(error.reason, "strerror", None) or error.reason) from None
    except (ValueError, HTTPException):
        raise OSError("its answer is not JSON") from None


def show_status(url: str, as_json: bool) -> None:
    admin_key = os.environ.get(ADMIN_KEY_VARIABLE, "").strip()
    try:
        status = get_json(f"{url}/status", key=admin_key)
        if not isinstance(status, dict) or not {"region", "models"} <= status.keys():
            raise OSError("another program answered")
    except NotAllowed as error:
        raise UserError(
            f"{url} would not show its status ({error}). "
            f"Set {ADMIN_KEY_VARIABLE} to the `admin_key` in its configuration."
        ) from None
    except OSError as error:
        raise UserError(
            f"no warmroute is running at {url} ({error}). "
            "Start one with `warmroute up`, or name its port with --port."
        ) from None
    if as_json:
        click.echo(json.dumps(status, indent=2))
        return
    # Names come from users and engines, so they are not read as markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(f"Region {status['region']} at {url}: {_readiness(status)}")
    if status["store_problem"]:
        console.print(f"The store cannot be used: {status['store_problem']}")
    for model in status["models"]:
        console.print(f"\n{model['name']}: {_readiness(model)}, {model['queued']} queued")
        for key in ("aliases", "adapters"):
            if model[key]:
                console.print(f"{key}: {', '.join(model[key])}")
        if model["problem"]:
            console.print(f"problem: {model['problem']}")
        console.print(_worker_table(model["workers"]))


def _readiness(part: dict[str, Any]) -> str:
    return "ready" if part["ready"] else "not ready"


def _worker_table(workers: list[dict[str, Any]]) -> Table:
    words = [Column(name, overflow="fold") for name in ("worker", "state", "residency")]
    figures = [Column(name, justify="right") for name in ("requests", "cached tokens")]
    table = Table(*words, *figures, Column("engine", overflow="fold"), box=None, pad_edge=False)
    for worker in workers:
        held, room = (
            worker[key] * worker["block_size"] for key in ("resident_blocks", "capacity_blocks")
        )
        table.add_row(
            worker["name"],
            "up" if worker["usable"] else "down",
            worker["knowledge"],
            str(worker["in_flight"]),
            f"{'?' if worker['knowledge'] == 'blind' else f'{held:,}'} of {room:,}",
            worker["url"],
        )
    return table
