"""From the files that were read, and what earlier runs knew of the table, to one stream of typed rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tidegate.backends.duckdb.dialect import DuckDBDialect, column_of
from tidegate.backends.files.columns import HAS_TYPE, choose_forms, evidence, table_columns
from tidegate.backends.files.gathering import Taken, some
from tidegate.backends.files.stream import Lot, Stream
from tidegate.options import TableOptions
from tidegate.results import Notice
from tidegate.schema import TEXT, Column, Type
from tidegate.state import LoadedColumn

# What a column's lineage remembers, besides `HAS_TYPE`.
_HABIT = "habit"  # habit:date_order:dmy, if a file of the table proved it
_WAS = "was"  # was:12:BIGINT, if it was a BIGINT up to turn 12, and is text now
_TEXT_TYPES = ("TEXT", "VARCHAR", "CHAR", "STRING", "LONGTEXT")


def assemble(
    taken: Sequence[Taken],
    known: Sequence[LoadedColumn],
    options: TableOptions,
    *,
    after_turn: int,
    last_turn: int,
    dialect: DuckDBDialect,
) -> Stream:
    """The rows whose turn is above `after_turn`. `last_turn` is the last one that an earlier run loaded."""
    names = {name for one in taken for name in one.spooled.profiles}
    asked = {name for name, native in options.type if native.upper().startswith(_TEXT_TYPES)}
    unwanted = set(options.exclude or ()) | (
        names - set(options.columns) if options.columns not in (None, ("*",)) else set()
    )
    texts = {one.name for one in known if HAS_TYPE in one.lineage and one.source_native == "VARCHAR"}
    tokens = [(one.name, *token.split(":", 2)) for one in known for token in one.lineage if ":" in token]
    # Where rows are known by their values, an old row must read as the target converted it, or it would seem new.
    keeps_rows = not options.key or options.mode in ("append", "scd2")
    was = {name: (int(turn), native) for name, sort, turn, native in tokens if sort == _WAS}

    def as_text(one: Taken) -> set[str]:
        turn = one.spans[0][1]
        was_typed = {
            name for name in names if keeps_rows and turn <= was.get(name, (last_turn * (name not in texts),))[0]
        }
        return (asked | texts | unwanted) - (was_typed - unwanted if last_turn else set())

    habits: dict[str, set[str]] = {}
    proven = [
        (option, value)
        for one in taken
        for option, values in evidence(one.spooled, as_text(one)).items()
        for value in values
    ]
    for option, value in [*proven, *((option, value) for _, sort, option, value in tokens if sort == _HABIT)]:
        habits.setdefault(option, set()).add(value)
    chosen = [choose_forms(one.spooled, as_text(one), habits, dialect) for one in taken]
    types = table_columns(known, chosen, asked, dialect)
    for one in known:
        column = types[one.name]
        if column and column.type == TEXT and HAS_TYPE in one.lineage and one.name not in texts and last_turn:
            was[one.name] = last_turn, one.source_native

    def lineage(name: str, column: Column | None) -> tuple[str, ...]:
        kept = {token for one in known if one.name == name for token in one.lineage}
        choices = [file[name].form for file in chosen if name in file]
        kept |= {":".join((_HABIT, *form.choice)) for form in choices if form and form.choice and form.choice in proven}
        kept |= {":".join((_WAS, *map(str, was[name])))} if name in was else set()
        return tuple(sorted(kept | {HAS_TYPE} if column else kept))

    columns = [
        replace(column or dialect.column(name, TEXT), lineage=lineage(name, column)) for name, column in types.items()
    ]
    lots, seen = [], set()
    for one, forms in zip(taken, chosen, strict=True):
        for (start, _), (stop, turn) in zip([(0, 0), *one.spans], one.spans, strict=False):
            if turn > after_turn and turn not in seen and start < stop:  # a copy of a file may outlast its growth
                lots.append(Lot(one.spooled, forms, start, stop, turn, _types_at(turn, was) if keeps_rows else {}))
                seen.add(turn)
    return Stream(lots, columns)


def _types_at(turn: int, was: dict[str, tuple[int, str]]) -> dict[str, Type]:
    return {name: column_of(name, native).type for name, (until, native) in was.items() if turn <= until}


def check_columns(taken: Sequence[Taken], stream: Stream, key: Sequence[str]) -> list[Notice]:
    """A file that lacks a column gives NULL for it. One that lacks the key cannot be loaded."""
    names, lacking = [column.name for column in stream.columns], {}
    for one in taken:
        reading, absent = one.spooled.reading, [name for name in names if name not in one.spooled.profiles]
        if not one.spooled.rows or not one.is_due:
            continue
        for name in set(key) & set(absent):
            raise reading.error(f'it has no key column "{name}". Add it, or keep the file out.', "no_such_column")
        if absent and reading.settings["format"] != "jsonl":
            lacking[reading.name] = absent
    if not lacking:
        return []
    absent = list(dict.fromkeys(name for names in lacking.values() for name in names))
    return [Notice("columns_missing", f"{some(list(lacking))} lacks columns, so they are NULL: {', '.join(absent)}.")]
