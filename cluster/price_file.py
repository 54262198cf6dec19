"""The user's own prices, from a YAML file and from flags."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from warmroute.cluster.errors import UserError
from warmroute.cluster.yaml_file import YamlFile
from warmroute.router.money.prices import KEYS, Overrides

_NUMBER = re.compile(r"\s*[$€£]?\s*((?:\d{1,9}(?:\.\d*)?|\.\d+)(?:e-\d\d?)?)\s*", re.IGNORECASE)


def read_overrides(path: Path | None, flags: Iterable[str]) -> Overrides:
    for_all = dict(_price(*flag.partition("=")[::2], "--price") for flag in flags)
    if path is None:
        return Overrides({}, for_all)
    file = YamlFile.read(path)
    by_model: dict[str, dict[str, float]] = {}
    for model, prices in file.data.items() if isinstance(file.data, dict) else [("", None)]:
        place = file.place((model,))
        if not isinstance(prices, dict):
            raise UserError(f"{place}: expected a model and its prices, like `NAME: {{input: 2}}`")
        if model.strip().lower() in by_model:
            raise UserError(f"{place}: {model!r} has prices already; keep one entry")
        by_model[model.strip().lower()] = dict(
            _price(key, value, file.place((model, key))) for key, value in prices.items()
        )
    return Overrides(by_model, for_all)


def _price(key: str, value: Any, place: str) -> tuple[str, float]:
    name = key.strip().lower().replace("-", "_")
    if name not in KEYS:
        raise UserError(f"{place}: {key[:40]!r} is not one of {', '.join(KEYS)}")
    if not (found := _NUMBER.fullmatch(text := str(value or ""))):
        raise UserError(f"{place}: {name} must be a number like 2.50, not {text[:40]!r}")
    return name, float(found[1])
