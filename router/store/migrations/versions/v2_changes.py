"""The changes that regions exchange, and the time that a cache saved."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.add_column("warmroute_usage", Column("saved_s", Double, nullable=False, server_default="0"))
    op.create_table(
        "warmroute_changes",
        Column("tenant", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("kind", Text, primary_key=True),
        Column("version", Double, nullable=False),
        Column("ends_s", Double, nullable=False),
        Column("expires_s", Double, nullable=False, index=True),
        Column("number", BigInteger, index=True),
    )
    op.create_table(
        "warmroute_cursors",
        Column("source", Text, primary_key=True),
        Column("number", BigInteger, nullable=False),
    )
    op.execute(
        "INSERT INTO warmroute_changes (tenant, id, kind, version, ends_s, expires_s) "
        "SELECT tenant, id, 'cache', updated_s, expires_s, expires_s + 90 * 86400 "
        "FROM warmroute_caches UNION ALL "
        "SELECT tenant, id, 'response', expires_s, expires_s, expires_s FROM warmroute_responses"
    )
