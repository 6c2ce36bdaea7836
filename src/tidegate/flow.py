"""A flow: one source table bound for one target table, with every option settled."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tidegate.cursors import Cursor, joint_facts, make_cursor
from tidegate.dialect import listed
from tidegate.errors import Refusal, UsageError
from tidegate.filters import EVERYTHING, Filter
from tidegate.options import TableOptions, flag_of
from tidegate.results import Notice
from tidegate.schema import TEXT, Table, TableName
from tidegate.shaping import describe, may_drift, selected_columns
from tidegate.source import Fetch, Identity, Source
from tidegate.state import Recipe, State
from tidegate.target import Index
from tidegate.transforms import Transform, fingerprint, load_transform

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLE_ROWS = 32


@dataclass(frozen=True)
class Flow:
    origin: Identity
    table: Table
    options: TableOptions
    track: str
    why: str  # why this tracker
    mode: str
    deletes: str
    key: tuple[str, ...]
    cursor: Cursor | None
    warnings: tuple[Notice, ...]
    selected: tuple[str, ...]  # the columns to read
    transform: Transform | None
    fetch: Fetch | None = None
    sample: tuple[pa.RecordBatch, ...] = ()  # a few rows, to try a Python transform on

    @property
    def recipe(self) -> Recipe:
        options = self.options
        return Recipe(
            options.cursor,
            options.start,
            () if options.columns == ("*",) else options.columns or (),
            options.exclude or (),
            tuple(options.history) if self.mode == "scd2" else (),
            options.where and fingerprint(options.where),
            self.transform.fingerprint if self.transform else None,
        )

    @property
    def is_keyed(self) -> bool:
        """Whether the target has one live row for each key."""
        return bool(self.key) and (self.mode in ("merge", "scd2") or (self.mode == "replace" and self.key_is_unique))

    @property
    def key_is_unique(self) -> bool:
        """Whether the source guarantees it."""
        return self.table.keys_hold and any(set(key) <= set(self.key) for key in self.table.keys)

    @property
    def scope(self) -> Filter:
        """The rows that this flow answers for, in the source and in the target."""
        return self.cursor.from_start if self.cursor else EVERYTHING

    @property
    def due(self) -> Filter:
        """The rows that need not wait for a later run."""
        return self.cursor.to_end if self.cursor else EVERYTHING

    @property
    def index(self) -> Index:
        if self.mode != "merge" or not self.key:
            return Index(self.key or (self.options.cursor if self.mode == "append" else ()))
        required = not any(self.table.column(name).nullable for name in self.key)
        return Index(self.key, unique=True, primary=required and self.key_is_unique)


def target_name(source_table: TableName, source_default: str, options: TableOptions, default: str) -> TableName:
    schema = default if source_table.schema == source_default else source_table.schema
    return TableName(options.schema or schema, options.into or source_table.name)


def check_options(options: TableOptions) -> None:
    """Refuse options that cannot be exact together, whatever the table."""
    deleting = options.deletes in ("apply", "mark")
    clashes = [
        (options.track == "cursor" and not options.cursor, "--track cursor needs --cursor"),
        (
            options.track not in (None, "cursor") and options.cursor,
            f"--track {options.track} does not use --cursor: leave one of them out",
        ),
        (options.query and not options.into, "--query needs --into, to name the target table"),
        (options.query and options.track == "xmin", "--query has no xmin column, so it cannot have --track xmin"),
        (
            options.mode == "delete+insert" and options.deletes == "mark",
            "--mode delete+insert removes the rows that it replaces, so it cannot have --deletes mark",
        ),
        *(
            (getattr(options, name) and options.mode != "scd2", f"{flag_of(name)} needs --mode scd2")
            for name in ("history_columns", "history_names")
        ),
        *(
            (getattr(options, name) is not None and not options.cursor, f"--{name} is about a cursor: add --cursor")
            for name in ("start", "end", "lookback")
        ),
        (
            options.mode == "append" and deleting,
            f"--mode append never deletes, so it cannot have --deletes {options.deletes}",
        ),
        (
            options.mode == "replace" and options.deletes in ("mark", "ignore"),
            f"--mode replace keeps no old row, so it cannot have --deletes {options.deletes}",
        ),
        (
            options.mode == "replace" and options.track in ("xmin", "checksum"),
            f"--mode replace reads every row, so it cannot have --track {options.track}",
        ),
        (
            options.adopt and options.full_refresh,
            "--adopt keeps the target's rows and --full-refresh replaces them: choose one",
        ),
    ]
    for clash, message in clashes:
        if clash:
            raise UsageError(f"{message}.", "conflicting_options")


def resolve(source: Source, name: TableName, options: TableOptions, state: State | None = None) -> Flow:
    """`state` is needed only by a source that has to be told the watermark."""
    fetch = source.fetch(name, options, state)
    with source.snapshot() as look:
        table = describe(look, name, options)
    flow = replace(_settle(source, table, options), fetch=fetch)
    if fetch and flow.track == "cursor" and flow.deletes != "ignore":
        raise UsageError(
            f"With --cursor a function yields only some rows, so it cannot have --deletes {flow.deletes}.",
            "conflicting_options",
        )
    if flow.transform and flow.transform.function:
        columns = {one: table.column(one) for one in flow.selected}
        while True:
            with source.snapshot() as look:
                sample = tuple(look.scan(table, list(columns.values()), flow.scope, _SAMPLE_ROWS).batches())
            misfits = {one.decode() for batch in sample for one in batch.schema.metadata or ()}
            as_text = {one: replace(column, type=TEXT) if one in misfits else column for one, column in columns.items()}
            if as_text == columns:
                return replace(flow, sample=sample)
            columns = as_text
    return flow


def _settle(source: Source, table: Table, options: TableOptions) -> Flow:
    transform = load_transform(options.transform, options.folder)
    for name, _ in () if transform else options.type:
        table.column(name, "--type:")
    key = tuple(table.column(name, "key").name for name in options.key) or next(iter(table.keys), ())
    cursor, warnings = None, [Notice("table_caveat", caveat) for caveat in table.caveats]
    if not table.has_row_versions:  # so it may be one that the role cannot read: say so before a target is made
        with source.snapshot() as look:
            look.query(f"{look.select(table, '1')} LIMIT 0")
    if key and not options.key and not table.keys_hold and _repeats(source, table, key):
        message = f"Its key ({', '.join(key)}) is not enforced over all rows, and some share one, so it is not used."
        key, warnings = (), [*warnings, Notice("key_repeats", message)]
    if not table.columns:
        raise UsageError("The table has no columns.", "no_such_column")
    if options.cursor:
        facts = joint_facts({name: source.cursor_facts(table, table.column(name, "cursor")) for name in options.cursor})
        cursor = make_cursor(options.cursor, facts, options.start, options.end, options.lookback)
        warnings += facts.warnings
    mode = options.mode or "merge"
    if not key and mode in ("scd2", "delete+insert"):
        raise UsageError(f"--mode {mode} needs a --key, and the table has none.", "conflicting_options")
    if cursor and not key and mode == "merge":
        _refuse_keyless_cursor(table, options)
        mode = "append"
        warnings.append(
            Notice(
                "no_key",
                "It has no key, so rows are appended: an updated row arrives as a second row. Name a"
                " --key, or state --mode append.",
            )
        )
    if options.deletes == "mark" and not key:
        raise UsageError("--deletes mark needs a --key, and the table has none.", "conflicting_options")
    deletes = options.deletes or ("ignore" if mode == "append" or (cursor and mode != "replace") else "apply")
    if cursor and mode not in ("append", "replace") and not options.deletes:
        warnings.append(
            Notice(
                "deletes_ignored",
                "A cursor cannot see deletes. Add --deletes apply to follow them, or --deletes ignore to"
                " say that they do not matter.",
            )
        )
    if table.hides_rows:
        if deletes != "ignore" or options.full_refresh:
            raise Refusal(
                "Row-level security may hide rows from this role, and a hidden row would be taken for a deleted one."
                " Use a role with BYPASSRLS, or load what this one sees with --deletes ignore.",
                "hidden_rows",
            )
        warnings.append(Notice("hidden_rows", "Row-level security applies: only rows that this role sees are loaded."))
    track, why = _choose_tracker(source, table, options, mode, key)
    if track in ("cursor", "xmin") and options.where and may_drift(options.where):
        message = "--where may come to pass a row that is not written, which only --track checksum would see."
        warnings.append(Notice("moving_filter", message))
    selected = selected_columns(table, options, key)
    return Flow(
        source.identity(), table, options, track, why, mode, deletes, key, cursor, tuple(warnings), selected, transform
    )


def _repeats(source: Source, table: Table, key: tuple[str, ...]) -> bool:
    with source.snapshot() as look:
        return bool(look.query(f"{look.select(table, '1')} GROUP BY {listed(key)} HAVING count(*) > 1 LIMIT 1"))


def _refuse_keyless_cursor(table: Table, options: TableOptions) -> None:
    wanted = "--mode merge" if options.mode else f"--deletes {options.deletes}"
    if options.mode or options.deletes in ("apply", "mark"):
        raise UsageError(
            f"{wanted} with --cursor needs a --key, and the table has none. Name one, or leave --cursor out.",
            "conflicting_options",
        )
    if table.is_view:
        raise UsageError("A view or --query with --cursor needs a --key, or --mode append.", "conflicting_options")


def _choose_tracker(
    source: Source, table: Table, options: TableOptions, mode: str, key: tuple[str, ...]
) -> tuple[str, str]:
    if mode == "replace":
        return "full", "mode replace reads every row"
    if options.cursor:
        return "cursor", f"cursor {','.join(options.cursor)}"
    if options.track == "xmin" and not table.has_row_versions:
        raise UsageError(
            "--track xmin needs a PostgreSQL table that the role may read whole, not a view. Use --track checksum.",
            "conflicting_options",
        )
    if options.track not in (None, "auto"):
        return str(options.track), f"{options.track}, as asked"
    if not table.has_row_versions:
        return "checksum", "checksum, since the source does not say which rows were written"
    if options.where and may_drift(options.where):
        return "checksum", "checksum, since --where may come to pass a row that is not written"
    if not key or not table.keys_hold or not any(set(unique) <= set(key) for unique in table.keys):
        return "checksum", "checksum, since no unique key ties a written row to its old copy"
    if table.hides_rows:
        return "checksum", "checksum, since row-level security can reveal a row that nobody wrote"
    if not source.offers_versions():
        return "checksum", "checksum, since this role may not ask which transactions are in progress"
    return "xmin", "xmin, since PostgreSQL says which rows were written"
