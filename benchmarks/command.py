"""Carries out `warmroute bench`."""

import asyncio
import json
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from rich.progress import Progress

from warmroute.benchmarks.endpoint import Api, Endpoint, open_endpoint
from warmroute.benchmarks.findings import Findings
from warmroute.benchmarks.geography import spread
from warmroute.benchmarks.profiles import fit_profile, load_profile, save_profile
from warmroute.benchmarks.report import render_report
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scale import Scale, head
from warmroute.benchmarks.scenarios.command import choose_scenario, play, show_rows
from warmroute.benchmarks.study import choose_policies, load_workload, study_live, study_virtual
from warmroute.benchmarks.terminal import progress_bar, show_findings
from warmroute.workers.engine.profile import DEFAULT_PROFILE, PROFILES, Profile


@dataclass(frozen=True)
class Options:
    trace: str | None
    scenario: str | None
    workers: int
    regions: int
    speeds: Sequence[float]
    knee: bool
    policies: Sequence[str]
    profile: str | None
    save_profile: Path | None
    url: str | None
    api: Api
    api_key: str = field(repr=False)
    served_model: str | None
    model: str | None
    block_tokens: int | None
    requests: int | None
    scale_tokens: int
    scale_clock: float
    timeout_s: float | None
    seed: int
    as_json: bool
    report: Path | None

    @property
    def scale(self) -> Scale:
        return Scale(self.scale_tokens, self.scale_clock)

    def connect(self, url: str) -> AbstractAsyncContextManager[Endpoint]:
        return open_endpoint(url, api=self.api, model=self.served_model, api_key=self.api_key)


def run(options: Options) -> None:
    if options.scenario is not None:
        _run_scenario(options, options.scenario.lower())
        return
    with progress_bar() as progress:
        findings = asyncio.run(_study(options, progress))
    if findings is None:
        return
    if options.as_json:
        print(json.dumps(findings.records(), indent=2))
        print(*findings.notes, sep="\n", end="\n" if findings.notes else "", file=sys.stderr)
    else:
        show_findings(findings)
    if options.report:
        options.report.write_text(render_report(findings), encoding="utf-8", errors="replace")
        print(f"Wrote {options.report}", file=sys.stderr)


def _run_scenario(options: Options, name: str) -> None:
    scenario = choose_scenario(name)
    speed = next(iter(options.speeds), 1.0 if options.trace else scenario.speed)
    options = replace(options, trace=options.trace or scenario.generator)
    with progress_bar() as progress:
        setup = asyncio.run(_prepare(options, progress))
        assert setup
        rows = play(scenario, setup, speed, progress)
    show_rows(name, setup, rows, options.as_json)


async def _prepare(options: Options, progress: Progress) -> Setup | None:
    preparing = progress.add_task("Preparing", total=None)
    profile = await _profile(options)
    if options.save_profile:
        save_profile(profile, options.save_profile)
        print(f"Wrote {options.save_profile}", file=sys.stderr)
    if options.trace is None:
        return None
    workload = load_workload(
        options.trace,
        workers=options.workers,
        seed=options.seed,
        block_tokens=options.block_tokens,
        model=options.model,
    )
    progress.remove_task(preparing)
    scale = options.scale
    return Setup(
        spread(scale.workload(head(workload, options.requests)), options.regions, options.seed),
        options.workers,
        profile,
        scale.slo,
        options.timeout_s or scale.timeout_s,
        options.seed,
        options.regions,
    )


async def _study(options: Options, progress: Progress) -> Findings | None:
    policies = choose_policies(options.policies, options.regions)
    setup = await _prepare(options, progress)
    if setup is None:
        return None
    speeds = options.speeds or [1.0]
    if options.url:
        async with options.connect(options.url) as endpoint:
            return await study_live(setup, endpoint, speeds, progress)
    name = options.profile or DEFAULT_PROFILE
    return await study_virtual(setup, name, policies, None if options.knee else speeds, progress)


async def _profile(options: Options) -> Profile:
    """A built-in profile shrinks with the workload. A file or an engine is taken as it is."""
    source = options.profile or DEFAULT_PROFILE
    if source.startswith(("http://", "https://")):
        async with options.connect(source) as endpoint:
            return await fit_profile(endpoint, options.scale.profile(PROFILES[DEFAULT_PROFILE]))
    profile = load_profile(source)
    return options.scale.profile(profile) if source in PROFILES else profile
