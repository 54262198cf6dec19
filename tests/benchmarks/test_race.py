from dataclasses import replace

import pytest

from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.policies import POLICIES
from warmroute.benchmarks.race import ENTRANTS, Heat, Race, predict, show_race
from warmroute.benchmarks.results import DEFAULT_SLO
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scale import head
from warmroute.workers.engine.profile import Profile

SETUP = Setup(head(generate("no-reuse", workers=2), 20), 2, Profile(), DEFAULT_SLO, 300, seed=0)


def test_every_router_has_a_rule():
    assert {entrant.rule for entrant in ENTRANTS.values()} <= POLICIES.keys()


def test_a_prediction_pools_its_seeds_and_adds_the_trip():
    pooled, (low_s, high_s) = predict(SETUP, "least-loaded", speed=1, trip_s=0)
    assert pooled.requests == 20
    assert low_s < pooled.ttft_mean_s < high_s
    near, far = (predict(SETUP, "round-robin", 1, trip_s)[0] for trip_s in (0, 0.25))
    assert far.ttft_mean_s - near.ttft_mean_s == pytest.approx(0.25)


def test_the_table_compares_with_the_best_peer_and_with_the_prediction(capsys):
    predicted = replace(predict(SETUP, "smg", 1, 0)[0], hit_share=0.5, ttft_mean_s=1.2)

    def heat(name, ttft_mean_s):
        live = replace(predicted, policy=name, hit_share=0.53, ttft_mean_s=ttft_mean_s)
        return Heat(live, predicted, (1.1, 1.3), trip_s=0, duration_s=1, busy_share=0, notes=[])

    heats = [heat("warmroute", 1), heat("smg", 5), heat("vllm-router", 4)]
    show_race(SETUP, Race(Profile(), None, heats))
    text = capsys.readouterr().out
    assert "0.25x the mean TTFT of the best peer, vllm-router" in text
    assert "warmroute: the simulation is off by -3.0 points of hit share and +20%" in text
