"""`warmroute explain`. Its work is imported only when it runs, so that --help is quick."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from warmroute.cluster.errors import UserError

_F = TypeVar("_F", bound=Callable[..., Any])
_UNITS_S = {"s": 1.0, "ms": 1e-3}


def price_options(command: _F) -> _F:
    one = click.option(
        "--price",
        "price_flags",
        multiple=True,
        metavar="KEY=N",
        help="A price for a million tokens of every model, like input=2 or read=0.1. Repeatable.",
    )
    file = click.option(
        "--prices", "price_path", type=Path, metavar="FILE", help="Prices by model, in YAML."
    )
    return file(one(command))


@click.command()
@click.argument("logs", metavar="LOG...", nargs=-1, required=True)
@click.option(
    "--provider",
    type=click.Choice(["anthropic", "openai", "gemini", "self-hosted"], case_sensitive=False),
    help="Whose caching rules apply. Default: told from each request's model.",
)
@click.option("--tokenizer", metavar="M", help="A hub name or a folder. Default: estimate tokens.")
@price_options
@click.option(
    "--time-unit",
    type=click.Choice(list(_UNITS_S)),
    help="Of times that count from the log's start. Default: s.",
)
@click.option("--skip-bad-lines", is_flag=True, help="Go on past lines that cannot be read.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of text.")
def explain(
    logs: tuple[str, ...],
    provider: str | None,
    tokenizer: str | None,
    price_path: Path | None,
    price_flags: tuple[str, ...],
    time_unit: str | None,
    skip_bad_lines: bool,
    as_json: bool,
) -> None:
    """Say why logged requests missed the cache, and what to change.

    LOG has one OpenAI, Anthropic or Gemini request a line, and may be gzipped; - is standard
    input. Give two files of one request each to compare them. Nothing leaves this machine.
    """
    from warmroute.cluster.explain_output import explain_with_progress, show_report
    from warmroute.cluster.price_file import read_overrides
    from warmroute.router.explain.report import Options

    options = Options(
        provider,
        _token_counter(tokenizer) if tokenizer else None,
        read_overrides(price_path, price_flags),
        _UNITS_S[time_unit] if time_unit else None,
        skip_bad_lines,
    )
    show_report(explain_with_progress(logs, options), as_json)


def _token_counter(model: str) -> Callable[[str], int]:
    from warmroute.router.prompt import Tokenizer

    try:
        encoder = Tokenizer.load(model).encoder
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of {model}: {error}") from error
    return lambda text: len(encoder.encode([text])[0])
