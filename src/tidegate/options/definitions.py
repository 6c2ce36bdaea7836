"""Define every option once.

Each field here becomes a flag, a Python argument and a line of the reference.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Self, get_origin

from msgspec import Struct
from msgspec.structs import fields, replace

from tidegate.errors import UsageError, did_you_mean
from tidegate.options import parsers
from tidegate.options.column_patterns import is_excluded
from tidegate.options.masks import MaskRules, mask_of
from tidegate.options.parsers import USUAL_HISTORY, HistoryColumns, duration, share, size
from tidegate.options.registry_url import RegistryUrl
from tidegate.options.statements import parse_statements
from tidegate.options.transform import NONE, NOT_STORED, is_hashing, name_of
from tidegate.traits.modes import MERGE, MODES, ModeTraits
from tidegate.traits.trackers import TRACKERS, TrackerTraits

_FOR_ONE_RUN = ("full_refresh", "adopt", "accept_gap")


class Option(Struct, frozen=True):
    """How an option's value is parsed and shown. Its field gives its name and default."""

    parse: Callable[[object], Any]
    metavar: str  # empty for a switch
    help: str
    default: Any = None


def _flag(help: str) -> Option:
    return Option(parsers.switch, "", help)


def _choice(choices: tuple[str, ...], help: str) -> Option:
    return Option(parsers.one_of(choices), "|".join(choices), help)


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


class _Options(Struct, frozen=True):
    @classmethod
    @cache
    def definitions(cls) -> dict[str, Option]:
        return {
            field.name: replace(field.type.__metadata__[0], default=field.default)
            for field in fields(cls)
            if get_origin(field.type) is Annotated
        }

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        """Check and parse the options of this class in `given`. None means not given."""
        parsed = {}
        for name, definition in cls.definitions().items():
            if given.get(name) is not None:
                try:
                    parsed[name] = definition.parse(given[name])
                except (ValueError, TypeError) as problem:
                    choices = definition.metavar.split("|")
                    hint = did_you_mean(str(given[name]), choices) if choices[1:] else ""
                    message = f"{flag_of(name)} takes {problem}, not {given[name]!r}.{hint}"
                    raise UsageError(message, "bad_option") from None
        return cls(**parsed)


class TableOptions(_Options, frozen=True):
    """How one table is loaded.

    None means "not stated". Some checks treat that differently from a default that was stated.
    """

    pipeline: Annotated[
        str,
        Option(
            parsers.pipeline_name,
            "NAME",
            "The pipeline's name; a target table belongs to one pipeline.",
        ),
    ] = "default"
    track: Annotated[
        str | None,
        _choice(
            (
                "auto",
                "cursor",
                "xmin",
                "log",
                "changelog",
                "flag",
                "checksum",
                "full",
                "offsets",
                "files",
            ),
            "How changes are found (cursor if one is named, else auto).",
        ),
    ] = None
    cursor: Annotated[
        tuple[str, ...],
        Option(
            parsers.column_names,
            "COLUMNS",
            "A timestamp, date or rising number that marks changes; a,b is the greater of two.",
        ),
    ] = ()
    start: Annotated[
        str | None, Option(parsers.cursor_value, "VALUE", "Load no cursor value below this.")
    ] = None
    end: Annotated[
        str | None,
        Option(
            parsers.cursor_value,
            "VALUE",
            "Load no cursor value above this; later rows wait for a later run.",
        ),
    ] = None
    lookback: Annotated[
        str | None,
        Option(
            parsers.checked(duration, unless=parsers.NUMBER),
            "SPAN",
            "Re-read this much, for rows that arrive with an old stamp: 30s, 3h, 2d, or a number for a"
            " number cursor.",
        ),
    ] = None
    flag: Annotated[
        str | None,
        Option(
            parsers.nonempty,
            "COLUMN",
            "A boolean column: rows where it is not true are loaded, then set.",
        ),
    ] = None
    key: Annotated[
        tuple[str, ...],
        Option(parsers.column_names, "COLUMNS", "Columns that identify a row (the primary key)."),
    ] = ()
    mode: Annotated[
        str | None,
        _choice(
            ("merge", "append", "replace", "delete+insert", "scd2"), "How rows are applied (merge)."
        ),
    ] = None
    deletes: Annotated[
        str | None,
        _choice(
            ("apply", "mark", "ignore"),
            "What happens to rows that the source lost (apply; ignore for files and append).",
        ),
    ] = None
    max_deletes: Annotated[
        str | None,
        Option(
            parsers.delete_limit,
            "LIMIT",
            "Fail, changing nothing, above this count (500) or share (10%) of deletes.",
        ),
    ] = None
    audit: Annotated[
        str | None,
        Option(
            parsers.span_or_off,
            "SPAN",
            "Compare every row with the source once in this time (1d), and mend what differs; 0s is"
            " now; or off.",
        ),
    ] = None
    on_missing: Annotated[
        str,
        _choice(
            ("fail", "keep", "delete"),
            "What to do with a loaded table that the source no longer has.",
        ),
    ] = "fail"
    columns: Annotated[
        tuple[str, ...] | None,
        Option(parsers.column_names, "COLUMNS", "Load only these columns; * is all."),
    ] = None
    exclude: Annotated[
        tuple[str, ...] | None,
        Option(
            parsers.column_patterns,
            "COLUMNS",
            "Never select these, and remove them from the target; *password* is a pattern.",
        ),
    ] = None
    mask: Annotated[
        MaskRules | None,
        Option(
            parsers.masks,
            "COLUMN=HOW",
            "Store a column as a hash, or redact it; repeatable. *email*=hash is a pattern.",
        ),
    ] = None
    reveal: Annotated[
        tuple[str, ...],
        Option(
            parsers.column_names,
            "COLUMNS",
            "These are not secret: no pattern or rule on hidden columns covers them.",
        ),
    ] = ()
    where: Annotated[
        str | None,
        Option(
            parsers.row_filter,
            "SQL",
            "A row filter in the source's SQL, or none. A row that leaves it counts as deleted.",
        ),
    ] = None
    query: Annotated[
        str | None, Option(parsers.nonempty, "SQL", "A SELECT in place of a table; needs --into.")
    ] = None
    transform: Annotated[
        str | Callable[[Any], Any] | None,
        Option(
            parsers.code,
            "CODE",
            "A DuckDB SELECT ... FROM changes, row by row; or module:function, on Arrow tables; or"
            " none.",
        ),
    ] = None
    format: Annotated[
        str | None,
        _choice(
            ("debezium", "json", "avro", "protobuf", "csv", "tsv", "jsonl", "parquet", "xlsx"),
            "What a topic's messages or the files hold (detected).",
        ),
    ] = None
    schema_registry: Annotated[
        str | None,
        Option(parsers.nonempty, "URL", "Topics: the registry of their Avro or Protobuf schemas."),
    ] = None
    on_error: Annotated[
        str,
        _choice(("fail", "quarantine"), "What to do with a message or line that cannot be read."),
    ] = "fail"
    delimiter: Annotated[
        str | None,
        Option(parsers.delimiter, "MARK", "CSV: the separator, such as ; or tab (detected)."),
    ] = None
    encoding: Annotated[
        str | None,
        Option(
            parsers.checked(parsers.encoding), "NAME", "Files: the encoding of their text (UTF-8)."
        ),
    ] = None
    header_line: Annotated[
        int | None,
        Option(parsers.whole(0, 1000), "N", "CSV: the line that has the names, or 0 (detected)."),
    ] = None
    footer_lines: Annotated[
        int | None,
        Option(
            parsers.whole(0, 1000), "N", "CSV: how many lines to skip at the end, such as totals."
        ),
    ] = None
    date_order: Annotated[
        str | None,
        _choice(("dmy", "mdy"), "CSV: whether 03/04/2026 has the day or the month first."),
    ] = None
    decimal_mark: Annotated[
        str | None,
        _choice(("point", "comma"), "CSV: which mark starts the fraction in 1,234 or 1.234."),
    ] = None
    null_values: Annotated[
        tuple[str, ...],
        Option(
            parsers.column_names, "WORDS", "CSV: unquoted words that stand for NULL, as in NA,-."
        ),
    ] = ()
    sheet: Annotated[
        str | None, Option(parsers.nonempty, "NAME", "Excel: the sheet to load (the only one).")
    ] = None
    delete_column: Annotated[
        str | None,
        Option(
            parsers.nonempty,
            "COLUMN",
            "Functions: a column that is true, or has a time, in a row that was deleted.",
        ),
    ] = None
    document_column: Annotated[
        str | None,
        Option(parsers.nonempty, "NAME", "MongoDB: keep each document whole, in one JSON column."),
    ] = None
    file_column: Annotated[
        str | None,
        Option(parsers.nonempty, "NAME", "Files: add a column with each row's file name."),
    ] = None
    folder_columns: Annotated[
        bool, _flag("Files: add a column for each folder named like day=2026-03-25.")
    ] = False
    into: Annotated[
        str | None, Option(parsers.nonempty, "TABLE", "The target table (as the source).")
    ] = None
    schema: Annotated[
        str | None,
        Option(
            parsers.schema_template,
            "SCHEMA",
            "The target schema (as the source); {schema} stands for the source's, as in"
            " raw_{schema}.",
        ),
    ] = None
    shard_column: Annotated[
        str | None,
        Option(
            parsers.nonempty,
            "NAME",
            "Load many schemas or sources into one table, with each row's shard in this column.",
        ),
    ] = None
    after: Annotated[
        tuple[str, ...],
        Option(
            parse_statements,
            "SQL",
            "SQL to run in the target after a load that changed the table, in its transaction.",
        ),
    ] = ()
    type: Annotated[
        tuple[tuple[str, str], ...],
        Option(parsers.column_types, "COLUMN=TYPE", "A column's type in the target; repeatable."),
    ] = ()
    partition_by: Annotated[
        tuple[str, ...],
        Option(
            parsers.partition_terms,
            "COLUMNS",
            "The columns, or transforms such as day(ts), that partition the table.",
        ),
    ] = ()
    sort_by: Annotated[
        tuple[str, ...],
        Option(
            parsers.column_names, "COLUMNS", "ClickHouse: the columns of the sorting key (the key)."
        ),
    ] = ()
    rewrite: Annotated[
        bool, _flag("Iceberg: rewrite changed files, so that the table has no delete files.")
    ] = False
    on_schema_change: Annotated[
        str, _choice(("evolve", "fail", "ignore"), "What to do when the source's columns change.")
    ] = "evolve"
    on_reload: Annotated[
        str,
        _choice(("run", "fail"), "What to do when a full read is needed that nobody asked for."),
    ] = "run"
    full_above: Annotated[
        str | None,
        Option(
            parsers.checked(share), "SHARE", "Read the table whole when this share of it changed."
        ),
    ] = None
    stamp: Annotated[
        bool, _flag("Add _load_id and _loaded_at to the rows that a load changes.")
    ] = False
    history_columns: Annotated[
        tuple[str, ...],
        Option(
            parsers.column_names,
            "COLUMNS",
            "scd2: only these open a version (all but the cursor); the rest are overwritten.",
        ),
    ] = ()
    history_names: Annotated[
        tuple[tuple[str, str], ...],
        Option(
            parsers.history_names,
            "OLD=NEW",
            "scd2: other names for its columns, as in valid_from=since,valid_to=until.",
        ),
    ] = ()
    timezone: Annotated[
        str | None,
        Option(parsers.zone, "ZONE", "scd2: the zone of a plain timestamp cursor (the source's)."),
    ] = None
    full_refresh: Annotated[bool, _flag("Read all and make the target equal the source.")] = False
    adopt: Annotated[
        bool, _flag("Carry on with rows that this pipeline did not load from this source.")
    ] = False
    accept_gap: Annotated[
        bool, _flag("Topics: carry on although messages were removed before they were read.")
    ] = False

    # Options that a file gave with variables in them, unexpanded.
    templates: tuple[tuple[str, Any], ...] = ()
    folder: str = ""  # of that file
    # Each place that states `exclude` (`defaults`, `entry` or `call`), with the names it gives.
    exclusions: tuple[tuple[str, tuple[str, ...]], ...] = ()
    mask_places: tuple[tuple[str, MaskRules], ...] = ()  # likewise, for `mask`
    picked_by: str | None = None  # the wildcard that selected the table
    is_named: bool = True  # the call names the table itself, with no wildcard
    skipped: tuple[str, ...] = ()  # what `skip` kept from that wildcard
    shard: str = ""  # the shard's name, if there is a `shard_column`
    is_shard_picked: bool = False  # the call is about some of the table's shards only

    @property
    def history(self) -> HistoryColumns:
        return HistoryColumns(**dict(self.history_names))

    @property
    def hides_values(self) -> bool:
        """Whether the source may have values that must not reach the target, not even its state."""
        has_transform = self.transform not in (None, NONE)
        return (
            has_transform or bool(self.exclude or self.mask) or self.columns not in (None, ("*",))
        )

    @property
    def mode_traits(self) -> ModeTraits:
        """The traits of the stated mode, or of the default one."""
        return MODES[self.mode] if self.mode else MERGE

    @property
    def tracker(self) -> TrackerTraits | None:
        """The traits of the stated tracker. None if tidegate is to choose one."""
        return TRACKERS.get(self.track or "auto")

    def excludes(self, column: str) -> bool:
        return is_excluded(column, self.exclude or (), self.reveal)

    def mask_of(self, column: str) -> str | None:
        return mask_of([column], self.mask or (), self.reveal)

    def stored(self) -> dict[str, Any]:
        """Return the stated options that the state keeps for later runs, as JSON values.

        The value of an environment variable is never included, except for a registry's address.
        """
        stated = {
            name: getattr(self, name)
            for name, definition in self.definitions().items()
            if getattr(self, name) != definition.default and name not in _FOR_ONE_RUN
        }
        if self.where == "":
            del stated["where"]
        if callable(self.transform):
            stated["transform"] = name_of(self.transform)
        templates = {name: raw for name, raw in self.templates if name in stated}
        if is_hashing(self.transform):  # its text may hold a salt
            stated["transform"] = NOT_STORED
            templates.pop("transform", None)
        if self.schema_registry:
            stated["schema_registry"] = RegistryUrl.parse(self.schema_registry).without_secrets
            # With variables, a changed state could have their values sent to any server.
            templates.pop("schema_registry", None)
        if templates:
            stated |= templates | {"variables_in": sorted(templates)}
        return dict(json.loads(json.dumps(stated)))


class RunOptions(_Options, frozen=True):
    """How a run as a whole behaves."""

    skip: Annotated[
        tuple[str, ...],
        Option(
            parsers.table_names,
            "TABLE",
            "A table that wildcards, and a run with no -t, leave out; repeatable. Wildcards work.",
        ),
    ] = ()
    shard: Annotated[
        tuple[str, ...],
        Option(
            parsers.table_names,
            "SHARD",
            "Work on this shard only, or on those of this source; repeatable. Wildcards work.",
        ),
    ] = ()
    jobs: Annotated[
        int | None,
        Option(
            parsers.whole(1, 64),
            "N",
            "How many tables, or key ranges of a large one, to work on at once. By default 1,"
            " but up to 4 tables between servers that have connections to spare.",
        ),
    ] = None
    range_rows: Annotated[
        int,
        Option(
            parsers.whole(1, 100_000_000),
            "N",
            "Rows in a key range. A read of more than three ranges can be resumed.",
        ),
    ] = 1_000_000
    rate_limit: Annotated[
        int | None,
        Option(
            parsers.whole(1, 999_999_999),
            "N",
            "Read at most this many rows a second, over all jobs.",
        ),
    ] = None
    memory_limit: Annotated[
        str | None,
        Option(
            parsers.checked(size), "SIZE", "The most memory to use, such as 1GB; the rest spills."
        ),
    ] = None
    engine: Annotated[
        Any,
        Option(
            parsers.engine,
            "URL",
            "Run key ranges on Spark: a master's URL, or a Spark Connect URL.",
        ),
    ] = None
    atomic: Annotated[bool, _flag("Read all tables in one snapshot and commit them together.")] = (
        False
    )
    verify: Annotated[
        bool, _flag("Compare each table with the snapshot that it was loaded from.")
    ] = False
    follow: Annotated[
        bool, _flag("Keep going until stopped: a log streams, and other trackers poll.")
    ] = False
    every: Annotated[
        str | None,
        Option(
            parsers.checked(duration), "SPAN", "With --follow, the time between two polls (1m)."
        ),
    ] = None
    publish: Annotated[
        str | None,
        Option(
            parsers.path,
            "FILE",
            "Keep a copy of a DuckDB or SQLite target here, which readers can hold open.",
        ),
    ] = None
    primary: Annotated[
        str | None,
        Option(
            parsers.nonempty,
            "URL",
            "The primary of a replica source, to list open transactions there.",
        ),
    ] = None
    state_schema: Annotated[
        str | None,
        Option(
            parsers.nonempty, "SCHEMA", "Where the target keeps its state (its default schema)."
        ),
    ] = None
    retries: Annotated[
        int,
        Option(
            parsers.whole(0, 100),
            "N",
            "New attempts after a lost connection, deadlock or blocked lock.",
        ),
    ] = 4
    timeout: Annotated[
        str,
        Option(
            parsers.checked(duration),
            "SPAN",
            "How long a server may be silent before it is checked.",
        ),
    ] = "10s"


class VerifyOptions(_Options, frozen=True):
    repair: Annotated[bool, _flag("Mend the rows that drifted, in one transaction.")] = False


class BackfillOptions(_Options, frozen=True):
    from_: Annotated[
        str | None, Option(parsers.cursor_value, "VALUE", "The range's first value.")
    ] = None
    to: Annotated[
        str | None, Option(parsers.cursor_value, "VALUE", "The first value past the range.")
    ] = None
    by: Annotated[
        str | None, Option(parsers.nonempty, "COLUMN", "The range's column (the cursor).")
    ] = None


class ResetOptions(_Options, frozen=True):
    to: Annotated[
        str | None,
        Option(
            parsers.cursor_value,
            "VALUE",
            "Read from this cursor value on (without it: read everything).",
        ),
    ] = None
    forget: Annotated[
        bool,
        _flag(
            "Retire the table: drop its state and its runs, and free what the source keeps for it."
        ),
    ] = False
    source: Annotated[
        str | None,
        Option(
            parsers.nonempty, "URL", "With --forget, the source, if reaching it takes a password."
        ),
    ] = None


class EraseOptions(_Options, frozen=True):
    where: Annotated[
        str | None,
        Option(
            parsers.nonempty,
            "SQL",
            "A condition in the target's SQL. All rows of a key go if one of them matches.",
        ),
    ] = None
    apply: Annotated[bool, _flag("Remove the rows. Without this they are only counted.")] = False


class PrepareOptions(_Options, frozen=True):
    apply: Annotated[bool, _flag("Run the SQL. Without this it is only printed.")] = False
    undo: Annotated[bool, _flag("Remove what prepare added, and nothing else.")] = False


class StatusOptions(_Options, frozen=True):
    max_age: Annotated[
        str | None,
        Option(
            parsers.checked(duration),
            "SPAN",
            "A table with no successful sync within this time, such as 2h, is stale.",
        ),
    ] = None
    history: Annotated[
        int | None,
        Option(
            parsers.runs,
            "N",
            f"Add each table's last N runs ({USUAL_HISTORY} if N is left out), failures and checks"
            " included.",
        ),
    ] = None
    source: Annotated[
        str | None,
        Option(
            parsers.nonempty,
            "URL",
            "With --prometheus, the source, if reaching it takes a password.",
        ),
    ] = None
    prometheus: Annotated[
        bool, _flag("Print metrics in Prometheus's text format, in place of the table.")
    ] = False


class OutputOptions(_Options, frozen=True):
    output: Annotated[
        str | None,
        Option(
            parsers.path, "FILE", "The file to write, which is replaced in one step; - is stdout."
        ),
    ] = None


def _sync_options(*names: str) -> dict[str, Option]:
    return {name: _SYNC[name] for name in names}


_SYNC = TableOptions.definitions() | RunOptions.definitions()
_STATE = _sync_options("shard", "pipeline", "state_schema", "retries", "timeout")
_DOCUMENT = (
    OutputOptions.definitions() | {"max_age": StatusOptions.definitions()["max_age"]} | _STATE
)
# What `verify` and `backfill` accept on top of the options of a table's last `sync`.
_OVERRIDES = _sync_options(
    "track",
    "cursor",
    "start",
    "end",
    "lookback",
    "key",
    "mode",
    "deletes",
    "max_deletes",
    "jobs",
    "primary",
)
_OVERRIDES |= _sync_options("transform", "range_rows", "rate_limit", "memory_limit", "engine")

FILE_DEFAULTS = tuple(name for name in TableOptions.definitions() if name not in _FOR_ONE_RUN)
FILE_ENTRY = ("table", *FILE_DEFAULTS)
FILE_TOP = (
    "source",
    "sources",
    "target",
    "defaults",
    "tables",
    "pipeline",
    "max_age",
    *(name for name in RunOptions.definitions() if name != "shard"),
)

ACCEPTED = {
    "sync": _SYNC,
    "plan": _SYNC,
    "verify": VerifyOptions.definitions() | _OVERRIDES | _sync_options("schema_registry") | _STATE,
    "backfill": BackfillOptions.definitions() | _OVERRIDES | _STATE,
    "status": StatusOptions.definitions() | OutputOptions.definitions() | _STATE,
    "report": _DOCUMENT,
    "dbt-sources": _DOCUMENT,
    "reset": ResetOptions.definitions() | _STATE,
    "erase": EraseOptions.definitions() | _STATE,
    "prepare": _sync_options("track", "cursor", "key", "exclude", "skip", "shard")
    | PrepareOptions.definitions()
    | _sync_options("retries", "timeout"),
    "doctor": _SYNC,
}


def reject_unknown(given: Mapping[str, object], command: str) -> None:
    for name in given.keys() - ACCEPTED[command].keys():
        hint = did_you_mean(name, [*ACCEPTED[command], "tables", "config"])
        raise UsageError(f'{command} has no option "{name}".{hint}', "bad_option")
