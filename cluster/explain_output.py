"""What `warmroute explain` shows: its progress, then its report."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import IO, Any

import click
from rich.console import Console
from rich.padding import Padding
from rich.progress import Progress
from rich.text import Text

from warmroute.benchmarks.printable import printable
from warmroute.cluster.errors import UserError
from warmroute.cluster.tables import as_money, plain_console, table
from warmroute.router.explain.examples import Example
from warmroute.router.explain.lines import BadLine, LogError
from warmroute.router.explain.report import Finding, Options, Report, explain
from warmroute.router.money.bill import Money

_RULES = {
    "anthropic": "Anthropic's rules",
    "openai": "OpenAI's rules",
    "gemini": "Gemini's rules",
    "self-hosted": "a self-hosted prefix cache",
}
# Shares that are closer than this are not told apart.
_SAME_SHARE = 0.01
_ONE_LINE: dict[str, Any] = {"no_wrap": True, "overflow": "ellipsis"}


def explain_with_progress(paths: Sequence[str], options: Options) -> Report:
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as bar:

        def opened() -> Iterator[tuple[str, IO[bytes]]]:
            for path in paths:
                with open(sys.stdin.fileno() if path == "-" else path, "rb", 0) as file:
                    size = os.fstat(file.fileno()).st_size if file.seekable() else 0
                    bar.reset(task, total=size or None)
                    name = "standard input" if path == "-" else path
                    yield name, bar.wrap_file(file, size, task_id=task) if size else file

        def on_progress(replayed: int, requests: int) -> None:
            if not replayed:
                bar.reset(task, description="Replaying", total=requests)
            bar.update(task, completed=replayed)

        task = bar.add_task("Reading", total=None)
        try:
            return explain(opened(), options, on_progress)
        except BadLine as error:
            raise UserError(printable(f"{error}. --skip-bad-lines goes on past it.")) from None
        except LogError as error:
            raise UserError(printable(str(error))) from None
        except OSError as error:
            name = error.filename or "a temporary file (see TMPDIR)"
            raise UserError(printable(f"Cannot use {name}: {error.strerror}")) from None


def show_report(report: Report, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(asdict(report), indent=2))
        return
    console = plain_console()
    about = "about " * report.tokens_are_estimated
    console.print(f"{_counted(report.requests)}, {about}{report.prompt_tokens:,} prompt tokens")
    rules = " and ".join(_RULES[provider] for provider in report.providers)
    console.print(f"Hit share: {report.hit_share:.0%} under {rules}", style="bold")
    if report.prefix_cache_hit_share - report.hit_share >= _SAME_SHARE:
        console.print(
            f"A cache with no minimum, markers or expiry: {report.prefix_cache_hit_share:.0%}"
        )
    if report.expired_tokens >= _SAME_SHARE * report.prompt_tokens:
        console.print(f"{report.expired_tokens:,} tokens came back after their lifetime had ended")
    if report.logged_hit_share is not None:
        console.print(f"The usage in the log says {report.logged_hit_share:.0%}")
    if pair := report.first_difference:
        if pair.now or pair.was:
            console.print("\nThe first difference", style="bold")
            _indented(console, _example(pair))
        else:
            console.print("\nThe prompts are the same, as far as the shorter one goes.")
    for number, finding in enumerate(report.findings, 1):
        console.print(f"\n{number}. {finding.summary}", style="bold")
        _indented(console, _finding(finding, report))
    if not report.findings:
        console.print("\nNo findings: nothing in these prompts keeps much from being cached.")
    elif len(report.findings) > 1:
        share = _share(
            report.hit_share_with_all_fixes, report.prefix_cache_hit_share_with_all_fixes
        )
        console.print(f"\nWith every fix: {share}", style="bold")
    _show_money(console, report.money)
    if report.findings:
        costs = as_money(report.cost_with_all_fixes), as_money(report.money.logged_cost)
        console.print(
            "With every fix they would cost about {}, against {} as logged.".format(*costs)
        )
    console.print()
    for note in (*report.notes, *report.money.notes):
        console.print(printable(note), style="dim")


def _counted(requests: int) -> str:
    return f"{requests:,} request{'s' * (requests != 1)}"


def _indented(console: Console, lines: list[Text]) -> None:
    for line in lines:
        console.print(Padding(line, (0, 0, 0, 3), expand=False))


def _share(at_provider: float, in_prefix_cache: float) -> str:
    if in_prefix_cache - at_provider < _SAME_SHARE:
        return f"{at_provider:.0%}"
    return f"{at_provider:.0%} ({in_prefix_cache:.0%} with no minimum, markers or expiry)"


def _finding(finding: Finding, report: Report) -> list[Text]:
    lost = f"{finding.lost_tokens:,} tokens lost, in {_counted(finding.requests)}"
    if finding.hidden_tokens:
        lost += f"; {finding.hidden_tokens:,} more once the causes that hide it are fixed"
    share = _share(finding.hit_share, finding.prefix_cache_hit_share)
    gain = f"Hit share with this fix: {report.hit_share:.0%} -> {share}"
    if finding.hit_share_with_fixes_above - finding.hit_share >= _SAME_SHARE:
        gain += f"; with those above too, {finding.hit_share_with_fixes_above:.0%}"
    return [Text(lost), *_example(finding.example), Text(f"Fix: {finding.fix}"), Text(gain)]


def _example(example: Example) -> list[Text]:
    where = f"In {example.place} of {example.request}, against {example.earlier_request}:"
    same = printable(example.same)
    if not (example.now or example.was):
        return [Text(printable(where)), Text(f"  both have  {same}")]
    return [
        Text(printable(where)),
        Text.assemble("  was  ", same, (printable(example.was), "red"), **_ONE_LINE),
        Text.assemble("  now  ", same, (printable(example.now), "green"), **_ONE_LINE),
        Text(" " * (7 + Text(same).cell_len) + "^"),
    ]


def _show_money(console: Console, money: Money) -> None:
    def row(
        name: str, cost: float, uncached: float, hits: str = "", calls: str = ""
    ) -> dict[str, str]:
        change = f"{cost / uncached - 1:+.0%}" if uncached and cost != uncached else ""
        return {
            "mode": name,
            "cost": as_money(cost),
            "against no cache": change,
            "hit share": hits,
            "pays from call": calls,
        }

    rows = [
        row("No cache", money.uncached_cost, money.uncached_cost),
        row("As logged", money.logged_cost, money.uncached_cost),
    ]
    for mode in money.modes:
        calls = str(mode.break_even_calls or "never")
        rows.append(row(mode.mode, mode.cost, mode.uncached_cost, f"{mode.hit_share:.0%}", calls))
    prices = ", ".join(
        f"{model or '(no model)'} at {price['input']:g} ({price['source']})"
        for model, price in list(money.prices.items())[:5]
    )
    console.print("\nCost of these prompts as they are, in dollars", style="bold")
    console.print(printable(f"A million input tokens: {prices}"))
    console.print(table(rows, list(rows[0])[1:]))
    gaps = ", ".join(
        f"{share:.0%} within {f'{s // 3600} h' if s >= 3600 else f'{s // 60} min'}"
        for s, share in money.returns_within_s.items()
    )
    console.print(f"Of the tokens that came back as a prefix: {gaps}")
    console.print(money.advice, style="bold")
