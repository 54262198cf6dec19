"""Finds the request, its time and its usage in a row of a log, whoever wrote the log."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any, NamedTuple

from warmroute.router.explain.lines import Row, decode

# Each in order of preference, in lower case and without punctuation.
_WRAPPERS = (
    *("body", "request", "requestbody", "params", "payload", "proxyserverrequest", "req"),
    *("inputbodyjson", "kwargs", "json", "data", "input", "content", "postdata", "text"),
)
_TIMES = (
    *("timestamp", "starttime", "startedat", "requesttime", "requesttimestamp", "requestedat"),
    *("requestcreatedat", "receivedat", "ts", "time", "createdat", "created", "datetime"),
    *("starteddatetime", "timestampms", "timems", "tsms", "timestamps", "times", "unixtime"),
    *("loggedat", "eventtime", "asctime", "date", "at", "t"),
)
_REPLIES = ("usage", "usagemetadata", "response", "responsebody", "result", "body", "message")
_MODELS = ("model", "modelid", "modelname")
_URLS = ("url", "path", "endpoint", "uri")
_MODEL_IN_URL = re.compile(r"models/([^:?]+):")
_DEEPEST_WRAPPER = 4
_MOST_TOKENS = 1 << 31


class Usage(NamedTuple):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None


NO_USAGE = Usage()


@dataclass(slots=True)
class Entry:
    body: Row
    model: str = ""
    time: Any = None
    time_key: str = ""
    usage: Usage = NO_USAGE


class _Shape(NamedTuple):
    """Which of an object's keys may hold what."""

    wrappers: list[str]
    times: list[str]
    replies: list[str]
    models: list[str]
    urls: list[str]


@lru_cache(maxsize=256)
def _shape(keys: tuple[str, ...]) -> _Shape:
    plain = {re.sub("[^a-z]", "", key.lower()): key for key in keys}
    kinds = _WRAPPERS, _TIMES, _REPLIES, _MODELS, _URLS
    return _Shape(*([plain[name] for name in names if name in plain] for names in kinds))


def find_entry(row: Row, depth: int = 0) -> Entry | None:
    """None if the row holds no request for text."""
    shape = _shape(tuple(row))
    entry = None
    if depth < _DEEPEST_WRAPPER:
        for key in shape.wrappers:
            # A Responses request's `input` may be any text, JSON too.
            is_text = key == "input" and isinstance(row[key], str) and "model" in row
            inner = None if is_text else _as_object(row[key])
            if inner and (entry := find_entry(inner, depth + 1)):
                break
    if entry is None:
        if not (row.get("messages") or row.get("contents") or row.get("prompt")) and not (
            row.get("input") and isinstance(row["input"], str | list)
        ):
            return None
        entry = Entry(row)
    for key in shape.times:
        if row[key] not in (None, ""):
            entry.time, entry.time_key = row[key], key
            break
    entry.model = entry.model or _model(row, shape)
    if entry.usage is NO_USAGE and shape.replies:
        entry.usage = _usage(row, shape, entry.body)
    return entry


def _as_object(value: Any) -> Row | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError):
            return decode(value)
    return value if isinstance(value, dict) else None


def _model(row: Row, shape: _Shape) -> str:
    for key in shape.models:
        if isinstance(name := row[key], str) and name:
            return name.removeprefix("models/")
    for key in shape.urls:
        if isinstance(row[key], str) and (found := _MODEL_IN_URL.search(row[key], 0, 1000)):
            return found[1]
    return ""


def _usage(row: Row, shape: _Shape, body: Row, depth: int = 0) -> Usage:
    for key in shape.replies:
        if row[key] is body or not (inner := _as_object(row[key])):
            continue
        if key.lower().startswith("usage"):
            return _counts(inner)
        if depth < _DEEPEST_WRAPPER:
            usage = _usage(inner, _shape(tuple(inner)), body, depth + 1)
            if usage is not NO_USAGE:
                return usage
    return NO_USAGE


def _counts(usage: Row) -> Usage:
    prompt = _count(usage, "prompt_tokens", "promptTokenCount", "prompt_token_count")
    read = _count(usage, "cache_read_input_tokens")
    if prompt is None and (prompt := _count(usage, "input_tokens")) is not None:
        # Anthropic's count is of the uncached rest.
        prompt += (read or 0) + (_count(usage, "cache_creation_input_tokens") or 0)
    if read is None:
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        holder = details if isinstance(details, dict) else usage
        read = _count(holder, "cached_tokens", "cachedContentTokenCount")
    names = "completion_tokens", "output_tokens", "candidatesTokenCount", "candidates_token_count"
    return Usage(prompt, read, _count(usage, *names))


def _count(usage: Row, *names: str) -> int | None:
    for name in names:
        if (value := usage.get(name)) is not None:
            with suppress(ValueError, TypeError, OverflowError):
                if 0 <= (count := int(value)) < _MOST_TOKENS:
                    return count
            raise ValueError(f"`{name}` is not a count of tokens")
    return None


def read_time(entry: Entry) -> tuple[float, bool]:
    """Unix seconds and True, or else a number too small to say what its unit is, and False."""
    value, key = entry.time, entry.time_key
    if isinstance(value, str) and (":" in value or "-" in value[1:] or "/" in value):
        return _written_s(value.strip(), key), True
    try:
        number = float(value)
    except (ValueError, TypeError, OverflowError):
        return _written_s(str(value), key), True
    # Unix times since 2001, whose size tells their unit.
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e9 <= number / per_second < 1e10:
            return number / per_second, True
    if not 0 <= number < 1e9:
        raise ValueError(f"`{key}` {str(value)[:40]} is not a time")
    return number, False


def _written_s(text: str, key: str) -> float:
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC").replace("/", "-"))
    except ValueError:
        try:
            # As in HTTP's headers, or in a web server's log.
            moment = parsedate_to_datetime(re.sub(r"^(\d+)/(\w+)/(\d+):", r"\1 \2 \3 ", text))
        except (ValueError, OverflowError):
            raise ValueError(
                f"`{key}` {text[:40]!r} is neither a Unix time nor like 2026-01-31T09:30:00Z"
            ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
