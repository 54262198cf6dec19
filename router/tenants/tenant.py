"""One tenant: its salt, its share of the fleet and its rate limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from time import monotonic

from warmroute.router.core.job import Share
from warmroute.router.errors import ApiError
from warmroute.router.store.records import Tally
from warmroute.router.tenants.allowance import Allowance
from warmroute.router.tenants.salt import derive_salt

# Takes a tenant's name, a model's, and what one request used.
Count = Callable[[str, str, Tally], None]
# Takes a tenant's name, the unit of one of its limits, and how much of that was spent.
Report = Callable[[str, str, int], None]

_REQUESTS, _TOKENS = "requests", "uncached and output tokens"


@dataclass(frozen=True)
class TenantSettings:
    name: str
    keys: Sequence[str] = field(default=(), repr=False)
    weight: float = 1.0
    lease_share: float = 1.0
    requests_per_minute: int | None = None
    # Of output, and of prompts where they were not read from the cache.
    tokens_per_minute: int | None = None
    # Where it may be served, and its content be kept. None: anywhere.
    regions: frozenset[str] | None = None


class Tenant:
    def __init__(self, settings: TenantSettings, salt: str | None, count: Count) -> None:
        self.name = settings.name
        self.share = Share(settings.name, settings.weight, settings.lease_share)
        self.regions = settings.regions
        self.is_guest = False
        limits = {_REQUESTS: settings.requests_per_minute, _TOKENS: settings.tokens_per_minute}
        # By unit. Each router has a copy, and reports to the others what it spends.
        self.allowances = {unit: Allowance(limit) for unit, limit in limits.items() if limit}
        self.report: Report | None = None
        self._settings = settings
        self._salt = salt
        self._usual_salt = derive_salt(salt, None)
        self._count = count

    @cached_property
    def guest(self) -> "Tenant":
        """For the requests that another region forwards, having limited and counted them."""
        unlimited = replace(self._settings, requests_per_minute=None, tokens_per_minute=None)
        guest = Tenant(unlimited, self._salt, lambda *_: None)
        guest.is_guest = True
        return guest

    def allows(self, region: str) -> bool:
        return self.regions is None or region in self.regions

    def salt(self, client_salt: str | None) -> str | None:
        """What the engine and the digests get."""
        return self._usual_salt if client_salt is None else derive_salt(self._salt, client_salt)

    def admit(self) -> None:
        """Counts a request, or raises ApiError. A refused request costs nothing."""
        if self.allowances:
            self._check(_TOKENS)
            self._check(_REQUESTS)
            self._spend(_REQUESTS, 1)

    def reserve(self, tokens: int) -> int:
        """Charges what a request is expected to compute, or raises ApiError.

        Were tokens charged only at the end, a burst would get in whole before the first charge.
        """
        if self.allowances:
            self._check(_TOKENS)
            self._spend(_TOKENS, tokens)
        return tokens

    def settle(self, model: str, reserved_tokens: int, tally: Tally | None) -> None:
        """Replaces a reservation with what was used. No tally: the request was not served."""
        used_tokens = 0
        if tally:
            used_tokens = tally.written_tokens + tally.uncached_tokens + tally.output_tokens
            self._count(self.name, model, tally)
        self._spend(_TOKENS, used_tokens - reserved_tokens)

    def _spend(self, unit: str, amount: int) -> None:
        if allowance := self.allowances.get(unit):
            allowance.spend(amount, monotonic())
            if self.report:
                self.report(self.name, unit, amount)

    def _check(self, unit: str) -> None:
        allowance = self.allowances.get(unit)
        if allowance and (wait_s := allowance.wait_s(monotonic())):
            message = f"This key's tenant has reached its limit of {allowance.per_minute:,} {unit}"
            raise ApiError(
                429, f"{message} a minute.", code="rate_limit_exceeded", retry_after_s=wait_s
            )
