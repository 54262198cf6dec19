"""The store's changes, by which regions bring each other's stores up to date. Every call blocks.

A transaction notes its change before it touches the record. That locks the change's row, so a copy
that arrives during a delete cannot slip in after it.
"""

from collections.abc import Sequence
from dataclasses import asdict, fields
from operator import attrgetter
from typing import Any

from sqlalchemy import Connection, Table, and_, bindparam, case, func, select

from warmroute.router.store.database import Database
from warmroute.router.store.records import CACHE, RESPONSE, Change, Copy
from warmroute.router.store.tables import caches, changes, cursors, responses

TABLES = {CACHE: caches, RESPONSE: responses}
_PAGE_ROWS = 500
_NAMES = [field.name for field in fields(Change)]
_KEY = list(changes.primary_key)

_UNNUMBERED = select(*_KEY).where(changes.c.number.is_(None))
_NUMBER = (
    changes.update()
    .where(*(column == bindparam(f"its_{column.name}") for column in _KEY))
    .values(number=bindparam("its_number"))
)
_PAGE = (
    select(changes.c.number, *(changes.c[name] for name in _NAMES))
    .where(changes.c.number > bindparam("after"))
    .order_by(changes.c.number)
    .limit(_PAGE_ROWS)
)
_CURSOR = select(cursors.c.number).where(cursors.c.source == bindparam("source"))


class Changes:
    def __init__(self, database: Database) -> None:
        self._database = database
        insert = database.upsert(changes)
        new, old = insert.excluded, changes.c
        later = case((new.expires_s > old.expires_s, new.expires_s), else_=old.expires_s)
        values = {"version": new.version, "ends_s": new.ends_s, "expires_s": later, "number": None}
        self._note, self._note_again = (
            insert.on_conflict_do_update(index_elements=_KEY, set_=values, where=wins)
            for wins in (new.version > old.version, new.version >= old.version)
        )

    def note(self, connection: Connection, made: Sequence[Change]) -> None:
        connection.execute(self._note, list(map(_row, made)))

    def apply(self, connection: Connection, change: Change, now_s: float) -> bool:
        """Notes it and makes it so, unless a later one is known. True if a record was altered."""
        won = connection.execute(self._note.returning(changes.c.id), _row(change)).first()
        if not won or (table := TABLES.get(change.kind)) is None:
            return False
        its_row = and_(table.c.tenant == change.tenant, table.c.id == change.id)
        if change.ends_s <= now_s:
            return bool(connection.execute(table.delete().where(its_row)).rowcount)
        update = table.update().where(its_row).values(_times(change))
        return bool(connection.execute(update).rowcount)

    def after(self, number: int, now_s: float) -> tuple[list[Change], int, bool]:
        with self._database.reading() as connection:
            waiting = connection.execute(_UNNUMBERED.limit(1)).first()
        if waiting:
            self._number(now_s)
        with self._database.reading() as connection:
            rows = connection.execute(_PAGE, {"after": number}).all()
        page = [Change(*row[1:]) for row in rows]
        return page, rows[-1].number if rows else number, len(rows) == _PAGE_ROWS

    def merge(self, theirs: Sequence[Change], now_s: float) -> tuple[list[Change], bool]:
        """Those whose records are lacking here, and whether any record was removed."""
        with self._database.reading() as connection:
            known = select(*_KEY, changes.c.version).where(_among(changes, theirs))
            versions = {tuple(row[:3]): row.version for row in connection.execute(known)}
            here: set[tuple[str, ...]] = {
                (*row, kind)
                for kind, table in TABLES.items()
                for row in connection.execute(
                    select(*table.primary_key).where(_among(table, theirs))
                )
            }
        lacking, newer = [], []
        for change in theirs:
            version = versions.get(change.key, -1.0)
            if change.kind in TABLES and change.ends_s > now_s and change.key not in here:
                if change.version >= version:
                    lacking.append(change)
            elif change.version > version:
                newer.append(change)
        removed = False
        if newer:
            with self._database.writing() as connection:
                # In one order on every router, or two could each wait for the other's row.
                for change in sorted(newer, key=attrgetter("key")):
                    removed |= self.apply(connection, change, now_s) and change.ends_s <= now_s
        return lacking, removed

    def adopt(self, copies: Sequence[Copy]) -> None:
        note = self._note_again.returning(changes.c.id)
        with self._database.writing() as connection:
            for copy in sorted(copies, key=attrgetter("change.key")):
                change, record = copy.change, copy.response or copy.cache
                if record and connection.execute(note, _row(change)).first():
                    table = TABLES[change.kind]
                    insert = self._database.upsert(table).on_conflict_do_update(
                        index_elements=table.primary_key, set_=_times(change)
                    )
                    connection.execute(insert, {"content": copy.content} | asdict(record))

    def cursor(self, source: str) -> int:
        with self._database.reading() as connection:
            return connection.scalar(_CURSOR, {"source": source}) or 0

    def set_cursor(self, source: str, number: int) -> None:
        insert = self._database.upsert(cursors).values(source=source, number=number)
        with self._database.writing() as connection:
            connection.execute(
                insert.on_conflict_do_update(index_elements=["source"], set_={"number": number})
            )

    def _number(self, now_s: float) -> None:
        """Writers do not number their own changes, as they may commit out of order and a reader
        would pass one by."""
        with self._database.writing_alone() as connection:
            # Never below the clock, so that a store which was replaced or restored goes on from
            # where its readers are.
            last = max(connection.scalar(select(func.max(changes.c.number))) or 0, int(now_s * 1e6))
            free = _UNNUMBERED.limit(_PAGE_ROWS).with_for_update(skip_locked=True)
            numbered = [
                {"its_tenant": tenant, "its_id": id, "its_kind": kind, "its_number": number}
                for number, (tenant, id, kind) in enumerate(connection.execute(free), last + 1)
            ]
            if numbered:
                connection.execute(_NUMBER, numbered)


def _row(change: Change) -> dict[str, Any]:
    return {name: getattr(change, name) for name in _NAMES}


def _times(change: Change) -> dict[str, float]:
    updated = {"updated_s": change.version} if change.kind == CACHE else {}
    return {"expires_s": change.ends_s} | updated


def _among(table: Table, some: Sequence[Change]) -> Any:
    """SQLite would scan the table for a list of pairs. A few rows too many do no harm."""
    tenants, ids = {change.tenant for change in some}, {change.id for change in some}
    return and_(table.c.tenant.in_(tenants), table.c.id.in_(ids))
