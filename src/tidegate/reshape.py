"""Bring a target table to its layout: create it, or add and retype its columns."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from tidegate.errors import Refusal
from tidegate.filters import EVERYTHING, NotNull
from tidegate.job import Job
from tidegate.layout import Mapped
from tidegate.schema import Kind, Table
from tidegate.target import Transaction
from tidegate.values import Misfit


def reshape(target: Transaction, job: Job) -> Table:
    """The table as it is afterwards, its loaded columns described as the layout has them."""
    layout, table = job.layout, job.existing
    if table is None:
        target.create_table(job.into, [*layout.targets, *layout.own], job.flow.index)
        return Table(job.into, (*layout.targets, *layout.own), target.existing(job.into).keys)
    loaded_before = job.state.details or next((other.details for other in job.others), None)
    if loaded_before and loaded_before.index.columns and loaded_before.index != job.flow.index:
        target.drop_index(table, loaded_before.index)
        table = target.existing(job.into)
    for change in layout.changes:
        if change.change == "removed":
            target.drop_column(table, change.column)
            table = target.existing(job.into)
    for column in layout.columns:
        if column.before and column.is_retyped:
            if job.clears or job.is_empty or _is_recomputed(job, column):
                value = f"CAST(NULL AS {column.target.native or 'TEXT'})"
            else:
                _check_conversion(target, job, table, column)
                value = target.converted(column.before, column.target)
            target.retype(table, column.target, value)
            table = target.existing(job.into)
    for added in (*layout.targets, *layout.own):
        if not table.find(added.name):
            target.add_column(table, added)
            table = replace(table, columns=(*table.columns, added))
    planned = {column.name: column for column in layout.targets}
    return replace(table, columns=tuple(planned.get(column.name, column) for column in table.columns))


def _is_recomputed(job: Job, column: Mapped) -> bool:
    """Whether a new transform gives every row that stays a new value, so that the old ones need not fit."""
    is_new = job.last is not None and job.last.recipe.transform != job.flow.recipe.transform
    replaces_all = job.flow.mode == "merge" and job.deletes == "apply" and job.flow.scope == job.flow.due == EVERYTHING
    return is_new and replaces_all and column.is_converted and column.target.name not in job.flow.key


def _check_conversion(target: Transaction, job: Job, table: Table, column: Mapped) -> None:
    """Every value that the target holds must come through unharmed."""
    old, new = column.before, column.target
    assert old
    if not column.is_converted or not target.exists(table, NotNull(old.name)):
        return
    from tidegate.values.fit import fit_batch

    start = f'column "{old.name}" must change from {old.native} to {new.native}'
    fix = f'Load it again with --full-refresh, or keep its type with --type "{old.name}={old.native}".'
    if job.flow.mode == "scd2":  # a refresh keeps the old versions, and so their values
        fix = f'Keep its type with --type "{old.name}={old.native}", or start a new history with --into.'
    identifies = job.flow.mode == "append" or old.name in job.flow.key
    if identifies and old.type.kind is not new.type.kind and old.type.kind not in (Kind.INT, Kind.TEXT, Kind.UUID):
        raise Refusal(f"{start}, after which old rows would not match their source's. {fix}", "schema_change")
    try:
        with closing(target.scan(table, [old], NotNull(old.name)).batches()) as batches:
            for batch in batches:
                fit_batch(batch, [old], [new], target.dialect)
    except Misfit as misfit:
        if (
            (new.type.item or new.type).kind is Kind.DECIMAL
            and (column.source.type.item or column.source.type).size is None
            and not dict(job.flow.options.type).get(old.name)
        ):
            raise  # the digits are our own choice, so choose again
        raise Refusal(f"{start}, which would harm its value {misfit.shown}. {fix}", "schema_change") from None
