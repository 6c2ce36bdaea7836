"""A PostgreSQL connection that translates errors and detects a server that stops answering.

A pooler may sit in between, so nothing here relies on a setting that outlives a transaction.
"""

from __future__ import annotations

import logging
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict

from tidegate.backends.postgres import lost_sessions, tls, tunnel
from tidegate.errors import Blocked, Error, LoadError, Transient, Unreachable, UsageError, mask
from tidegate.kits import ssh
from tidegate.kits.connections import WatchedConnection, committing
from tidegate.sql.source import Row

log = logging.getLogger("tidegate.sql")

# Every setting that affects a value's text, and the time-outs that a role may have for ordinary
# queries.
_SETTINGS = {
    # This leaves the order of day and month in a filter's dates as the source has it.
    "DateStyle": "ISO",
    "IntervalStyle": "iso_8601",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "xmloption": "content",
    "array_nulls": "on",
    # Any other value makes a GIN index return a random part of the rows.
    "gin_fuzzy_search_limit": "0",
    "jit": "off",
    "idle_in_transaction_session_timeout": "0",
    # With no idle time-out, these are what frees our locks on the server if this machine dies.
    "tcp_keepalives_idle": "30",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "6",
}
# These also apply to a statement outside a transaction.
_ALWAYS = {"statement_timeout": "0", "lock_timeout": "5s", "quote_all_identifiers": "off"}
# A connection is idle while the other database works. The setting is skipped behind a pooler, which
# reports a pid of its own.
_NO_IDLE_LIMIT = (
    "SELECT set_config('idle_session_timeout', '0', false) WHERE pg_backend_pid() = {pid}"
)
_PID_AND_TIME = "SELECT pg_backend_pid(), extract(epoch FROM now())::text"
_TEMPORARY_FAILURE = re.compile(
    "the database system is|too many c|remaining connection slots|closed the connection"
)
# SQLSTATEs for: no privilege, no such function, no such table, not supported, and not possible in
# this server's state (which Aurora says about its log).
_UNAVAILABLE = ("42501", "42883", "42P01", "0A000", "55000")
_FIXES = {
    "22P05": (
        "bad_encoding",
        "The database's encoding lacks that character. Use a database in UTF8.",
    ),
    "54000": (
        "database_error",
        "If a row is too big, load fewer columns with --columns or --exclude.",
    ),
    "54011": ("database_error", "Load fewer columns with --columns or --exclude."),
    "42501": (
        "no_privilege",
        "Grant the role that privilege: SELECT in a source; CREATE and TEMPORARY in a target.",
    ),
    "23502": (
        "database_error",
        "If the source has no such column, give it a default, or drop its NOT NULL.",
    ),
    "53100": ("disk_full", "Free some space on the server's disk, then run again."),
    "25006": ("read_only", "A target must be a primary that the role may write to."),
    "57014": ("cancelled", "The statement was cancelled on the server; run again."),
}


def server_error(error: Error) -> psycopg.errors.Diagnostic | None:
    """Return the server's own diagnostics, if the server caused the error."""
    return error.__cause__.diag if isinstance(error.__cause__, psycopg.Error) else None


def _parameters(url: str, timeout: float) -> dict[str, str]:
    authority, _, rest = url.partition("://")[2].partition("/")
    try:
        if authority.count("@") > 1 or re.match(r"[^?]*@|[^=]*@", rest):
            raise psycopg.ProgrammingError
        given = {name: str(value) for name, value in conninfo_to_dict(url).items()}
    except psycopg.ProgrammingError as error:
        # The driver's message may quote part of a password that it took for something else.
        unknown = re.search(r'invalid URI query parameter: "\w+"', str(error))
        raise UsageError(
            f"The PostgreSQL URL is malformed{f' ({unknown[0]})' if unknown else ''}. Write"
            " postgresql://USER@HOST:PORT/DATABASE, and percent-encode @ / ? # % and spaces in a"
            " password.",
            "bad_endpoint",
        ) from None
    defaults = {
        "fallback_application_name": "tidegate",
        "keepalives_idle": "30",
        "keepalives_interval": "10",
    }
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = str(max(2, round(timeout)))
    return defaults | given | {"client_encoding": "UTF8"}


def _connect_error(url: str, error: psycopg.Error, is_tls_ours: bool) -> Error:
    first_line = str(error).strip().splitlines()[0]
    cause = first_line.rpartition("failed: ")[2].replace("FATAL:  ", "").rstrip(".")
    start = f"Cannot connect to {mask(url)}: {cause}."
    if is_tls_ours and re.search("SSL|certificate|host name must", cause):
        return LoadError(f"{start} {tls.FIX}", "tls_failed")
    if _TEMPORARY_FAILURE.search(cause):
        return Transient(f"{start} Try again when the server takes connections.", "unreachable")
    if re.search("password|authentication|role|pg_hba", re.sub('"[^"]*"', "", cause)):
        return LoadError(
            f"{start} Check the user and password (in the URL, PGPASSWORD or ~/.pgpass).",
            "login_failed",
        )
    if "does not exist" in cause:
        return LoadError(f"{start} Check the database's name in the URL.", "no_such_database")
    return Unreachable(
        f"{start} Check the host and port, and that the server is running.", "unreachable"
    )


class Connection(WatchedConnection):
    def __init__(self, url: str, timeout: float, replication: str | None = None) -> None:
        self._label = mask(url)
        self.timeout = timeout
        direct_url, self._jump = ssh.split(url)
        stated = _parameters(direct_url, timeout)
        tls_defaults = tls.defaults(stated)
        self._parameters = stated | tls_defaults
        try:
            self.driver = self._connect(replication)
        except psycopg.Error as error:
            raise _connect_error(url, error, is_tls_ours=bool(tls_defaults)) from None
        # Behind a pooler, each transaction may have a different backend.
        self._backend = self._first_backend = self.driver.info.backend_pid
        self._is_direct = False  # known to have no pooler, in the open transaction
        self._prepared: dict[str, str] = {}  # the names, by query
        super().__init__(url, timeout)
        if self.driver.info.server_version >= 140000:
            try:
                self.execute(_NO_IDLE_LIMIT.format(pid=self._first_backend))
            except BaseException:
                self.close()
                raise

    def _connect(self, replication: str | None = None) -> psycopg.Connection[Row]:
        with tunnel.through(self._jump, self._parameters, self.timeout) as parameters:
            info = psycopg.conninfo.make_conninfo("", **parameters | {"replication": replication})
            return psycopg.connect(info, autocommit=True, prepare_threshold=None)

    def _set(self, settings: dict[str, str], scope: str = "LOCAL") -> str:
        settings = settings | _ALWAYS
        if self.driver.info.server_version >= 170000:
            settings = {"transaction_timeout": "0"} | settings
        return "".join(f"SET {scope} {name} = '{value}'; " for name, value in settings.items())

    def set_up_streaming(self) -> lost_sessions.Session:
        """Apply the settings to the whole session, as no pooler shares a replication connection."""
        # We do not answer the server while a large change is applied, so its time-out is turned
        # off. Keepalives free the slot if this machine dies.
        settings = self._set(
            _SETTINGS | {"TimeZone": "UTC", "wal_sender_timeout": "0"}, scope="SESSION"
        )
        return lost_sessions.streaming(*self.query(settings + _PID_AND_TIME)[0])

    @contextmanager
    def waiting(self, since: float | None = None) -> Iterator[None]:
        """Wrap a wait for the server. Pass `since` to continue an earlier wait."""
        self._waiting_since = since or time.monotonic()
        try:
            yield
        except psycopg.Error as error:
            # The driver failed while it cancelled the statement.
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise self._translate(error) from error
        finally:
            self._waiting_since = None

    def _send(self, sql: str) -> psycopg.Cursor[Row]:
        """Run the statements. The cursor is at the result of the first."""
        log.debug("%s", sql)
        with self.waiting():
            is_alone = self.driver.pgconn.transaction_status == pq.TransactionStatus.IDLE
            if is_alone and not sql.startswith("BEGIN"):
                sql = self._set({}) + sql  # statements that are sent together share a transaction
            return self.driver.execute(sql.encode())

    def _run(self, sql: str) -> psycopg.Cursor[Row]:
        cursor = self._send(sql)
        while cursor.nextset():
            pass
        return cursor

    def execute(self, sql: str) -> int:
        return max(self._run(sql).rowcount, 0)

    def query(self, sql: str) -> list[Row]:
        """Return the rows of the last statement in `sql`."""
        return self._run(sql).fetchall()

    def query_prepared(self, sql: str, *literals: str) -> list[Row]:
        """Like `query`, for one that is run often and takes long to plan.

        `sql` has $1, $2 and so on for the literals.
        """
        if not self._is_direct:
            return self.query(re.sub(r"\$(\d)", lambda found: literals[int(found[1]) - 1], sql))
        if sql not in self._prepared:
            name = f"tidegate_{len(self._prepared)}"
            self.execute(f"PREPARE {name} AS {sql}")
            self._prepared[sql] = name
        return self.query(f"EXECUTE {self._prepared[sql]}({', '.join(literals)})")

    def result_columns(self, sql: str) -> list[tuple[str, int, int]]:
        """Return the name, type oid and type modifier of each column of the query's result."""
        result = self._run(sql).pgresult
        assert result
        return [
            ((result.fname(at) or b"").decode(), result.ftype(at), result.fmod(at))
            for at in range(result.nfields)
        ]

    def query_if_allowed(self, sql: str) -> list[Row] | None:
        """Run a query, or return None if a managed server denies or lacks what it reads.

        An open transaction survives that failure.
        """
        is_in_transaction = self.driver.pgconn.transaction_status == pq.TransactionStatus.INTRANS
        try:
            if not is_in_transaction:
                return self.query(sql)
            cursor = self._send(f"SAVEPOINT asking; {sql}; RELEASE asking")
        except LoadError as error:
            cause = server_error(error)
            if cause is None or cause.sqlstate not in _UNAVAILABLE:
                raise
            if is_in_transaction:
                self.execute("ROLLBACK TO asking; RELEASE asking")
            return None
        rows: list[Row] = []
        while cursor.nextset():
            if cursor.description is not None:
                rows = cursor.fetchall()
        return rows

    @contextmanager
    def transaction(self, mode: str, first: str = "", in_utc: bool = True) -> Iterator[None]:
        """Open a transaction. The SQL in `first` runs before its snapshot is fixed."""
        lost_sessions.end(self)
        zone = {"TimeZone": "UTC"} if in_utc else {}
        settings = self._set(_SETTINGS | zone)
        session = None
        try:
            with committing(self.execute):
                ((self._backend, started),) = self.query(
                    f"BEGIN {mode}; {settings}{first}{_PID_AND_TIME}"
                )
                session = lost_sessions.in_transaction(self._backend, started)
                self._is_direct = self._backend == self._first_backend
                yield
        finally:
            self._backend = self._first_backend
            self._is_direct = False
            if session and self.driver.closed:
                lost_sessions.add(self.url, session)

    def _translate(self, error: psycopg.Error) -> Error:
        if self._cut_because:
            return self._cut_because
        state = error.sqlstate or ""
        diag = error.diag
        cause = (diag.message_primary or str(error).strip().partition("\n")[0]).rstrip(".")
        message = f"{self._label}: {cause}"
        if "conflict with recovery" in cause:
            fix = (
                "Set hot_standby_feedback = on, or raise max_standby_streaming_delay, on the"
                " standby."
            )
            return Transient(f"{message}. {fix}", "standby_conflict")
        if state in ("40001", "40P01"):
            return Transient(f"{message}. Run again.", "conflict")
        if state == "55P03":
            fix = (
                "Another session holds a lock on the table (see pg_stat_activity); try again when"
                " it has ended."
            )
            return Blocked(f"{message}. {fix}", "locked")
        if state == "57P05":
            return Transient(
                f"{message}. Raise the role's idle_session_timeout, or set it to 0.",
                "connection_lost",
            )
        if (
            state[:2] == "08"
            or state[:3] == "57P"
            or (not state and isinstance(error, psycopg.OperationalError))
        ):
            return Transient(
                f"The connection was lost: {message}. Check the server and the network.",
                "connection_lost",
            )
        code, fix = _FIXES.get(state, ("database_error", ""))
        column = re.search(r", column ([^:\n]+)", diag.context or "")
        location = f' (column "{column[1]}")' if column else ""
        detail = ""
        if state[:2] != "23" or state == "23505":
            detail = diag.message_detail or ""
        return LoadError(f"{message}{location}. {detail} {fix}".strip(), code)

    def _server_is_at_work(self) -> bool:
        sql = (
            "SELECT 1 FROM pg_stat_activity WHERE pid = %s"
            " AND coalesce(state, '') NOT LIKE 'idle%%'"
            " AND wait_event_type IS DISTINCT FROM 'Client'"
        )
        try:
            with self._connect() as probe:
                timer = threading.Timer(self.timeout, _shut_down, [probe])
                timer.start()
                try:
                    return bool(probe.execute(sql, [self._backend]).fetchall())
                finally:
                    timer.cancel()
        except psycopg.Error as error:
            # A server that answers with an error (too many connections, no privilege) is alive.
            return bool(error.sqlstate) or "FATAL" in str(error)
        except Error:  # of the tunnel
            return False

    def _shut_down(self) -> None:
        _shut_down(self.driver)

    def interrupt(self) -> None:
        """Cancel the statement on the server too, so that its locks are released at once."""
        self._cut_because = LoadError("Interrupted.", "interrupted")
        with self._closing, suppress(psycopg.Error):
            self.driver.cancel_safe(timeout=2)
        self._cut(self._cut_because)

    def close(self) -> None:
        self._closed.set()
        with self._closing:
            self.driver.close()


def _shut_down(driver: psycopg.Connection[Row]) -> None:
    with (
        suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(driver.pgconn.socket)) as channel,
    ):
        channel.shutdown(socket.SHUT_RDWR)
