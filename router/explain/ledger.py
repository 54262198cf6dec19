"""Adds up what each request would read from the cache under any set of fixes.

A request's causes come in the order of its prefix, and each hides those after it. So its hits form
a *ladder*: a rung as logged, and one more for each cause that is put right.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from warmroute.router.explain.causes import Cause

# Of one request. It bounds the number of different ladders.
MOST_CAUSES = 5


class Rung(NamedTuple):
    """Tokens that are read."""

    # From any prefix cache.
    shared: float
    # Under the provider's rules.
    read: float
    # What among those rules keeps `read` low, how many more tokens its fix would have read, and
    # how many that fix would add to the prompt.
    rule: Cause | None = None
    barred: float = 0.0
    padding: float = 0.0


class Shares(NamedTuple):
    at_provider: float
    in_prefix_cache: float
    prompt_tokens: float


@dataclass(slots=True)
class Loss:
    # Tokens that this was the first thing to keep from being read.
    lost: float = 0.0
    # Tokens that another cause loses first, and that this one would lose next.
    hidden: float = 0.0
    requests: float = 0.0


@dataclass(slots=True)
class _Ladders:
    """The sum of ladders that have the same causes. A row is a rung's four figures."""

    rows: list[list[float]]
    requests: float = 0.0
    # Of the first rung's barred tokens, those that are the first cause's doing.
    caused_tokens: float = 0.0
    caused_requests: float = 0.0


# A ladder's causes, and each rung's rule.
_Causes = tuple[tuple[Cause, ...], tuple[Cause | None, ...]]


def _add(
    ladders: dict[_Causes, _Ladders], causes: tuple[Cause, ...], rungs: list[Rung], weight: float
) -> _Ladders:
    key = causes, tuple(rung.rule for rung in rungs)
    sums = ladders.setdefault(key, _Ladders([[0.0] * 4 for _ in rungs]))
    sums.requests += weight
    for row, rung in zip(sums.rows, rungs, strict=True):
        for at, tokens in enumerate((rung.shared, rung.read, rung.barred, rung.padding)):
            row[at] += weight * tokens
    return sums


@dataclass(slots=True)
class Ledger:
    prompt_tokens: float = 0.0
    shared_tokens: float = 0.0
    read_tokens: float = 0.0
    _barred: Counter[Cause] = field(default_factory=Counter)
    _barred_requests: Counter[Cause] = field(default_factory=Counter)
    _padding: float = 0.0
    _ladders: dict[_Causes, _Ladders] = field(default_factory=dict)
    # Ladders to other requests, by the cause that must stay unfixed for them to be of use.
    _detours: dict[Cause, dict[_Causes, _Ladders]] = field(default_factory=dict)
    # Were history only appended to: the tokens that prompts would gain, and by the causes that
    # must be put right first, those that would be read.
    _grown: float = 0.0
    _restored: dict[tuple[Cause, ...], float] = field(default_factory=dict)

    def add(self, prompt_tokens: float, rung: Rung) -> None:
        """Every request, as logged."""
        self.prompt_tokens += prompt_tokens
        self.shared_tokens += rung.shared
        self.read_tokens += rung.read
        if rung.rule:
            self._barred[rung.rule] += round(rung.barred)
            self._barred_requests[rung.rule] += 1
            self._padding += rung.padding

    def add_ladder(
        self, causes: tuple[Cause, ...], rungs: list[Rung], weight: float, causes_rule: bool
    ) -> None:
        """`weight` is the number of requests that this one stands for. `causes_rule` says that the
        provider's rule bars the first rung only because of the first cause."""
        sums = _add(self._ladders, causes, rungs, weight)
        sums.caused_tokens += causes_rule * weight * rungs[0].barred
        sums.caused_requests += causes_rule * weight

    def add_detour(
        self, around: Cause, causes: tuple[Cause, ...], rungs: list[Rung], weight: float
    ) -> None:
        """For a request whose own ladder begins with `around`."""
        _add(self._detours.setdefault(around, {}), causes, rungs, weight)

    def add_history(self, causes: tuple[Cause, ...], restored: float, grown: float) -> None:
        self._grown += grown
        self._restored[causes] = self._restored.get(causes, 0.0) + restored

    def shares(self, fixed: Collection[Cause] = ()) -> Shares:
        shared, read = self.shared_tokens, self.read_tokens
        read += sum(tokens for rule, tokens in self._barred.items() if rule in fixed)
        padding = self._padding if Cause.TOO_SHORT in fixed else 0.0
        detours = (each.items() for around, each in self._detours.items() if around not in fixed)
        for (causes, rules), sums in chain(self._ladders.items(), *detours):
            top = next((at for at, cause in enumerate(causes) if cause not in fixed), len(causes))
            for at, sign in ((top, 1), (0, -1)):
                row, is_fixed = sums.rows[at], rules[at] in fixed
                shared += sign * row[0]
                read += sign * (row[1] + is_fixed * row[2])
                padding += sign * is_fixed * row[3]
        total, added = self.prompt_tokens + padding, padding
        if Cause.REWRITTEN in fixed:
            total += self._grown
            added += sum(n for causes, n in self._restored.items() if set(causes) <= set(fixed))
        # Where restored history is marked, or need not be, it is read like the rest.
        at_provider = read + padding + (added - padding) * min(1.0, read / (shared or 1))
        return Shares(min(1.0, at_provider / total), min(1.0, (shared + added) / total), total)

    def losses(self) -> dict[Cause, Loss]:
        losses = {cause: Loss() for cause in Cause}
        for rule, tokens in self._barred.items():
            losses[rule] = Loss(tokens, 0.0, self._barred_requests[rule])
        for (causes, rules), sums in self._ladders.items():
            first, last = sums.rows[0], sums.rows[-1]
            losses[causes[0]].lost += last[0] - first[0] + sums.caused_tokens
            if rules[0]:
                losses[rules[0]].lost -= sums.caused_tokens
                losses[rules[0]].requests -= sums.caused_requests
            for cause, row in zip(causes[1:], sums.rows[1:], strict=False):
                losses[cause].hidden += last[0] - row[0]
            for cause in causes:
                losses[cause].requests += sums.requests
            if last_rule := rules[-1]:
                is_counted = last_rule == rules[0]
                losses[last_rule].hidden += max(0.0, last[2] - is_counted * first[2])
                losses[last_rule].requests += 0 if is_counted else sums.requests
        for loss in losses.values():
            # What was taken off may be from a sample.
            loss.lost, loss.requests = max(0.0, loss.lost), max(1.0, loss.requests)
        return losses
