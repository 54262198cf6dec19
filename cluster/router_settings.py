"""What a configuration says to a router."""

from collections.abc import Mapping

from warmroute.cluster.config import Config
from warmroute.cluster.config_fields import revealed
from warmroute.cluster.region_config import regions_settings
from warmroute.router.app import RouterSettings
from warmroute.router.core.job import QueueLimits, Upkeep
from warmroute.router.store import StoreSettings
from warmroute.router.tenants import TenantSettings, TenantsSettings


def router_settings(config: Config, chat_templates: Mapping[str, str]) -> RouterSettings:
    return RouterSettings(
        region=config.region,
        max_body_bytes=int(config.max_body_bytes),
        queue=QueueLimits(config.queue.max_wait_s, int(config.queue.max_bytes)),
        upkeep=Upkeep(**config.upkeep.model_dump()),
        chat_templates=chat_templates,
        min_lease_tokens=config.min_lease_tokens,
        tenants=tenants_settings(config),
        store=StoreSettings(config.store, config.keep_responses_days * 86400),
        trust=config.trust,
        regions=regions_settings(config),
    )


def tenants_settings(config: Config) -> TenantsSettings:
    admin_key = revealed(config.admin_key)
    if not config.tenants:
        return TenantsSettings(admin_key=admin_key, region=config.region)
    assert config.secret, "the driver fills it in"
    all_weight = sum(tenant.weight for tenant in config.tenants)
    tenants = [
        TenantSettings(
            tenant.name,
            [key.get_secret_value() for key in tenant.keys],
            tenant.weight,
            tenant.weight / all_weight if tenant.lease_share is None else tenant.lease_share,
            tenant.requests_per_minute,
            tenant.tokens_per_minute,
            frozenset(tenant.regions) if tenant.regions else None,
        )
        for tenant in config.tenants
    ]
    return TenantsSettings(tenants, config.secret.get_secret_value(), admin_key, config.region)
