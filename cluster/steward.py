"""What the leading router does for the workers: it starts those that the configuration asks for,
replaces outdated ones in turn, and scales them."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from itertools import count
from time import monotonic

from warmroute.cluster.autoscaler import Autoscaler, Reading
from warmroute.cluster.config_models import ModelConfig
from warmroute.cluster.crew import Crew
from warmroute.cluster.directory import Directory
from warmroute.cluster.ray_internals import HeadDown
from warmroute.cluster.roster import Roster, groups
from warmroute.router.admin.workers import check_can_leave, named
from warmroute.router.errors import ApiError
from warmroute.router.fleet import Fleet

logger = logging.getLogger(__name__)

_ROUND_S = 1.0
# Asking Serve about every application is dear.
_ROUNDS_PER_CENSUS = 10
# A worker that takes longer to start no longer holds up the next decision to scale.
_MAX_START_S = 900


class Steward:
    def __init__(self, crew: Crew, directory: Directory, fleet: Fleet) -> None:
        self._crew = crew
        self._config = crew.config
        self._directory = directory
        self._fleet = fleet
        self._autoscalers: dict[str, Autoscaler] = {}
        # Versions of workers.
        self._have_served: set[str] = set()
        self._starting_since_s: dict[str, float] = {}

    async def run(self) -> None:
        for rounds in count():
            try:
                if self._is_in_charge():
                    async with self._crew.changing() as roster:
                        await self._tend(roster, is_census=not rounds % _ROUNDS_PER_CENSUS)
                else:
                    self._autoscalers.clear()
            except HeadDown:
                pass
            except Exception:
                logger.exception("Cannot change the workers")
            await asyncio.sleep(_ROUND_S)

    def _is_in_charge(self) -> bool:
        """While routers are upgraded, two leaders in turn would undo each other's work."""
        routers = (member for member in self._directory.members if member.role == "router")
        return self._fleet.team.leads and all(
            each.version == self._crew.version for each in routers
        )

    async def _tend(self, roster: Roster, is_census: bool) -> None:
        before = roster.model_copy(deep=True)
        wanted = roster.workers(self._config)
        listed = {member.name for member in self._directory.members}
        up = self._up(roster)
        replace = self._due_for_replacement(roster, wanted, listed, up)
        if is_census and (absent := wanted.keys() - listed):
            # Someone has deleted their applications, or shut Serve down and started it again.
            replace |= absent - (await self._crew.failures(absent)).keys()
        self._have_served &= set(roster.deployed.values())
        self._have_served |= {roster.deployed[name] for name in up}
        self._scale(roster, wanted, up)
        if replace or roster != before or wanted.keys() != roster.deployed.keys():
            await self._crew.apply(roster, replace)

    def _up(self, roster: Roster) -> set[str]:
        """The workers whose latest version answers and is warm."""
        views = (view for pool in self._fleet.pools.values() for view in pool.workers.values())
        urls = {view.info.url for view in views if view.usable and not view.warming}
        return {
            member.name
            for member in self._directory.members
            if member.version == roster.deployed.get(member.name) and member.url in urls
        }

    def _due_for_replacement(
        self, roster: Roster, wanted: dict[str, ModelConfig], listed: set[str], up: set[str]
    ) -> set[str]:
        """One outdated worker of each model, once all its new ones are up. So a configuration
        that cannot start costs one worker."""
        deployed = wanted.keys() & roster.deployed.keys()
        outdated = {n for n in deployed if self._crew.is_outdated(roster.deployed[n], wanted[n])}
        # These serve no one anyway.
        due = outdated - listed
        busy = {wanted[name].name for name in wanted.keys() - outdated - up | due}
        for name in sorted(outdated, key=lambda name: (name in up, name)):
            if wanted[name].name not in busy:
                logger.info("Replacing %s, whose configuration has changed", name)
                busy.add(wanted[name].name)
                due.add(name)
        return due

    def _scale(self, roster: Roster, wanted: dict[str, ModelConfig], up: set[str]) -> None:
        elastic: dict[str, dict[str, ModelConfig]] = defaultdict(dict)
        for group, entry in groups(self._config).items():
            if entry.max_workers:
                elastic[entry.name][group] = entry
        for model, entries in elastic.items():
            if (pool := self._fleet.pools.get(model)) is None:
                continue
            autoscaler = self._autoscalers.setdefault(model, Autoscaler(self._config.autoscale))
            names = {name for name, entry in wanted.items() if entry.name == model}
            now_s = monotonic()
            # One that has served and is now down is a reason to scale, and not to wait.
            if all(roster.deployed.get(name) in self._have_served for name in names):
                self._starting_since_s.pop(model, None)
            elif now_s - self._starting_since_s.setdefault(model, now_s) < _MAX_START_S:
                autoscaler.pause()
                continue
            views = list(pool.usable())
            # Workers outside Ray carry their share too.
            workers = len(names) + len(views) - len(named(pool, names & up))
            reading = Reading(
                now_s,
                max(workers, len(names)),
                waiting=pool.dispatcher.scheduler.queued + sum(view.load.waiting for view in views),
                running=sum(view.in_flight for view in views),
                placed=pool.dispatcher.placed,
            )
            if change := autoscaler.wanted(reading) - reading.workers:
                self._resize(roster, entries, change)

    def _resize(self, roster: Roster, entries: dict[str, ModelConfig], change: int) -> None:
        """Groups grow in the configuration's order, and shrink in the reverse."""
        counts = roster.counts(self._config)
        for group, entry in list(entries.items())[:: 1 if change > 0 else -1]:
            old = counts[group]
            new = min(max(old + change, min(entry.workers, old)), entry.max_workers or old)
            if new == old:
                continue
            with suppress(ApiError):
                check_can_leave(self._fleet, [f"{group}-{index}" for index in range(new, old)])
                logger.info("Scaling %s from %d to %d workers", group, old, new)
                roster.scaled[group] = entry.workers, new
                change -= new - old
