"""Alembic's scripts, which `Database` runs as it opens."""
