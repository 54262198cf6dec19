"""Carries out `warmroute bench --scenario`."""

import json
import sys
from dataclasses import asdict, replace
from typing import Any

from rich.progress import Progress

from warmroute.benchmarks.findings import FIGURES
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scenarios import SCENARIOS, Scenario
from warmroute.benchmarks.scenarios.loads import at_speed
from warmroute.benchmarks.scenarios.stage import Row
from warmroute.benchmarks.terminal import new_table, show
from warmroute.benchmarks.workload import BenchError


def choose_scenario(name: str) -> Scenario:
    if name not in SCENARIOS:
        raise BenchError(f"There is no scenario {name}. Choose from: {', '.join(SCENARIOS)}.")
    return SCENARIOS[name]


def play(scenario: Scenario, setup: Setup, speed: float, progress: Progress) -> list[Row]:
    setup = replace(setup, workload=at_speed(setup.workload, speed))
    rows = []
    for label in progress.track(scenario.labels, description="Simulating"):
        row = scenario.run(setup, label)
        rows.append(replace(row, summary=replace(row.summary, speed=speed)))
    return rows


def show_rows(name: str, setup: Setup, rows: list[Row], as_json: bool) -> None:
    scenario, workload = SCENARIOS[name], setup.workload
    met = scenario.met(*rows[:2])
    if as_json:
        shared = {"scenario": name, "workload": workload.name, "simulated": True}
        records: list[dict[str, Any]] = [asdict(row) | shared | {"target_met": met} for row in rows]
        for record in records:
            record |= record.pop("summary")
            record["run"] = record.pop("policy")
            del record["workers"]
        print(json.dumps(records, indent=2))
        for note in workload.notes:
            print(note, file=sys.stderr)
        return
    headings = [figure.heading for figure in FIGURES]
    headings += ["Errand time", "Leases denied", "Leases displaced"]
    table = new_table("", [*headings, scenario.score] if scenario.score else headings)
    for row in rows:
        cells = [figure.text(row.summary) for figure in FIGURES]
        cells += [f"{row.errand_share:.2%}", f"{row.leases_denied:,}", f"{row.leases_displaced:,}"]
        cells += [f"{row.score:.4g}"] if scenario.score else []
        table.add_row(row.summary.policy, *cells)
    setting = (
        f"{workload.name} at speed {rows[0].summary.speed:g}, in virtual time on "
        f"{setup.workers} workers, seed {setup.seed}. The figures are of {scenario.watched}."
    )
    verdict = f"Target {'met' if met else 'missed'}: {scenario.target}."
    show([f"{name}: simulated", setting], [table], [verdict, *workload.notes])
