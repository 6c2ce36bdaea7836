"""PostgreSQL 13 and later, as source and target."""

from tidegate.backends.postgres.database import Postgres as connect

__all__ = ["connect"]
