"""A Delta Lake target, queried in place: the tests' handle copies each table into memory first."""

from pathlib import Path

import duckdb

from tests.support import databases


class Lake(databases.Lake):
    def files(self):
        """Those that hold the current version of the orders."""
        return [Path(uri.removeprefix("file://")) for uri in self.table("orders").file_uris()]

    def connect(self):
        connection = duckdb.connect()
        connection.execute("SET TimeZone = 'UTC'")
        connection.read_parquet(list(map(str, self.files()))).create_view("orders")
        return connection
