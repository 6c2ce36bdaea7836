"""An Iceberg target, queried in place: the tests' handle copies each table into memory first."""

from pathlib import Path

import duckdb

from tests.support import iceberg


class Iceberg(iceberg.Iceberg):
    def files(self):
        tasks = self.table((self.namespace, "orders")).scan().plan_files()
        return [Path(task.file.file_path.removeprefix("file://")) for task in tasks]

    def connect(self):
        """The orders are in the namespace that their tool chose."""
        ((namespace, name),) = (names for names in self.identifiers() if names[-1] == "orders")
        tasks = list(self.table((namespace, name)).scan().plan_files())
        data = [task.file.file_path.removeprefix("file://") for task in tasks]
        deletes = {
            file.file_path.removeprefix("file://") for task in tasks for file in task.delete_files
        }
        rows = f"read_parquet({data})"
        if deletes:
            rows = (
                f"(SELECT *, 'file://' || filename AS file_path, file_row_number AS pos FROM {rows})"
                f" ANTI JOIN read_parquet({sorted(deletes)}) USING (file_path, pos)"
            )
        connection = duckdb.connect()
        connection.execute("SET TimeZone = 'UTC'")
        if namespace != self.namespace:
            connection.execute(f"CREATE SCHEMA {namespace}; USE {namespace}")
        connection.execute(f"CREATE VIEW orders AS FROM {rows}")
        return connection
