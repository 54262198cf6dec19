"""Stores that exchange their changes, and a store from before there were any."""

import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import column, table

from warmroute.router.store import NamedCache, StoredResponse, Tally
from warmroute.router.store.database import Database
from warmroute.router.store.queries import Queries
from warmroute.router.store.records import REMEMBER_S

# As warmroute 0.1.0 wrote it.
FORMAT_1 = Path(__file__).with_name("format_1.db")


def pull(into, source, now_s, after=0):
    more = True
    while more:
        changes, after, more = source.changes.after(after, now_s)
        wanted = into.merge(changes)
        while wanted:
            copies, wanted = source.copies(wanted)
            into.changes.adopt(copies)
    return after


@pytest.fixture
def pair(place):
    with closing(Database(place)) as ours, closing(Database(None)) as theirs:
        yield Queries(ours), Queries(theirs)


def as_format_1(place):
    if isinstance(place, Path):
        place.parent.mkdir()
        return shutil.copy(FORMAT_1, place)
    with pytest.MonkeyPatch.context() as patch:
        upgrade = command.upgrade
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "1"))
        database = Database(place)
    file = sqlite3.connect(f"file:{FORMAT_1}?immutable=1", uri=True)
    with closing(database), closing(file), database.writing() as connection:
        for name in ("warmroute_caches", "warmroute_responses", "warmroute_usage"):
            rows = file.execute(f"SELECT * FROM {name}")
            columns = [column(each[0]) for each in rows.description]
            connection.execute(table(name, *columns).insert().values(rows.fetchall()))
    return None


def test_format_1_opens_whole_and_reaches_other_regions(place):
    as_format_1(place)
    with closing(Database(place)) as old, closing(Database(None)) as new:
        ours, theirs = Queries(old), Queries(new)
        assert ours.usage_totals(0, 1e12) == {("a", "m"): Tally(1, 2, 3, 4)}
        pull(theirs, ours, 1.0)
        for sql in (ours, theirs):
            assert sql.all_caches() == [NamedCache("a", "c1", "m", "Büro\0", 700, 1000, 2000, 4e9)]
            assert sql.cache_content("a", "c1") == b'{"model":"m"}'
            assert [t.content for t in sql.conversation("a", "resp_2")] == [b"first", b"second"]
            assert sql.response("b", "resp_3").body == b"body 3"


def test_a_copy_that_was_on_its_way_does_not_undo_a_delete(pair, clock):
    ours, theirs = pair
    theirs.add_responses([StoredResponse("a", "r", None, 9000, b"x")])
    copies, _ = theirs.copies(theirs.changes.after(0, clock.now_s)[0])
    ours.changes.adopt(copies)
    assert ours.delete_response("a", "r")
    ours.changes.adopt(copies)
    assert ours.response("a", "r") is None


def test_a_shortened_life_holds_against_a_region_that_missed_it(pair, clock):
    ours, theirs = pair
    # From a region whose clock is ahead.
    theirs.add_cache(NamedCache("a", "c", "m", "", 1, 8000, 8000, 1e9), b"x")
    pull(ours, theirs, clock.now_s)
    ours.set_cache_expiry("a", "c", 7300)
    clock.now_s += 2 * REMEMBER_S
    ours.purge()
    pull(ours, theirs, clock.now_s)
    pull(theirs, ours, clock.now_s)
    assert ours.all_caches() == theirs.all_caches() == []
    clock.now_s = 1e9 + REMEMBER_S
    ours.purge()
    assert ours.changes.after(0, clock.now_s)[0] == []


def test_a_backlog_comes_in_pages(pair, clock):
    ours, theirs = pair
    ours.add_responses([StoredResponse("a", str(n), None, 9e3, bytes(5000)) for n in range(1100)])
    after = pull(theirs, ours, clock.now_s)
    assert all(theirs.response("a", str(n)) for n in range(1100))
    assert ours.changes.after(after, clock.now_s) == ([], after, False)


@pytest.mark.parametrize("seed", range(5))
def test_regions_end_up_alike_and_nothing_deleted_returns(clock, seed):
    rng, regions = random.Random(seed), [Queries(Database(None)) for _ in range(3)]
    pairs = [(a, b) for a in regions for b in regions if a is not b]
    cursors, ids, deleted = dict.fromkeys(pairs, 0), ["none"], {sql: set() for sql in regions}

    def sync(pair):
        cursors[pair] = pull(*pair, clock.now_s, cursors[pair])

    def held(sql):
        return {id: found for id in ids if (found := sql.cache("a", id) or sql.response("a", id))}

    for step in range(200):
        now_s = clock.now_s = clock.now_s + 1
        sql, old, new, end_s = rng.choice(regions), rng.choice(ids[-8:]), str(step), now_s + 300
        match rng.randrange(7):
            case 0:
                ids.append(new)
                sql.add_cache(NamedCache("a", new, "m", "", 1, now_s, now_s, end_s), b"x")
            case 1:
                ids.append(new)
                sql.add_responses([StoredResponse("a", new, old, end_s, b"x")])
            case 2:
                sql.set_cache_expiry("a", old, now_s + rng.choice([2, 500]))
            case 3:
                if sql.delete_cache("a", old) or sql.delete_response("a", old):
                    deleted[sql].add(old)
            case 4:
                sql.purge()
            case _:
                sync(rng.choice(pairs))
        assert not any(sql.cache("a", id) or sql.response("a", id) for id in deleted[sql])
    for pair in pairs * 2:
        sync(pair)
    first, *others = map(held, regions)
    assert first and others == [first] * 2
    assert not first.keys() & set.union(*deleted.values())
    for sql in regions:
        sql.database.close()
