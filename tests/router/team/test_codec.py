import random
from array import array
from dataclasses import fields

import pytest
from msgspec import msgpack

from warmroute.router.core.job import Forward, Job, Mark, Placement, Recall, Refusal, Share
from warmroute.router.team import codec

JOB = Job(
    *(100, {16: [1, 2**64 - 1]}, 2**64 - 2, "adapter", False, -3, 400),
    avoid=frozenset({"w0"}),
    share=Share("a", 2.0, 0.5),
    marks=[Mark(64, 300.0, "name")],
)


def sent(value):
    return msgpack.decode(msgpack.encode(value))


def test_a_job_arrives_with_every_field():
    job = codec.JOB.unpack(sent(codec.JOB.pack(JOB)), digests=JOB.digests)
    assert all(getattr(job, field.name) == getattr(JOB, field.name) for field in fields(Job))


def test_a_field_from_a_newer_router_is_ignored():
    assert codec.JOB.unpack(sent(codec.JOB.pack(JOB)) | {"new": 1}, digests={}).priority == -3


@pytest.mark.parametrize(
    "decision",
    [
        Placement(JOB, "w0", 32, [Mark(64, 300.0)], 16),
        Forward(JOB, "south", 32),
        Recall(JOB),
        Refusal(JOB, 429, "Full.", 2.5),
    ],
)
def test_a_decision_arrives_whole(decision):
    shape = codec.VERDICTS[type(decision).__name__]
    assert shape.unpack(sent(shape.pack(decision)), job=JOB) == decision


def test_both_ends_agree_on_digests_as_conversations_grow_fork_and_are_forgotten(monkeypatch):
    monkeypatch.setattr(codec, "_MAX_DIGESTS", 1500)
    chance, sender, receiver = random.Random(0), codec.DigestMemory(), codec.DigestMemory()
    prompts, spared = [[] for _ in range(8)], 0
    for _ in range(1000):
        key = chance.randrange(len(prompts))
        kept = chance.choice((None, None, None, chance.randrange(400)))
        new = [chance.getrandbits(64) for _ in range(chance.randrange(100))]
        prompts[key] = prompts[key][:kept] + new
        packed = sender.pack(key, {16: prompts[key]})
        spared += packed[16][0]
        assert receiver.unpack(key, sent(packed)) == {16: array("Q", prompts[key])}
    assert spared > 10_000
