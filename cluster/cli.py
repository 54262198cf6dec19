"""The `warmroute` command. Each subcommand imports what it needs, so that --help is quick."""

import io
import sys
from pathlib import Path
from typing import Any

import click

from warmroute.cluster import DEFAULT_MODEL, DEFAULT_PORT
from warmroute.cluster.bench_command import bench
from warmroute.cluster.client import Admin, admin_command
from warmroute.cluster.explain_command import explain
from warmroute.cluster.lease_commands import leases, prewarm
from warmroute.cluster.region_command import regions
from warmroute.cluster.usage_command import usage
from warmroute.cluster.worker_command import worker
from warmroute.cluster.worker_commands import drain, restart, resume, scale


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="warmroute")
def main() -> None:
    """A cache-aware router for self-hosted LLMs."""
    # Prompts and names may have characters that the output's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@click.argument("config_path", metavar="[CONFIG.yaml]", required=False, type=Path)
@click.option(
    "--engine",
    type=click.Choice(["vllm", "torch", "sim"], case_sensitive=False),
    help="Default: vllm where vLLM and a GPU are present, else torch. sim runs no model.",
)
@click.option("--model", metavar="M", help=f"A hub name or a folder. Default: {DEFAULT_MODEL}.")
@click.option("--workers", type=int, metavar="N", help="Default: as many as the GPUs hold, or 2.")
@click.option("--routers", type=int, metavar="N", help="Router processes on one port. Default: 1.")
@click.option("--port", type=int, metavar="P", help=f"Default: {DEFAULT_PORT}.")
@click.option("--chat-template", metavar="FILE", help="A Jinja file to replace the model's own.")
@click.option(
    "--attach",
    multiple=True,
    metavar="URL",
    help="Route to a vLLM that is already running, and launch none. Repeat for each engine.",
)
def up(config_path: Path | None, attach: tuple[str, ...], **flags: Any) -> None:
    """Run a router and its workers on this machine, until Ctrl-C.

    Flags override CONFIG.yaml.
    """
    from warmroute.cluster.config_loader import load_config
    from warmroute.cluster.local_ray import ray_environment
    from warmroute.cluster.supervisor import supervise

    config = load_config(config_path, flags | {"attach": list(attach) or None})
    raise SystemExit(supervise("warmroute.cluster.driver", config, ray_environment()))


@admin_command
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def status(admin: Admin, as_json: bool) -> None:
    """Show a running router's models and workers."""
    from warmroute.cluster.status import show_status

    show_status(admin, as_json)


for command in (worker, regions, bench, explain):
    main.add_command(command)
# These call a running router.
for command in (status, usage, prewarm, leases, drain, resume, restart, scale):
    main.add_command(command)
