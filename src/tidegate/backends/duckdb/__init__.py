"""DuckDB files, as source and target."""

from tidegate.backends.duckdb.database import DuckDB as connect

__all__ = ["connect"]
