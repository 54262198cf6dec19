from contextlib import AsyncExitStack

import pytest

from tests.support.postgresql import run_postgresql
from warmroute.router.store import Store, StoreSettings


@pytest.fixture(scope="session")
def postgresql():
    with run_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def place(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "data" / "store.db"
    return request.getfixturevalue("postgresql").new_database()


@pytest.fixture
async def open_store(monkeypatch):
    monkeypatch.setattr("warmroute.router.store.store.TICK_S", 0.05)
    async with AsyncExitStack() as stack:

        def open_store(place, **settings):
            store = Store(StoreSettings(place, **settings))
            store.start()
            stack.push_async_callback(store.close)
            return store

        yield open_store


@pytest.fixture
async def store(open_store, place):
    return open_store(place)


@pytest.fixture
def clock(monkeypatch):
    """The store's time, which stands still until a test sets `now_s`."""

    class Clock:
        now_s = 7200.0

    for module in ("store", "queries"):
        monkeypatch.setattr(f"warmroute.router.store.{module}.time", lambda: Clock.now_s)
    return Clock
