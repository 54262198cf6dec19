"""Reads request bodies from a file: one JSON object, an array of them, or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from warmroute.cluster.errors import UserError

MAX_FILE_BYTES = 256 << 20
_MAX_PROBLEMS = 10
_SPACE = re.compile(r"\s*")
_SPACE_OR_COMMA = re.compile(r"[\s,]*")
_NEXT_ROW = re.compile(r"^\{|\Z", re.MULTILINE)
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")

Body = dict[str, Any]


def read_bodies(path: Path) -> list[tuple[int, Body]]:
    """Each with the line that it starts on. Raises UserError, naming the bad rows."""
    text = _read_text(path)
    bodies, problems, line, counted = [], [], 1, 0
    for start, value in _values(text):
        line, counted = line + text.count("\n", counted, start), start
        if isinstance(value, dict):
            bodies.append((line, value))
            continue
        cause = value if isinstance(value, Exception) else "a request must be a JSON object"
        problems.append(f"{path}:{line}: {cause}")
        if len(problems) == _MAX_PROBLEMS:
            break
    if problems or not bodies:
        raise UserError("\n".join(problems) or f"{path} holds no requests")
    return bodies


def api_of(body: Body) -> str | None:
    """A body of plain messages is taken for OpenAI's, since it means the same in both."""
    if "messages" in body:
        blocks = (
            b for message in _objects(body["messages"]) for b in _objects(message.get("content"))
        )
        is_anthropic = (
            "system" in body
            or any("input_schema" in tool for tool in _objects(body.get("tools")))
            or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
        )
        return "messages" if is_anthropic else "chat"
    signs = {"contents": "gemini", "input": "responses", "prompt": "completions"}
    return next((api for key, api in signs.items() if key in body), None)


def _objects(value: Any) -> Iterator[Body]:
    return (item for item in (value if isinstance(value, list) else ()) if isinstance(item, dict))


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        # Outside strings line ends are only space, and inside them they are escaped.
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def _values(text: str) -> Iterator[tuple[int, Any]]:
    """Each row's offset, with its value or with why it has none."""

    def past(gap: re.Pattern[str], at: int) -> int:
        found = gap.match(text, at)
        return found.end() if found else at

    at, end, decoder = past(_SPACE, 0), len(text.rstrip()), json.JSONDecoder()
    if is_array := text.startswith("[", at):
        if text[end - 1] != "]":
            yield end - 1, ValueError("the file opens an array, and does not end with its `]`")
            return
        at, end = at + 1, end - 1
    while (at := past(_SPACE_OR_COMMA, at)) < end:
        try:
            value, after = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
            value = ValueError(f"not valid JSON: {cause}")
            next_row = _NEXT_ROW.search(text, at + 1)
            after = end if is_array or next_row is None else next_row.start()
        yield at, value
        at = after
