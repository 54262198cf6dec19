"""The autoscaler against a queue that is simulated a second at a time."""

import random
from itertools import pairwise

import pytest

from warmroute.cluster.autoscaler import Autoscaler, Reading
from warmroute.cluster.config import AutoscaleConfig

WORKER_RATE = 10
START_S = 60


def sizes(rate_at, duration_s, workers=2, speed_at=lambda _: 1):
    """The fleet's size in each second."""
    autoscaler, chance = Autoscaler(AutoscaleConfig()), random.Random(1)
    waiting = placed = ready_at_s = 0
    serving, history = workers, []
    for now_s in range(duration_s):
        if now_s >= ready_at_s:
            serving = workers
        waiting += round(rate_at(now_s) * chance.uniform(0.8, 1.2))
        served = min(waiting, serving * WORKER_RATE * speed_at(now_s))
        waiting, placed = waiting - served, placed + served
        if serving < workers:
            autoscaler.pause()
        else:
            reading = Reading(now_s, workers, waiting, round(2 * served / speed_at(now_s)), placed)
            workers = min(max(autoscaler.wanted(reading), 1), 32)
            ready_at_s = now_s + START_S * (workers > serving)
        history.append(workers)
    return history


@pytest.mark.parametrize("rate", [12, 19, 25, 31, 47, 70, 125])
@pytest.mark.parametrize("workers", [1, 16])
def test_a_steady_load_settles_on_one_size_that_fits(rate, workers):
    later = sizes(lambda _: rate, 4 * 3600, workers)[2 * 3600 :]
    (size,) = set(later)
    assert rate <= size * WORKER_RATE <= 1.5 * rate + WORKER_RATE


def test_a_burst_that_clears_by_itself_adds_no_one():
    assert max(sizes(lambda now_s: 60 if 100 <= now_s < 103 else 10, 280)) == 2


def test_it_follows_a_peak_up_within_minutes_and_then_down():
    history = sizes(lambda now_s: 75 if 200 <= now_s < 2000 else 5, 5000)
    assert history[450] >= 8
    assert history[-1] == 1
    assert all(after >= before / 2 for before, after in pairwise(history))


def test_workers_that_are_mostly_idle_go_whatever_they_once_managed():
    history = sizes(lambda _: 35, 7200, speed_at=lambda now_s: 1 if now_s < 3600 else 100)
    assert history[3599] >= 4 and history[-1] <= 2
