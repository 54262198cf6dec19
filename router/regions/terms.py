"""What two regions must agree on before anything of a tenant's passes between them.

Limits must be equal, and not merely allow both regions: a region with a wider limit would pass
content on to a third.
"""

from collections.abc import Mapping
from hashlib import sha256

from warmroute.protos.heartbeat_pb2 import WorkerInfo
from warmroute.protos.regions_pb2 import TenantTerms
from warmroute.router.fleet import Fleet
from warmroute.router.tenants import Tenants

_NAMED_PROBLEMS = 3


class Agreement:
    """This region's side of it, towards one other."""

    def __init__(self, tenants: Tenants, here: str, there: str) -> None:
        self.own = {
            tenant.name: TenantTerms(
                salt_print=sha256(b"print %s" % (tenant.salt(None) or "").encode()).digest(),
                regions=sorted(tenant.regions or ()),
            )
            for tenant in tenants
            if tenant.allows(here) and tenant.allows(there)
        }

    def shared(self, theirs: Mapping[str, TenantTerms]) -> frozenset[str]:
        return frozenset(name for name, terms in theirs.items() if self.own.get(name) == terms)

    def problem(self, theirs: Mapping[str, TenantTerms]) -> str | None:
        both = self.own.keys() & theirs.keys()
        if any(self.own[name].salt_print != theirs[name].salt_print for name in both):
            return "its `secret` is not this region's, so no tenant is shared with it"
        if not (differing := sorted((self.own.keys() | theirs.keys()) - self.shared(theirs))):
            return None
        names = ", ".join(differing[:_NAMED_PROBLEMS])
        if len(differing) > _NAMED_PROBLEMS:
            names += f" and {len(differing) - _NAMED_PROBLEMS} more"
        return f"tenants not shared with it, as one side lacks them or has other `regions`: {names}"


def offers(fleet: Fleet) -> list[WorkerInfo]:
    """The models that this region has workers for, with nothing that would reach an engine."""
    offered = []
    for pool in fleet.pools.values():
        if infos := [view.info for view in pool.workers.values()]:
            offer = WorkerInfo(
                models=dict.fromkeys(name for info in infos for name in info.models),
                adapters=sorted({name for info in infos for name in info.adapters}),
                model_source=infos[0].model_source,
                block_size=infos[0].block_size,
                context_tokens=max(info.context_tokens for info in infos),
            )
            offered.append(offer)
    return offered
