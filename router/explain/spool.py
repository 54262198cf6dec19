"""A log's requests on disk, so that they can be replayed in order of time and looked at again."""

import os
from array import array
from collections import Counter
from typing import IO

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from warmroute.router.explain.entries import Entry, find_entry, read_time
from warmroute.router.explain.lines import BadLine, Row, read_rows
from warmroute.router.explain.pieces import asked_lifetime_s, read_prompts
from warmroute.router.money.providers import provider_of

_LONGEST_NAME = 200
_KEPT_ELSEWHERE = frozenset(
    {"previous_response_id", "conversation", "cachedContent", "cached_content", "thread"}
)


class Request(msgspec.Struct, array_like=True, gc=False):
    file: int
    line: int
    model: str
    salt: str
    provider: str
    pieces: list[bytes]
    markers: dict[int, float]
    # Whether the provider caches only up to markers.
    needs_markers: bool
    # 0 for the provider's default.
    lifetime_s: float
    # As logged: prompt, cached and output tokens.
    usage: tuple[int | None, int | None, int | None]


class Spool:
    def __init__(self, file: IO[bytes], provider: str | None, small_time_s: float | None) -> None:
        """`small_time_s` is the unit of times that are too small to be Unix times."""
        self.names: list[str] = []
        self.times_s = array("d")
        # How many rows had each oddity, and where the first was.
        self.oddities: Counter[str] = Counter()
        self.first_odd: dict[str, str] = {}
        self._file = file
        self._provider = provider
        self._small_time_s = small_time_s
        self._ends = array("q", [0])
        self._time_s = -1.0
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Request).decode

    def __len__(self) -> int:
        return len(self.times_s)

    def __getitem__(self, number: int) -> Request:
        start = self._ends[number]
        return self._decode(os.pread(self._file.fileno(), self._ends[number + 1] - start, start))

    def read(self, log: IO[bytes], name: str, skips_bad_lines: bool) -> None:
        self.names.append(name)
        read_rows(log, name, self._take, self._skip if skips_bad_lines else None)
        self._file.flush()

    def in_order(self) -> memoryview:
        """The requests' numbers. One without a time stays behind the one before it."""
        times_s = np.frombuffer(self.times_s)
        if (timed := times_s >= 0).any():
            times_s[~timed] = times_s[timed.argmax()]
        return np.argsort(times_s, kind="stable").data

    def where(self, request: Request) -> str:
        return f"{self.names[request.file]}, line {request.line}"

    def _skip(self, fault: BadLine) -> None:
        self.oddities["bad"] += 1
        self.first_odd.setdefault("bad", str(fault))

    def _note(self, oddity: str, line: int) -> None:
        self.oddities[oddity] += 1
        if oddity not in self.first_odd:
            self.first_odd[oddity] = f"{self.names[-1]}, line {line}"

    def _take(self, row: Row, line: int) -> None:
        entry = find_entry(row)
        if entry is None or "embed" in entry.model:
            self._note("other", line)
            return
        body, model = entry.body, entry.model[:_LONGEST_NAME]
        prompts = read_prompts(body)
        self._read_time(entry, line)
        if not _KEPT_ELSEWHERE.isdisjoint(body) and any(map(body.get, _KEPT_ELSEWHERE)):
            self._note("partial", line)
        provider = self._provider or provider_of(model) or _by_dialect(body, model)
        needs_markers, lifetime_s = provider == "anthropic", 0.0
        if provider == "openai":
            options = body.get("prompt_cache_options")
            needs_markers = isinstance(options, dict) and options.get("mode") == "explicit"
            lifetime_s = asked_lifetime_s(body)
        # Each prompt of a batch has a copy.
        salt = xxh3_64_hexdigest(str(body["cache_salt"]).encode()) if body.get("cache_salt") else ""
        file = len(self.names) - 1
        usage = entry.usage if len(prompts) == 1 else (None, None, None)
        for prompt in prompts:
            shape = prompt.pieces, prompt.markers, needs_markers, lifetime_s
            data = self._encode(Request(file, line, model, salt, provider, *shape, usage))
            self._ends.append(self._ends[-1] + self._file.write(data))
            self.times_s.append(self._time_s)

    def _read_time(self, entry: Entry, line: int) -> None:
        if entry.time is None:
            self._note("untimed", line)
            return
        self._time_s, is_unix = read_time(entry)
        if is_unix:
            return
        if unit_s := self._small_time_s or (entry.time_key.lower().endswith("ms") and 1e-3):
            self._time_s *= unit_s
        else:
            self._note("small time", line)


def _by_dialect(body: Row, model: str) -> str:
    # A hub's names have a slash.
    if "/" not in model and ("system" in body or "anthropic_version" in body):
        return "anthropic"
    return "gemini" if "contents" in body and not model else "self-hosted"
