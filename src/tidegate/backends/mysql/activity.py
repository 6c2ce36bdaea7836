"""Find the sessions that may still commit an old timestamp, and what maintains a cursor column.

A statement fixes NOW() before InnoDB knows of its transaction, for example while it waits for a
table lock. So running statements are listed first and transactions second, and both are identified
by their session.
"""

from __future__ import annotations

import random
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime, timedelta, timezone

from msgspec.structs import replace

from tidegate.backends.mysql import catalog
from tidegate.backends.mysql.connection import Connection
from tidegate.backends.mysql.definitions import Definition, account, traits_of, triggers_of
from tidegate.errors import UsageError, mask
from tidegate.interfaces.source import CursorFacts, OpenTransactions
from tidegate.kits.addresses import primary_url
from tidegate.model.results import Notice
from tidegate.model.schema import MOMENTS, Column, Kind, Table
from tidegate.plans.cursors import parse_value
from tidegate.sql.source import Row

_RUNNING = """
SELECT id FROM information_schema.processlist
WHERE id <> connection_id() AND command NOT IN ('Sleep', 'Daemon', 'Binlog Dump', 'Binlog Dump GTID')"""

# InnoDB caches this list. It is fresh only if our own row shows this very query.
_TRANSACTIONS = """
SELECT locate('{token}', trx_query) > 0, trx_mysql_thread_id = connection_id(), trx_mysql_thread_id,
  CAST(trx_started AS CHAR), trx_id, trx_is_read_only AND NOT trx_autocommit_non_locking
FROM information_schema.innodb_trx"""

_REPLAYING = """
SELECT concat(@@read_only) NOT IN ('0', 'OFF') OR @@innodb_read_only OR EXISTS (
  SELECT 1 FROM information_schema.processlist WHERE user = 'system user' AND command <> 'Daemon')"""

_CLOCK = """
SELECT CAST(unix_timestamp(now(6)) * 1000000 AS SIGNED),
  timestampdiff(SECOND, utc_timestamp(), convert_tz(utc_timestamp(), '+00:00', @@global.time_zone))"""

_CACHE_REFRESH = 0.11  # seconds; InnoDB renews the list only when nobody has read it for 0.1
_ATTEMPTS = 5
# Without this lock, the threads of one run would keep the list stale for each other.
_listing_lock = threading.Lock()
_target: ContextVar[Connection | None] = ContextVar("target", default=None)


@contextmanager
def loading(target: Connection) -> Iterator[None]:
    """Mark the target's session, so that it does not count as a writer of the source.

    A load's own transaction writes no source row, even if source and target share a server.
    """
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def _own_sessions(connection: Connection) -> set[int]:
    target = _target.get()
    if target is None or target.start != connection.start:
        return set()
    return {int(target.query("SELECT connection_id()")[0][0])}


def clock(connection: Connection) -> datetime:
    """Return the server's time, in the zone that the application's sessions start in."""
    ((microseconds, offset),) = connection.query(_CLOCK)
    now = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(microseconds))
    return now.astimezone(timezone(timedelta(seconds=int(offset or 0))))


def replica_status(connection: Connection) -> list[Row]:
    """Return a row for each server that this one replicates from.

    The list is also empty if the user may not ask.
    """
    if connection.is_mariadb:
        what = "ALL SLAVES"
    elif connection.version < (8, 0, 22):
        what = "SLAVE"
    else:
        what = "REPLICA"
    return connection.query_if_allowed(f"SHOW {what} STATUS") or []


def is_replica(connection: Connection) -> bool:
    """Return whether rows may arrive with another server's timestamps, as in a cluster too."""
    is_replaying = int(connection.query(_REPLAYING)[0][0])
    return bool(is_replaying or replica_status(connection))


def open_transactions(connection: Connection, primary: str | None = None) -> OpenTransactions:
    if not is_replica(connection):
        return _list_transactions(connection)
    if primary is None:
        reason = (
            "a replica, read-only server or cluster node cannot list the writers' open"
            " transactions (--primary can)"
        )
        return OpenTransactions(unknown=reason)
    address = primary_url(primary, "mysql")
    with closing(Connection(address, connection.timeout)) as other:
        if (
            is_replica(other)
            or other.is_mariadb != connection.is_mariadb
            or not _may_follow(connection, other)
        ):
            raise UsageError(
                f"--primary: {mask(address)} is not the primary of this source.", "bad_option"
            )
        return _seen_from_primary(connection, other, connection.timeout)


def _may_follow(replica: Connection, primary: Connection) -> bool:
    """Return whether the replica may replicate from this primary.

    MariaDB waits for a GTID by its number alone, which the GTIDs of any server may match.
    """
    if not replica.is_mariadb:
        return True
    primary_origins = _gtid_origins(primary, "binlog_state")
    replica_origins = _gtid_origins(replica, "slave_pos")
    return replica_origins <= primary_origins


def _gtid_origins(connection: Connection, variable: str) -> set[str]:
    gtids = connection.query(f"SELECT @@global.gtid_{variable}")[0][0]
    return set(re.findall(r"(\d+-\d+)-", gtids))


def _seen_from_primary(
    replica: Connection, primary: Connection, seconds: float
) -> OpenTransactions:
    """List the primary's open transactions.

    Then wait until the replica shows every transaction that had ended by that time.
    """
    transactions = _list_transactions(primary)
    if primary.is_mariadb:
        wait_function = "master_gtid_wait"
        ((position,),) = primary.query("SELECT @@global.gtid_binlog_pos")
    else:
        # A transaction owns its GTID for a moment after InnoDB has committed it.
        ((owned,),) = primary.query("SELECT @@global.gtid_owned")
        ((executed,),) = primary.query("SELECT @@global.gtid_executed")
        wait_function = "wait_for_executed_gtid_set"
        position = ",".join(filter(None, [executed, re.sub(r"#\d+", "", owned)]))
    if not position or not (
        primary.is_mariadb or primary.query("SELECT @@gtid_mode")[0][0] == "ON"
    ):
        return OpenTransactions(
            unknown="the primary has no GTIDs, by which to tell how far the replica is"
        )
    deadline = time.monotonic() + seconds
    while int(
        replica.query(f"SELECT {wait_function}({replica.dialect.text(position)}, 0.1)")[0][0]
    ):
        if time.monotonic() > deadline:
            return OpenTransactions(
                unknown=f"the replica did not catch up with its primary in {seconds:g} s"
            )
    return transactions


def _list_transactions(connection: Connection) -> OpenTransactions:
    ours = _own_sessions(connection)
    with _listing_lock:
        for attempt in range(_ATTEMPTS):
            if attempt:
                delay = _CACHE_REFRESH + random.uniform(0, 0.03 * attempt)
            else:
                delay = 0
            time.sleep(delay)
            running = {int(session) for (session,) in connection.query(_RUNNING)}
            rows = _transactions(connection)
            # Without PROCESS, innodb_trx is denied, and processlist silently hides other users.
            if rows is None:
                grant = f"GRANT PROCESS ON *.* TO {account(connection)}"
                return OpenTransactions(
                    unknown=f"this role may not list open transactions ({grant})"
                )
            if any(int(has_token or 0) and int(is_ours) for has_token, is_ours, *_ in rows):
                others = [row[2:] for row in rows if not int(row[1]) and int(row[2]) not in ours]
                return _name_transactions(running - ours, others)
    return OpenTransactions(is_stale=True)


def _transactions(connection: Connection) -> list[Row] | None:
    with connection.transaction("REPEATABLE READ", "WITH CONSISTENT SNAPSHOT, READ ONLY"):
        return connection.query_if_allowed(_TRANSACTIONS.format(token=uuid.uuid4().hex))


def _name_transactions(running: set[int], transactions: list[Row]) -> OpenTransactions:
    """Give each open transaction, and each other running session, a name.

    Session 0 stands for a prepared XA transaction that is detached from its session.
    """
    sessions = {int(session) for session, *_ in transactions}
    detached = {f"xa:{id}" for session, _, id, _ in transactions if not int(session)}
    # A READ ONLY transaction, such as our own snapshots, cannot commit a timestamp.
    names = {
        f"{session}@{started}"
        for session, started, _, only_reads in transactions
        if int(session) and not int(only_reads)
    }
    return OpenTransactions(
        frozenset({*names, *detached, *map(str, running - sessions)}), frozenset(detached)
    )


def cursor_facts(connection: Connection, table: Table, column: Column) -> CursorFacts:
    kind = column.type.kind
    if kind is Kind.TIMESTAMPTZ:
        first = "1970-01-01T00:00:01"
    else:
        first = "0001-01-01"
    unset_below = None
    if kind in MOMENTS:
        unset_below = parse_value(first, kind)
    facts = CursorFacts(kind, unset_below=unset_below)
    if table.is_view:
        return facts
    engine = catalog.engine(connection, table.name)
    definition = Definition.of(connection, table)
    if engine != "InnoDB":
        reason = f"only InnoDB lists its open transactions, and the table's engine is {engine}"
        facts = replace(facts, unordered=reason)
    if definition and (key := definition.updating_key):
        message = (
            f'The foreign key {key} can change rows without moving "{column.name}". Only the audit'
            " finds those changes, which in a large table takes up to one lap. To get them in the"
            " next run, use --track log or checksum."
        )
        facts = replace(facts, warnings=(Notice("cascade_unseen", message),))
    return replace(facts, kept=is_kept(connection, table, column.name))


def is_kept(connection: Connection, table: Table, column: str) -> bool:
    """Return whether the database sets the column on every insert and update."""
    traits = traits_of(connection, table).get(column)
    if traits is None:
        return False
    if traits.moves_on_update and traits.starts_now:
        return True
    events = {trigger.when for trigger in triggers_of(connection, table) if trigger.sets(column)}
    is_set_on_insert = "BEFORE INSERT" in events or traits.default not in ("", "NULL")
    return is_set_on_insert and (
        "BEFORE UPDATE" in events or (traits.moves_on_update and "BEFORE INSERT" in events)
    )


def spare_connections(connection: Connection) -> int:
    ((most, most_for_account),) = connection.query(
        "SELECT @@max_connections, @@max_user_connections"
    )
    ((_, connected),) = connection.query("SHOW GLOBAL STATUS LIKE 'Threads_connected'")
    # The account's own connections are not counted apart, so all count towards its limit.
    return min(int(most), int(most_for_account) or int(most)) - int(connected)
