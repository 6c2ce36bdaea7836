"""Look at a target after a run, and leave the recovery from a crash to the next loader."""

import shutil
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

from tests.support.waiting import wait_for

OTHER_SESSIONS = """
SELECT count(*) FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid() AND backend_type = 'client backend'"""


@dataclass(frozen=True)
class Copy:
    """A target table, as text, and the state that belongs to it. The default is a target before its first load."""

    columns: tuple[str, ...] = ()
    rows: Counter = field(default_factory=Counter, repr=False)
    saves: int = 0  # how often the position was saved
    recorded: int = 0  # the successful runs in `_tidegate_runs`
    position: tuple = ()
    strays: tuple[str, ...] = ()  # tables that are neither the copy, the state nor a stage that may be resumed

    def records(self):
        return [dict(zip(self.columns, row, strict=True)) for row in self.rows.elements()]


def read_copy(target, table):
    with _undisturbed(target) as connection:
        if connection is None:
            return Copy()

        def ask(sql):
            return connection.execute(sql).fetchall()

        tables = {name for (name,) in ask(target._table_names) if not name.startswith("_tidegate_load_")}
        found = {"strays": tuple(sorted(tables - {table, "_tidegate_state", "_tidegate_runs"}))}
        if table in tables:
            names = tuple(column[0] for column in connection.execute(f"SELECT * FROM {table} LIMIT 0").description)
            texts = ", ".join(f'CAST("{name}" AS TEXT)' for name in names)
            found |= {"columns": names, "rows": Counter(ask(f"SELECT {texts} FROM {table}"))}
        if "_tidegate_state" in tables:
            whose = f"table_name = '{table}'"
            [(found["recorded"],)] = ask(f"SELECT count(*) FROM _tidegate_runs WHERE {whose} AND status = 'ok'")
            saved = f"SELECT version, position, watermark, details FROM _tidegate_state WHERE {whose} AND version > 0"
            for saves, *position in ask(saved):
                found |= {"saves": saves, "position": tuple(position)}
        return Copy(**found)


@contextmanager
def _undisturbed(target):
    """A connection, or None if there is no database yet."""
    if target.kind == "postgres":
        with closing(target.connect()) as connection:
            # The server may still be carrying out the COMMIT of a client that is dead.
            wait_for(lambda: connection.execute(OTHER_SESSIONS).fetchone() == (0,), "the loader's sessions to end")
            yield connection
        return
    with tempfile.TemporaryDirectory() as folder:
        # Opening the file itself would replay its log or roll back its journal.
        for file in target.path.parent.glob(f"{target.path.name}*"):
            if file.is_file():
                shutil.copy(file, folder)
        twin = type(target)(Path(folder) / target.path.name)
        if not twin.path.exists() or not twin.path.stat().st_size:
            yield None
            return
        connection = duckdb.connect(twin.url, read_only=True) if twin.kind == "duckdb" else twin.connect()
        with closing(connection):
            yield connection
