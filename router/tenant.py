"""Whose request it is."""

from warmroute.router.core.job import Share
from warmroute.router.dialects import Usage
from warmroute.router.salt import derive_salt


class Tenant:
    """The one tenant of a fleet without keys: it has no salt, and no limits."""

    name = ""
    share = Share()

    def salt(self, client_salt: str | None) -> str | None:
        return derive_salt(None, client_salt)

    def reserve(self, tokens: int) -> int:
        return tokens

    def settle(self, model: str, reserved: int, usage: Usage | None) -> None:
        pass
