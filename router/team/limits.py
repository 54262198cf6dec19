"""Makes tenants' rate limits the region's. Each router tells the others what it has spent, so no
request waits for another router, and no limit is forgotten while one router lives."""

from time import monotonic

from warmroute.router.team.team import Team
from warmroute.router.team.wire import Wire
from warmroute.router.tenants import Tenants


def share_limits(team: Team, tenants: Tenants) -> None:
    allowances = {
        (tenant.name, unit): allowance
        for tenant in tenants
        for unit, allowance in tenant.allowances.items()
    }

    def report(tenant: str, unit: str, amount: int) -> None:
        team.tell_all("spent", tenant, unit, amount)

    def spent(tenant: str, unit: str, amount: int) -> None:
        if allowance := allowances.get((tenant, unit)):
            allowance.spend(amount, monotonic())

    def meet(wire: Wire) -> None:
        wire.tell("levels", [(*key, each.level(monotonic())) for key, each in allowances.items()])

    def lower(levels: list[tuple[str, str, float]]) -> None:
        for tenant, unit, level in levels:
            if allowance := allowances.get((tenant, unit)):
                allowance.lower_to(level, monotonic())

    for tenant in tenants:
        tenant.report = report
    team.serve("spent", spent)
    team.serve("levels", lower)
    team.on_meet.append(meet)
