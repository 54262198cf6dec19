"""`warmroute prewarm` and `warmroute leases`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import click

from warmroute.cluster.client import Admin, Rejected, admin_command
from warmroute.cluster.errors import UserError
from warmroute.cluster.prewarm_file import Body, api_of, read_bodies

_PATHS = {
    "chat": "/v1/chat/completions",
    "completions": "/v1/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
    "gemini": "/v1beta/models/{model}:generateContent",
}
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_WHY_NOT = {
    "refused": "leases are off, or it does not fit their budget",
    "unplaced": "the router cannot tell its tokens",
    "short": "it is shorter than `min_lease_tokens`",
}
_AT_ONCE = 8
# Longer than a request can wait in the router's queue.
_WAIT_S = 3600


def _seconds(context: click.Context, option: click.Parameter, written: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", written.strip().lower())
    if not found or not float(found[1]):
        raise click.BadParameter(f"{written!r} is not a time like 90s, 5m, 1h or 7d")
    return float(found[1]) * _UNITS_S[found[2]]


def _call_for(body: Body, api: str | None, models: list[str]) -> tuple[str, Body]:
    """The path and the body. `models` are those that a body without one could mean."""
    api = api or api_of(body)
    if api is None:
        raise Rejected("it has none of `messages`, `input`, `contents` and `prompt`")
    if not body.get("model") and len(models) != 1:
        raise Rejected("it names no model; give one with --model")
    model = body.get("model") or models[0]
    if api == "gemini":
        name = quote(str(model).removeprefix("models/"), errors="replace")
        return _PATHS[api].format(model=name), {k: v for k, v in body.items() if k != "model"}
    # Anthropic's API requires a limit.
    return _PATHS[api], ({"max_tokens": 1} if api == "messages" else {}) | body | {"model": model}


def _outcome(result: dict[str, Any]) -> tuple[bool, str]:
    fates, tokens = result["markers"], f"{result['prompt_tokens']:,} tokens on {result['worker']}"
    why_not = _WHY_NOT[next((fate for fate in _WHY_NOT if fate in fates), "short")]
    if not result["leased_tokens"]:
        return False, f"computed {tokens}, but got no lease: {why_not}"
    leased = f"leased {result['leased_tokens']:,} of {tokens}"
    return (False, f"{leased}, but no more: {why_not}") if "refused" in fates else (True, leased)


@admin_command
@click.argument("path", metavar="FILE", type=Path)
@click.option(
    "--lifetime",
    "lifetime_s",
    default="1h",
    show_default=True,
    callback=_seconds,
    help="How long to keep each prompt after its last hit.",
)
@click.option("--tenant", metavar="NAME", help="Whose cache to warm, if there are tenants.")
@click.option("--model", metavar="NAME", help="For the requests that name none.")
@click.option(
    "--api",
    type=click.Choice(list(_PATHS), case_sensitive=False),
    help="Default: told from each request's fields.",
)
def prewarm(
    admin: Admin,
    path: Path,
    lifetime_s: float,
    tenant: str | None,
    model: str | None,
    api: str | None,
) -> None:
    """Compute the prompts in FILE, and keep them cached.

    FILE holds requests, as JSON or JSON Lines. Exits with status 1 unless every one is leased.
    """
    bodies = read_bodies(path)
    models = [model] if model else [each["name"] for each in admin.status()["models"]]
    query = urlencode({"lifetime_s": lifetime_s} | ({"tenant": tenant} if tenant else {}))

    def send(body: Body) -> tuple[bool, str]:
        try:
            route, body = _call_for(body, api, models)
            return _outcome(admin.call("POST", f"/admin/prewarm{route}?{query}", body, _WAIT_S))
        except Rejected as error:
            return False, error.message

    leased = 0
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        outcomes = threads.map(send, (body for _, body in bodies))
        for (line, _), (granted, text) in zip(bodies, outcomes, strict=True):
            click.echo(f"{path}:{line}: {text}")
            leased += granted
    if leased < len(bodies):
        raise UserError(f"only {leased} of {len(bodies)} leased")
    click.echo(f"{leased} of {len(bodies)} leased")


@admin_command
@click.option("--end", "to_end", metavar="ID", multiple=True, help="End this lease. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def leases(admin: Admin, to_end: tuple[str, ...], as_json: bool) -> None:
    """List or end the fleet's promises to keep prefixes cached."""
    from warmroute.cluster.tables import plain_console, table

    for lease_id in to_end:
        admin.call("DELETE", f"/admin/leases/{quote(lease_id, safe='')}")
        click.echo(f"Ended {lease_id}")
    if to_end:
        return
    held = admin.call("GET", "/admin/leases")["leases"]
    if as_json or not held:
        click.echo(json.dumps(held, indent=2) if as_json else "No leases")
        return
    rows = [
        {key: lease[key] for key in ("id", "model", "tenant", "worker")}
        | {"cached": "yes" if lease["cached"] else "no", "tokens": f"{lease['tokens']:,}"}
        | {key: str(timedelta(seconds=round(lease[f"{key}_s"]))) for key in ("left", "lifetime")}
        for lease in held
    ]
    plain_console().print(table(rows, figures=("tokens", "left", "lifetime")))
