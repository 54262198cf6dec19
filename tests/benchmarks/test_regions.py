from collections import Counter, defaultdict

import pytest

from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.geography import ROUND_TRIP_S, UPLOAD_BYTES_PER_S, Geography, spread
from warmroute.benchmarks.scale import head
from warmroute.benchmarks.virtual import simulate
from warmroute.benchmarks.workload import Request, Workload
from warmroute.workers.engine.profile import Profile


def run(workload, policy, regions=3, workers=3):
    return simulate(workload, policy, workers=workers, speed=1, profile=Profile(), regions=regions)


def test_demand_peaks_in_each_region_in_turn_and_a_tenth_roams():
    requests = spread(generate("chat", 8), 3, 0).requests
    thirds, entries = defaultdict(Counter), defaultdict(list)
    for request in requests:
        entries[request.session].append(request.region)
        if request.arrival_s is not None:
            thirds[int(request.arrival_s // (400 / 3))][request.region] += 1
    for third, counts in thirds.items():
        assert counts[third] / counts.total() == pytest.approx(2 / 3, abs=0.06)
    long = [regions for regions in entries.values() if len(regions) > 8]
    assert sum(len(set(regions)) > 1 for regions in long) / len(long) == pytest.approx(
        0.1, abs=0.05
    )


def test_round_trips_span_the_stated_range():
    trips_s = {trip_s for row in Geography(3, []).round_trips_s for trip_s in row}
    assert sorted(trips_s) == pytest.approx([0, 0.07, 0.11, 0.15])


@pytest.mark.parametrize("policy", ["warmroute", "dynamo-tuned", "gorgo"])
def test_a_turn_that_enters_elsewhere_hits_and_pays_for_the_trip(policy):
    def workload(region):
        first = Request(50_500, 1, range(1 << 32, 52 << 32, 1 << 32), 0.0)
        return Workload("w", 1000, [first, Request(50_900, 1, first.blocks, 60.0, region=region)])

    outcomes = [run(workload(region), policy, regions=2, workers=2)[1] for region in (0, 1)]
    assert [outcome.cached_tokens for outcome in outcomes] == [50_000] * 2
    trip_s = ROUND_TRIP_S[0] + 4 * 50_900 / UPLOAD_BYTES_PER_S
    assert abs(outcomes[1].ttft_s - outcomes[0].ttft_s) == pytest.approx(trip_s, abs=1e-6)


@pytest.mark.parametrize("policy", ["warmroute", "dynamo-tuned"])
def test_only_a_confined_policy_keeps_every_request_where_it_entered(policy):
    workload = spread(head(generate("chat", 3), 400), 3, 0)
    geography = Geography(3, workload.requests)
    for suffix in ("", "-confined"):
        outcomes = run(workload, policy + suffix)
        assert len(outcomes) == 400 and not any(outcome.failed for outcome in outcomes)
        away = any(geography.region_of(o.worker) != o.request.region for o in outcomes)
        assert away == (not suffix)
