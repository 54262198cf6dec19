"""Who is calling, which part of the cache is theirs, and how much they may ask for."""

from warmroute.router.tenants.access import Tenants, TenantsSettings
from warmroute.router.tenants.tenant import Tenant, TenantSettings

__all__ = ["Tenant", "TenantSettings", "Tenants", "TenantsSettings"]
