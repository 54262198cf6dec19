"""Reads a trace of block ids."""

import gzip
from pathlib import Path

import msgspec
from xxhash import xxh3_64_intdigest

from warmroute.benchmarks.workload import Request, Workload


def read_trace(path: Path | str) -> Workload:
    path = Path(path)
    requests: list[Request] = []
    latest: dict[str | None, int] = {}
    ids: dict[int, int] = {}
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        for line in lines:
            row = msgspec.json.decode(line)
            session = row.get("session_id")
            blocks = tuple(
                ids.get(i) or ids.setdefault(i, xxh3_64_intdigest(b"%d" % i))
                for i in row["hash_ids"]
            )
            follows = "delay" in row
            requests.append(
                Request(
                    row["input_length"],
                    row["output_length"],
                    blocks,
                    None if follows else row["timestamp"] / 1000,
                    latest[session] if follows else None,
                    row.get("delay", 0) / 1000,
                    session,
                )
            )
            latest[session] = len(requests) - 1
    return Workload(path.name.split(".")[0], 512, requests)
