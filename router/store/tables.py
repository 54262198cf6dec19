"""The tables as they are now. A change here needs a migration."""

from sqlalchemy import (
    BigInteger,
    Column,
    Dialect,
    Double,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

# Smaller pages are slower for a long prompt, and larger ones waste room on a short one.
SQLITE_PAGE_BYTES = 4096


class AnyText(TypeDecorator[str]):
    """Text from a client, which may hold the NULs and lone surrogates that databases refuse."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode("unicode_escape").decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.encode().decode("unicode_escape")


class Spacer(TypeDecorator[bytes]):
    """Pushes the columns after it onto SQLite's overflow pages.

    SQLite moves a row's first page of bytes about as it balances its tree, and `secure_delete`
    misses the copies that this leaves. Overflow pages never move, and are zeroed when freed.
    """

    impl = LargeBinary
    cache_ok = True

    def process_bind_param(self, value: bytes | None, dialect: Dialect) -> bytes:
        return bytes(SQLITE_PAGE_BYTES if dialect.name == "sqlite" else 0)


metadata = MetaData()

caches = Table(
    "warmroute_caches",
    metadata,
    Column("tenant", AnyText, primary_key=True),
    Column("id", AnyText, primary_key=True),
    Column("model", AnyText, nullable=False),
    Column("tokens", BigInteger, nullable=False),
    Column("created_s", Double, nullable=False),
    Column("updated_s", Double, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
    Column("spacer", Spacer, nullable=False, default=b""),
    Column("display_name", AnyText, nullable=False),
    Column("content", LargeBinary, nullable=False),
)

responses = Table(
    "warmroute_responses",
    metadata,
    Column("tenant", AnyText, primary_key=True),
    Column("id", AnyText, primary_key=True),
    Column("previous_id", AnyText),
    Column("expires_s", Double, nullable=False, index=True),
    Column("spacer", Spacer, nullable=False, default=b""),
    Column("content", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
)

usage = Table(
    "warmroute_usage",
    metadata,
    Column("hour_s", BigInteger, primary_key=True),
    Column("tenant", AnyText, primary_key=True),
    Column("model", AnyText, primary_key=True),
    Column("read_tokens", BigInteger, nullable=False),
    Column("written_tokens", BigInteger, nullable=False),
    Column("uncached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("requests", BigInteger, nullable=False),
    Column("saved_s", Double, nullable=False, server_default="0"),
)

# A `Change` each. It holds no content.
changes = Table(
    "warmroute_changes",
    metadata,
    Column("tenant", AnyText, primary_key=True),
    Column("id", AnyText, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("version", Double, nullable=False),
    Column("ends_s", Double, nullable=False),
    Column("expires_s", Double, nullable=False, index=True),
    # Its place in the order that other regions read changes in. Null until one asks.
    Column("number", BigInteger, index=True),
)

# How far this region has read each other's changes.
cursors = Table(
    "warmroute_cursors",
    metadata,
    Column("source", Text, primary_key=True),
    Column("number", BigInteger, nullable=False),
)
