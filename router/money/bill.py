"""What a log's requests cost uncached, as logged, and under each provider's modes."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from math import floor, inf
from typing import Any

import numpy as np

from warmroute.router.money.prices import STAND_IN_INPUT, Overrides, Price, Tiers, find_price
from warmroute.router.money.providers import MODES, NAMED_LIFETIME_S, Mode, usual_min_tokens

_LIFETIMES_S = sorted({mode.lifetime_s for mode in MODES})
# Requests are priced many at a time, as rows of this many figures.
_COLUMNS, _MOST_FIGURES = 7 + len(_LIFETIMES_S), 500_000
_MOST_MODELS = 200
_OTHER_MODELS = "(other models)"


@dataclass(frozen=True)
class ModeCost:
    mode: str
    provider: str
    lifetime_s: float
    cost: float
    # With the same discount, if the mode has one.
    uncached_cost: float
    hit_share: float
    costs_more: bool
    # The call, of those on one prefix within the lifetime, from which caching has paid.
    break_even_calls: int | None


@dataclass(frozen=True)
class Money:
    """In dollars, or in the currency of the user's prices."""

    uncached_cost: float
    # The part of every cost that is for output, which is never cached.
    output_cost: float
    # With the markers and lifetimes that the log has.
    logged_cost: float
    modes: list[ModeCost]
    # By lifetime in seconds, the part of the tokens sent again that came back within it.
    returns_within_s: dict[int, float]
    # Of the log's own provider if it has one. None if no mode is cheaper than no cache.
    best_mode: str | None
    advice: str
    # By model: its input price, and where that came from.
    prices: dict[str, dict[str, Any]]
    notes: list[str]


class Bill:
    def __init__(self, overrides: Overrides, is_timed: bool) -> None:
        self._overrides, self._is_timed = overrides, is_timed
        # By model and provider.
        self._rows: dict[tuple[str, str], array[float]] = {}
        self._tokens: dict[tuple[str, str], float] = {}
        self._prices: dict[str, Price] = {}
        self._figures = 0
        self._uncached = self._output = self._logged = self._returned = 0.0
        self._costs, self._reads = np.zeros(len(MODES)), np.zeros(len(MODES))
        self._returns = np.zeros(len(_LIFETIMES_S))
        self.min_tokens = lru_cache(maxsize=1024)(self._min_tokens)

    def _min_tokens(self, model: str, provider: str) -> int:
        return int(self._overrides.of(model).get("min_tokens", usual_min_tokens(model, provider)))

    def add(
        self,
        served_by: tuple[str, str],
        tokens: tuple[float, float, float],
        written: dict[float, float],
        ends: list[float],
        ages_s: list[float],
    ) -> None:
        """Takes a request's model and provider; its prompt, read and output tokens, and by lifetime
        those written, as logged; and the ends and ages of its stretches that had been sent before.
        """
        if (rows := self._rows.get(served_by)) is None:
            if len(self._rows) >= _MOST_MODELS:
                served_by = _OTHER_MODELS, served_by[1]
            rows = self._rows.setdefault(served_by, array("d"))
        stored_s = brief = long = 0.0
        for at, age_s in enumerate(ages_s):
            stored_s += (ends[at + 1] - ends[at]) * min(age_s, NAMED_LIFETIME_S)
        for lifetime_s, count in written.items():
            if lifetime_s < 3600:
                brief += count
            else:
                long += count
        rows.extend((*tokens, brief, long, stored_s, ends[-1]))
        rows.extend([ends[bisect_right(ages_s, lifetime_s)] for lifetime_s in _LIFETIMES_S])
        self._figures += _COLUMNS
        if self._figures > _MOST_FIGURES:
            self._settle()

    def _settle(self) -> None:
        for served_by, rows in self._rows.items():
            if rows:
                self._price(served_by, np.array(rows).reshape(-1, _COLUMNS).T)
                del rows[:]
        self._figures = 0

    def _price(self, served_by: tuple[str, str], columns: Any) -> None:
        model, provider = served_by
        if model not in self._prices:
            self._prices[model] = find_price(model, self._overrides)
        price = self._prices[model]
        prompt, read, output, brief, long, stored_s, returned, *returns = columns
        rate = _rates(price.input, prompt)
        output_cost = float(output @ _rates(price.output, prompt))
        self._tokens[served_by] = self._tokens.get(served_by, 0.0) + float(prompt.sum())
        self._uncached += float(prompt @ rate) + output_cost
        self._output += output_cost
        self._returned += float(returned.sum())
        self._returns += [each.sum() for each in returns]

        own = _own_modes(provider)
        billed = prompt + read * (price.read(own[0]) - 1)
        billed += brief * (price.write(own[0]) - 1) + long * (price.write(own[1]) - 1)
        self._logged += float(billed @ rate) + output_cost
        for at, mode in enumerate(MODES):
            least = self.min_tokens(model, mode.provider)
            live = returns[_LIFETIMES_S.index(mode.lifetime_s)]
            hit = live * (live >= least)
            write = np.where(prompt >= least, price.write(mode), 1.0)
            cost = (hit * price.read(mode) + (prompt - hit) * write) @ rate + output_cost
            if mode.pays_storage:
                cost += stored_s @ (returned >= least) / 3600 * price.storage / 1e6
            self._costs[at] += cost * mode.factor
            self._reads[at] += hit.sum()

    def money(self) -> Money:
        self._settle()
        model, provider = self._main()
        tokens = sum(self._tokens.values())
        modes = [
            ModeCost(
                mode.name,
                mode.provider,
                mode.lifetime_s,
                cost=_rounded(cost),
                uncached_cost=_rounded(self._uncached * mode.factor),
                hit_share=round(float(read) / tokens, 4),
                costs_more=_rounded(cost) > _rounded(self._uncached * mode.factor),
                break_even_calls=break_even_calls(self._prices[model], mode),
            )
            for mode, cost, read in zip(MODES, self._costs, self._reads, strict=True)
        ]
        choices = [cost for cost, mode in zip(modes, MODES, strict=True) if mode.factor == 1]
        choices = [cost for cost in choices if cost.provider == provider] or choices
        best = min(choices, key=lambda choice: choice.cost)
        pays = best.cost < best.uncached_cost
        shares = self._returns / (self._returned or inf)
        return Money(
            _rounded(self._uncached),
            _rounded(self._output),
            _rounded(self._logged),
            modes,
            {int(s): round(float(n), 4) for s, n in zip(_LIFETIMES_S, shares, strict=True)},
            best.mode if pays else None,
            self._advice(best, choices),
            {m: {"input": p.input[0][1], "source": p.source} for m, p in self._prices.items()},
            self._notes(),
        )

    def cost_at(self, prompt_tokens: float, hit_share: float) -> float:
        """About what the log would cost with these, if all that is not read were written."""
        model, provider = self._main()
        price, mode = self._prices[model], _own_modes(provider)[0]
        rate = (self._uncached - self._output) / sum(self._tokens.values())
        multiple = hit_share * price.read(mode) + (1 - hit_share) * price.write(mode)
        return _rounded(self._output + prompt_tokens * rate * multiple)

    def _main(self) -> tuple[str, str]:
        return max(self._tokens, key=self._tokens.__getitem__)

    def _advice(self, best: ModeCost, choices: list[ModeCost]) -> str:
        dearer = ", ".join(choice.mode for choice in choices if choice.costs_more)
        if best.cost >= best.uncached_cost:
            verdict = f"Caching costs you more ({dearer})" if dearer else "Caching saves nothing"
            return f"{verdict}: too little of these prompts comes back within a lifetime."
        saved = f"{1 - best.cost / best.uncached_cost:.0%} less than no cache"
        advice = f"{best.mode} suits the gaps between these requests best: {saved}."
        if not self._is_timed:
            advice = f"If no prefix expires, {best.mode} costs {saved}."
        if _rounded(self._logged) > best.uncached_cost:
            return f"As logged, caching costs you more than no cache. {advice}"
        return f"{advice} With {dearer}, caching costs you more." if dearer else advice

    def _notes(self) -> list[str]:
        notes = []
        if unknown := [
            m or "(no model)" for m, p in self._prices.items() if p.source == "stand-in"
        ]:
            notes.append(
                f"No list price for {', '.join(unknown[:5])}: input is taken to cost "
                f"{STAND_IN_INPUT:.2f} a million tokens. Give --price or --prices."
            )
        if not self._output:
            notes.append("Costs are for input alone: the log has no output counts, or no price.")
        return notes


def break_even_calls(price: Price, mode: Mode) -> int | None:
    """None if reading saves nothing."""
    read, write = price.read(mode), price.write(mode)
    if read >= 1 or not price.input[0][1]:
        return None
    if mode.pays_storage:
        write += price.storage * mode.lifetime_s / 3600 / price.input[0][1]
    # One write and n - 1 reads, against n calls at the input price.
    return max(1, floor(round((write - read) / (1 - read), 9)) + 1)


def _own_modes(provider: str) -> list[Mode]:
    """Its default lifetime, then its longer one. A self-hosted cache writes for nothing."""
    return [mode for mode in MODES if mode.provider == provider] or [MODES[-1]] * 2


def _rates(tiers: Tiers, prompt_tokens: Any) -> Any:
    """For one token of each request. A long prompt pays its tier's price for all of them."""
    starts, prices = zip(*tiers, strict=True)
    return np.array(prices)[np.searchsorted(starts[1:], prompt_tokens)] / 1e6


def _rounded(cost: float) -> float:
    return round(float(cost), 6)
