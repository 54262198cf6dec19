from itertools import count
from random import Random

import pytest

from warmroute.benchmarks.policies import POLICIES
from warmroute.protos.heartbeat_pb2 import Heartbeat, Load, WorkerInfo
from warmroute.router.core.job import Job

BLOCK = 1000
PROMPT = list(range(1, 11))
PEERS = [name for name, entry in POLICIES.items() if entry.peer]
_unseen = count(1000)


def job(blocks=PROMPT, home_key=0):
    return Job(len(blocks) * BLOCK + 1, {BLOCK: blocks}, home_key)


def cold(blocks):
    return job([next(_unseen) for _ in range(blocks)])


def fleet(policy, seed=0, **workers):
    """Each worker is a dict of its engine's Load, and:

    `holds`: how many blocks of PROMPT it caches; `sent`: how many it was sent earlier;
    `prefilling` and `decoding`: the sizes, in blocks, of other requests in flight.
    """
    rule = POLICIES[policy].build(Random(seed))
    for name, state in workers.items():
        load = {key: state[key] for key in state.keys() & Load.DESCRIPTOR.fields_by_name.keys()}
        beat = Heartbeat(snapshot=True, worker=WorkerInfo(block_size=BLOCK), load=Load(**load))
        beat.changes.add(stored=PROMPT[: state.get("holds", 0)])
        rule.observe(name, beat, 0)
        backend = rule.backends[name]
        rule.finish(rule.place(job(PROMPT[: state.get("sent", 0)]), backend).job, 0)
        for blocks in state.get("prefilling", ()):
            rule.place(cold(blocks), backend)
        for blocks in state.get("decoding", ()):
            rule.first_token(rule.place(cold(blocks), backend).job, 0)
    return rule


def place(rule, *jobs):
    for each in jobs:
        rule.submit(each, 0)
    return [placement.worker for placement in rule.poll(0)]


# Worker `a` must win against `b`.
@pytest.mark.parametrize(
    ("policy", "a", "b"),
    [
        ("least-loaded", {"prefilling": [50]}, {"holds": 10, "decoding": [1, 1]}),
        ("dynamo", {"holds": 8, "prefilling": [3]}, {}),
        ("dynamo", {}, {"holds": 8, "prefilling": [5]}),
        ("dynamo", {}, {"holds": 8, "decoding": [9]}),
        ("dynamo-tuned", {"holds": 8, "decoding": [90]}, {}),
        ("dynamo-tuned", {}, {"holds": 2, "prefilling": [6]}),
        ("dynamo-sticky", {"holds": 2, "prefilling": [6]}, {}),
        ("llm-d", {"holds": 7, "waiting": 9}, {}),
        ("llm-d", {}, {"holds": 6, "waiting": 1}),
        ("llm-d", {"kv_usage": 0.1}, {"holds": 4, "kv_usage": 0.8}),
        ("llm-d-guide", {"holds": 9, "prefilling": [280]}, {}),
        ("llm-d-guide", {}, {"holds": 9, "prefilling": [290]}),
        ("llm-d-guide", {}, {"holds": 7, "prefilling": [8]}),
        ("llm-d-guide-tuned", {"holds": 7, "prefilling": [8]}, {}),
        ("llm-d-tuned", {"holds": 6, "waiting": 1}, {}),
        ("vllm-router", {"sent": 4, "decoding": [1] * 64}, {"holds": 10}),
        ("vllm-router", {}, {"sent": 4, "decoding": [1] * 65}),
        ("vllm-router", {}, {"sent": 3, "decoding": [1]}),
        ("vllm-router-tuned", {}, {"sent": 5, "decoding": [1]}),
        ("vllm-router-kv", {"holds": 8, "decoding": [1]}, {"sent": 10}),
        ("smg", {"sent": 4, "decoding": [1] * 8}, {}),
        ("smg", {}, {"sent": 4, "decoding": [1] * 9}),
        ("smg", {"decoding": [1]}, {"sent": 10, "waiting": 8}),
        ("smg", {"decoding": [1]}, {"sent": 10, "kv_usage": 0.81}),
        ("smg", {"waiting": 8}, {"sent": 10, "waiting": 8, "decoding": [1]}),
        ("smg-tuned", {"holds": 10, "waiting": 8, "decoding": [1]}, {"sent": 10}),
        ("lmetric", {"holds": 8, "decoding": [1] * 3}, {}),
        ("lmetric", {}, {"holds": 8, "decoding": [1] * 5}),
        ("lmetric", {}, {"holds": 8, "prefilling": [4]}),
        ("gorgo", {}, {"holds": 8, "prefilling": [9]}),
        ("gorgo-tuned", {"holds": 8, "prefilling": [9]}, {}),
    ],
)
def test_choice(policy, a, b):
    # Ties are drawn by lot, so one seed could pass by luck.
    for seed in range(10):
        assert place(fleet(policy, seed, a=a, b=b), job()) == ["a"]


def test_round_robin_takes_turns():
    assert place(fleet("round-robin", a={"holds": 10}, b={}), job(), job(), job()) == list("aba")


def test_kubeai_keeps_a_key_at_home_until_its_bound():
    rule = fleet("kubeai", a={"decoding": [1] * 4}, b={"decoding": [1] * 4})
    home, *later = place(rule, *(job(home_key=7) for _ in range(6)))
    # The sixth finds 9 in flight at home, and the bound is 1.25 * 14 / 2.
    assert [worker == home for worker in later] == [True] * 4 + [False]


def test_a_sibling_follows_blocks_that_are_still_on_their_way():
    rule = fleet("dynamo-sticky", a={}, b={}, c={})
    assert len(set(place(rule, job(), job(), job()))) == 1


@pytest.mark.parametrize(("policy", "first"), [("dynamo-queue", 0), ("dynamo-shortest", 1)])
def test_dynamo_holds_requests_until_a_worker_has_room(policy, first):
    rule = fleet(policy, a={})
    blocker, abandoned, *waiting = cold(33), cold(34), cold(50), cold(40)
    assert place(rule, blocker) == ["a"]
    assert place(rule, abandoned, *waiting) == []
    rule.finish(abandoned, 0)
    rule.first_token(blocker, 0)
    assert [placement.job for placement in rule.poll(0)] == [waiting[first]]


@pytest.mark.parametrize("policy", ["llm-d-queue", "llm-d-guide-queue"])
def test_flow_control_holds_requests_while_the_mean_is_saturated(policy):
    assert place(fleet(policy, a={"waiting": 6}, b={"kv_usage": 0.7}), job()) == []
    assert place(fleet(policy, a={"waiting": 5}, b={"kv_usage": 0.7}), job()) == ["b"]
    assert len(place(fleet(policy, a={}), *(cold(1) for _ in range(9)))) == 5


@pytest.mark.parametrize("policy", PEERS)
def test_counts_return_to_zero_at_whatever_stage_a_request_ends(policy):
    rule, jobs = fleet(policy, a={"holds": 3}, b={}), [job(), job(), cold(3)]
    place(rule, jobs[0])
    rule.first_token(jobs[0], 0)
    place(rule, *jobs[1:])
    for each in jobs:
        rule.finish(each, 0)
    assert rule.poll(0) == []
    for backend in rule.backends.values():
        assert (backend.in_flight, backend.prefill_tokens, backend.active) == (0, 0, {})
