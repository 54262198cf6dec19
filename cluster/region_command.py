"""`warmroute regions`."""

import os
import re
from pathlib import Path

import click

from warmroute.cluster import DEFAULT_PORT
from warmroute.cluster.errors import UserError

AUTHORITY = "authority"


@click.group()
def regions() -> None:
    """Join fleets in several regions."""


@regions.command()
@click.argument("names", metavar="REGION...", nargs=-1, required=True)
@click.option("--folder", type=Path, default="certificates", show_default=True)
@click.option("--days", type=click.IntRange(1, 7300), default=825, show_default=True)
def certify(names: tuple[str, ...], folder: Path, days: int) -> None:
    """Make a certificate and a key for each region, in place of any that it has.

    The folder's authority signs them, and is made on first use.
    """
    for path in write_certificates(folder, names, days):
        click.echo(path)
    click.echo(f"Each region needs its two files and {AUTHORITY}.pem. None needs {AUTHORITY}.key.")


@regions.command()
@click.option(
    "--port",
    type=click.IntRange(1, 65530),
    default=DEFAULT_PORT,
    show_default=True,
    help="The first of six.",
)
def demo(port: int) -> None:
    """Run three regions of sim workers on this machine, until Ctrl-C."""
    from warmroute.cluster.region_demo import run_demo

    raise SystemExit(run_demo(port))


def write_certificates(folder: Path, names: tuple[str, ...], days: int) -> list[Path]:
    from warmroute.cluster import region_certificates as certificates
    from warmroute.cluster.config_fields import NAME

    for name in names:
        if not re.fullmatch(NAME, name) or name.lower() == AUTHORITY:
            raise UserError(f"{name} cannot be a region's name")
    own, key = folder / f"{AUTHORITY}.pem", folder / f"{AUTHORITY}.key"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if own.exists() or key.exists():
            made, authority = {}, (own.read_bytes(), key.read_bytes())
            certificates.check_key(*authority)
        else:
            made = {AUTHORITY: (authority := certificates.make_authority())}
        made |= {name: certificates.certify(name, authority, days) for name in names}
        return [
            _write(folder / f"{name}.{suffix}", text, mode)
            for name, pair in made.items()
            for suffix, text, mode in zip(("pem", "key"), pair, (0o644, 0o600), strict=True)
        ]
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"the authority in {folder} cannot sign: its file {error}") from None


def _write(path: Path, text: bytes, mode: int) -> Path:
    path.unlink(missing_ok=True)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(text)
    return path
