import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from warmroute.benchmarks.generators import GENERATORS
from warmroute.benchmarks.policies import POLICIES
from warmroute.cluster.bench_command import bench

SMALL = ("documents", "--workers", "2", "--requests", "150")
FIELDS = {"policy", "speed", "hit_share", "tpot_mean_s", "in_slo", "failed"} | {
    f"ttft_{name}_s" for name in ("mean", "p50", "p90", "p99")
}


def output(*arguments):
    result = CliRunner().invoke(bench, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_every_policy_runs_and_the_seed_fixes_the_result():
    rows = json.loads(output(*SMALL, "--json"))
    assert [row["policy"] for row in rows] == list(POLICIES)
    for row in rows:
        assert row.keys() >= FIELDS
        assert row["simulated"]
        assert 0 < row["hit_share"] <= row["floor_hit_share"]
        assert sum(worker["requests"] for worker in row["workers"]) == 150
    assert json.loads(output(*SMALL, "--json", "--policy", "warmroute")) == rows[:1]
    assert json.loads(output(*SMALL, "--json", "--policy", "warmroute", "--seed", "1")) != rows[:1]


def test_a_sweep_compares_warmroute_with_the_best_peer():
    policies = ("--policy", "Warmroute,round-robin", "--policy", "smg")
    text = output(*SMALL, *policies, "--speed", "0.5,0.25", "--speed", "0.5")
    assert text.startswith("documents: simulated")
    assert text.count("warmroute / smg") == text.count("\nfloor") == 2
    assert text.index("Speed 0.25") < text.index("Speed 0.5")


def test_the_knee_is_where_the_best_peer_leaves_the_slo():
    rows = json.loads(output(*SMALL, "--knee", "--json", "--policy", "warmroute,round-robin,smg"))
    knee = rows[0]["peer_knee"]
    leader = [row for row in rows if row["policy"] == knee["policy"]]
    assert [row["speed"] / knee["speed"] for row in leader] == pytest.approx([0.5, 1, 1.25])
    assert leader[1]["in_slo"] >= 0.9 > leader[2]["in_slo"]
    assert rows[0]["warmroute_knee"]["speed"] > 0


def test_a_live_run_is_labelled_so(vllm_engines):
    scaled = ("--scale-tokens", "16", "--scale-clock", "100", "--timeout", "60")
    arguments = ("hot-prompt", "--requests", "5", "--url", vllm_engines[0].url, "--json")
    (row,) = json.loads(output(*arguments, *scaled))
    assert (row["simulated"], row["requests"], row["failed"]) == (False, 5, 0)
    assert row["hit_share"] > 0.5


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Give a TRACE"),
        ("absent.jsonl", "not a file or one of: chat"),
        ("chat --policy best", "no policy best"),
        ("chat --speed 1,0", "0 is not between"),
        ("chat --speed nan", "nan is not between"),
        ("chat --knee --speed 1", "--knee chooses the speeds"),
        ("chat --knee --policy warmroute", "at least one peer"),
        ("chat --knee --policy smg --requests 2", "no knee"),
        ("chat --profile absent", "one of: 8b-h100"),
        ("chat --report absent/report.html", "not a folder"),
        ("chat --url localhost", "A URL must be like"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause):
    result = CliRunner().invoke(bench, arguments.split(), catch_exceptions=False)
    assert result.exit_code != 0
    assert cause in result.stderr


def test_help_names_the_generators_and_needs_none_of_the_work():
    assert all(name in output("--help") for name in GENERATORS)
    script = (
        "import sys, warmroute.cluster.bench_command; print('numpy' in sys.modules);"
        "import warmroute.benchmarks.command; print('ray' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"False", b"False"]
