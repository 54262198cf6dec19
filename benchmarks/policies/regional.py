"""Runs a policy over several regions, with the network's delays between them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from random import Random
from typing import cast

from warmroute.benchmarks.clock import Clock
from warmroute.benchmarks.geography import UPLOAD_BYTES_PER_S, Geography
from warmroute.benchmarks.policies import Entry, Policy
from warmroute.benchmarks.policies.base import Rule
from warmroute.protos.heartbeat_pb2 import Heartbeat
from warmroute.protos.summary_pb2 import Summary
from warmroute.router.core.abroad import SUMMARY_S, RegionScheduler
from warmroute.router.core.job import Decision, Errand, Forward, Job, Placement


def across(geography: Geography, entry: Entry, random: Random) -> Policy:
    if entry.peer and not entry.confined:
        return _WholeFleet(geography, cast(Rule, entry.build(random)))
    policies = [entry.build(random) for _ in range(geography.regions)]
    return (_Networked if entry.confined else _Forwarding)(geography, policies)


class _Networked:
    """Passes each call to the policy of the region that it concerns."""

    def __init__(self, geography: Geography, policies: Sequence[Policy]) -> None:
        self.wake_at_s: float | None = None
        self._geography = geography
        self._policies = policies
        self._network = Clock()
        self._decisions: list[Decision] = []
        # By the caller's job: the policy that has it, and the job as that one knows it.
        self._holders: dict[Job, tuple[Policy, Job]] = {}

    def observe(self, name: str, heartbeat: Heartbeat, now_s: float) -> None:
        self._policy_in(self._geography.region_of(name)).observe(name, heartbeat, now_s)

    def submit(self, job: Job, now_s: float) -> None:
        policy = self._policy_in(self._geography.entry(job))
        self._holders[job] = policy, job
        policy.submit(job, now_s)

    def poll(self, now_s: float) -> Sequence[Decision]:
        self._network.run(now_s)
        for policy in self._policies:
            for decision in policy.poll(now_s):
                if isinstance(decision, Errand):
                    self._holders[decision.job] = policy, decision.job
                    self._decisions.append(decision)
                else:
                    self._decided(decision, now_s)
        wakes_s = (self._network.next_s, *(policy.wake_at_s for policy in self._policies))
        self.wake_at_s = min((time_s for time_s in wakes_s if time_s is not None), default=None)
        decisions, self._decisions = self._decisions, []
        return decisions

    def first_token(self, job: Job, now_s: float) -> None:
        policy, own = self._holders[job]
        policy.first_token(own, now_s)

    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        policy, own = self._holders.pop(job)
        policy.finish(own, now_s, cached_tokens, output_tokens)

    def _policy_in(self, region: int) -> Policy:
        return self._policies[region % len(self._policies)]

    def _decided(self, decision: Decision, now_s: float) -> None:
        self._decisions.append(decision)


class _WholeFleet(_Networked):
    """One rule that sees every worker at once, as no real router could. Only requests travel."""

    def __init__(self, geography: Geography, rule: Rule) -> None:
        super().__init__(geography, [rule])
        rule.round_trip_s = geography.round_trip_to_s

    def _decided(self, decision: Decision, now_s: float) -> None:
        assert isinstance(decision, Placement)
        way_s = self._geography.way_there_s(
            decision.job, self._geography.region_of(decision.worker)
        )
        self._network.call_at(now_s + way_s, self._arrive, decision)

    def _arrive(self, placement: Placement) -> None:
        if placement.job in self._holders:
            self._decisions.append(placement)


class _Forwarding(_Networked):
    """warmroute's own schedulers, which know each other only by their summaries."""

    def __init__(self, geography: Geography, policies: Sequence[Policy]) -> None:
        super().__init__(geography, policies)
        self._schedulers = cast(Sequence[RegionScheduler], policies)
        self._names = [f"region-{number}" for number in range(len(policies))]
        self._streams = [scheduler.summaries() for scheduler in self._schedulers]
        self._summarizing = False
        # The caller's job for each of ours, and for each of its own, ours where it entered.
        self._callers: dict[Job, Job] = {}
        self._entered: dict[Job, tuple[Policy, Job]] = {}
        for one, other in permutations(range(len(policies)), 2):
            trip_s = geography.round_trips_s[one][other]
            self._schedulers[one].measure_region(self._names[other], trip_s, UPLOAD_BYTES_PER_S)

    def submit(self, job: Job, now_s: float) -> None:
        if not self._summarizing:
            self._summarize_from(now_s)
        self._hand(job, self._geography.entry(job), frozenset(self._names), now_s)

    def first_token(self, job: Job, now_s: float) -> None:
        super().first_token(job, now_s)
        if job in self._entered:
            policy, own = self._entered[job]
            policy.first_token(own, now_s)

    def finish(
        self,
        job: Job,
        now_s: float,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
    ) -> None:
        for policy, own in filter(None, (self._holders.pop(job), self._entered.pop(job, None))):
            policy.finish(own, now_s, cached_tokens, output_tokens)
            self._callers.pop(own, None)

    def _hand(self, job: Job, region: int, regions: frozenset[str], now_s: float) -> None:
        own = replace(job, regions=regions)
        self._callers[own], self._holders[job] = job, (self._policies[region], own)
        self._policies[region].submit(own, now_s)

    def _decided(self, decision: Decision, now_s: float) -> None:
        job = self._callers[decision.job]
        if isinstance(decision, Forward):
            region = self._names.index(decision.region)
            way_s = self._geography.way_there_s(job, region)
            self._network.call_at(now_s + way_s, self._arrive, job, region)
        else:
            self._decisions.append(replace(decision, job=job))

    def _arrive(self, job: Job, region: int) -> None:
        if job in self._holders:
            self._entered[job] = self._holders[job]
            self._hand(job, region, frozenset(), self._network.now_s)

    def _summarize_from(self, now_s: float) -> None:
        """Summaries stop while the fleet is idle, or virtual time would never end."""
        summaries = [stream.next(now_s) for stream in self._streams]
        for source, reader in permutations(range(len(summaries)), 2):
            way_s = self._summarizing * self._geography.round_trips_s[source][reader] / 2
            if way_s:
                self._network.call_at(now_s + way_s, self._hear, reader, source, summaries[source])
            else:
                self._hear(reader, source, summaries[source], now_s)
        self._summarizing = True
        self._network.call_at(now_s + SUMMARY_S, self._summarize)

    def _summarize(self) -> None:
        if self._holders:
            self._summarize_from(self._network.now_s)
        else:
            self._summarizing = False

    def _hear(self, reader: int, source: int, summary: Summary, now_s: float | None = None) -> None:
        now_s = self._network.now_s if now_s is None else now_s
        self._schedulers[reader].observe_region(self._names[source], summary, now_s)
