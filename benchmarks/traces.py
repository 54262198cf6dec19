"""Reads a workload from a file: a trace of block ids, or a log of request bodies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.benchmarks.jsonl import Row, read_rows
from warmroute.benchmarks.logs import LogReader
from warmroute.benchmarks.workload import BenchError, Request, TokenCount, Workload

TRACE_BLOCK_TOKENS = 512

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e14)]


class _TraceRow(msgspec.Struct):
    input_length: TokenCount
    output_length: TokenCount
    hash_ids: list[int | str]
    timestamp: _Milliseconds | None = None
    delay: _Milliseconds | None = None
    session_id: int | str | None = None


class _TraceReader:
    notes: Sequence[str] = ()

    def __init__(self, block_tokens: int | None) -> None:
        self.block_tokens = block_tokens or TRACE_BLOCK_TOKENS
        self.requests: list[Request] = []
        self._latest: dict[str, int] = {}
        self._chained: dict[tuple[int, int | str], int] = {}

    def take(self, fields: Row) -> None:
        row = msgspec.convert(fields, _TraceRow, strict=False)
        session = None if row.session_id is None else str(row.session_id)
        after = None if session is None or row.delay is None else self._latest.get(session)
        if after is not None and row.delay is not None:
            arrival_s, delay_s = None, row.delay / 1000
        elif row.timestamp is not None:
            arrival_s, delay_s = row.timestamp / 1000, 0.0
        else:
            raise ValueError(
                "a row needs a `timestamp`, or a `delay` and an earlier row with its `session_id`"
            )
        if session is not None:
            self._latest[session] = len(self.requests)
        # A recorded request that was cut off still waited for its first token.
        output_tokens = max(1, row.output_length)
        blocks = self._blocks(row)
        self.requests.append(
            Request(row.input_length, output_tokens, blocks, arrival_s, after, delay_s, session)
        )

    def _blocks(self, row: _TraceRow) -> tuple[int, ...]:
        """Each id is chained to those before it, so an id reused elsewhere is not a false hit."""
        if not row.input_length:
            raise ValueError("`input_length` must be at least 1")
        expected = math.ceil(row.input_length / self.block_tokens)
        if len(row.hash_ids) != expected:
            raise ValueError(
                f"{row.input_length} tokens need {expected} `hash_ids`, one for each block of "
                f"{self.block_tokens}, but there are {len(row.hash_ids)}. "
                "If this trace has another block size, give --block-tokens"
            )
        blocks, parent = [], 0
        for hash_id in row.hash_ids:
            key = parent, hash_id
            if key not in self._chained:
                self._chained[key] = xxh3_64_intdigest(str(hash_id).encode(), parent)
            blocks.append(parent := self._chained[key])
        return tuple(blocks)


def read_trace(
    path: Path | str, *, block_tokens: int | None = None, model: str | None = None
) -> Workload:
    """The first row decides the format. `model` names the tokenizer for a log."""
    path = Path(path)
    reader: _TraceReader | LogReader | None = None

    def take(row: Row) -> None:
        nonlocal reader
        if reader is None:
            is_trace = not row.keys().isdisjoint(("input_length", "output_length", "hash_ids"))
            reader = _TraceReader(block_tokens) if is_trace else LogReader(block_tokens, model)
        reader.take(row)

    read_rows(path, take)
    if reader is None:
        raise BenchError(f"{path} holds no requests.")
    start_s = min(r.arrival_s for r in reader.requests if r.arrival_s is not None)
    requests = [
        r if r.arrival_s is None else replace(r, arrival_s=r.arrival_s - start_s)
        for r in reader.requests
    ]
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    return Workload(plain.stem, reader.block_tokens, requests, tuple(reader.notes))
