"""Three regions on one machine. Each is a `warmroute up`, with a Ray cluster of its own."""

import json
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import yaml

from warmroute.cluster import DEFAULT_MODEL
from warmroute.cluster.client import get_json
from warmroute.cluster.region_command import AUTHORITY, write_certificates

REGIONS = ("us", "eu", "asia")
_SENTENCE = "Page {} of a long report, which is slow to read but quick to remember. "


def write_configurations(
    folder: Path, addresses: Mapping[str, str], **shared: Any
) -> dict[str, Path]:
    """A file for each region, with its certificate and a store of its own beside it."""
    write_certificates(folder, tuple(addresses), days=365)
    shared = {"secret": secrets.token_hex(24)} | shared
    paths = {name: folder / f"{name}.yaml" for name in addresses}
    for name, path in paths.items():
        section = {
            "listen": addresses[name],
            "addresses": dict(addresses),
            "authority": f"{AUTHORITY}.pem",
            "certificate": f"{name}.pem",
            "key": f"{name}.key",
        }
        own = {"region": name, "regions": section, "store": f"{name}.db"}
        path.write_text(yaml.safe_dump(own | shared, sort_keys=False))
    return paths


def run_demo(first_port: int) -> int:
    """Returns an exit status."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    ports = dict(zip(REGIONS, range(first_port, first_port + 3), strict=True))
    keys = {"anywhere": secrets.token_hex(12), "europe": secrets.token_hex(12)}
    with tempfile.TemporaryDirectory(prefix="warmroute-regions-") as folder:
        paths = write_configurations(
            Path(folder),
            {name: f"127.0.0.1:{port + 3}" for name, port in ports.items()},
            tenants=[
                {"name": "anywhere", "keys": keys["anywhere"]},
                {"name": "europe", "keys": keys["europe"], "regions": "eu"},
            ],
            models=[{"engine": "sim", "workers": 1}],
        )
        fleets = [_start(name, path, ports[name]) for name, path in paths.items()]
        try:
            welcomed = False
            while not stop.wait(0.5) and all(fleet.poll() is None for fleet in fleets):
                if not welcomed and (welcomed := all(map(_is_joined, ports.values()))):
                    click.echo(_welcome(Path(folder), ports, keys))
        finally:
            for fleet in fleets:
                fleet.terminate()
            for fleet in fleets:
                fleet.wait()
    return 0 if stop.is_set() else 1


def _start(name: str, path: Path, port: int) -> subprocess.Popen[str]:
    fleet = subprocess.Popen(
        [sys.executable, "-P", "-m", "warmroute.cluster", "up", path, "--port", str(port)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    def relay() -> None:
        for line in fleet.stdout or ():
            # Its events and errors, without its own welcome.
            if line.startswith(("[", "Error")):
                with suppress(OSError):
                    click.echo(f"{name:4} {line}", nl=False)

    threading.Thread(target=relay, daemon=True).start()
    return fleet


def _is_joined(port: int) -> bool:
    with suppress(OSError):
        status = get_json(f"http://127.0.0.1:{port}/status", 5)
        return status["ready"] and all(region["models"] for region in status["regions"])
    return False


def _welcome(folder: Path, ports: Mapping[str, int], keys: Mapping[str, str]) -> str:
    message = {"role": "user", "content": "".join(map(_SENTENCE.format, range(300)))}
    body = folder / "request.json"
    body.write_text(json.dumps({"model": DEFAULT_MODEL, "messages": [message], "max_tokens": 4}))

    def curl(region: str, tenant: str) -> str:
        return (
            f"curl -i http://127.0.0.1:{ports[region]}/v1/chat/completions "
            f"-H 'Authorization: Bearer {keys[tenant]}' --json @{shlex.quote(str(body))}"
        )

    return (
        f"\nThree regions are ready. Their configurations are in {folder}.\n\n"
        f"Send a long prompt to us:\n{curl('us', 'anywhere')}\n\n"
        f"Send it to asia. x-warmroute-region shows that us serves it, from its cache:\n"
        f"{curl('asia', 'anywhere')}\n\n"
        f"A tenant that is limited to eu is refused in us:\n{curl('us', 'europe')}\n\n"
        f"`warmroute status --port {ports['us']}` shows the other regions as us sees them.\n"
        "The sim engine runs no model, so its text means nothing. Ctrl-C stops everything."
    )
