"""From the files that were read, and what earlier runs knew of the table, to one stream of typed rows."""

from __future__ import annotations

from collections.abc import Sequence

from tidegate.backends.duckdb.dialect import DuckDBDialect
from tidegate.backends.files.columns import choose_forms, evidence, table_columns
from tidegate.backends.files.gathering import Taken, some
from tidegate.backends.files.memory import Memory
from tidegate.backends.files.stream import Lot, Stream
from tidegate.options import TableOptions
from tidegate.results import Notice
from tidegate.schema import TEXT, Type

_TEXT_TYPES = ("TEXT", "VARCHAR", "CHAR", "STRING", "LONGTEXT")


def assemble(
    taken: Sequence[Taken], memory: Memory, options: TableOptions, after_turn: int, dialect: DuckDBDialect
) -> Stream:
    """The rows whose turn is above `after_turn`."""
    names = {name for one in taken for name in one.spooled.profiles}
    wanted = (names if options.columns in (None, ("*",)) else set(options.columns or ())) - set(options.exclude or ())
    asked = {name for name, native in options.type if native.upper().startswith(_TEXT_TYPES)}
    texts = asked | {name for name, column in memory.columns().items() if column and column.type == TEXT}

    def types_at(turn: int) -> dict[str, Type]:
        # Where rows are known by their values, an old row must read as the target converted it, or it would seem new.
        return memory.types_at(turn) if not options.key or options.mode in ("append", "scd2") else {}

    # No doubt is raised about a column whose text is kept as it is, or that is not loaded.
    as_text = [(texts - types_at(one.spans[0][1]).keys()) | (names - wanted) for one in taken]
    proven = {habit for one, plain in zip(taken, as_text, strict=True) for habit in evidence(one.spooled, plain)}
    habits = proven | memory.habits()
    chosen = [choose_forms(one.spooled, plain, habits, dialect) for one, plain in zip(taken, as_text, strict=True)]
    columns = []
    for name, column in table_columns(memory.columns(), chosen, asked, dialect).items():
        choices = {form.choice for file in chosen if name in file and (form := file[name].form) and form.choice}
        columns.append(memory.recorded(column or dialect.column(name, TEXT), column is not None, choices & proven))

    lots, seen, texts = [], set(), {column.name for column in columns if column.type == TEXT}
    for one, forms in zip(taken, chosen, strict=True):
        for (start, _), (stop, turn) in zip([(0, 0), *one.spans], one.spans, strict=False):
            if turn > after_turn and turn not in seen and start < stop:  # a copy of a file may outlast its growth
                was = {name: type for name, type in types_at(turn).items() if name in texts}
                lots.append(Lot(one.spooled, forms, start, stop, turn, was))
                seen.add(turn)
    return Stream(lots, columns)


def check_columns(taken: Sequence[Taken], stream: Stream, key: Sequence[str]) -> list[Notice]:
    """A file that lacks a column gives NULL for it. One that lacks the key cannot be loaded."""
    names, lacking, odd = [column.name for column in stream.columns], {}, dict[str, tuple[str, str]]()
    for one in taken:
        reading, absent = one.spooled.reading, [name for name in names if name not in one.spooled.profiles]
        if not one.spooled.rows or not one.is_due:
            continue
        for name in set(key) & set(absent):
            raise reading.error(f'it has no key column "{name}". Add it, or keep the file out.', "no_such_column")
        if absent and reading.settings["format"] != "jsonl":
            lacking[reading.name] = absent
        odd |= {name: (reading.name, seen.odd) for name, seen in one.spooled.profiles.items() if seen.odd}
    notices = [
        Notice(
            "kept_as_text",
            f'column "{name}" is text, since {file} has {value!r} in it. If that stands for no value, name it in'
            " --null-values and add --full-refresh.",
        )
        for name, (file, value) in odd.items()
    ]
    if not lacking:
        return notices
    absent = list(dict.fromkeys(name for names in lacking.values() for name in names))
    return [
        *notices,
        Notice("columns_missing", f"{some(list(lacking))} lacks columns, so they are NULL: {', '.join(absent)}."),
    ]
