"""What a command is asked to do, from its arguments and from the pipeline file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import field, replace

from tidegate.backends import Endpoint, endpoint
from tidegate.call import Call
from tidegate.errors import UsageError
from tidegate.options import ACCEPTED, RunOptions, TableOptions, reject_unknown
from tidegate.planning.conflicts import check_options
from tidegate.planning.selection import Pattern, patterns
from tidegate.records import record

FILE_NAME = "tidegate.yaml"


@record
class Section:
    """Options as a file has them. `templates` holds those with variables in them, unexpanded."""

    options: Mapping[str, object] = field(default_factory=dict)
    templates: Mapping[str, object] = field(default_factory=dict)
    line: int = 1

    def under(self, other: Section) -> Section:
        kept = {name: raw for name, raw in self.templates.items() if name not in other.options}
        return Section({**self.options, **other.options}, {**kept, **other.templates})


@record
class File:
    path: str = ""
    source: str | None = None
    target: str | None = None
    defaults: Section = Section()  # of tables, and of the run
    entries: tuple[tuple[str, str, Section], ...] = ()  # each one's name, source table and options


@record
class Entry:
    name: str
    pattern: Pattern
    options: TableOptions
    owns_exclude: bool = False  # the list was written for this one table, which must so have each column


@record
class Pipeline:
    source: Endpoint
    target: Endpoint
    wanted: list[Pattern]  # what -t names
    given: Mapping[str, object]  # the arguments, without those left out
    run: RunOptions
    file: File
    has_target: bool = True  # if not, `target` is the source

    @property
    def name(self) -> object:
        """The pipeline that the call is about, if it says."""
        is_shared = not any("pipeline" in section.options for _, _, section in self.file.entries)
        return self.given.get("pipeline", self.file.defaults.options.get("pipeline") if is_shared else None)

    @property
    def folder(self) -> str:
        return os.path.dirname(self.file.path)

    def table_options(self, section: Section) -> TableOptions:
        """A flag beats the file's entry, which beats the file's defaults."""
        merged = self.file.defaults.under(section).under(Section(self.given))
        options = TableOptions.parse(merged.options)
        stated = {*section.options, *self.given}  # a default is only for the tables that can use it
        if not options.cursor and "lookback" not in stated:
            options = replace(options, lookback=None)
        if options.mode != "scd2" and "history_names" not in stated:
            options = replace(options, history_names=())
        templates = tuple((name, raw) for name, raw in merged.templates.items() if name in options.definitions())
        return replace(options, templates=templates, folder=self.folder)

    def entries(self) -> list[Entry]:
        found = []
        for name, table, section in self.file.entries:
            options = self.table_options(section)
            if options.into is None and (table != name or options.query):
                options = replace(options, into=name)
            try:
                check_options(options)
                (pattern,) = patterns(table)
            except UsageError as error:
                raise UsageError(f"{self.file.path}, line {section.line}: {name}: {error}", error.code) from None
            found.append(Entry(name, pattern, options, "exclude" in section.options and not pattern.is_wild))
        return found


def read_call(command: str, call: Call) -> Pipeline:
    given = {"from_" if name == "from" else name: value for name, value in call.options.items() if value is not None}
    config, tables = given.pop("config", None), given.pop("table", None) if call.tables is None else call.tables
    reject_unknown(given, command)
    needs_source = command not in ("status", "reset", "report", "dbt-sources")
    file = File()
    if config is not None or (call.source is call.target is None and os.path.isfile(FILE_NAME)):
        from tidegate.pipeline.reader import read_file

        needed = {"source"} if needs_source and call.source is None else set()
        needed |= {"target"} if command != "prepare" and call.target is None else set()
        file = read_file(config or FILE_NAME, needed)
    folder = os.path.dirname(file.path)
    target = endpoint(call.target) if call.target is not None else file.target and endpoint(file.target, folder)
    source = endpoint(call.source) if call.source is not None else file.source and endpoint(file.source, folder)
    source = source if needs_source else target
    is_about_source = command in ("prepare", "doctor")
    has_target = bool(target) and command != "prepare"
    if is_about_source and isinstance(source, Endpoint) and source.is_fetched:
        raise UsageError(f"{command} is about a database, and this source is none.", "bad_endpoint")
    target = source if is_about_source and not has_target else target
    if not isinstance(source, Endpoint) or not isinstance(target, Endpoint):
        names = "SOURCE" if is_about_source else "SOURCE and TARGET" if needs_source else "TARGET"
        raise UsageError(
            f"{command} needs {names}, as arguments or in {file.path or FILE_NAME}. See tidegate {command} --help."
        )
    if needs_source and source.is_lake:
        raise UsageError(f'"{source}" is Delta Lake, which can be a target, but not a source.', "bad_endpoint")
    if target.is_fetched:
        what = "A function" if target.function else f'"{target}" is not a database. It'
        raise UsageError(f"{what} can be a source, but not a target.", "bad_endpoint")
    run = {name: value for name, value in file.defaults.options.items() if name in ACCEPTED[command]} | given
    if source.is_fetched:
        run["jobs"] = 1  # what it yields is kept by the connection that asked
    return Pipeline(source, target, patterns(tables), given, RunOptions.parse(run), file, has_target)  # type: ignore[arg-type]
