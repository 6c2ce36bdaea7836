"""From the names in a call, or the entries of a file, to the tables to load."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import astuple, replace

from tidegate.commands.loading import Request, read_states
from tidegate.errors import Error, LoadError, UsageError
from tidegate.pipeline import Entry, Pipeline, Section
from tidegate.planning.conflicts import check_options, check_target
from tidegate.planning.flow import Flow, target_name
from tidegate.planning.job import begin
from tidegate.planning.selection import Pattern, no_match, patterns, select
from tidegate.records import record
from tidegate.running.runner import Runner
from tidegate.schema import OWN_PREFIX, Listed, TableName
from tidegate.state import State
from tidegate.target import Target


@record
class Found:
    """A table that the command names, and its flow or what is wrong with it."""

    request: Request
    flow: Flow | Error


def entries_of(pipeline: Pipeline) -> list[Entry]:
    """The file's entries, or else one for each -t. Their options are checked before anything is opened."""
    if entries := pipeline.entries():
        return entries
    options, wanted = pipeline.table_options(Section()), pipeline.wanted
    check_options(options)
    if options.query or pipeline.source.only_table:
        if len(wanted) > (0 if options.query else 1):
            raise UsageError(
                f"{'--query' if options.query else 'This source'} stands for one table, so -t cannot name others.",
                "conflicting_options",
            )
        name = wanted[0].text if wanted else options.into or str(pipeline.source.only_table)
        if name == "<lambda>":
            raise UsageError("The function has no name to give the table. Name it with into.", "bad_option")
        wanted = patterns('"' + name.replace('"', '""') + '"')
        return [Entry(name, wanted[0], options)]
    return [Entry(pattern.text, pattern, options) for pattern in wanted or patterns("*")]


def find_tables(runner: Runner, pipeline: Pipeline, entries: Sequence[Entry], *, consumes: bool) -> list[Found]:
    """Looks at the source, and at the target only to name tables; a missing target file is not created."""
    link = runner.link
    listed = runner.attempt(link, lambda: link.source().tables())
    default = link.source().default_schema
    if not link.source().has_schemas:
        entries = [replace(entry, pattern=_undivided(entry.pattern)) for entry in entries]
    if runner.source.is_same_file(runner.target):
        # Where a schema is only the start of a name, a wildcard would take the last run's copies for sources.
        copies = tuple(f"{entry.options.schema}." for entry in entries if entry.options.schema)
        listed = [table for table in listed if not table.name.name.startswith(copies)]
    picked = pick(entries, listed, default, is_function=bool(runner.source.only_table))
    if not (pipeline.wanted or pipeline.file.entries) and isinstance(picked[0][2], Error):
        schemas = sorted({table.name.schema for table in listed} - {default})
        hint = (
            f' Name one of another schema, as in -t "{schemas[0]}.*".'
            if schemas
            else " A view is loaded when named with -t."
        )
        raise UsageError(f'The source has no tables in its schema "{default}".{hint}', "no_such_table")
    if pipeline.file.entries and pipeline.wanted:
        picked = narrow(picked, pipeline, default)
    if "into" in pipeline.given and (count := sum(problem is None for _, _, problem in picked)) > 1:
        raise UsageError(f"--into names one table, but {count} are selected.", "conflicting_options")

    if runner.options.engine:
        from tidegate import spark

        spark.check(runner.source, runner.target)
    check_target(runner.target, runner.options, [entry.options for entry, _, _ in picked])
    states = read_states(runner, link.target()) if runner.source.is_fetched and runner.target.exists else []
    names = [name for entry, name, problem in picked if not (problem or entry.options.query)]
    with link.source().foreseeing(names) if len(names) > 2 and not runner.source.is_fetched else nullcontext():
        found = _resolved(runner, picked, states, consumes)
    is_partial = pipeline.file.entries and pipeline.wanted and "exclude" not in pipeline.given
    return found if is_partial else _check_exclusions(runner, found)


def _resolved(runner: Runner, picked: Sequence[Picked], states: Sequence[State], consumes: bool) -> list[Found]:
    link, default = runner.link, runner.link.source().default_schema
    found = []
    for entry, name, problem in picked:
        into = target_name(name, default, entry.options, link.target.default_schema)
        state = next((one for one in states if (one.pipeline, one.table) == (entry.options.pipeline, into)), None)
        request = Request(
            name, into, entry.options, replace(runner.reader(entry.options.pipeline), consumes=consumes), state
        )
        try:
            found.append(Found(request, problem or runner.attempt(link, lambda: request.resolve(link.source()))))  # noqa: B023
        except Error as error:
            found.append(Found(request, error))
        if entry.owns_exclude:
            found[-1:] = _check_exclusions(runner, found[-1:])
    return found


def _undivided(pattern: Pattern) -> Pattern:
    if '"' in pattern.text or not {"*", "?"} & set(pattern.text):
        return pattern
    return Pattern(pattern.text, None, re.escape(pattern.text).replace(r"\*", ".*").replace(r"\?", "."), True)


Picked = tuple[Entry, TableName, Error | None]


def pick(entries: Sequence[Entry], listed: Sequence[Listed], default: str, is_function: bool) -> list[Picked]:
    """A table that an entry names is left out of the wildcards, and otherwise the first wildcard takes it."""
    real = [entry for entry in entries if not (entry.options.query or is_function)]
    names, unmatched = select(listed, [entry.pattern for entry in real], default)
    views = {table.name for table in listed if table.is_view}
    named = [entry for entry in real if not entry.pattern.is_wild and entry.name == entry.pattern.text]
    taken = {name for entry in named for name in names if entry.pattern.matches(name, default)} | views
    picked: list[Picked] = []
    for entry in entries:
        schema, _, table = entry.pattern.text.rpartition(".")
        is_real = not (entry.options.query or is_function)
        if not is_real:
            picked.append((entry, TableName(default, entry.name), None))
        elif entry.pattern in unmatched:
            missing = no_match(entry.pattern, (one.name for one in listed), default, "The source")
            picked.append((entry, TableName(schema or default, table), missing))
        for name in names if is_real else ():
            if not entry.pattern.matches(name, default):
                continue
            if entry.pattern.is_wild and name not in taken:
                picked.append((entry, name, None))
                taken.add(name)
            elif not entry.pattern.is_wild and entry.options not in [
                one[0].options for one in picked if one[1] == name
            ]:
                picked.append((entry, name, None))
    return picked


def narrow(picked: list[Picked], pipeline: Pipeline, default: str) -> list[Picked]:
    def is_named(pattern: Pattern, one: Picked) -> bool:
        return pattern.matches(one[1], default) or pattern.text == one[0].name

    for pattern in pipeline.wanted:
        if not any(is_named(pattern, one) for one in picked):
            raise no_match(pattern, (name for _, name, _ in picked), default, pipeline.file.path)
    return [one for one in picked if any(is_named(pattern, one) for pattern in pipeline.wanted)]


def _check_exclusions(runner: Runner, found: list[Found]) -> list[Found]:
    """A mistyped name would load the very column that was meant. Some table must have it, or have had it."""
    flows = [one.flow for one in found if isinstance(one.flow, Flow)]
    unknown = {name for flow in flows for name in flow.recipe.exclude}
    unknown -= {name for flow in flows for name in flow.recipe.exclude if flow.table.find(name)}
    for state in read_states(runner, runner.link.target()) if unknown and runner.target.exists else ():
        if state.details and any(one.request.into == state.table for one in found):
            unknown -= {*state.details.recipe.exclude, *(column.name for column in state.details.columns)}

    def checked(one: Found) -> Found:
        try:
            for name in unknown.intersection(one.request.options.exclude or ()):
                if isinstance(one.flow, Flow):
                    one.flow.table.column(name, "--exclude:")
        except UsageError as error:
            return replace(one, flow=error)
        return one

    return list(map(checked, found))


def check_names(runner: Runner, found: list[Found]) -> list[Found]:
    """Two tables must never land in one, nor a table in itself. A missing target file is not created for this."""
    if runner.target.exists:
        return _check_names(runner, runner.link.target(), found)
    with runner.target.or_stand_in() as empty, closing(empty.connect("write", runner.options)) as target:
        return [_rehearsed(target, one) for one in _check_names(runner, target, found)]


def _rehearsed(empty: Target, one: Found) -> Found:
    """Mistakes that show only beside a target, such as a transform that drops the key, before its file is made."""
    try:
        if isinstance(one.flow, Flow):
            with empty.snapshot() as look, suppress(LoadError):
                begin(look, one.flow, one.request.into, [], {})
    except UsageError as error:
        return replace(one, flow=error)
    return one


def _check_names(runner: Runner, target: Target, found: list[Found]) -> list[Found]:
    for column, native in {pair for one in found for pair in one.request.options.type}:
        with target.snapshot() as look:
            look.column_of_type(column, native)
    fold = target.dialect.fold
    folded = [
        target.dialect.table(TableName(fold(one.request.into.schema), fold(one.request.into.name))) for one in found
    ]
    uses = Counter(name for name, one in zip(folded, found, strict=True) if isinstance(one.flow, Flow))
    flags = Counter((one.request.table, one.request.options.flag) for one in found)
    checked = []
    for name, one in zip(folded, found, strict=True):
        flow, into = one.flow, one.request.into
        if isinstance(flow, Flow):
            if uses[name] > 1:
                flow = UsageError(
                    f"Two source tables would both land in {into.name}. Load one alone, with --into or --schema.",
                    "name_collision",
                )
            elif flow.options.flag and flags[flow.table.name, flow.options.flag] > 1:
                flow = UsageError(
                    f'Two tables are loaded by the --flag "{flow.options.flag}", and the first would take the rows of'
                    " the second. Give each a flag of its own.",
                    "conflicting_options",
                )
            elif into.name.lower().startswith(OWN_PREFIX):
                flow = UsageError(
                    f"Names that start with {OWN_PREFIX} are tidegate's own. Choose another.", "name_collision"
                )
            elif (
                not flow.table.query
                and name == target.dialect.table(TableName(*map(fold, astuple(flow.table.name))))
                and _is_one(runner)
            ):
                flow = UsageError("Source and target are the same table. Add --into or --schema.", "name_collision")
        checked.append(Found(one.request, flow))
    return checked


def _is_one(runner: Runner) -> bool:
    """Whether source and target are one database. A cloned cluster keeps its identifier, so that is no proof."""
    if runner.target.is_file:
        return runner.source.is_same_file(runner.target)
    source, target = runner.link.source(), runner.link.target()
    return source.identity() == target.identity() and source.started() == target.started()
