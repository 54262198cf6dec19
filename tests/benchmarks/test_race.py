from dataclasses import replace
from random import Random

import pytest

from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.policies import POLICIES
from warmroute.benchmarks.prediction import Frictions, Polled, predict
from warmroute.benchmarks.race import ENTRANTS, Heat, Race, show_race
from warmroute.benchmarks.results import DEFAULT_SLO
from warmroute.benchmarks.runner import Setup
from warmroute.benchmarks.scale import head
from warmroute.protos.heartbeat_pb2 import Heartbeat, Load
from warmroute.workers.engine.profile import Profile

SETUP = Setup(head(generate("no-reuse", workers=2), 20), 2, Profile(), DEFAULT_SLO, 300, seed=0)
SMOOTH = Frictions(trip_s=0, template_tokens=0, poll_s=1)


def test_every_router_has_a_rule():
    assert {entrant.rule for entrant in ENTRANTS.values()} <= POLICIES.keys()


def test_a_prediction_pools_its_seeds_and_adds_the_trip():
    pooled, (low_s, high_s) = predict(SETUP, "least-loaded", 1, SMOOTH)
    assert pooled.requests == 20
    assert low_s < pooled.ttft_mean_s < high_s
    near, far, long = (
        predict(SETUP, "round-robin", 0.001, replace(SMOOTH, **change))[0].ttft_mean_s
        for change in ({}, {"trip_s": 0.25}, {"template_tokens": 256 + 100})
    )
    assert far - near == pytest.approx(0.25)
    assert long - near == pytest.approx(100 * Profile().prefill_token_s, rel=0.3)


def test_load_is_heard_of_only_at_a_poll():
    polled, heard = Polled(POLICIES["smg"].build(Random(0)), poll_s=1), []
    for number, now_s in enumerate([0, 0.5, 0.9, 1.2, 1.8, 2.1]):
        beat = Heartbeat(snapshot=not number, sequence=number, load=Load(waiting=number))
        polled.observe("a", beat, now_s)
        heard.append(polled.backends["a"].load.waiting)
    assert heard == [0, 0, 0, 2, 2, 4]


def test_the_table_compares_with_the_best_peer_and_with_the_prediction(capsys):
    predicted = replace(predict(SETUP, "smg", 1, SMOOTH)[0], hit_share=0.5, ttft_mean_s=1.2)

    def heat(name, ttft_mean_s):
        live = replace(predicted, policy=name, hit_share=0.53, ttft_mean_s=ttft_mean_s)
        return Heat(live, predicted, (1.1, 1.3), SMOOTH, duration_s=1, busy_share=0, notes=[])

    heats = [heat("warmroute", 1), heat("smg", 5), heat("vllm-router", 4)]
    show_race(SETUP, Race(Profile(), None, heats))
    text = capsys.readouterr().out
    assert "0.25x the mean TTFT of the best peer, vllm-router" in text
    assert "warmroute: the simulation is off by -3.0 points of hit share and +20%" in text
