"""Reads JSON Lines files, and names the line of any fault."""

import gzip
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from warmroute.benchmarks.workload import BenchError

MAX_LINE_CHARACTERS = 64 << 20
MAX_LINES = 2_000_000

Row = dict[str, Any]


def read_rows(path: Path, take: Callable[[Row], None]) -> None:
    """Give each object in the file to `take`, which raises ValueError to refuse it."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Bytes that are not UTF-8 pass here, so that the decoder can fail on their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
                try:
                    if number > MAX_LINES:
                        raise ValueError(f"a file may have at most {MAX_LINES:,} lines")
                    if len(line) == MAX_LINE_CHARACTERS:
                        raise ValueError(f"a line must be under {MAX_LINE_CHARACTERS:,} characters")
                    if not line.isspace():
                        take(_decode(line))
                except (ValueError, msgspec.MsgspecError, RecursionError) as error:
                    raise BenchError(f"{path}, line {number}: {error}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise BenchError(f"Cannot read {path}: {error}") from error


def _decode(line: str) -> Row:
    try:
        return msgspec.json.decode(line, type=Row)
    except UnicodeError as error:
        raise ValueError("not UTF-8 text; save it as UTF-8, or name it .gz if gzipped") from error
    except msgspec.DecodeError as error:
        raise ValueError(f"expected one JSON object a line ({error})") from error
