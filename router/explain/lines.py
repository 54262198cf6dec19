"""Reads files of JSON objects as people save them, and names the line of any fault."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, cast

import msgspec

MAX_LINE_CHARACTERS = 64 << 20

Row = dict[str, Any]

_ROW = msgspec.json.Decoder(Row)
_BETWEEN_ROWS = re.compile(r"[\s,\[\]]*")
_NOT_UTF8 = "not UTF-8 text; save it as UTF-8"


class LogError(Exception):
    """The message names the file, the line and the cause."""


class BadLine(LogError):
    """The lines after it can still be read."""


def read_rows(
    file: IO[bytes],
    name: str,
    take: Callable[[Row, int], None],
    skip: Callable[[BadLine], None] | None = None,
) -> None:
    """Gives `take` each object and its line's number. It raises ValueError to refuse one."""
    try:
        for number, row in _numbered(_as_text(file), name):
            try:
                take(decode(row) if isinstance(row, str) else row, number)
            except (ValueError, msgspec.MsgspecError, RecursionError) as error:
                fault = BadLine(f"{name}, line {number}: {error}")
                if skip is None:
                    raise fault from error
                skip(fault)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise LogError(f"Cannot read {name}: {error}") from error


def decode(text: str) -> Row:
    try:
        return _ROW.decode(text)
    except UnicodeError:
        raise ValueError(_NOT_UTF8) from None
    except msgspec.DecodeError as error:
        try:
            # Loggers write NaN, and cut text in the middle of an emoji. Files that have been
            # joined have a byte order mark inside.
            return _mended(json.loads(text.lstrip("\ufeff")))
        except ValueError:
            raise ValueError(f"expected one JSON object a line ({error})") from None


def _mended(value: Any) -> Row:
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    row: Row = json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return row


def _as_text(file: IO[bytes]) -> IO[str]:
    data: Any = io.BufferedReader(cast(io.RawIOBase, file), 1 << 20)
    if data.peek(2).startswith(b"\x1f\x8b"):
        data = gzip.GzipFile(fileobj=data)
    wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes that are not UTF-8 pass here, so that the decoder can fail on their line.
    return io.TextIOWrapper(data, "utf-16" if wide else "utf-8-sig", "surrogateescape")


def _numbered(text: IO[str], name: str) -> Iterator[tuple[int, str | Row]]:
    is_first = True
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS), ""), 1):
        if len(line) == MAX_LINE_CHARACTERS:
            limit = f"a line must be under {MAX_LINE_CHARACTERS:,} characters"
            raise LogError(f"{name}, line {number}: {limit}")
        if line.isspace():
            continue
        if is_first and (re.match(r"\s*\[\s*(\{|$)", line) or line.rstrip()[-1] in "{[,"):
            yield from _document(line + text.read(MAX_LINE_CHARACTERS), name, number)
            return
        is_first = False
        yield number, line


def _document(text: str, name: str, number: int) -> Iterator[tuple[int, Row]]:
    """Objects that span lines, alone or in an array."""
    if len(text) > MAX_LINE_CHARACTERS:
        limit = f"over {MAX_LINE_CHARACTERS:,} characters, a file must have one object a line"
        raise LogError(f"{name}: {limit}. `jq -c` writes that.")
    first, start, end = number, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            text[start:end].encode()
            row = _mended(value)
        except json.JSONDecodeError as error:
            place = f"{name}, line {first + error.lineno - 1}"
            raise LogError(f"{place}: not JSON ({error.msg})") from None
        except (ValueError, RecursionError) as error:
            cause = _NOT_UTF8 if isinstance(error, UnicodeError) else error
            raise LogError(f"{name}, line {number}: {cause}") from None
        yield number, row
