"""Find the open transactions, and the rows that they may still commit.

This needs no privilege beyond SELECT. Each query runs in its own transaction, because within one
transaction PostgreSQL would answer from a cached view.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from tidegate.backends.postgres import catalog, definitions, restores, rewrites
from tidegate.backends.postgres.connection import Connection
from tidegate.backends.postgres.restores import Server
from tidegate.backends.postgres.rewrites import COMPARABLE, LOW_BITS
from tidegate.interfaces.source import OpenTransactions, VersionMark
from tidegate.model.changes import Position
from tidegate.model.filters import NOTHING, Filter, Raw
from tidegate.model.schema import Table

_OLDEST = """
SELECT extract(epoch FROM min(least(xact_start, CASE WHEN state = 'active' THEN query_start END)))
FROM pg_stat_activity
WHERE datname = current_database() AND pid <> pg_backend_pid()
  AND backend_type NOT IN ('autovacuum worker', 'walsender')"""

# Every transaction locks its own virtual id from its start, and pg_locks shows that to any role. A
# snapshot would not list one that has yet to write. A prepared transaction has no process, only a
# lock on its real id.
_OPEN = """
SELECT DISTINCT held.virtualtransaction, held.pid IS NULL
FROM pg_locks held LEFT JOIN pg_stat_activity session USING (pid)
WHERE held.granted AND held.mode = 'ExclusiveLock' AND CASE held.locktype
  WHEN 'transactionid' THEN held.pid IS NULL
  WHEN 'virtualxid' THEN held.pid <> pg_backend_pid()
    AND (session.pid IS NULL OR (session.datname = current_database() AND session.usesysid IS NOT NULL)) END"""

# pg_xact_status knows subtransactions and works on a standby; a snapshot's own list does neither.
_PENDING = """
SELECT high, ARRAY(
  SELECT id FROM (SELECT unnest('{{{pending}}}'::bigint[])
                  UNION ALL SELECT generate_series(greatest(low, {next}), high - 1)) candidates(id)
  WHERE CASE WHEN id & 4294967295 >= 3 THEN pg_xact_status(id::text::xid8) = 'in progress' END)
FROM (SELECT pg_snapshot_xmin(now)::text::bigint, pg_snapshot_xmax(now)::text::bigint
      FROM pg_current_snapshot() now) bounds(low, high)"""

# The table's files, which TRUNCATE replaces, and the policies that decide which rows we can see.
_STORAGE = """
SELECT (SELECT json_object_agg(oid, relfilenode) FROM pg_class WHERE oid IN ({oids})),
       (SELECT json_object_agg(inhrelid, xmin::text ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid IN ({parts})),
       (SELECT md5(concat(current_user, string_agg(concat(polcmd, polpermissive, polroles, polqual), '' ORDER BY oid)))
        FROM pg_policy WHERE polrelid = {oid})"""

# A pooler has a limit of its own, which nothing shows. It reports another pid than the server's.
_SPARE_CONNECTIONS = """
SELECT least(
  current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
    - (SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL),
  (SELECT rolconnlimit - (SELECT count(*) FROM pg_stat_activity WHERE usename = session_user)
   FROM pg_roles WHERE rolname = session_user AND rolconnlimit >= 0),
  (SELECT datconnlimit - (SELECT count(*) FROM pg_stat_activity WHERE datname = current_database())
   FROM pg_database WHERE datname = current_database() AND datconnlimit >= 0))
WHERE pg_backend_pid() = {pid}"""

# In seconds. A replica learns late about a transaction that rolled back without writing.
_LONGEST_ID_WAIT = 2.0


def open_transactions(connection: Connection) -> OpenTransactions:
    oldest = connection.query_if_allowed(_OLDEST)
    listed = connection.query_if_allowed(_OPEN)
    if oldest is None or listed is None:
        return OpenTransactions(unknown="this role may not read pg_locks and pg_stat_activity")
    oldest_start = None
    if oldest[0][0] is not None:
        oldest_start = datetime.fromtimestamp(float(oldest[0][0]), UTC)
    return OpenTransactions(
        frozenset(name for name, _ in listed),
        frozenset(name for name, prepared in listed if prepared),
        oldest_start,
    )


def spare_connections(connection: Connection) -> int:
    sql = _SPARE_CONNECTIONS.format(pid=connection.driver.info.backend_pid)
    found = connection.query_if_allowed(sql)
    return int(found[0][0]) if found else 0


def wait_for_replay(standby: Connection, primary: Connection, seconds: float) -> bool:
    """Wait until the standby shows all that the primary has committed, or return False."""
    replayed = "SELECT pg_last_wal_replay_lsn() - '0/0'"

    def reached(position: int, timeout: float) -> bool:
        return _wait_until(lambda: standby.query(replayed)[0][0] >= position, timeout)

    positions = primary.query_if_allowed(
        "SELECT pg_current_wal_insert_lsn() - '0/0', extract(epoch"
        " FROM current_setting('wal_writer_delay')::interval)"
    )
    if not positions or standby.query_if_allowed(replayed) in (None, [(None,)]):
        return _wait_for_transactions(standby, primary, min(seconds, _LONGEST_ID_WAIT))
    inserted, delay = positions[0]
    # The primary may never send log that no commit needs. It flushes an asynchronous commit within
    # three times wal_writer_delay.
    if reached(inserted, 3 * float(delay)):
        return True
    return reached(primary.query("SELECT pg_current_wal_flush_lsn() - '0/0'")[0][0], seconds)


def _wait_for_transactions(standby: Connection, primary: Connection, seconds: float) -> bool:
    """Wait by comparing transaction ids, for a replica that has no position in the log.

    Such a replica shares its primary's storage, as on Aurora.
    """
    sql = _PENDING.format(next=0, pending="")
    on_primary = primary.query_if_allowed(sql)
    if not on_primary or standby.query_if_allowed(sql) is None:
        return False
    next_id, pending = on_primary[0]

    def has_caught_up() -> bool:
        ((standby_next_id, standby_pending),) = standby.query(sql)
        return standby_next_id >= next_id and {
            xid for xid in standby_pending if xid < next_id
        } <= set(pending)

    return _wait_until(has_caught_up, seconds)


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def may_ask(connection: Connection) -> bool:
    server = restores.server(connection)
    return bool(
        server and server.next_id and connection.query_if_allowed("SELECT pg_xact_status('3')")
    )


def _why_incomparable(
    connection: Connection,
    server: Server,
    timeline: int | None,
    previous: Position | None,
    policies: str | None,
) -> tuple[str | None, bool]:
    """Return why ids cannot be compared with those of `previous`, or None if they can.

    The second value says whether the database may have gone back in time.
    """
    if previous is None:
        return "no transaction id is stored", False
    if timeline and previous["timeline"] not in (None, timeline):
        return "the source is on a new timeline, after a failover or restore", True
    if reason := restores.went_back(connection, server, previous):
        return reason, True
    if previous.get("policies") not in (None, policies):
        return "row-level security may show rows now that it hid before", True
    # After a crash, ids that never reached the disk are issued again.
    if previous["lifetime"] != server.lifetime:
        return "the source restarted, and may have issued transaction ids again", False
    if (server.next_id or 0) - previous["next"] > COMPARABLE:
        return "too many transactions have passed since the last run", False
    return None, False


def mark_versions(connection: Connection, table: Table, previous: Position | None) -> VersionMark:
    denied = VersionMark(lost="this role may not ask which transactions are in progress")
    server = restores.server(connection)
    if not server or server.next_id is None:
        return denied
    timeline = restores.timeline(connection, server.on_standby)
    storage = _storage(connection, [table])
    policies = None
    if table.hides_rows:
        policies = f"{storage.policies}{definitions.policy_inputs(connection, table)}"
    lost, rewound = _why_incomparable(connection, server, timeline, previous, policies)
    known: Position = {"next": 0, "pending": []}
    if previous and not lost:
        known = previous
    found = connection.query_if_allowed(
        _PENDING.format(next=known["next"], pending=_joined(known["pending"]))
    )
    if not found:
        return denied
    next_id, pending = found[0]
    position = restores.mark(connection, server) | {
        "timeline": timeline,
        "next": next_id,
        "pending": pending,
    }
    position |= {
        "parts": table.parts,
        "files": storage.files,
        "links": storage.links,
        "policies": policies,
    }
    if previous is None:
        return VersionMark(position, lost=lost)

    joined, left = storage.moved_parts(table, previous)
    refilled = storage.rewritten(previous)
    if not lost:
        oldest_open_id = min(previous["pending"], default=previous["next"])
        refilled = rewrites.refilled(connection, table, refilled, oldest_open_id)
    mark = VersionMark(
        position,
        attached=Raw(f"tableoid IN ({_joined(sorted(joined))})") if joined else NOTHING,
        rewound=rewound,
        refilled=bool(refilled),
        lost_rows=bool(left or refilled),
    )
    if lost or not table.has_row_versions:
        return replace(mark, lost=lost or "it has no xmin column")
    return replace(mark, written=written_by(previous["next"], previous["pending"]))


def written_since(
    connection: Connection, marks: Sequence[tuple[Table, Position | None]]
) -> list[Filter | None]:
    server = restores.server(connection)
    if server is None or server.next_id is None or server.on_standby:
        return [None] * len(marks)
    next_id = server.next_id
    timeline = restores.timeline(connection, on_standby=False)
    storage = _storage(connection, [table for table, _ in marks])

    def written(table: Table, previous: Position | None) -> Filter | None:
        if (
            not previous
            or table.hides_rows
            or _why_incomparable(connection, server, timeline, previous, None)[0]
        ):
            return None
        # A position that is never renewed would become too old to compare with.
        is_aging = next_id - previous["next"] > COMPARABLE // 8
        if is_aging or storage.rewritten(previous) or any(storage.moved_parts(table, previous)):
            return None
        return written_by(previous["next"], previous["pending"])

    return [written(*mark) for mark in marks]


class _Storage(Struct, frozen=True):
    files: dict[str, str]  # by oid
    links: dict[str, str]  # for each partition or child, the transaction that attached it
    policies: str | None

    def rewritten(self, previous: Position) -> set[str]:
        return {
            oid
            for oid, file in previous.get("files", {}).items()
            if self.files.get(oid, file) != file
        }

    def moved_parts(self, table: Table, previous: Position) -> tuple[set[int], set[int]]:
        """Return the partitions and children that joined the table, and those that left it.

        One that left and came back is in both sets.
        """
        now = set(table.parts)
        before = set(previous["parts"])
        relinked = {
            int(oid)
            for oid, link in previous.get("links", {}).items()
            if self.links.get(oid, link) != link
        }
        # The rows of a partition that has partitions of its own are found under their oids.
        if relinked & self._parents():
            returned = now & before
        else:
            returned = relinked & now
        return (now - before) | returned, (before - now) | returned

    def _parents(self) -> set[int]:
        return {int(oid) for oid, file in self.files.items() if int(file) == 0}


def _storage(connection: Connection, tables: Sequence[Table]) -> _Storage:
    """Read the files and partition links of all the tables, and the policies of the first."""
    parts = [oid for table in tables for oid in table.parts]
    oids = [int(catalog.oid_of(table)) for table in tables]
    sql = _STORAGE.format(oid=oids[0], oids=_joined(oids + parts), parts=_joined([0, *parts]))
    found = connection.query_if_allowed(sql)
    if not found:
        return _Storage({}, {}, "unknown")
    files, links, policies = found[0]
    return _Storage(files or {}, links or {}, policies)


def written_by(next_id: int, pending: list[int]) -> Raw:
    """Return a filter for the rows written by transactions from `next_id` on, or in `pending`."""
    # age() counts modulo 2^32, so the test survives wraparound. It treats ids 0 to 2, which are
    # never issued, as ancient; a frozen row whose old id has come round again is at worst read once
    # more.
    first = max(next_id & LOW_BITS, 3)
    age = f"CAST(age(xmin) AS oid) <= (SELECT CAST(greatest(age(xid '{first}'), 0) AS oid))"
    if not pending:
        return Raw(age)
    pending_ids = _joined([xid & LOW_BITS for xid in pending])
    return Raw(f"{age} OR xmin = ANY(CAST('{{{pending_ids}}}' AS xid[]))")


def _joined(numbers: list[int]) -> str:
    return ",".join(str(int(number)) for number in numbers)
