"""Which tenant a request belongs to, and whether it may make admin calls."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from warmroute.router.asgi import Scope
from warmroute.router.errors import ApiError
from warmroute.router.tenants import caller
from warmroute.router.tenants.salt import tenant_salt
from warmroute.router.tenants.tenant import Count, Tenant, TenantSettings

# The one tenant of a fleet without keys.
DEFAULT_TENANT = "default"
# Set in the scope of an admin call that another router has checked. No client can set it.
VOUCHED = "warmroute.vouched"


@dataclass(frozen=True)
class TenantsSettings:
    tenants: Sequence[TenantSettings] = ()
    # Routers that share engines must share this too, or they will not find each other's prefixes.
    secret: str = field(default_factory=secrets.token_hex, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    region: str = "local"


class Tenants:
    def __init__(self, settings: TenantsSettings, count: Count) -> None:
        self._region = settings.region
        self._pepper = secrets.token_bytes(32)
        self._by_name: dict[str, Tenant] = {}
        self._by_print: dict[bytes, Tenant] = {}
        for each in settings.tenants:
            tenant = Tenant(each, tenant_salt(settings.secret, each.name), count)
            self._by_name[each.name] = tenant
            self._by_print |= {self._print(key.encode()): tenant for key in each.keys}
        self._anyone: Tenant | None = None
        if not settings.tenants:
            # No salt, so that it shares an attached engine's cache with that engine's own clients.
            self._anyone = Tenant(TenantSettings(DEFAULT_TENANT), None, count)
            self._by_name[DEFAULT_TENANT] = self._anyone
        self._admin_print = self._print(settings.admin_key.encode()) if settings.admin_key else None

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._by_name.values())

    def named(self, name: str) -> Tenant | None:
        return self._by_name.get(name)

    def identify(self, scope: Scope) -> Tenant:
        """Raises ApiError, which never quotes a key."""
        headers = dict(scope["headers"])
        if self._anyone:
            if not caller.connected_on_loopback(scope):
                raise _forbidden("With no API keys configured, only loopback is served.")
            if caller.is_from_the_web(headers):
                raise _forbidden("With no API keys configured, web pages are not served.")
            return self._anyone
        keys = [key for key in (*caller.header_keys(headers), caller.query_key(scope)) if key]
        if not keys:
            raise _unknown(
                "No API key was sent. Send it as `Authorization: Bearer KEY`, `x-api-key` or "
                "`x-goog-api-key`."
            )
        # SDKs add a key from the environment beside the one that they were given.
        found = {tenant for key in keys if (tenant := self._by_print.get(self._print(key)))}
        if len(found) > 1:
            raise _unknown("The request has the API keys of more than one tenant.")
        if not found:
            raise _unknown("The API key is not valid.")
        tenant = found.pop()
        self.check_region(tenant)
        return tenant

    def check_region(self, tenant: Tenant) -> None:
        if not tenant.allows(self._region):
            allowed = ", ".join(sorted(tenant.regions or ()))
            message = f"This key's tenant may be served only in the regions {allowed}"
            raise ApiError(
                403, f"{message}, and this is {self._region}.", code="region_not_allowed"
            )

    def check_admin(self, scope: Scope) -> None:
        """Raises ApiError unless the request may see and steer the whole fleet."""
        if VOUCHED in scope:
            return
        headers = dict(scope["headers"])
        if caller.is_cross_site(headers):
            raise _forbidden("Admin calls cannot be made from another site's page.")
        if self._admin_print:
            # On loopback too: a reverse proxy on this machine can make anyone look local.
            if self._admin_print not in map(self._print, caller.header_keys(headers)):
                raise _unknown("This call needs the admin key, as `Authorization: Bearer KEY`.")
        elif not caller.is_local(scope, headers):
            raise _forbidden(
                "With no `admin_key` configured, this call must be made directly to localhost."
            )

    def _print(self, key: bytes) -> bytes:
        """Keys are compared only as these fingerprints. A caller cannot compute one, so the time
        that a comparison takes says nothing of how much of a key was right."""
        return blake2b(key, key=self._pepper, digest_size=32).digest()


def _unknown(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key")


def _forbidden(message: str) -> ApiError:
    return ApiError(403, message, code="permission_denied")
