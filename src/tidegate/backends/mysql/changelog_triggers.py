"""The tables and triggers of a changelog in MySQL: what is there, and the SQL that makes the rest.

Each statement commits by itself. So triggers go first and come last, and none ever lacks the table that it writes to.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tidegate.abilities.changelogs import PREFIX, log_name
from tidegate.backends.mysql.changelog_keys import packed
from tidegate.backends.mysql.connection import Connection
from tidegate.backends.mysql.definitions import Trigger, qualified, ticked, traits_of, triggers_of
from tidegate.records import record
from tidegate.schema import OWN_PREFIX, Table

ID, BATCH, IS_MARKER = OWN_COLUMNS = tuple(f"{OWN_PREFIX}{name}" for name in ("id", "batch", "is_marker"))
EVENTS = ("insert", "update", "delete")


@record
class Installed:
    log: str
    readers: str
    has_log: bool
    has_readers: bool
    key: tuple[str, ...]
    triggers: Mapping[str, Trigger]

    @property
    def seal(self) -> list[str]:
        """Differs once a trigger has been made again."""
        return [trigger.created for trigger in self.triggers.values()]

    def records(self, table: Table, key: Sequence[str]) -> bool:
        return recorders(table, key) == {name: (one.when, one.body) for name, one in self.triggers.items()}

    def broken(self, table: Table) -> str | None:
        if not (self.has_log and self.has_readers):
            return "a table of the changelog was dropped"
        if not all(map(table.find, self.key)):
            return "a column that the changelog records was renamed or dropped"
        return None if self.records(table, self.key) else "a trigger of the changelog was dropped or changed"


def find(connection: Connection, table: Table) -> Installed:
    log = log_name(table)
    columns = traits_of(connection, table, log)
    return Installed(
        qualified(table, log),
        qualified(table, f"{log}_readers"),
        bool(columns),
        bool(traits_of(connection, table, f"{log}_readers")),
        tuple(name for name in columns if name not in OWN_COLUMNS),
        {trigger.name: trigger for trigger in triggers_of(connection, table) if trigger.name.startswith(PREFIX)},
    )


def recorders(table: Table, key: Sequence[str]) -> dict[str, tuple[str, str]]:
    """When each fires, and its body: one statement, so that a client needs no DELIMITER for it.

    AUTO_INCREMENT would lock the changelog for the length of each UPDATE or DELETE, and so queue the writers.
    """

    def values(row: str) -> list[str]:
        return [packed(f"{row}.{ticked(name)}", table.column(name)) for name in key]

    log = log_name(table)
    insert = f"INSERT INTO {log} ({', '.join([ID, *map(ticked, key)])})"
    old, new = (", ".join(["UUID_SHORT()", *values(row)]) for row in ("OLD", "NEW"))
    same = " AND ".join(f"{left} <=> {right}" for left, right in zip(values("OLD"), values("NEW"), strict=True))
    both = f"SELECT {old} UNION ALL SELECT {new} FROM DUAL WHERE NOT ({same})" if key else f"VALUES ({old})"
    rows = {"insert": f"VALUES ({new})", "update": both, "delete": f"VALUES ({old})"}
    return {f"{log}_{event}": (f"AFTER {event.upper()}", f"{insert} {rows[event]}") for event in EVENTS}


def _drop_triggers(table: Table, found: Installed) -> list[str]:
    """By name too: a table that had this one's name may still have them, and write to this changelog."""
    names = {*found.triggers, *(f"{log_name(table)}_{event}" for event in EVENTS if found.has_log)}
    return [f"DROP TRIGGER IF EXISTS {qualified(table, name)}" for name in sorted(names)]


def set_up(connection: Connection, table: Table, wanted: Sequence[str]) -> list[str]:
    found = find(connection, table)
    key = tuple(dict.fromkeys([*filter(table.find, found.key), *wanted]))
    if key == found.key and not found.broken(table):
        return []
    columns = [f"{ID} BIGINT UNSIGNED PRIMARY KEY", f"{BATCH} BIGINT", f"{IS_MARKER} BOOLEAN NOT NULL DEFAULT FALSE"]
    columns += [*(f"{ticked(name)} BLOB" for name in key), f"KEY ({IS_MARKER}, {BATCH})"]
    # Entries from before are of no use, as changes may be missing between them.
    return [
        *_drop_triggers(table, found),
        *[f"DROP TABLE IF EXISTS {found.log}"] * found.has_log,
        f"CREATE TABLE {found.log} (\n  {', '.join(columns)}) ENGINE = InnoDB",
        marking(found),
        f"CREATE TABLE IF NOT EXISTS {found.readers} (\n"
        "  reader VARCHAR(64), target_table VARCHAR(600), seen BIGINT NOT NULL, PRIMARY KEY (reader, target_table))\n"
        "  ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARSET = utf8mb4 COLLATE = utf8mb4_bin",
        *(
            f"CREATE TRIGGER {qualified(table, name)} {when} ON {qualified(table)} FOR EACH ROW\n  {body}"
            for name, (when, body) in recorders(table, key).items()
        ),
    ]


# Batches are numbered by the clock, so that a restored source does not use a number again.
NOW = "CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED)"


def marking(found: Installed, batch: int | str = NOW) -> str:
    return f"INSERT INTO {found.log} ({ID}, {BATCH}, {IS_MARKER}) VALUES (UUID_SHORT(), {batch}, TRUE)"


def take_down(connection: Connection, table: Table) -> list[str]:
    found = find(connection, table)
    # A table that was renamed still has the triggers of its old name's changelog.
    logs = {name.rpartition("_")[0] for name in found.triggers}
    logs |= {log_name(table)} if found.has_log or found.has_readers else set()
    tables = (qualified(table, log + suffix) for log in sorted(logs) for suffix in ("", "_readers"))
    return [*_drop_triggers(table, found), *(f"DROP TABLE IF EXISTS {name}" for name in tables)]
