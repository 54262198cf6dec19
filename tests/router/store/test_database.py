"""Migrations, crashes, outages, and what is left on disk."""

import asyncio
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from tests.support.watching import eventually
from warmroute.router.errors import ApiError
from warmroute.router.store import NamedCache, Store, StoredResponse, StoreSettings, Tally, tables
from warmroute.router.store.database import VERSION_TABLE, Database
from warmroute.router.store.errors import StoreRefused
from warmroute.router.store.queries import Queries

# Waits for a line, then adds responses for ever and prints each id that the store acknowledges.
WRITER = """
import asyncio, itertools, sys
from pathlib import Path
from warmroute.router.store import Store, StoreSettings, database, queries

async def write(store, lane):
    for number in itertools.count():
        id = f"{sys.argv[2]}-{lane}-{number}"
        await store.add_response("a", id, None, id.encode() * 500)
        print(id, flush=True)

async def main():
    store = Store(StoreSettings(sys.argv[1] if "://" in sys.argv[1] else Path(sys.argv[1])))
    await asyncio.gather(*(write(store, lane) for lane in range(4)))

print("ready", flush=True)
input()
asyncio.run(main())
"""


def on_disk(path):
    """Read by another process, since closing a file here would drop SQLite's locks on it."""
    return subprocess.check_output(["cat", *path.parent.iterdir()])


def run_sql(place, statement):
    with closing(Database(place)) as database, database.writing() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


def test_the_migrations_build_the_tables_that_the_code_uses(place):
    with closing(Database(place)) as database, database.reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []


def test_a_failed_transaction_leaves_nothing(place):
    with closing(Database(place)) as database:
        with suppress(KeyError), database.writing() as connection:
            connection.exec_driver_sql(f"DELETE FROM {VERSION_TABLE}")
            connection.exec_driver_sql("DROP TABLE warmroute_usage")
            raise KeyError
        assert Queries(database).usage(0, 1) == []
    assert len(run_sql(place, f"SELECT * FROM {VERSION_TABLE}")) == 1


def test_a_newer_versions_store_is_refused(place):
    run_sql(place, f"UPDATE {VERSION_TABLE} SET version_num = '999'")
    with pytest.raises(StoreRefused, match="a newer warmroute has changed it to version 999"):
        Database(place)


def test_another_kind_of_file_is_refused_and_left_alone(tmp_path):
    (path := tmp_path / "notes").write_text("My notes\n" * 100)
    with pytest.raises(StoreRefused, match="not a database"):
        Database(path)
    assert path.read_text() == "My notes\n" * 100
    with pytest.raises(StoreRefused, match="notes"):
        Database(path / "store.db")


async def test_routers_start_at_once_and_lose_nothing_to_kill_9(place, open_store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, place, n], **pipes) for n in "xyz"]
    try:
        assert [writer.stdout.readline() for writer in writers] == ["ready\n"] * 3
        for writer in writers:
            print(file=writer.stdin, flush=True)
        acknowledged = [writer.stdout.readline() for writer in writers for _ in range(20)]
    finally:
        for writer in writers:
            writer.kill()
    for writer in writers:
        with writer:
            acknowledged += [line for line in writer.stdout if line.endswith("\n")]
        assert writer.returncode == -9
    store = open_store(place)
    for id in map(str.strip, acknowledged):
        assert (await store.response("a", id)).content == id.encode() * 500


async def test_its_files_are_private(open_store, tmp_path):
    await open_store(tmp_path / "data/store.db").add_response("a", "r", None, b"")
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    assert modes == {"data": 0o700, "store.db": 0o600, "store.db-wal": 0o600, "store.db-shm": 0o600}


async def test_closing_writes_the_last_usage(place, open_store):
    store = Store(StoreSettings(place))
    store.start()
    store.count("a", "m", Tally(output_tokens=5))
    await store.close()
    assert [hour.tally.output_tokens for hour in await open_store(place).usage(0, 1e12)] == [5]


async def test_expired_rows_go_without_being_asked_for(store, place, clock):
    await asyncio.gather(*(store.add_response("a", str(n), None, b"") for n in range(1100)))
    await store.add_cache(NamedCache("a", "c", "m", "", 1, 0, 0, 9000), b"")
    clock.now_s += 30 * 86400
    await store.add_response("a", "new", None, b"")
    ids = "SELECT id FROM warmroute_responses UNION ALL SELECT id FROM warmroute_caches"
    await eventually(lambda: run_sql(place, ids) == [("new",)])


async def test_deleted_and_expired_content_leaves_the_files(open_store, tmp_path, clock):
    store = open_store(path := tmp_path / "store.db")
    await store.add_cache(NamedCache("a", "c", "m", "EXPIRING", 1, 0, 0, 9000), b"EXPIRING" * 9999)
    await store.add_response("a", "r", None, b"DELETED")
    assert b"DELETED" in on_disk(path)
    await store.delete_response("a", "r")
    await eventually(lambda: b"DELETED" not in on_disk(path))
    assert b"EXPIRING" in on_disk(path)
    clock.now_s = 9000
    await eventually(lambda: b"EXPIRING" not in on_disk(path))


async def test_a_long_reader_only_delays_the_removal(open_store, tmp_path):
    store = open_store(path := tmp_path / "store.db")
    await store.add_response("a", "r", None, b"DELETED")
    with closing(sqlite3.connect(path)) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT * FROM warmroute_responses").fetchall()
        assert await store.delete_response("a", "r")
        assert b"DELETED" in on_disk(path)
    await eventually(lambda: b"DELETED" not in on_disk(path))


@pytest.mark.parametrize("seed", range(3))
def test_no_scrap_outlasts_its_row_however_the_rows_were_shuffled(tmp_path, clock, seed):
    rng, path = random.Random(seed), tmp_path / "store.db"
    ends_s = {number: clock.now_s + rng.randint(1, 10) for number in range(3000)}
    with closing(Database(path)) as database:
        queries = Queries(database)
        queries.add_responses(
            [
                StoredResponse("a", str(n), None, end_s, b"<%d>" % n * rng.choice([1, 4, 15, 60]))
                for n, end_s in ends_s.items()
            ]
        )
        for _ in range(10):
            clock.now_s += 1
            while queries.purge():
                pass
            found = {int(number) for number in re.findall(rb"<(\d+)>", on_disk(path))}
            live = {number for number, end_s in ends_s.items() if end_s > clock.now_s}
            assert found <= live
            # A short one may be cut in two by the end of a page.
            assert len(found) >= 0.99 * len(live)


async def works(store):
    while True:
        with suppress(ApiError):
            return await store.response("a", "r")
        await asyncio.sleep(0.05)


async def test_an_outage_is_a_503_and_loses_nothing(postgresql, open_store, caplog):
    url = postgresql.new_database()
    store = open_store(url)
    await store.add_response("a", "r", None, b"kept")
    postgresql.crash()
    try:
        latecomer = open_store(url)
        store.count("a", "m", Tally(output_tokens=5))
        for call in (store.add_response("a", "s", None, b"PROMPT"), store.usage(0, 1e12)):
            with pytest.raises(ApiError) as caught:
                await call
            assert caught.value.status == 503
        assert store.problem
    finally:
        postgresql.start()
    assert (await works(store)).content == (await works(latecomer)).content == b"kept"
    assert [hour.tally.output_tokens for hour in await store.usage(0, 1e12)] == [5]
    assert "The store cannot be used" in caplog.text
    assert "PROMPT" not in caplog.text


async def test_a_database_that_hangs_is_a_503_and_counts_usage_once(
    postgresql, open_store, monkeypatch
):
    store = open_store(postgresql.new_database())
    await store.add_response("a", "r", None, b"kept")
    with postgresql.frozen(), monkeypatch.context() as patch:
        patch.setattr("warmroute.router.store.store.CALL_TIMEOUT_S", 0.1)
        store.count("a", "m", Tally(output_tokens=5))
        for call in (store.usage(0, 1e12), store.usage(0, 1e12), store.response("a", "r")):
            with pytest.raises(ApiError, match="unavailable"):
                await call
    await works(store)
    assert [hour.tally.output_tokens for hour in await store.usage(0, 1e12)] == [5]
