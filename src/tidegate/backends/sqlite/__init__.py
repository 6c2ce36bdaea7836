"""SQLite files, as source and target."""

from tidegate.backends.sqlite.database import SQLite as connect

__all__ = ["connect"]
