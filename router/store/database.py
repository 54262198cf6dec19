"""A database, opened and migrated. All that differs between SQLite and PostgreSQL is here.

Every call blocks, and may be made from any thread.
"""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, StaticPool, Table, create_engine, event, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import DBAPIError

from warmroute.router.store import tables
from warmroute.router.store.errors import StoreDown, StoreRefused

VERSION_TABLE = "warmroute_version"

# Any number will do, so long as every version of warmroute takes the same lock.
_LOCK = 0x7761726D
_SQLITE_BUSY_MS = 5000
_SQLITE_PRAGMAS = (
    f"page_size = {tables.SQLITE_PAGE_BYTES}",
    f"busy_timeout = {_SQLITE_BUSY_MS}",
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = ON",
    # Or a large sort would leave content in a temporary file.
    "temp_store = MEMORY",
)
_POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "10000"}
# Alembic keeps the migration that it is running in a global.
_alembic_lock = threading.Lock()


class Database:
    def __init__(self, place: Path | str | None) -> None:
        """`place` is a SQLite file, a PostgreSQL URL, or None for memory. Raises StoreDown."""
        self._is_sqlite = not isinstance(place, str)
        self._engine = _postgresql(place) if isinstance(place, str) else _sqlite(place)
        try:
            with _alembic_lock, ExitStack() as stack:
                if isinstance(place, Path):
                    stack.enter_context(_private_and_alone(place))
                self._migrate()
        except StoreDown:
            self.close()
            raise

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Each statement stands alone."""
        try:
            with self._engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            # PostgreSQL's further lines may quote a row.
            cause = str(error.orig).partition("\n")[0]
            broken = type(error.orig) is sqlite3.DatabaseError
            raise (StoreRefused if broken else StoreDown)(cause) from None

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction, which is on disk when the block ends."""
        with self.reading() as connection:
            # SQLite waits for another writer only if it is asked for the lock at the start.
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self._is_sqlite else "BEGIN")
            yield connection
            connection.commit()

    @contextmanager
    def writing_alone(self) -> Iterator[Connection]:
        """A transaction that no other of its kind overlaps, on any router."""
        with self.writing() as connection:
            if not self._is_sqlite:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")
            yield connection

    def upsert(self, table: Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self._is_sqlite else postgresql.insert(table)

    def scrub(self) -> bool:
        """Removes what deleted rows have left. False if a reader still needs it: try again."""
        with self.reading() as connection:
            run = connection.exec_driver_sql
            if not self._is_sqlite:
                run(f"VACUUM (SKIP_LOCKED) {tables.caches.name}, {tables.responses.name}")
                return True
            # Writers wait while this does, so it gives up soon on a long reader, such as a backup.
            run("PRAGMA busy_timeout = 200")
            try:
                return not run("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
            finally:
                run(f"PRAGMA busy_timeout = {_SQLITE_BUSY_MS}")

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        scripts = ScriptDirectory.from_config(config)
        with self.writing_alone() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
            found, newest = context.get_current_revision(), scripts.get_current_head()
            if found and found not in {script.revision for script in scripts.walk_revisions()}:
                raise StoreRefused(
                    f"a newer warmroute has changed it to version {found}, and this one reads up "
                    f"to version {newest}. Upgrade warmroute, or name another store"
                )
            if found != newest:
                config.attributes.update(connection=connection, version_table=VERSION_TABLE)
                command.upgrade(config, "head")


def _postgresql(written: str) -> Engine:
    url = make_url(written).set(drivername="postgresql+psycopg")
    return create_engine(
        url.set(query={**_POSTGRESQL_DEFAULTS, **url.query}),
        isolation_level="AUTOCOMMIT",
        hide_parameters=True,
        pool_pre_ping=True,
    )


def _sqlite(path: Path | None) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(path) if path else None),
        isolation_level="AUTOCOMMIT",
        hide_parameters=True,
        connect_args={"check_same_thread": False},
        poolclass=None if path else StaticPool,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        for pragma in _SQLITE_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    return engine


@contextmanager
def _private_and_alone(path: Path) -> Iterator[None]:
    """Creates the file for its owner alone, which SQLite's other files then copy, and holds off
    other routers: SQLite does not wait its turn to switch a new file to its write-ahead log."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            # Never opened if it exists: closing it would drop this process's SQLite locks.
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
            yield
        finally:
            os.close(folder)
    except OSError as error:
        raise StoreRefused(f"{error.strerror}: {error.filename}") from None
