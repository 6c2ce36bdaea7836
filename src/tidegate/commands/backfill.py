"""`backfill`: load a range of a column again. The watermark stays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from tidegate import engine
from tidegate.backends import Address, endpoint
from tidegate.changes import Changes
from tidegate.commands.loaded import pick_loaded, repeat_request, require_in_step
from tidegate.commands.loading import load_group
from tidegate.commands.outcome import carrying_a_result, conclude
from tidegate.cursors import given_value, is_below
from tidegate.errors import UsageError
from tidegate.filters import Compare, all_of
from tidegate.job import Job
from tidegate.options import BackfillOptions, RunOptions, reject_unknown
from tidegate.progress import Progress
from tidegate.results import Result, TableLoad
from tidegate.runner import Runner
from tidegate.schema import MOMENTS, NUMBERS
from tidegate.selection import patterns
from tidegate.source import Snapshot, Source
from tidegate.trackers import Read


@carrying_a_result()
def backfill(
    source: Address,
    target: Address,
    tables: str | Iterable[str] | None,
    given: Mapping[str, object],
    progress: Progress,
) -> Result[TableLoad]:
    given = {"from_" if name == "from" else name: value for name, value in given.items()}
    reject_unknown(given, "backfill")
    wanted, span, run = patterns(tables), BackfillOptions.parse(given), RunOptions.parse(given)
    if not wanted or span.from_ is None or span.to is None:
        raise UsageError("backfill needs -t, --from and --to.", "bad_option")
    task = partial(engine.Task, command="backfill", find=partial(_find, span))
    with Runner(endpoint(source), endpoint(target), "write", run) as runner:
        requests = [
            replace(repeat_request(state, given), task=task)
            for state in pick_loaded(runner, wanted, given.get("pipeline"))
        ]
        jobs = min(run.jobs, runner.link.target().writers)
        loaded = runner.each(requests, lambda link, request: load_group(runner, link, [request], [], progress), jobs)
    return conclude([outcome for (outcome,) in loaded], runner.interrupted)


def _find(span: BackfillOptions, source: Source, target: Snapshot, job: Job) -> Read:
    require_in_step(job)
    flow = job.flow
    name = span.by or (flow.cursor and flow.cursor.column)
    if not name:
        raise UsageError("The table has no cursor, so name the range's column with --by.", "bad_option")
    kind = source.cursor_facts(flow.table, flow.table.column(name, "--by:")).kind
    if kind not in NUMBERS | MOMENTS:
        raise UsageError(f'--by: "{name}" holds {kind} values. Name a number, date or timestamp.', "bad_option")
    if flow.mode == "replace":
        raise UsageError("--mode replace has no use for a backfill: every sync reloads it all.", "conflicting_options")
    low, high = given_value("--from", str(span.from_), name, kind), given_value("--to", str(span.to), name, kind)
    if not is_below(low, high):
        raise UsageError(f"--from {span.from_} must be below --to {span.to}.", "bad_option")
    rows = all_of(Compare(name, kind, ">=", low), Compare(name, kind, "<", high))
    position = job.state.position
    if position and "digests" in position:
        # The target moves ahead of the stored digests. Were the source then changed back, they would hide it.
        position = {"ranges": None}
    reason = f"backfill of {name} from {span.from_} up to {span.to}"
    return lambda snapshot: Changes(rows, reason, position, job.state.watermark, deletes_within=rows)
