"""MySQL 8.0.17 and MariaDB 10.5 and later, as source and target."""

from tidegate.backends.mysql.database import MySQL as connect

__all__ = ["connect"]
