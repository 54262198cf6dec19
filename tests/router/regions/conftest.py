import logging
from contextlib import AsyncExitStack

import pytest

from tests.support.regions import World


@pytest.fixture
async def world(caplog, monkeypatch):
    """Room for the regions us, eu and asia. The test fails if a router lets an exception escape."""
    monkeypatch.setattr("warmroute.router.regions.peer._RETRY_S", 0.05)
    monkeypatch.setattr("warmroute.router.regions.service.BEAT_S", 0.05)
    async with AsyncExitStack() as stack:
        yield await World(stack, ("us", "eu", "asia")).start()
    errors = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    ours = ("uvicorn", "asyncio", "grpc", "warmroute.router")
    assert not [record.getMessage() for record in errors if record.name.startswith(ours)]
    assert "the connection failed with" not in " ".join(caplog.messages)
