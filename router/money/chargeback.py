"""The fleet's usage at the operator's prices."""

from collections.abc import Sequence
from typing import Any

from warmroute.router.money.prices import Overrides

Row = dict[str, Any]

_PROMPT_TOKENS = "read_tokens", "written_tokens", "uncached_tokens"
_COUNTS = "requests", *_PROMPT_TOKENS, "output_tokens"
_CHARGES = "charge", "uncached_charge"
COLUMNS = "tenant", "model", *_COUNTS, "hit_share", "gpu_saved_s", *_CHARGES


def charged(usage: Row, overrides: Overrides) -> Row:
    """One tenant's usage of one model, with COLUMNS. Without an input price it has no charges."""
    prices = overrides.of(usage["model"])
    row = {name: usage[name] for name in ("tenant", "model", *_COUNTS)}
    row["hit_share"] = _hit_share(usage)
    row["gpu_saved_s"] = round(usage["saved_s"] * prices.get("gpus", 1), 6)
    if (price := prices.get("input")) is None:
        return row | dict.fromkeys(_CHARGES)
    output = usage["output_tokens"] * prices.get("output", 0)
    rates = prices.get("read", price), prices.get("write", price), price
    charge = sum(usage[name] * rate for name, rate in zip(_PROMPT_TOKENS, rates, strict=True))
    uncached = sum(usage[name] for name in _PROMPT_TOKENS) * price
    row["charge"] = round((charge + output) / 1e6, 6)
    row["uncached_charge"] = round((uncached + output) / 1e6, 6)
    return row


def total(rows: Sequence[Row]) -> Row:
    sums: Row = {name: sum(row[name] for row in rows) for name in _COUNTS}
    sums["hit_share"] = _hit_share(sums)
    sums["gpu_saved_s"] = round(sum(row["gpu_saved_s"] for row in rows), 6)
    for name in _CHARGES:
        known = [row[name] for row in rows if row[name] is not None]
        sums[name] = round(sum(known), 6) if known else None
    return sums


def _hit_share(usage: Row) -> float:
    return float(round(usage["read_tokens"] / (sum(usage[n] for n in _PROMPT_TOKENS) or 1), 4))
