"""Every option, defined once: a field here is a flag, a Python argument and a line of the reference."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, Self

from tidegate.errors import UsageError, did_you_mean
from tidegate.transforms import name_of

USUAL_HISTORY = 20

_FOR_ONE_RUN = ("full_refresh", "adopt")
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NUMBER = r"\d{1,20}(?:\.\d{1,20})?"


class History(NamedTuple):
    """The names of the columns that `scd2` adds."""

    version_key: str = "version_key"
    valid_from: str = "valid_from"
    valid_to: str = "valid_to"
    is_current: str = "is_current"


def duration(text: str) -> timedelta:
    match = re.fullmatch(rf"({_NUMBER}) ?(ms|s|m|h|d|w)", text)
    if not match or float(match[1]) * _SECONDS[match[2]] > 1e11:
        raise ValueError("a duration such as 30s, 10m, 3h or 2d")
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])


def share(text: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})(%?)", text)
    value = float(match[1]) / (100 if match[2] else 1) if match else 2
    if value > 1:
        raise ValueError("a share such as 0.5 or 50%")
    return value


def size(text: str) -> int:
    """In bytes."""
    match = re.fullmatch(rf"({_NUMBER}) ?([KMGT])(I?)B", text.upper())
    if not match:
        raise ValueError("a size such as 500MB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (" KMGT".index(match[2])))


def _text(value: object) -> str:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal) or not str(value).strip():
        raise ValueError("a value that is not empty")
    if "\0" in str(value):
        raise ValueError("text without NUL characters")
    return str(value)


def _path(value: object) -> str:
    return _text(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        parts = [part.strip() for part in re.findall(r'(?:"[^"]*"|[^,])+', value)]
        value = [part[1:-1].replace('""', '"') if re.fullmatch(r'".+"', part) else part for part in parts]
    if not isinstance(value, list | tuple) or not value or len(set(map(_text, value))) < len(value):
        raise ValueError("column names, each once, such as a,b")
    return tuple(map(_text, value))


def _names_or_none(value: object) -> tuple[str, ...]:
    return () if value in ("", [], ()) else _names(value)


def _history_names(value: object) -> tuple[tuple[str, str], ...]:
    entries = [value] if isinstance(value, str) else list(value.items()) if isinstance(value, Mapping) else value
    if isinstance(entries, list | tuple):
        entries = [part for entry in entries for part in (_names(entry) if isinstance(entry, str) else [entry])]
        pairs = [entry.split("=", 1) if isinstance(entry, str) else entry for entry in entries]
        if len(pairs) == 4 and all(len(pair) == 1 for pair in pairs):
            pairs = [(old, new) for old, (new,) in zip(History._fields, pairs, strict=True)]
        if all(len(pair) == 2 and pair[0] in History._fields for pair in pairs):
            renamed = {old: _text(new) for old, new in pairs}
            if len({name.lower() for name in History(**renamed)}) == 4:
                return tuple(sorted(renamed.items()))
    raise ValueError(f"different new names for any of {', '.join(History._fields)}, such as valid_to=ends_at")


def _zone(text: str) -> None:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(text)
    except (KeyError, ValueError, OSError):
        raise ValueError("a time zone's name, such as Europe/Berlin") from None


def _delimiter(value: object) -> str:
    mark = "\t" if value in ("tab", "\\t") else value
    if not isinstance(mark, str) or not re.fullmatch(r"[\x01-\x7f]", mark) or mark in '"\r\n' or mark.isalnum():
        raise ValueError("one ASCII mark, such as ; or |, or the word tab")
    return mark


def _encoding(text: str) -> None:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise ValueError("an encoding's name, such as utf-8, cp1252 or shift_jis") from None


def _code(value: object) -> str | Callable[[Any], Any]:
    return value if callable(value) else _text(value)


def _engine(value: object) -> object:
    if hasattr(value, "createDataFrame"):  # a SparkSession, known without importing Spark
        return value
    if not isinstance(value, str) or not re.fullmatch(r"local(-cluster)?\[.+\]|local|yarn|(spark|sc|k8s)://.+", value):
        raise ValueError("a Spark master such as spark://host:7077 or local[4], or a Spark Connect URL, sc://host")
    return value


def _types(value: object) -> tuple[tuple[str, str], ...]:
    entries = [value] if isinstance(value, str) else value
    if isinstance(entries, Mapping):
        entries = list(entries.items())
    if isinstance(entries, list | tuple):
        pairs = [entry.rsplit("=", 1) if isinstance(entry, str) else entry for entry in entries]
        spelling = r"[A-Za-z_][\w ]*(\(\d+(, ?-?\d+)?\))?[\w ]*(\[\d*\])*"
        if all(len(pair) == 2 and re.fullmatch(spelling, _text(pair[1]).strip()) for pair in pairs):
            return tuple(sorted({_text(name): native.strip() for name, native in pairs}.items()))
    raise ValueError("column=TYPE, such as amount=DECIMAL(18,4)")


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _whole(lowest: int, highest: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"\d{1,9}", str(value)) or not lowest <= int(str(value)) <= highest:
            raise ValueError(f"a whole number from {lowest} to {highest}")
        return int(str(value))

    return parse


def _runs(value: object) -> int | None:
    return (USUAL_HISTORY if value else None) if isinstance(value, bool) else _whole(1, 1_000_000)(value)


def _checked(check: Callable[[str], object], unless: str = "") -> Callable[[object], str]:
    """Text that passes `check`, or matches the pattern `unless`."""

    def parse(value: object) -> str:
        text = _text(value)
        if not re.fullmatch(unless, text):
            check(text)
        return text

    return parse


def _delete_limit(text: str) -> None:
    if not re.fullmatch(rf"\d+|{_NUMBER}%", text) or (text.endswith("%") and float(text[:-1]) > 100):
        raise ValueError("a count such as 500, or a share such as 10%")


def _option(parse: Callable[[object], Any], metavar: str, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


def _flag(help: str) -> Any:
    return _option(_switch, "", help, False)


def _choice(choices: tuple[str, ...], help: str, default: str | None = None) -> Any:
    def parse(value: object) -> str:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return str(value)

    return _option(parse, "|".join(choices), help, default)


def flag_of(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


@dataclass(frozen=True)
class _Options:
    @classmethod
    def definitions(cls) -> dict[str, Field[Any]]:
        return {definition.name: definition for definition in fields(cls) if definition.metadata}

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        """The options of this class among `given`, checked. None stands for an option left out."""
        parsed = {}
        for name, definition in cls.definitions().items():
            if given.get(name) is not None:
                try:
                    parsed[name] = definition.metadata["parse"](given[name])
                except (ValueError, TypeError) as problem:
                    choices = definition.metadata["metavar"].split("|")
                    hint = did_you_mean(str(given[name]), choices) if choices[1:] else ""
                    message = f"{flag_of(name)} takes {problem}, not {given[name]!r}.{hint}"
                    raise UsageError(message, "bad_option") from None
        return cls(**parsed)


@dataclass(frozen=True)
class TableOptions(_Options):
    """How one table is loaded. None means "not stated", which the refusals tell from a stated default."""

    pipeline: str = _option(_text, "NAME", "The flow's name; a target table belongs to one pipeline.", "default")
    track: str | None = _choice(
        ("auto", "cursor", "xmin", "log", "changelog", "flag", "checksum", "full", "offsets", "files"),
        "How changes are found (cursor if one is named, else auto).",
    )
    cursor: tuple[str, ...] = _option(
        _names, "COLUMNS", "A timestamp, date or rising number that marks changes; a,b is the greater of two.", ()
    )
    start: str | None = _option(_text, "VALUE", "Load no cursor value below this.")
    end: str | None = _option(_text, "VALUE", "Load no cursor value above this; later rows wait for a later run.")
    lookback: str | None = _option(
        _checked(duration, unless=_NUMBER),
        "SPAN",
        "Re-read this much, for rows that arrive with an old stamp: 30s, 3h, 2d, or a number for a number cursor.",
    )
    flag: str | None = _option(_text, "COLUMN", "A boolean column: rows where it is not true are loaded, then set.")
    key: tuple[str, ...] = _option(_names, "COLUMNS", "Columns that identify a row (the primary key).", ())
    mode: str | None = _choice(("merge", "append", "replace", "delete+insert", "scd2"), "How rows are applied (merge).")
    deletes: str | None = _choice(
        ("apply", "mark", "ignore"), "What happens to rows that the source lost (apply; ignore under a cursor)."
    )
    max_deletes: str | None = _option(
        _checked(_delete_limit), "LIMIT", "Fail, changing nothing, above this count (500) or share (10%) of deletes."
    )
    columns: tuple[str, ...] | None = _option(_names, "COLUMNS", "Load only these columns; * is all.")
    exclude: tuple[str, ...] | None = _option(
        _names_or_none, "COLUMNS", "Never select these, and remove them from the target."
    )
    where: str | None = _option(
        _text, "SQL", "A row filter in the source's SQL. A row that leaves it counts as deleted."
    )
    query: str | None = _option(_text, "SQL", "A SELECT in place of a table; needs --into.")
    transform: str | Callable[[Any], Any] | None = _option(
        _code, "CODE", "A DuckDB SELECT ... FROM changes, row by row; or module:function, on Arrow tables; or none."
    )
    format: str | None = _choice(
        ("debezium", "json", "csv", "tsv", "jsonl", "parquet"), "What a topic's messages or the files hold (detected)."
    )
    on_error: str = _choice(("fail", "quarantine"), "What to do with a message or line that cannot be read.", "fail")
    delimiter: str | None = _option(_delimiter, "MARK", "CSV: the separator, such as ; or tab (detected).")
    encoding: str | None = _option(_checked(_encoding), "NAME", "Files: the encoding of their text (detected).")
    header_line: int | None = _option(_whole(0, 1000), "N", "CSV: the line that has the names, or 0 (detected).")
    footer_lines: int | None = _option(_whole(0, 1000), "N", "CSV: how many lines to skip at the end, such as totals.")
    date_order: str | None = _choice(("dmy", "mdy"), "CSV: whether 03/04/2026 has the day or the month first.")
    decimal_mark: str | None = _choice(("point", "comma"), "CSV: which mark starts the fraction in 1,234 or 1.234.")
    null_values: tuple[str, ...] = _option(_names, "WORDS", "CSV: unquoted words that stand for NULL, as in NA,-.", ())
    into: str | None = _option(_text, "TABLE", "The target table (as the source).")
    schema: str | None = _option(_text, "SCHEMA", "The target schema (as the source).")
    type: tuple[tuple[str, str], ...] = _option(_types, "COLUMN=TYPE", "A column's type in the target; repeatable.", ())
    partition_by: tuple[str, ...] = _option(_names, "COLUMNS", "Delta Lake: the columns that partition the table.", ())
    on_schema_change: str = _choice(
        ("evolve", "fail", "ignore"), "What to do when the source's columns change.", "evolve"
    )
    on_reload: str = _choice(("run", "fail"), "What to do when a full read is needed that nobody asked for.", "run")
    full_above: str | None = _option(_checked(share), "SHARE", "Read the table whole when this share of it changed.")
    stamp: bool = _flag("Add _load_id and _loaded_at to the rows that a load changes.")
    history_columns: tuple[str, ...] = _option(
        _names, "COLUMNS", "scd2: only these open a version (all but the cursor); the rest are overwritten.", ()
    )
    history_names: tuple[tuple[str, str], ...] = _option(
        _history_names, "OLD=NEW", "scd2: other names for its columns, as in valid_from=since,valid_to=until.", ()
    )
    timezone: str = _option(_checked(_zone, unless="UTC"), "ZONE", "scd2: the zone of a plain timestamp cursor.", "UTC")
    full_refresh: bool = _flag("Read all and make the target equal the source.")
    adopt: bool = _flag("Carry on with rows that this pipeline did not load from this source.")

    templates: tuple[tuple[str, Any], ...] = ()  # options that a file gave with variables in them, unexpanded
    folder: str = ""  # of that file

    @property
    def history(self) -> History:
        return History(**dict(self.history_names))

    def stored(self) -> dict[str, Any]:
        """The stated options that outlast a run, as JSON holds them. What a variable held is not among them."""
        stated = {
            name: getattr(self, name)
            for name, definition in self.definitions().items()
            if getattr(self, name) != definition.default and name not in _FOR_ONE_RUN
        }
        if callable(self.transform):
            stated["transform"] = name_of(self.transform)
        if templates := {name: raw for name, raw in self.templates if name in stated}:
            stated |= templates | {"variables_in": sorted(templates)}
        return dict(json.loads(json.dumps(stated)))


@dataclass(frozen=True)
class RunOptions(_Options):
    """How a run as a whole behaves."""

    jobs: int = _option(_whole(1, 64), "N", "How many tables, or key ranges of a large one, to work on at once.", 1)
    range_rows: int = _option(
        _whole(1, 100_000_000), "N", "Rows in a key range. A read of more than three ranges can be resumed.", 1_000_000
    )
    rate_limit: int | None = _option(
        _whole(1, 999_999_999), "N", "Read at most this many rows a second, over all jobs."
    )
    memory_limit: str | None = _option(_checked(size), "SIZE", "The most memory to use, such as 1GB; the rest spills.")
    engine: Any = _option(_engine, "URL", "Run key ranges on Spark: a master's URL, or a Spark Connect URL.")
    atomic: bool = _flag("Read all tables in one snapshot and commit them together.")
    verify: bool = _flag("Compare each table with the snapshot that it was loaded from.")
    follow: bool = _flag("Keep going until stopped: a log streams, and other trackers poll.")
    every: str | None = _option(_checked(duration), "SPAN", "With --follow, the time between two polls (1m).")
    primary: str | None = _option(_text, "URL", "The primary of a replica source, to list open transactions there.")
    state_schema: str | None = _option(_text, "SCHEMA", "Where the target keeps its state (its default schema).")
    retries: int = _option(_whole(0, 100), "N", "New attempts after a lost connection, deadlock or blocked lock.", 4)
    timeout: str = _option(_checked(duration), "SPAN", "How long a server may be silent before it is checked.", "10s")


@dataclass(frozen=True)
class VerifyOptions(_Options):
    repair: bool = _flag("Mend the rows that drifted, in one transaction.")


@dataclass(frozen=True)
class BackfillOptions(_Options):
    from_: str | None = _option(_text, "VALUE", "The range's first value.")
    to: str | None = _option(_text, "VALUE", "The first value past the range.")
    by: str | None = _option(_text, "COLUMN", "The range's column (the cursor).")


@dataclass(frozen=True)
class ResetOptions(_Options):
    to: str | None = _option(_text, "VALUE", "Read from this cursor value on (without it: read everything).")
    forget: bool = _flag("Retire the table: drop its state and its runs, and free what the source keeps for it.")
    source: str | None = _option(_text, "URL", "With --forget, the source, if reaching it takes a password.")


@dataclass(frozen=True)
class PrepareOptions(_Options):
    apply: bool = _flag("Run the SQL. Without this it is only printed.")
    undo: bool = _flag("Remove what prepare added, and nothing else.")


@dataclass(frozen=True)
class StatusOptions(_Options):
    max_age: str | None = _option(
        _checked(duration), "SPAN", "A table with no successful sync within this time, such as 2h, is stale."
    )
    history: int | None = _option(
        _runs, "N", f"Add each table's last N runs ({USUAL_HISTORY} if N is left out), failures and checks included."
    )
    prometheus: bool = _flag("Print metrics in Prometheus's text format, in place of the table.")


@dataclass(frozen=True)
class OutputOptions(_Options):
    output: str | None = _option(_path, "FILE", "The file to write, which is replaced in one step; - is stdout.")


def _some(*names: str) -> dict[str, Field[Any]]:
    return {name: _SYNC[name] for name in names}


_SYNC = TableOptions.definitions() | RunOptions.definitions()
_STATE = _some("pipeline", "state_schema", "retries", "timeout")
_DOCUMENT = OutputOptions.definitions() | {"max_age": StatusOptions.definitions()["max_age"]} | _STATE
# What `verify` and `backfill` accept on top of the options of a table's last `sync`.
_OVERRIDES = _some(
    "track", "cursor", "start", "end", "lookback", "key", "mode", "deletes", "max_deletes", "jobs", "primary"
)
_OVERRIDES |= _some("transform", "range_rows", "rate_limit", "memory_limit", "engine")

FILE_DEFAULTS = tuple(name for name in TableOptions.definitions() if name not in _FOR_ONE_RUN)
FILE_ENTRY = ("table", *FILE_DEFAULTS)
FILE_TOP = ("source", "target", "defaults", "tables", "pipeline", "max_age", *RunOptions.definitions())

ACCEPTED = {
    "sync": _SYNC,
    "plan": _SYNC,
    "verify": VerifyOptions.definitions() | _OVERRIDES | _STATE,
    "backfill": BackfillOptions.definitions() | _OVERRIDES | _STATE,
    "status": StatusOptions.definitions() | OutputOptions.definitions() | _STATE,
    "report": _DOCUMENT,
    "dbt-sources": _DOCUMENT,
    "reset": ResetOptions.definitions() | _STATE,
    "prepare": _some("track", "cursor", "key") | PrepareOptions.definitions() | _some("retries", "timeout"),
    "doctor": _SYNC,
}


def reject_unknown(given: Mapping[str, object], command: str) -> None:
    for name in given.keys() - ACCEPTED[command].keys():
        hint = did_you_mean(name, [*ACCEPTED[command], "tables", "config"])
        raise UsageError(f'{command} has no option "{name}".{hint}', "bad_option")
