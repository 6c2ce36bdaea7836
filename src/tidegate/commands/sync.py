"""`sync` and `plan`: from names on the command line to tables, and on to the engine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial

from tidegate import engine
from tidegate.backends import Address, endpoint
from tidegate.commands.loading import Request, flow_of, load_group, read_states, record_failure, state_schema
from tidegate.commands.outcome import Outcome, carrying_a_result, conclude
from tidegate.errors import Blocked, BusyError, Error, LoadError, UsageError
from tidegate.flow import Flow, check_options, target_name
from tidegate.modes import Landing
from tidegate.options import RunOptions, TableOptions, reject_unknown
from tidegate.progress import Progress
from tidegate.results import Result, TableLoad, TableVerification
from tidegate.runner import Link, Runner
from tidegate.schema import OWN_PREFIX, TableName
from tidegate.selection import Pattern, no_match, patterns, select
from tidegate.source import Snapshot
from tidegate.state import StateStore, StateWriter
from tidegate.target import Target


@dataclass(frozen=True)
class Found:
    """A table that the command names, and its flow or what is wrong with it."""

    request: Request
    flow: Flow | Error


def parse(given: Mapping[str, object]) -> tuple[TableOptions, RunOptions]:
    reject_unknown(given, "sync")
    options = TableOptions.parse(given)
    check_options(options)
    return options, RunOptions.parse(given)


def find_tables(runner: Runner, wanted: Sequence[Pattern], options: TableOptions) -> list[Found]:
    """Looks at the source alone, and at the target only to name tables; a missing target file is not created."""
    link = runner.link
    listed = runner.attempt(link, lambda: link.source().tables())
    default = link.source().default_schema
    if options.schema and runner.source.is_same_file(runner.target):
        # Where a schema is only the start of a name, a wildcard would take the last run's copies for sources.
        listed = [table for table in listed if not table.name.name.startswith(f"{options.schema}.")]
    names, unmatched = select(listed, wanted or patterns("*"), default)
    if not wanted and not names:
        schemas = sorted({table.name.schema for table in listed} - {default})
        hint = (
            f' Name one of another schema, as in -t "{schemas[0]}.*".'
            if schemas
            else " A view is loaded when named with -t."
        )
        raise UsageError(f'The source has no tables in its schema "{default}".{hint}', "no_such_table")
    if options.into and len(names) > 1:
        raise UsageError(f"--into names one table, but {len(names)} are selected.", "conflicting_options")
    target_default = link.target.default_schema

    def request(name: TableName) -> Request:
        return Request(name, target_name(name, default, options, target_default), options)

    found = []
    for name in names:
        try:
            found.append(Found(request(name), runner.attempt(link, lambda: flow_of(link.source(), name, options))))  # noqa: B023
        except Error as error:
            found.append(Found(request(name), error))
    for pattern in unmatched:
        schema, _, table = pattern.text.rpartition(".")
        missing = no_match(pattern, (table.name for table in listed), default, "The source")
        found.append(Found(request(TableName(schema or default, table)), missing))
    return found


def check_names(runner: Runner, found: list[Found]) -> list[Found]:
    """Two tables must never land in one, nor a table in itself. A missing target file is not created for this."""
    if runner.target.exists:
        return _check_names(runner, runner.link.target(), found)
    with runner.target.or_stand_in() as empty, closing(empty.connect("write", runner.options)) as target:
        return _check_names(runner, target, found)


def _check_names(runner: Runner, target: Target, found: list[Found]) -> list[Found]:
    for column, native in {pair for one in found for pair in one.request.options.type}:
        with target.snapshot() as look:
            look.column_of_type(column, native)
    fold = target.dialect.fold
    folded = [
        target.dialect.table(TableName(fold(one.request.into.schema), fold(one.request.into.name))) for one in found
    ]
    uses = Counter(name for name, one in zip(folded, found, strict=True) if isinstance(one.flow, Flow))
    checked = []
    for name, one in zip(folded, found, strict=True):
        flow, into = one.flow, one.request.into
        if isinstance(flow, Flow):
            if uses[name] > 1:
                flow = UsageError(
                    f"Two source tables would both land in {into.name}. Load one alone, with --into or --schema.",
                    "name_collision",
                )
            elif into.name.lower().startswith(OWN_PREFIX):
                flow = UsageError(
                    f"Names that start with {OWN_PREFIX} are tidegate's own. Choose another.", "name_collision"
                )
            elif name == target.dialect.table(TableName(*map(fold, astuple(flow.table.name)))) and _is_one(runner):
                flow = UsageError("Source and target are the same table. Add --into or --schema.", "name_collision")
        checked.append(Found(one.request, flow))
    return checked


def _is_one(runner: Runner) -> bool:
    """Whether source and target are one database. A cloned cluster keeps its identifier, so that is no proof."""
    if runner.target.is_file:
        return runner.source.is_same_file(runner.target)
    source, target = runner.link.source(), runner.link.target()
    return source.identity() == target.identity() and source.started() == target.started()


@carrying_a_result()
def sync(
    source: Address,
    target: Address,
    tables: str | Iterable[str] | None,
    given: Mapping[str, object],
    progress: Progress,
) -> Result[TableLoad]:
    (options, run), wanted = parse(given), patterns(tables)
    with Runner(endpoint(source), endpoint(target), "write", run) as runner:
        link = runner.link
        try:
            runner.source.require()
            found = find_tables(runner, wanted, options)
        except Error as error:
            _record_source_failure(runner, wanted, options, error)
            raise
        if any(isinstance(one.flow, Flow) for one in found):
            found = runner.attempt(link, lambda: check_names(runner, found))
        ready = [one for one in found if isinstance(one.flow, Flow)]
        if run.atomic and len(ready) < len(found):
            held_back = UsageError("Not loaded, since another table of this --atomic run cannot be.", "rolled_back")
            found, ready = [Found(one.request, held_back) if one in ready else one for one in found], []
        outcomes: dict[int, Outcome[TableLoad]] = {
            id(one): record_failure(runner, link, one.request, link.target.default_schema, one.flow)
            for one in found
            if isinstance(one.flow, Error)
        }
        if ready:
            runner.attempt(link, lambda: _prepare(runner, {one.request.into.schema for one in ready}))
            groups = [ready] if run.atomic else [[one] for one in ready]
            loaded = runner.each(groups, partial(_load, runner, progress), min(run.jobs, link.target().writers))
            outcomes |= {
                id(one): outcome
                for group, results in zip(groups, loaded, strict=True)
                for one, outcome in zip(group, results, strict=True)
            }
    return conclude([outcomes[id(one)] for one in found], runner.interrupted)


def _load(runner: Runner, progress: Progress, link: Link, group: list[Found]) -> list[Outcome[TableLoad]]:
    check = partial(_compare, runner.link.target.default_schema)
    task = partial(engine.Task, check=check if runner.options.verify else None)
    requests = [Request(one.request.table, one.request.into, one.request.options, task) for one in group]
    return load_group(runner, link, requests, [one.flow for one in group if isinstance(one.flow, Flow)], progress)


def _compare(default_schema: str, snapshot: Snapshot, landing: Landing) -> TableVerification:
    from tidegate.comparing import compare

    report = compare(snapshot, landing.target, landing.table, landing.job, None).report
    return replace(report, table=landing.job.into.shown(default_schema))


def _prepare(runner: Runner, schemas: set[str]) -> None:
    """Make the state tables and schemas in a short transaction, so that parallel loads need not race for them."""
    target = runner.link.target()
    schema = state_schema(runner, target)
    with target.snapshot() as look:
        if StateStore(look, schema).exists() and schemas == {schema}:
            return
    with target.transaction() as transaction:
        try:
            transaction.lock(TableName("", OWN_PREFIX))
        except BusyError as error:
            raise Blocked(str(error)) from None
        for name in sorted({schema, *schemas}):
            transaction.ensure_schema(name)
        StateWriter(transaction, schema).create()


def _record_source_failure(runner: Runner, wanted: Sequence[Pattern], options: TableOptions, error: Error) -> None:
    """With no source to list, the tables that this command loaded before are the ones that failed."""
    if not runner.target.exists or not isinstance(error, LoadError) or runner.source in runner.answered:
        return
    with suppress(Error):
        target = runner.link.target()
        for state in read_states(runner, target):
            table = state.details.source_table if state.details and state.pipeline == options.pipeline else None
            if table and (not wanted or any(pattern.matches(table, table.schema) for pattern in wanted)):
                record_failure(runner, runner.link, Request(table, state.table, options), target.default_schema, error)
