"""Prices for a million tokens: from the list in `genai-prices`, and the user's own."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from warmroute.router.money.providers import USUAL_READ, Mode, provider_of, usual_storage

KEYS = (
    "input",
    "output",
    "read",
    "write",
    "write_1h",
    "write_12h",
    "storage",
    "min_tokens",
    "gpus",
)
ANY_MODEL = "default"
# For a model with no price, so that the modes can still be compared.
STAND_IN_INPUT = 1.0

_LISTED_AS = {"anthropic": "anthropic", "openai": "openai", "gemini": "google"}
_LIST_KEYS = {
    "read": "cache_read_mtok",
    "write": "cache_write_mtok",
    "write_1h": "cache_write_1h_mtok",
}

# Each price, with the length of prompt above which it holds.
Tiers = list[tuple[int, float]]


@dataclass(frozen=True)
class Overrides:
    # By model name in lower case, or ANY_MODEL.
    by_model: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # These come before any model's own.
    for_all: Mapping[str, float] = field(default_factory=dict)

    def of(self, model: str) -> dict[str, float]:
        given = self.by_model.get(ANY_MODEL, {}), self.by_model.get(model.lower(), {})
        return {**given[0], **given[1], **self.for_all}


@dataclass(frozen=True)
class Price:
    # "list", "given" or "stand-in".
    source: str
    input: Tiers
    output: Tiers
    storage: float
    # Cache prices, as multiples of the input price: the user's, and those on `provider`'s list.
    given: Mapping[str, float]
    listed: Mapping[str, float]
    provider: str | None

    def read(self, mode: Mode) -> float:
        usual = self.listed.get("read", 1.0) if mode.provider == self.provider else USUAL_READ
        return self.given.get("read", usual)

    def write(self, mode: Mode) -> float:
        if mode.write_key is None:
            return 1.0
        usual = mode.usual_write
        if mode.provider == self.provider:
            # OpenAI's older models write for nothing, whatever the lifetime.
            usual = self.listed.get(mode.write_key, usual) if "write" in self.listed else 1.0
        return self.given.get(mode.write_key, usual)


def find_price(model: str, overrides: Overrides) -> Price:
    given = overrides.of(model)
    listed = _listed(model)
    inputs, outputs = _tiers(listed, "input_mtok"), _tiers(listed, "output_mtok")
    provider = provider_of(model) if inputs else None
    multiples = {
        key: tiers[0][1] / inputs[0][1]
        for key, name in _LIST_KEYS.items()
        if inputs and inputs[0][1] and (tiers := _tiers(listed, name))
    }
    source = "given" if "input" in given else "list" if inputs else "stand-in"
    if source != "list":
        inputs = [(0, given.get("input", STAND_IN_INPUT))]
    base = inputs[0][1]
    return Price(
        source,
        inputs,
        [(0, given["output"])] if "output" in given else outputs or [(0, 0.0)],
        given.get("storage", usual_storage(model)),
        {key: price / base for key, price in given.items() if base},
        multiples,
        provider,
    )


def _listed(model: str) -> Any:
    # It takes half a second to import, which `warmroute usage` has no need of.
    from genai_prices.data_snapshot import get_snapshot

    # Without what gateways and clouds put around a name, as in `us.anthropic.NAME-v1:0`.
    bare = re.sub(r"^.*(/|anthropic\.)|(-v\d+:\d+|@.*)$", "", model.lower())
    provider = _LISTED_AS.get(provider_of(model) or "")
    try:
        found = get_snapshot().find_provider_model(
            bare if provider else model, None, provider, None
        )
    except LookupError:
        return None
    return found[1].get_prices(datetime.now(UTC))


def _tiers(listed: Any, name: str) -> Tiers:
    price = getattr(listed, name, None)
    if price is None:
        return []
    if not hasattr(price, "tiers"):
        return [(0, float(price))]
    return [(0, float(price.base)), *((tier.start, float(tier.price)) for tier in price.tiers)]
