from dataclasses import replace
from random import Random

import pytest

from warmroute.benchmarks.generators import generate
from warmroute.benchmarks.policies import peers
from warmroute.benchmarks.scale import head
from warmroute.benchmarks.virtual import DISPATCH_DELAY_S, VirtualFleet, simulate
from warmroute.benchmarks.virtual_worker import HEARTBEAT_DELAY_S
from warmroute.benchmarks.workload import Request, Workload
from warmroute.router.core.job import Refusal
from warmroute.workers.engine.profile import Profile

PROFILE = Profile()
BLOCK = 1000


def request(blocks, output_tokens=1, first_block=0, **timing):
    """Its last block is half full."""
    ids = range(first_block, first_block + blocks + 1)
    return Request(blocks * BLOCK + 500, output_tokens, ids, **timing or {"arrival_s": 0.0})


def run(*requests, policy=None, speed=1, timeout_s=300, profile=PROFILE):
    policy = policy or peers.RoundRobin(Random(0))
    workload = Workload("w", BLOCK, requests)
    return VirtualFleet(workload, policy, 1, profile, timeout_s, Random(0)).run(speed)


class Recorder(peers.RoundRobin):
    """Keeps all that a policy is told."""

    def __init__(self):
        super().__init__(Random(0))
        self.told = []

    def observe(self, name, heartbeat, now_s):
        stored = [digest for change in heartbeat.changes for digest in change.stored]
        self.told.append((now_s, "heartbeat", stored, heartbeat.load.running))
        super().observe(name, heartbeat, now_s)

    def submit(self, job, now_s):
        self.told.append((now_s, "submit", repr(job)))
        super().submit(job, now_s)

    def first_token(self, job, now_s):
        self.told.append((now_s, "first token"))
        super().first_token(job, now_s)

    def finish(self, job, now_s, *usage):
        self.told.append((now_s, "finish", *usage))
        super().finish(job, now_s)


def told(*requests):
    run(*requests, policy=(recorder := Recorder()))
    return recorder.told


def test_an_unloaded_request_takes_its_profiles_time():
    cold, warm = run(request(20, 101), request(25, after=0))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 20_000)
    assert cold.ttft_s == pytest.approx(DISPATCH_DELAY_S + PROFILE.prefill_s(0, 20_500))
    assert warm.ttft_s == pytest.approx(DISPATCH_DELAY_S + PROFILE.prefill_s(20_000, 25_500))
    assert cold.tpot_s == pytest.approx(6.2e-3 + 50e-9 * 20_550, rel=1e-4)
    assert warm.tpot_s is None


def test_speed_divides_arrivals_and_leaves_pauses_alone():
    first, second = run(request(1, arrival_s=8), request(2, after=0, delay_s=3), speed=4)
    assert (first.arrival_s, second.arrival_s) == pytest.approx((2, 2 + first.ttft_s + 3))


def test_an_arrival_waits_for_one_decode_step_only():
    _, second = run(request(1, 5000), request(1, first_block=9, arrival_s=5))
    assert 0 < second.ttft_s - PROFILE.prefill_s(0, 1500) < DISPATCH_DELAY_S + 2 * PROFILE.step_s


def test_a_timeout_frees_the_engine_and_the_session_goes_on():
    slow, follower = run(request(200), request(1, first_block=900, after=0), timeout_s=2)
    assert (slow.failed, slow.ttft_s) == (True, 2)
    assert (follower.failed, follower.arrival_s) == (False, 2)


def test_a_long_answer_does_not_time_out():
    assert not run(request(1, 1000), timeout_s=1)[0].failed


def test_a_wait_in_the_router_counts():
    policy = peers.Dynamo(Random(0), queue_batches=0)
    first, second = run(request(7), request(7, first_block=9), policy=policy)
    assert second.ttft_s == pytest.approx(2 * first.ttft_s)


def test_a_request_can_time_out_in_the_router():
    policy = peers.Dynamo(Random(0), queue_batches=-1)
    (outcome,) = run(request(1), policy=policy, timeout_s=5)
    assert (outcome.failed, outcome.ttft_s, outcome.worker) == (True, 5, None)


def test_a_refusal_and_an_oversized_prompt_count_at_the_timeout():
    class Refusing(peers.RoundRobin):
        def place(self, job, backend):
            return Refusal(job, 429, "full", 1)

    (refused,) = run(request(1), policy=Refusing(Random(0)))
    (oversized,) = run(request(5), profile=replace(PROFILE, context_tokens=4000))
    assert (refused.failed, refused.ttft_s, refused.worker) == (True, 300, None)
    assert (oversized.failed, oversized.ttft_s) == (True, 300)


def test_stored_blocks_are_heard_of_only_after_their_step_and_a_delay():
    events = told(request(3))
    (first_token_s,) = [event[0] for event in events if event[1] == "first token"]
    (heard_s,) = [event[0] for event in events if event[1:3] == ("heartbeat", [0, 1, 2])]
    assert HEARTBEAT_DELAY_S[0] <= heard_s - first_token_s <= HEARTBEAT_DELAY_S[1]


def test_the_future_changes_nothing_that_a_policy_is_told():
    def until(end_s, events):
        return [event for event in events if event[0] < end_s]

    short = told(request(3, 700))
    (end_s,) = [event[0] for event in short if event[1] == "finish"]
    other = told(request(3, 7000), request(5, arrival_s=end_s))
    assert until(end_s, short) == until(end_s, other)
    assert {event[1] for event in until(end_s, short)} == {"heartbeat", "submit", "first token"}


@pytest.mark.parametrize("policy", ["warmroute", "dynamo-tuned", "smg"])
def test_a_seed_fixes_a_run_and_each_outcome_is_announced(policy):
    workload = head(generate("chat", workers=3), 200)

    def outcomes(seed, on_done=None):
        return simulate(
            workload, policy, workers=3, speed=2, profile=PROFILE, seed=seed, on_done=on_done
        )

    announced = []
    first = outcomes(1, announced.append)
    assert first == outcomes(1)
    assert [outcome.request for outcome in first] == list(workload.requests)
    assert sorted(map(id, announced)) == sorted(map(id, first))
    if policy != "warmroute":
        assert first != outcomes(2)
