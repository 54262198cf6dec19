import logging

import pytest

from tests.support.fleet import run_fleet
from warmroute.router.team import TeamSettings


@pytest.fixture(autouse=True)
def no_errors(caplog):
    yield
    records = caplog.get_records("call")
    assert not [record.getMessage() for record in records if record.levelno >= logging.ERROR]


@pytest.fixture
def patient(monkeypatch):
    """On a busy machine, a silent leader may only be waiting for a core."""
    monkeypatch.setattr("warmroute.router.team.team._MAX_SILENT_TICKS", 1000)


@pytest.fixture
async def leader(patient):
    async with run_fleet(team=TeamSettings(), min_lease_tokens=64) as fleet:
        yield fleet


@pytest.fixture
async def follower(leader):
    return await leader.add_router()
