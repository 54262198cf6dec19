import logging

import pytest

from tests.support.fleet import run_fleet


@pytest.fixture
async def fleet(caplog):
    """A router with no workers yet. The test fails if the router lets an exception escape."""
    async with run_fleet(region="north") as fleet:
        yield fleet
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    ours = ("uvicorn", "asyncio", "warmroute.router")
    assert not [record.getMessage() for record in errors if record.name.startswith(ours)]


@pytest.fixture
async def worker(fleet):
    """The fleet's one worker."""
    return await fleet.add_worker("w0")


@pytest.fixture
def quick_ticks(monkeypatch):
    """Shortens the waits after which silent agents and calls are given up."""
    monkeypatch.setattr("warmroute.router.fleet.TICK_S", 0.1)
