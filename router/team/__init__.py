"""A region's routers, of which one schedules for all. docs/routers.md describes it."""

from warmroute.router.team.team import Team, TeamSettings

__all__ = ["Team", "TeamSettings"]
