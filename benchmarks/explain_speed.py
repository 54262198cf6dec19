"""Times `warmroute explain` on large made-up logs of several shapes, and takes its peak memory.

python -m warmroute.benchmarks.explain_speed [--megabytes 1000] [SHAPE...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import click
from msgspec.json import encode

Messages = list[dict[str, str]]
_GAP_S = 0.25


class _Writer:
    """Text that repeats only by chance, made quickly."""

    def __init__(self) -> None:
        self.random = Random(0)
        letters = "etaoinshrdlucmfw"
        words = ("".join(self.random.choices(letters, k=2 + n % 7)) for n in range(400_000))
        self._text = "".join(word + (" " if n % 12 else ". ") for n, word in enumerate(words))

    def say(self, role: str, length: int) -> dict[str, str]:
        start = self.random.randrange(len(self._text) - length)
        return {"role": role, "content": self._text[start : start + length]}


def _conversations(at_once: int, turns: int, system: int, said: int) -> Iterator[Messages]:
    writer = _Writer()
    opening = writer.say("system", system)
    histories = [[opening] for _ in range(at_once)]
    while True:
        history = writer.random.choice(histories)
        if len(history) > 2 * turns:
            del history[1:]
        history.append(writer.say("user", writer.random.randint(said // 2, 3 * said // 2)))
        yield history
        history.append(writer.say("assistant", said // 2))


def _unique() -> Iterator[Messages]:
    writer = _Writer()
    for number in count():
        question = writer.say("user", 880)
        yield [question | {"content": f"{number} {question['content']}"}]


def _stamped(requests: Iterator[Messages]) -> Iterator[Messages]:
    for number, (system, *rest) in enumerate(requests):
        yield [system | {"content": f"Time: {_time(number)}\n{system['content']}"}, *rest]


def _time(number: int) -> str:
    return datetime.fromtimestamp(1_790_000_000 + number * _GAP_S, UTC).isoformat()


SHAPES: dict[str, Callable[[], Iterator[Messages]]] = {
    "agents": lambda: _conversations(20, 120, 20_000, 2000),
    "agents-with-clock": lambda: _stamped(_conversations(20, 120, 20_000, 2000)),
    "chats": lambda: _conversations(2000, 30, 2000, 100),
    "small-unique": _unique,
    "small-with-clock": lambda: _stamped(_conversations(1, 1, 650, 170)),
}


def _write(path: Path, shape: str, size: int) -> None:
    with path.open("wb") as file:
        for number, messages in enumerate(SHAPES[shape]()):
            body = {"model": "gpt-5", "messages": messages}
            size -= file.write(encode({"timestamp": _time(number), "body": body}) + b"\n")
            if size <= 0:
                return


def _run(log: Path) -> tuple[dict[str, Any], float, Any]:
    command = [sys.executable, "-m", "warmroute.cluster", "explain", "--json", str(log)]
    started_s = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException("`warmroute explain` failed")
    return json.loads(output), time.monotonic() - started_s, used


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, type=click.Choice(list(SHAPES)))
@click.option("--megabytes", default=100, show_default=True, help="Of each log.")
def main(shapes: tuple[str, ...], megabytes: int) -> None:
    click.echo(f"{'shape':18} {'requests':>10} {'wall s':>7} {'CPU s':>7} {'peak MB':>8}  findings")
    for shape in shapes or SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            _write(log := Path(folder, "log.jsonl"), shape, megabytes * 10**6)
            report, wall_s, used = _run(log)
        causes = ", ".join(finding["cause"] for finding in report["findings"]) or "none"
        click.echo(
            f"{shape:18} {report['requests']:10,} {wall_s:7.1f} "
            f"{used.ru_utime + used.ru_stime:7.1f} {used.ru_maxrss / 1024:8.0f}  {causes}"
        )


if __name__ == "__main__":
    main()
