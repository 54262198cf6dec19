"""`warmroute drain`, `resume`, `restart` and `scale`. Each waits, and shows what changes."""

import re
import time
from collections.abc import Callable, Collection
from typing import Any
from urllib.parse import quote

import click

from warmroute.cluster.client import Admin, admin_command
from warmroute.cluster.errors import UserError

_POLL_S = 0.25

Worker = dict[str, Any]


def _workers(admin: Admin, names: Collection[str]) -> list[Worker]:
    """An engine's name stands for all its data-parallel ranks."""
    everyone = (worker for model in admin.status()["models"] for worker in model["workers"])
    return [worker for worker in everyone if {worker["name"], _engine(worker)} & {*names}]


def _engine(worker: Worker) -> str:
    return re.sub(r"-dp\d+$", "", worker["name"])


def _describe(worker: Worker) -> str:
    if worker["state"] != "draining":
        return str(worker["state"])
    leased_tokens = worker["leased_blocks"] * worker["block_size"]
    step = "handing over its prefixes" if worker["usable"] else "finishing its requests"
    return f"draining, {step}: {worker['in_flight']} running, {leased_tokens:,} tokens leased"


def _follow(admin: Admin, names: Collection[str], done: Callable[[list[Worker]], bool]) -> None:
    shown: dict[str, str] = {}
    while True:
        workers = _workers(admin, names)
        now = dict.fromkeys(shown, "stopped") | {w["name"]: _describe(w) for w in workers}
        is_over = done(workers)
        for name, state in now.items():
            # A worker that is about to stop is still up at first.
            if state != shown.get(name, None if is_over else "up"):
                click.echo(f"{name}: {state}")
        shown = now
        if is_over:
            return
        time.sleep(_POLL_S)


def _await_new(admin: Admin, names: Collection[str], old_urls: Collection[str] = ()) -> None:
    """Waits until these workers have new engines that serve and are warm."""
    old = set(old_urls)

    def warm(workers: list[Worker]) -> bool:
        # Once an engine has gone, its successor may take the same port.
        old.intersection_update(worker["url"] for worker in workers if worker["state"] != "down")
        cold = {_engine(w) for w in workers if w["state"] != "up" or w["url"] in old}
        if not cold and {*names} <= {_engine(worker) for worker in workers}:
            return True
        for each in admin.call("GET", "/admin/launched")["launched"]:
            if each["name"] in names and each["problem"]:
                raise UserError(f"{each['name']} did not start: {each['problem']}")
        return False

    _follow(admin, names, warm)


@admin_command
@click.argument("worker")
def drain(admin: Admin, worker: str) -> None:
    """Take WORKER out of service, without failing a request.

    It hands its prefixes to the others and finishes its requests. The drain goes on if this command
    is interrupted. It lasts until `warmroute resume WORKER`, or until the worker's engine restarts.
    """
    names = admin.call("POST", f"/admin/workers/{quote(worker, safe='')}/drain")["workers"]

    def drained(workers: list[Worker]) -> bool:
        if any(each["state"] in ("up", "warming") for each in workers):
            raise UserError(f"{worker} was resumed or restarted, and takes requests again")
        return all(each["state"] != "draining" for each in workers)

    _follow(admin, names, drained)


@admin_command
@click.argument("worker")
def resume(admin: Admin, worker: str) -> None:
    """Undo a drain: send requests to WORKER again."""
    names = admin.call("DELETE", f"/admin/workers/{quote(worker, safe='')}/drain")["workers"]
    _follow(admin, names, lambda _: True)


@admin_command
@click.argument("names", metavar="[WORKER]...", nargs=-1)
def restart(admin: Admin, names: tuple[str, ...]) -> None:
    """Replace launched workers one by one.

    Each is drained, and its successor is warm before the next one's turn. With no WORKER, all are
    replaced. It stops at the first that does not start.
    """
    launched = [each["name"] for each in admin.call("GET", "/admin/launched")["launched"]]
    if not launched:
        raise UserError("every engine is attached: `warmroute drain` one, then restart it yourself")
    for name in names:
        if name not in launched:
            raise UserError(f"{name} is not one of the launched workers: {', '.join(launched)}")
    # Those that are out go first, since a worker can be spared only while another serves.
    up = {_engine(worker) for worker in _workers(admin, launched) if worker["state"] == "up"}
    for name in sorted(dict.fromkeys(names or launched), key=up.__contains__):
        old_urls = [worker["url"] for worker in _workers(admin, [name])]
        admin.call("POST", f"/admin/launched/{quote(name, safe='')}/restart")
        click.echo(f"Restarting {name}")
        _await_new(admin, [name], old_urls)


@admin_command
@click.argument("workers", metavar="N", type=click.IntRange(min=1))
@click.option("--model", metavar="NAME", help="A model or a group, if several are launched.")
def scale(admin: Admin, workers: int, model: str | None) -> None:
    """Give a launched model N workers. New ones are warmed, and spare ones drained first."""
    change = admin.call("POST", "/admin/scale", {"workers": workers, "model": model})
    if added := change["added"]:
        click.echo(f"Starting {', '.join(added)}")
        _await_new(admin, added)
    elif removed := change["removed"]:
        click.echo(f"Stopping {', '.join(removed)}")
        _follow(admin, removed, lambda left: all(each["state"] == "down" for each in left))
    else:
        click.echo("Nothing to change")
