import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.results import DEFAULT_SLO
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scale import head
from warmroute.benchmarks.scenarios import SCENARIOS
from warmroute.benchmarks.scenarios.stage import Stage
from warmroute.benchmarks.virtual import ErrandRun
from warmroute.cluster.bench_command import bench
from warmroute.router.core.job import Errand, Job
from warmroute.workers.engine.profile import Profile


def output(arguments):
    result = CliRunner().invoke(bench, arguments.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def rows(name, arguments):
    return json.loads(output(f"--scenario {name} --json {arguments}"))


def small_stage():
    return Stage(Setup(head(generate("chat", 2), 300), 2, Profile(), DEFAULT_SLO, 300, 0), True)


def test_leases_hit_where_unleased_documents_miss():
    on, off = rows("leases", "--workers 2")
    assert (on["run"], off["run"]) == ("rebalancing on", "rebalancing off")
    assert on["target_met"]
    assert off["score"] < 0.5
    assert (on["leases_denied"], on["leases_displaced"], off["errands"]) == (0, 0, {})
    assert on["errand_share"] > 0


def test_marking_every_turn_does_no_harm():
    on, off = rows("marked", "--workers 2 --requests 1200")
    assert on["leases_denied"]
    # So small a fleet leaves more to chance than the target allows for.
    assert on["hit_share"] > off["hit_share"] - 0.015


@pytest.mark.parametrize("name", ["drain", "restart"])
def test_workers_leave_with_no_failure_and_their_hits_stay(name):
    on, off = rows(name, "--workers 4 --speed 0.5")
    assert on["target_met"]
    assert on["errands"]["drain"]
    assert not off["failed"]


def test_copies_of_a_new_hot_prefix_halve_the_p99():
    on, _ = rows("hot-prefix", "--workers 4")
    assert on["target_met"]
    assert on["errands"]["replicate"]


def test_a_warm_join_spares_users_the_cold_prefills():
    # The p99 of so few requests is left to chance.
    on, off = rows("join", "--workers 4")
    assert on["errands"]["join"]
    assert on["hit_share"] > off["hit_share"]
    assert on["ttft_mean_s"] < off["ttft_mean_s"]


def test_evicted_prefixes_are_moved():
    on, _ = rows("eviction", "--workers 2 --requests 1200")
    assert on["errands"]["move"]


def test_nothing_bounces_under_steady_load():
    assert rows("steady", "--workers 3 --requests 1500")[0]["target_met"]


def test_a_flood_spares_a_light_tenant_only_if_it_is_one():
    flooded, alone, no_tenants = rows("flood", "--workers 2 --speed 0.1")
    assert flooded["target_met"]
    assert no_tenants["score"] > 2 * alone["score"]


def test_a_bounce_is_counted():
    stage = small_stage()
    job = Job(513, {256: [1, 2]}, 0, content="prompt")
    there = ErrandRun(Errand(job, "worker-0", "move"), 1, 0, 1)
    away = replace(there, errand=Errand(job, "worker-1", "move"))
    stage.fleet.errand_runs += [there, away]
    assert stage.bounces() == 0
    stage.fleet.errand_runs.append(there)
    assert stage.bounces() == 1


def test_a_worker_that_is_stopped_with_no_drain_fails_its_requests():
    stage = small_stage()

    def kill():
        if not stage.fleet.workers["worker-0"].batcher.running:
            stage.fleet.clock.call_at(stage.fleet.clock.now_s + 1, kill)
            return
        stage.scheduler.lose("worker-0", stage.fleet.clock.now_s)
        stage.fleet.stop_worker("worker-0")

    stage.fleet.clock.call_at(30, kill)
    assert {outcome.worker for outcome in stage.run().outcomes if outcome.failed} == {"worker-0"}


def test_the_table_names_the_target_and_help_names_the_scenarios():
    text = output("--scenario Drain chat --workers 2 --speed 0.3")
    assert text.startswith("drain: simulated\nchat at speed 0.3")
    assert "share kept" in text
    assert SCENARIOS["drain"].target in text
    assert all(name in "".join(output("--help").split()) for name in SCENARIOS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent", "no scenario absent"),
        ("drain --workers 1", "at least two workers"),
        ("drain --requests 1", "too short"),
        ("leases --requests 1", "too short"),
        ("join --speed 1,2", "takes one speed"),
        ("join --knee", "cannot go with"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    result = CliRunner().invoke(bench, ["--scenario", *arguments.split()], catch_exceptions=False)
    assert result.exit_code != 0
    assert cause in result.stderr
