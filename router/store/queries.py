"""The store's SQL. Every call blocks. A row that has expired is never found."""

from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from time import time
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    FromClause,
    and_,
    bindparam,
    func,
    select,
    tuple_,
)

from warmroute.router.store.changes import TABLES, Changes
from warmroute.router.store.database import Database
from warmroute.router.store.records import (
    CACHE,
    DELETED,
    REMEMBER_S,
    RESPONSE,
    USE,
    Change,
    Copy,
    HourOfUsage,
    NamedCache,
    StoredResponse,
    Tally,
)
from warmroute.router.store.tables import caches, changes, responses, usage

# So that removing a backlog does not hold up other writers.
_PURGE_ROWS = 500
# An earlier turn is renewed once this part of its lifetime has passed. Rewriting them all on every
# turn would make a conversation's writes quadratic.
_RENEWAL_STEP = 1 / 30
# Copies go to another region in batches of about this size.
_BATCH_BYTES = 1 << 20
_COUNTS = [field.name for field in fields(Tally)]


def _live(table: FromClause) -> ColumnElement[bool]:
    return table.c.expires_s > bindparam("now_s")


def _owned(table: FromClause) -> ColumnElement[bool]:
    return and_(table.c.tenant == bindparam("owner"), _live(table))


def _one(table: FromClause) -> ColumnElement[bool]:
    return and_(_owned(table), table.c.id == bindparam("wanted"))


# Built once, since building a statement costs several times as much as running it.
_cache_columns = [caches.c[field.name] for field in fields(NamedCache)]
_response_columns = [responses.c[field.name] for field in fields(StoredResponse)]
_CACHE = select(*_cache_columns).where(_one(caches))
_CACHE_CONTENT = select(caches.c.content).where(_one(caches))
_RESPONSE = select(*_response_columns).where(_one(responses))
_ADD_RESPONSE = responses.insert()


def _of_turn(name: str, turns: FromClause) -> ColumnElement[Any]:
    """Not a join, which PostgreSQL plans as a scan until it has statistics on the table."""
    its_row = and_(responses.c.tenant == bindparam("owner"), responses.c.id == turns.c.id)
    return select(responses.c[name]).where(its_row).scalar_subquery().label(name)


_last = select(responses.c.id).where(_one(responses)).cte("turns", recursive=True)
_turns = _last.union(select(_of_turn("previous_id", _last)).where(_last.c.id.is_not(None)))
_EXPIRIES = select(_turns.c.id, _of_turn("expires_s", _turns))
_CONVERSATION = _EXPIRIES.add_columns(_of_turn("previous_id", _turns), _of_turn("content", _turns))
_RENEW = responses.update().where(_one(responses)).values(expires_s=bindparam("until_s"))


class Queries:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.changes = Changes(database)
        # At first too, since the last router may have been killed between a delete and its scrub.
        self._needs_scrub = True

    def add_cache(self, cache: NamedCache, content: bytes) -> None:
        with self.database.writing() as connection:
            self.changes.note(connection, [Change.of(cache)])
            connection.execute(caches.insert(), asdict(cache) | {"content": content})

    def use_cache(self, cache: NamedCache, region: str) -> None:
        use = replace(Change.of(cache), kind=USE + region, version=time())
        with self.database.writing() as connection:
            self.changes.note(connection, [use])

    def cache_uses(self) -> dict[str, dict[str, float]]:
        its_own = and_(changes.c.tenant == caches.c.tenant, changes.c.id == caches.c.id)
        query = select(caches.c.id, changes.c.kind, changes.c.version).where(its_own, _live(caches))
        uses: dict[str, dict[str, float]] = {}
        for id, kind, used_s in self._read(query.where(changes.c.kind.startswith(USE))):
            uses.setdefault(id, {})[kind.removeprefix(USE)] = used_s
        return uses

    def cache(self, tenant: str, id: str) -> NamedCache | None:
        return next((NamedCache(*row) for row in self._read(_CACHE, tenant, id)), None)

    def cache_content(self, tenant: str, id: str) -> bytes | None:
        return next((row.content for row in self._read(_CACHE_CONTENT, tenant, id)), None)

    def caches(self, tenant: str, after_id: str, limit: int) -> list[NamedCache]:
        page = select(*_cache_columns).where(_owned(caches), caches.c.id > after_id)
        rows = self._read(page.order_by(caches.c.id).limit(limit), tenant)
        return [NamedCache(*row) for row in rows]

    def all_caches(self) -> list[NamedCache]:
        rows = self._read(select(*_cache_columns).where(_live(caches)))
        return [NamedCache(*row) for row in rows]

    def set_cache_expiry(self, tenant: str, id: str, expires_s: float) -> NamedCache | None:
        if (cache := self.cache(tenant, id)) is None:
            return None
        # The last update may have come from a region whose clock is ahead.
        cache = replace(cache, expires_s=expires_s, updated_s=max(time(), cache.updated_s + 1e-3))
        with self.database.writing() as connection:
            self.changes.apply(connection, Change.of(cache), time())
        return cache

    def delete_cache(self, tenant: str, id: str) -> bool:
        return self._delete(CACHE, tenant, id)

    def add_responses(self, added: Sequence[StoredResponse]) -> None:
        rows = [{c.name: getattr(each, c.name) for c in _response_columns} for each in added]
        with self.database.writing() as connection:
            for each in added:
                if each.previous_id:
                    self._renew(connection, each.tenant, each.previous_id, each.expires_s)
            self.changes.note(connection, list(map(Change.of, added)))
            connection.execute(_ADD_RESPONSE, rows)

    def response(self, tenant: str, id: str) -> StoredResponse | None:
        return next((StoredResponse(*row) for row in self._read(_RESPONSE, tenant, id)), None)

    def conversation(self, tenant: str, id: str) -> list[StoredResponse] | None:
        # Put in order here, since the database would copy all the content to sort it.
        now_s = time()
        found = {
            row.id: StoredResponse(tenant, row.id, row.previous_id, row.expires_s, row.content)
            for row in self._read(_CONVERSATION, tenant, id)
            if (row.expires_s or 0) > now_s
        }
        turns = []
        wanted: str | None = id
        while wanted is not None:
            if wanted not in found:
                return None
            turns.append(found.pop(wanted))
            wanted = turns[-1].previous_id
        return turns[::-1]

    def delete_response(self, tenant: str, id: str) -> bool:
        return self._delete(RESPONSE, tenant, id)

    def merge(self, theirs: Sequence[Change]) -> list[Change]:
        lacking, removed = self.changes.merge(theirs, time())
        if removed:
            self._scrub()
        return lacking

    def copies(self, wanted: Sequence[Change]) -> tuple[list[Copy], Sequence[Change]]:
        copies: list[Copy] = []
        size_bytes = 0
        for done, change in enumerate(wanted):
            key = change.tenant, change.id
            if size_bytes >= _BATCH_BYTES:
                return copies, wanted[done:]
            if change.kind == RESPONSE and (response := self.response(*key)):
                copies.append(Copy(response))
                size_bytes += len(response.content) + len(response.body)
            elif (cache := self.cache(*key)) and (content := self.cache_content(*key)) is not None:
                copies.append(Copy(cache=cache, content=content))
                size_bytes += len(content)
        return copies, ()

    def add_usage(self, hours: Sequence[HourOfUsage]) -> None:
        insert = self.database.upsert(usage)
        sums = {name: usage.c[name] + insert.excluded[name] for name in _COUNTS}
        # In one order on every router, or two could each wait for a row that the other holds.
        ordered = sorted(hours, key=lambda hour: (hour.hour_s, hour.tenant, hour.model))
        rows = [
            {"hour_s": hour.hour_s, "tenant": hour.tenant, "model": hour.model} | asdict(hour.tally)
            for hour in ordered
        ]
        with self.database.writing() as connection:
            connection.execute(
                insert.on_conflict_do_update(index_elements=usage.primary_key, set_=sums), rows
            )

    def usage(self, since_s: float, until_s: float) -> list[HourOfUsage]:
        period = select(usage).where(usage.c.hour_s >= since_s, usage.c.hour_s < until_s)
        return [
            HourOfUsage(row.tenant, row.model, row.hour_s, Tally(*map(row._mapping.get, _COUNTS)))
            for row in self._read(period.order_by(*usage.primary_key))
        ]

    def usage_totals(self, since_s: float, until_s: float) -> dict[tuple[str, str], Tally]:
        names = usage.c.tenant, usage.c.model
        # PostgreSQL would make a Decimal of a sum of integers.
        sums = [func.sum(usage.c[name]).cast(usage.c[name].type) for name in _COUNTS]
        period = select(*names, *sums).where(usage.c.hour_s >= since_s, usage.c.hour_s < until_s)
        rows = self._read(period.group_by(*names))
        return {(tenant, model): Tally(*counts) for tenant, model, *counts in rows}

    def purge(self) -> bool:
        """Removes expired rows, and what deleted ones have left. True if there may be more."""
        more = False
        for table in (caches, responses, changes):
            expired = select(*table.primary_key).where(~_live(table)).limit(_PURGE_ROWS)
            if keys := [tuple(row) for row in self._read(expired)]:
                removal = table.delete().where(tuple_(*table.primary_key).in_(keys), ~_live(table))
                with self.database.writing() as connection:
                    connection.execute(removal, {"now_s": time()})
                if table is not changes:
                    self._needs_scrub = True
                more |= len(keys) == _PURGE_ROWS
        if self._needs_scrub and not more:
            self._scrub()
        return more

    def _read(self, query: Executable, tenant: str = "", id: str = "") -> Sequence[Any]:
        with self.database.reading() as connection:
            return connection.execute(query, _key(tenant, id)).all()

    def _delete(self, kind: str, tenant: str, id: str) -> bool:
        table = TABLES[kind]
        if not (rows := self._read(select(table.c.expires_s).where(_one(table)), tenant, id)):
            return False
        change = Change(tenant, id, kind, DELETED, 0, rows[0].expires_s + REMEMBER_S)
        with self.database.writing() as connection:
            found = self.changes.apply(connection, change, time())
        self._scrub()
        return found

    def _renew(self, connection: Connection, tenant: str, id: str, until_s: float) -> None:
        key = _key(tenant, id)
        stale_s = until_s - (until_s - key["now_s"]) * _RENEWAL_STEP
        stale = [
            Change(tenant, id, RESPONSE, until_s, until_s, until_s)
            for id, expires_s in connection.execute(_EXPIRIES, key)
            if expires_s is not None and key["now_s"] < expires_s < stale_s
        ]
        if stale:
            self.changes.note(connection, stale)
            connection.execute(_RENEW, [key | {"wanted": c.id, "until_s": until_s} for c in stale])

    def _scrub(self) -> None:
        # Cleared first, so that a delete on another thread meanwhile is not forgotten.
        self._needs_scrub = done = False
        try:
            done = self.database.scrub()
        finally:
            if not done:
                self._needs_scrub = True


def _key(tenant: str, id: str) -> dict[str, Any]:
    return {"owner": tenant, "wanted": id, "now_s": time()}
