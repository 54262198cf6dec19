"""`warmroute worker`: the command's options."""

from pathlib import Path
from typing import Any

import click

from warmroute.cluster import SECRET_VARIABLE


@click.command(epilog=f"Put the fleet's `secret` in {SECRET_VARIABLE}, or in CONFIG.yaml.")
@click.argument("config_path", metavar="[CONFIG.yaml]", required=False, type=Path)
@click.option("--router", required=True, metavar="URL", help="Where clients reach the fleet.")
@click.option("--attach", metavar="URL", help="A running vLLM, as the routers would reach it.")
@click.option("--model", metavar="M", help="A hub name or a folder, to launch.")
@click.option("--engine", type=click.Choice(["vllm", "torch", "sim"], case_sensitive=False))
@click.option(
    "--name", help="Unique in the fleet. Default: the engine's address, or this host's name."
)
@click.option(
    "--host", metavar="IP", help="To listen on. Default: the one that leads to the router."
)
@click.option(
    "--port",
    type=click.IntRange(1, 65000),
    metavar="P",
    help="A launched engine takes P, and agents the ports after it. Default: free ones.",
)
def worker(
    config_path: Path | None,
    router: str,
    name: str | None,
    host: str | None,
    port: int | None,
    **flags: Any,
) -> None:
    """Run one worker outside Ray, and have a running fleet route to it.

    Ctrl-C or SIGTERM drains it and then stops. A second one stops at once. CONFIG.yaml has one
    entry in `models`, which flags override.
    """
    from warmroute.cluster.worker_host import host_worker

    host_worker(config_path, flags, router, name, host, port or 0)
