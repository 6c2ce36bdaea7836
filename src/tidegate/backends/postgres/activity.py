"""Which transactions are open, and which rows they may yet commit. Needs no privilege beyond SELECT.

Each query runs in a transaction of its own: within one, PostgreSQL would answer from a cached view.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from tidegate.backends.postgres import catalog
from tidegate.backends.postgres.connection import Connection
from tidegate.changes import Position
from tidegate.errors import Transient
from tidegate.filters import NOTHING, Filter, Raw
from tidegate.records import record
from tidegate.schema import Table
from tidegate.source import OpenTransactions, VersionMark

_OLDEST = """
SELECT extract(epoch FROM min(least(xact_start, CASE WHEN state = 'active' THEN query_start END)))
FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid()
  AND backend_type NOT IN ('autovacuum worker', 'walsender')"""

# Every transaction locks its own virtual id from its start, and pg_locks shows that to any role. A snapshot
# would not list one that has yet to write. A prepared transaction has no process, only a lock on its real id.
_OPEN = """
SELECT DISTINCT held.virtualtransaction, held.pid IS NULL
FROM pg_locks held LEFT JOIN pg_stat_activity session USING (pid)
WHERE held.granted AND held.mode = 'ExclusiveLock' AND CASE held.locktype
  WHEN 'transactionid' THEN held.pid IS NULL
  WHEN 'virtualxid' THEN held.pid <> pg_backend_pid()
    AND (session.pid IS NULL OR (session.datname = current_database() AND session.usesysid IS NOT NULL)) END"""

# After a crash, ids that never reached the disk are issued again. A crash of one backend keeps the start time,
# but resets the statistics.
_LIFETIME = """
SELECT concat(extract(epoch FROM pg_postmaster_start_time()), '/', extract(epoch FROM stats_reset), '/',
              pg_is_in_recovery()),
       pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_is_in_recovery()
FROM pg_stat_bgwriter"""

# pg_xact_status knows subtransactions and works on a standby; a snapshot's own list does neither.
_PENDING = """
SELECT high, ARRAY(
  SELECT id FROM (SELECT unnest('{{{pending}}}'::bigint[])
                  UNION ALL SELECT generate_series(greatest(low, {next}), high - 1)) candidates(id)
  WHERE CASE WHEN id & 4294967295 >= 3 THEN pg_xact_status(id::text::xid8) = 'in progress' END)
FROM (SELECT pg_snapshot_xmin(now)::text::bigint, pg_snapshot_xmax(now)::text::bigint
      FROM pg_current_snapshot() now) bounds(low, high)"""

# The files that hold the table, which TRUNCATE replaces; and what decides which rows a policy lets us see.
_STORAGE = """
SELECT (SELECT json_object_agg(oid, relfilenode) FROM pg_class WHERE oid IN ({oids})),
       (SELECT md5(concat(current_user, string_agg(concat(polcmd, polpermissive, polroles, polqual), '' ORDER BY oid)))
        FROM pg_policy WHERE polrelid = {oid})"""

_LOW_BITS = 2**32 - 1
_COMPARABLE = 2**31 - 2**24  # 32-bit ids further apart than about half their range have no order


def open_transactions(connection: Connection) -> OpenTransactions:
    oldest = connection.query_if_allowed(_OLDEST)
    listed = connection.query_if_allowed(_OPEN)
    if oldest is None or listed is None:
        return OpenTransactions(unknown="this role may not read pg_locks and pg_stat_activity")
    return OpenTransactions(
        frozenset(name for name, _ in listed),
        frozenset(name for name, prepared in listed if prepared),
        None if oldest[0][0] is None else datetime.fromtimestamp(float(oldest[0][0]), UTC),
    )


def wait_for_replay(standby: Connection, primary: Connection, seconds: float) -> bool:
    """Whether the standby came to show all that the primary has committed by now."""

    def reached(position: int, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while standby.query("SELECT pg_last_wal_replay_lsn() - '0/0'")[0][0] < position:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True

    inserted, delay = primary.query(
        "SELECT pg_current_wal_insert_lsn() - '0/0', extract(epoch FROM current_setting('wal_writer_delay')::interval)"
    )[0]
    # Log that no commit needs may never be sent. An asynchronous commit is flushed within three writer delays.
    if reached(inserted, 3 * float(delay)):
        return True
    return reached(primary.query("SELECT pg_current_wal_flush_lsn() - '0/0'")[0][0], seconds)


def _timeline(connection: Connection, on_standby: bool) -> int | None:
    # A checkpoint's timeline lags behind a promotion, so a primary is asked for the name of its log file.
    found = connection.query_if_allowed(
        "SELECT timeline_id FROM pg_control_checkpoint()"
        if on_standby
        else "SELECT ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int"
    )
    return found[0][0] if found else None


def may_ask(connection: Connection) -> bool:
    return bool(connection.query_if_allowed(f"{_LIFETIME}; SELECT pg_xact_status('3')"))


@record
class _Server:
    lifetime: str
    next_id: int
    on_standby: bool
    timeline: int | None


def _server(connection: Connection) -> _Server | None:
    for lifetime, next_id, on_standby in connection.query_if_allowed(_LIFETIME) or ():
        return _Server(lifetime, next_id, on_standby, _timeline(connection, on_standby))
    return None


def _lost(server: _Server, previous: Position | None, policies: str | None) -> tuple[str | None, bool]:
    """Why ids cannot be compared with those of `previous`, and whether the database went back in time."""
    if previous is None:
        return "no transaction id is stored", False
    if server.timeline and previous["timeline"] not in (None, server.timeline):
        return "the source is on a new timeline, after a failover or restore", True
    if server.next_id < previous["next"] and server.on_standby:
        raise Transient(
            "The replica is behind the server that the last run read, so a load would undo changes. Try again when it"
            " has caught up; if it was restored on purpose, add --full-refresh.",
            "replica_behind",
        )
    if server.next_id < previous["next"]:
        return "the source's transaction counter went back, as after a crash or restore", True
    if previous.get("policies") not in (None, policies):
        return "row-level security may show rows now that it hid before", True
    if previous["lifetime"] != server.lifetime:
        return "the source restarted, and may have issued transaction ids again", False
    if server.next_id - previous["next"] > _COMPARABLE:
        return "too many transactions have passed since the last run", False
    return None, False


def mark_versions(connection: Connection, table: Table, previous: Position | None) -> VersionMark:
    denied = VersionMark(lost="this role may not ask which transactions are in progress")
    server = _server(connection)
    if not server:
        return denied
    files, policies = _storage(connection, [table])
    policies = policies if table.hides_rows else None
    lost, rewound = _lost(server, previous, policies)
    known: Position = previous if previous and not lost else {"next": 0, "pending": []}
    found = connection.query_if_allowed(_PENDING.format(next=known["next"], pending=_joined(known["pending"])))
    if not found:
        return denied
    next_id, pending = found[0]
    position: Position = {"lifetime": server.lifetime, "timeline": server.timeline, "next": next_id, "pending": pending}
    position |= {"parts": table.parts, "files": files, "policies": policies}
    refilled = _is_refilled(previous or {}, files)
    new_parts = sorted(set(table.parts) - set(previous["parts"])) if previous else []
    attached = Raw(f"tableoid IN ({_joined(new_parts)})") if new_parts else NOTHING
    if lost or not table.has_row_versions:
        lost = lost or "it has no xmin column"
        return VersionMark(position, attached=attached, lost=lost, rewound=rewound, refilled=refilled)
    return VersionMark(position, _written_since(known["next"], known["pending"]), attached, refilled=refilled)


def written_since(connection: Connection, marks: Sequence[tuple[Table, Position | None]]) -> list[Filter | None]:
    server, (files, _) = _server(connection), _storage(connection, [table for table, _ in marks])

    def written(table: Table, previous: Position | None) -> Filter | None:
        if not (server and previous) or server.on_standby or table.hides_rows or _lost(server, previous, None)[0]:
            return None
        # A mark that is never renewed would come to be too old to compare with.
        is_aging = server.next_id - previous["next"] > _COMPARABLE // 8
        if is_aging or _is_refilled(previous, files) or list(table.parts) != previous["parts"]:
            return None
        return _written_since(previous["next"], previous["pending"])

    return [written(*mark) for mark in marks]


def _is_refilled(previous: Position, files: dict[str, str]) -> bool:
    return any(files.get(oid, file) != file for oid, file in previous.get("files", {}).items())


def _storage(connection: Connection, tables: Sequence[Table]) -> tuple[dict[str, str], str | None]:
    """The files of all, and the first one's policies."""
    oids = [oid for table in tables for oid in (int(catalog.oid_of(table)), *table.parts)]
    found = connection.query_if_allowed(_STORAGE.format(oid=oids[0], oids=_joined(oids)))
    files, policies = found[0] if found else (None, "unknown")
    return files or {}, policies


def _written_since(next_id: int, pending: list[int]) -> Raw:
    # age() counts modulo 2^32, so the test survives wraparound. It treats ids 0 to 2, which are never issued,
    # as ancient; a frozen row whose old id has come round again is at worst read once more.
    first = max(next_id & _LOW_BITS, 3)
    age = f"CAST(age(xmin) AS oid) <= (SELECT CAST(greatest(age(xid '{first}'), 0) AS oid))"
    if not pending:
        return Raw(age)
    return Raw(f"{age} OR xmin = ANY(CAST('{{{_joined([id & _LOW_BITS for id in pending])}}}' AS xid[]))")


def _joined(numbers: list[int]) -> str:
    return ",".join(str(int(number)) for number in numbers)
