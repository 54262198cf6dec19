"""Named caches, stored responses and usage."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "warmroute_caches",
        Column("tenant", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("model", Text, nullable=False),
        Column("tokens", BigInteger, nullable=False),
        Column("created_s", Double, nullable=False),
        Column("updated_s", Double, nullable=False),
        Column("expires_s", Double, nullable=False, index=True),
        Column("spacer", LargeBinary, nullable=False),
        Column("display_name", Text, nullable=False),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_table(
        "warmroute_responses",
        Column("tenant", Text, primary_key=True),
        Column("id", Text, primary_key=True),
        Column("previous_id", Text),
        Column("expires_s", Double, nullable=False, index=True),
        Column("spacer", LargeBinary, nullable=False),
        Column("content", LargeBinary, nullable=False),
        Column("body", LargeBinary, nullable=False),
    )
    counts = ("read_tokens", "written_tokens", "uncached_tokens", "output_tokens", "requests")
    op.create_table(
        "warmroute_usage",
        Column("hour_s", BigInteger, primary_key=True),
        Column("tenant", Text, primary_key=True),
        Column("model", Text, primary_key=True),
        *(Column(name, BigInteger, nullable=False) for name in counts),
    )
