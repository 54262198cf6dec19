"""Reads a workload's file, which is held in memory whole."""

from collections.abc import Callable
from pathlib import Path

from warmroute.benchmarks.workload import BenchError
from warmroute.router.explain import lines
from warmroute.router.explain.lines import Row

__all__ = ["Row", "read_rows"]

MAX_LINES = 2_000_000


def read_rows(path: Path, take: Callable[[Row], None]) -> None:
    """Give each object in the file to `take`, which raises ValueError to refuse it."""

    def take_within_limit(row: Row, number: int) -> None:
        if number > MAX_LINES:
            raise ValueError(f"a file may have at most {MAX_LINES:,} lines")
        take(row)

    try:
        with path.open("rb", buffering=0) as file:
            lines.read_rows(file, str(path), take_within_limit)
    except OSError as error:
        raise BenchError(f"Cannot read {path}: {error}") from error
    except lines.LogError as error:
        raise BenchError(str(error)) from error
