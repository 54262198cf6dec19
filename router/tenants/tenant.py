"""One tenant: its salt, its share of the fleet and its rate limits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic

from warmroute.router.core.job import Share
from warmroute.router.errors import ApiError
from warmroute.router.store.records import Tally
from warmroute.router.tenants.allowance import Allowance
from warmroute.router.tenants.salt import derive_salt

# Takes a tenant's name, a model's, and what one request used.
Count = Callable[[str, str, Tally], None]


@dataclass(frozen=True)
class TenantSettings:
    name: str
    keys: Sequence[str] = field(default=(), repr=False)
    weight: float = 1.0
    lease_share: float = 1.0
    requests_per_minute: int | None = None
    # Of output, and of prompts where they were not read from the cache.
    tokens_per_minute: int | None = None


class Tenant:
    def __init__(self, settings: TenantSettings, salt: str | None, count: Count) -> None:
        self.name = settings.name
        self.share = Share(settings.name, settings.weight, settings.lease_share)
        self._salt = salt
        self._usual_salt = derive_salt(salt, None)
        self._count = count
        self._requests, self._tokens = (
            Allowance(limit) if limit else None
            for limit in (settings.requests_per_minute, settings.tokens_per_minute)
        )

    def salt(self, client_salt: str | None) -> str | None:
        """What the engine and the digests get."""
        return self._usual_salt if client_salt is None else derive_salt(self._salt, client_salt)

    def admit(self) -> None:
        """Counts a request, or raises ApiError. A refused request costs nothing."""
        if self._tokens:
            _check(self._tokens, "uncached and output tokens")
        if self._requests:
            _check(self._requests, "requests")
            self._requests.spend(1, monotonic())

    def reserve(self, tokens: int) -> int:
        """Charges what a request is expected to compute, or raises ApiError.

        Were tokens charged only at the end, a burst would get in whole before the first charge.
        """
        if self._tokens:
            _check(self._tokens, "uncached and output tokens")
            self._tokens.spend(tokens, monotonic())
        return tokens

    def settle(self, model: str, reserved_tokens: int, tally: Tally | None) -> None:
        """Replaces a reservation with what was used. No tally: the request was not served."""
        used_tokens = 0
        if tally:
            used_tokens = tally.written_tokens + tally.uncached_tokens + tally.output_tokens
            self._count(self.name, model, tally)
        if self._tokens:
            self._tokens.spend(used_tokens - reserved_tokens, monotonic())


def _check(allowance: Allowance, unit: str) -> None:
    if wait_s := allowance.wait_s(monotonic()):
        message = f"This key's tenant has reached its limit of {allowance.per_minute:,} {unit}"
        raise ApiError(
            429, f"{message} a minute.", code="rate_limit_exceeded", retry_after_s=wait_s
        )
