"""The interface of a source: which database it is, its tables, snapshots and transactions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, cast

from msgspec import Struct, field
from msgspec.structs import replace

from tidegate.errors import Error, UsageError
from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.changes import Position
from tidegate.model.filters import EVERYTHING, NOTHING, Filter, Value, all_of
from tidegate.model.identity import Identity
from tidegate.model.results import Notice
from tidegate.model.schema import Column, Kind, Listed, Table, TableName
from tidegate.traits.trackers import TrackerTraits

if TYPE_CHECKING:
    from tidegate.interfaces.consumer import Consumer
    from tidegate.model.state import State
    from tidegate.options.definitions import TableOptions

T = TypeVar("T")


class CursorFacts(Struct, frozen=True):
    """What a database knows about a column that is to serve as a cursor."""

    kind: Kind
    kept: bool = False  # a trigger sets it, not the application
    # Why its values may appear out of order, whatever transactions are open.
    unordered: str | None = None
    # The highest value that its sequence has issued. Anything above was inserted by hand.
    highest_issued: int | None = None
    warnings: tuple[Notice, ...] = ()
    # The column is stored as text. Its values decide whether it counts as having a time zone, and
    # it compares the same either way.
    is_text: bool = False
    # A lower value means "not set", as MySQL's zero date does.
    unset_below: Value | None = None


class OpenTransactions(Struct, frozen=True):
    """The transactions of a source that may still commit a write."""

    names: frozenset[str] = frozenset()
    # The transactions that may have been listed under another name before.
    renamed: frozenset[str] = frozenset()
    oldest_start: datetime | None = None
    unknown: str | None = None  # why they cannot be listed
    is_stale: bool = False  # the list may be older than the question, so it proves nothing


class VersionMark(Struct, frozen=True):
    """The database's transaction counter, and the rows written since the previous mark."""

    position: Position | None = None  # None where the database will not say
    written: Filter = EVERYTHING
    attached: Filter = NOTHING  # rows that joined the table with no write, as in a new partition
    lost: str | None = None  # why `written` cannot narrow anything
    # The database went back in time or shows other rows, so no cursor can be trusted either.
    rewound: bool = False
    # The table was truncated or rewritten, so written rows may have any cursor value.
    refilled: bool = False
    # Rows may have gone with no delete, as with a partition that was dropped.
    lost_rows: bool = False


class Fetch(Struct, frozen=True):
    """The result of `Source.fetch`, for a source that must be read before it is described."""

    since: Value | None  # the cursor value from which rows were requested; None for all rows
    state_version: int
    warnings: tuple[Notice, ...]


class FetchWithDeletes(Fetch, frozen=True):
    deleted: Table  # the rows that the source marked as deleted


class SchemaCache(Struct, frozen=True):
    """Answers from a source's catalog, reused while the options of many tables are resolved."""

    tables: dict[TableName, Table] = field(default_factory=dict)
    _answers: dict[object, Any] = field(default_factory=dict)

    def once(self, question: object, ask: Callable[[], T]) -> T:
        """Return the cached answer to `question`. Only the first call runs `ask`."""
        if question not in self._answers:
            self._answers[question] = ask()
        return cast(T, self._answers[question])


class Capability:
    """An optional feature of a backend, such as a change log. See `Source.offered`."""

    name: ClassVar[str]


A = TypeVar("A", bound=Capability)


class Source(ABC):
    """One connection to a source, used by one thread at a time.

    A backend must write `identity`, `tables` and `snapshot`. It needs no SQL.
    """

    default_schema: str = "main"
    # The backend's capabilities. Each `Capability.name` maps to the "module:Class" that implements
    # it. The class takes this source, and is imported only when a run needs it.
    offered: ClassVar[Mapping[str, str]] = {}
    # Whether a transaction gets its timestamp a moment before others can see that it is open.
    stamps_early = False
    has_schemas = True  # if False, a dot in a pattern is part of the table's name
    schema_cache: SchemaCache | None = None

    @abstractmethod
    def identity(self) -> Identity:
        """Return which database this is.

        The answer is stored, and must stay the same with another host name, role or replica.
        """

    def fetch(self, table: TableName, options: TableOptions, state: State | None) -> Fetch | None:
        """Read the table in advance, so that a snapshot can describe it.

        Only a source that is not a database needs this; a database returns None. `state` was read a
        moment ago without a lock, so it may be out of date.
        """
        return None

    def infer(
        self, name: TableName, options: TableOptions, consumer: Consumer, state: State | None
    ) -> Table | None:
        """Describe a table whose columns depend on its rows. Other sources return None.

        A snapshot that is opened for the table must describe it in the same way. A read that meets
        a row which does not fit raises `SourceAltered`, and this is then called again.
        """
        return None

    def watch(self, table: TableName, consumer: Consumer) -> None:
        """Open a `ChangeStream` that reports new data for the table, if the source can.

        With `follow`, this is called before each `fetch`. Keep the stream in `consumer.streams`.
        """
        return None

    def choose_tracker(self, options: TableOptions) -> tuple[TrackerTraits, str] | None:
        """Return the tracker that this source requires and why, or None if it has a choice.

        A source that is not a database overrides this. Raise `UsageError` for options that the
        source cannot honour.
        """
        if options.format:
            option = "--format"
        elif options.schema_registry:
            option = "--schema-registry"
        elif options.on_error != "fail":
            option = "--on-error"
        elif options.tracker and (options.tracker.reads_topic or options.tracker.reads_files):
            option = f"--track {options.track}"
        else:
            return None
        raise UsageError(
            f"{option} is for topics or files, and this source is neither.", "conflicting_options"
        )

    @contextmanager
    def caching_schemas(self, names: Sequence[TableName]) -> Iterator[None]:
        """Describe these tables at once, and keep them in `schema_cache` within the block.

        The descriptions may become stale, since a load describes its table again in its own
        snapshot.
        """
        self.schema_cache = SchemaCache()
        if names:
            # If one table causes an error, the load of that table will report it.
            with suppress(Error), self.snapshot() as snapshot:
                self.schema_cache = SchemaCache(snapshot.describe_all(names))
        try:
            yield
        finally:
            self.schema_cache = None

    def offers(self, capability: type[A]) -> A | None:
        """Return the backend's instance of a capability, or None if it lacks the capability.

        The instance is created on first use, and lives as long as the connection.
        """
        path = self.offered.get(capability.name)
        if path is None:
            return None
        if path not in self._capabilities:
            self._capabilities[path] = resolve_name(path)(self)
        return cast(A, self._capabilities[path])

    @cached_property
    def _capabilities(self) -> dict[str, Capability]:
        return {}

    def narrowed(self, table: Table, rows: Filter) -> Table:
        """Return the table with only these rows. The default `Snapshot.scan` honours the result."""
        return replace(table, subset=all_of(table.subset or EVERYTHING, rows))

    def address(self) -> str | None:
        """Return an address that reaches this database again, or None if there is none.

        The address is stored, so it must not contain a password.
        """
        return None

    def started(self) -> object:
        """Return a value that differs between a running server and its clones.

        The server's start time is a good choice. The value is only compared for equality.
        """
        return None

    @abstractmethod
    def tables(self) -> list[Listed]:
        """List the tables and views of the database."""

    @abstractmethod
    def snapshot(self, tables: Sequence[Table] = ()) -> AbstractContextManager[Snapshot]:
        """Open a consistent, read-only view that lasts until the block ends.

        The view must show all rows of `tables`, even if another session rewrites them meanwhile.
        """

    def cursor_facts(self, table: Table, column: Column) -> CursorFacts:
        """Return what the database knows about a column that will be used as a cursor."""
        return CursorFacts(column.type.kind)

    def clock(self) -> datetime:
        """Return the current time of the clock that stamps rows, in the database's own zone."""
        return datetime.now(UTC).astimezone()

    def time_zone(self) -> str | None:
        """Return the time zone of a new session, in the form that `--timezone` takes.

        Return None if the database has no time zone.
        """
        return None

    def is_unrelated(self, mark: Position) -> bool:
        """Return whether this server neither is nor descends from the one that gave `mark`.

        `mark` comes from `Snapshot.history_mark`. Override this if `Identity` cannot tell two
        servers apart.
        """
        return False

    def went_back(self, mark: Position, tracker: TrackerTraits) -> str | None:
        """Return why the database may have lost data since `mark`, or None if it has not.

        Return None only if that is proven. `mark` is the `Snapshot.history_mark` of the table's
        last sync, and `tracker` is the one in use. A reason makes the run compare all rows. This is
        called once for each table, so it must be cheap.
        """
        return None

    def open_transactions(self) -> OpenTransactions:
        """List the transactions that may still commit a write.

        A transaction may be left out only if it has ended, and the next snapshot will see its
        writes. If the list is not available, give the reason in `unknown`.
        """
        return OpenTransactions()

    def offers_versions(self) -> bool:
        """Return whether `mark_versions` can work for a table that has row versions."""
        return False

    def mark_versions(self, table: Table, previous: Position | None) -> VersionMark:
        """Return the transaction counter, and a filter for the rows written since `previous`.

        `previous` is the `position` of an earlier mark, if there is one. If the written rows cannot
        be told from the others, give the reason in `lost`.
        """
        return VersionMark(lost="this database does not say which transaction wrote a row")

    def written_since(self, marks: Sequence[tuple[Table, Position | None]]) -> list[Filter | None]:
        """Return `VersionMark.written` for each table and position, without taking a new mark.

        An entry must be None if more than those rows may have changed.
        """
        return [None] * len(marks)

    def spare_connections(self) -> int:
        """Return how many more connections the server is known to take from this role.

        If source and target have enough, a run works on several tables at once without `--jobs`.
        """
        return 0

    def interrupt(self) -> None:
        """Make the connection's current operation fail soon. Any thread may call this."""
        return None

    def close(self) -> None:
        """Close the connection, and free all that it holds."""
        return None


Access = Literal["read", "write"]
