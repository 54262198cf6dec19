"""A short form of the fault run, and its judge."""

from dataclasses import replace

import pytest

from warmroute.benchmarks.faults.clients import Call
from warmroute.benchmarks.faults.run import judge, run_faults

RIGHT = Call(
    "open", "", "chat", {"max_tokens": 2}, region="far", text="a b", output_tokens=2, endings=1
)


@pytest.mark.parametrize(
    ("changes", "is_doomed", "verdict"),
    [
        ({}, False, "right"),
        ({"text": "a a b"}, False, "wrong"),
        ({"text": "a"}, False, "wrong"),
        ({"text": "a", "endings": 0}, True, "wrong"),
        ({"output_tokens": 1}, False, "wrong"),
        ({"endings": 2}, False, "twice"),
        ({"ids": {"one", "two"}}, False, "twice"),
        ({"text": "a", "error": "Lost."}, False, "lost"),
        ({"text": "a", "error": "Lost."}, True, "doomed"),
        ({"tenant": "confined"}, False, "abroad"),
    ],
)
def test_the_judge(changes, is_doomed, verdict):
    assert judge(replace(RIGHT, **changes), "a b", is_doomed) == verdict


async def test_clients_notice_no_fault_but_their_own_routers_death(monkeypatch):
    # How soon predictions are exact again is a figure, and not for a test.
    monkeypatch.setattr("warmroute.benchmarks.faults.run._MAX_WATCH_S", 1.5)
    faults = ["kill-engine", "kill-head", "kill-agent", "kill-leader", "cut-region"]
    result = await run_faults(faults, seed=0, announce=print)
    assert not result.problems
    assert [row.fault for row in result.rows] == faults
    assert all(row.caught and row.verdicts["right"] for row in result.rows)
    assert [row.fault for row in result.rows if row.verdicts["doomed"]] == ["kill-leader"]
    assert result.confined_at_home
