"""Which columns a target table should have, given the source's, the last run's and its own. Changes nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tidegate.dialect import Dialect
from tidegate.errors import LoadError, Refusal
from tidegate.filters import NotNull
from tidegate.flow import Flow
from tidegate.results import SchemaChange
from tidegate.schema import INSTANT, TEXT, Column, Kind, Table, Type
from tidegate.source import Snapshot
from tidegate.state import LoadedColumn
from tidegate.values import MOST_DIGITS, Need

DELETED_AT = "_deleted_at"


@dataclass(frozen=True)
class Mapped:
    """One column on its way."""

    source: Column  # as it is read
    target: Column  # as it will be kept
    before: Column | None  # as the target has it now
    saved: LoadedColumn
    change: SchemaChange | None = None
    stale: bool = False  # values that were loaded before may differ from the source's now, with no write to show it

    @property
    def is_retyped(self) -> bool:
        return self.before is not None and self.before.native != self.target.native

    @property
    def is_converted(self) -> bool:
        """Retyped in a way that may not suit every value."""
        return self.is_retyped and self.before is not None and not self.target.type.holds(self.before.type)


@dataclass(frozen=True)
class Layout:
    columns: tuple[Mapped, ...]
    own: tuple[Column, ...]  # columns that options add
    changes: tuple[SchemaChange, ...]

    @property
    def sources(self) -> tuple[Column, ...]:
        return tuple(column.source for column in self.columns)

    @property
    def targets(self) -> tuple[Column, ...]:
        return tuple(column.target for column in self.columns)

    @property
    def marks_deletes(self) -> bool:
        return any(column.name == DELETED_AT for column in self.own)

    def only(self, names: tuple[str, ...]) -> Layout:
        by_name = {column.source.name: column for column in self.columns}
        return replace(self, columns=tuple(by_name[name] for name in names))

    def portable(self, names: tuple[str, ...]) -> tuple[Column, ...]:
        """Those of `names` whose values have the same text in both databases, so that both can hash them."""
        return tuple(
            column.source
            for column in self.only(names).columns
            if not column.saved.widened
            and column.source.type.kind in (Kind.INT, Kind.TEXT, Kind.UUID)
            and (column.target.type == TEXT or column.target.native == column.saved.target_native)
            and (column.target.type == TEXT or column.target.type.holds(column.source.type))
        )


def plan_layout(
    flow: Flow, target: Snapshot, existing: Table | None, loaded: tuple[LoadedColumn, ...], needs: Mapping[str, Need]
) -> Layout:
    """`loaded` is what the last run loaded into `existing`; `needs` is what values have shown in this one."""
    _check_names(flow, target.dialect)
    policy = flow.options.on_schema_change
    saved = {column.name: column for column in loaded}
    present = {target.dialect.fold(column.name): _as_kept(column) for column in existing.columns} if existing else {}
    columns = []
    for source in flow.table.columns:
        before = present.get(target.dialect.fold(source.name))
        if before and before.name != source.name:
            raise Refusal(
                f'The target\'s column "{before.name}" and the source\'s "{source.name}" are one name in'
                f" {target.dialect.title}. Rename the target's column to match.",
                "name_collision",
            )
        is_new = bool(saved) and source.name not in saved
        if not (is_new and policy == "ignore" and source.name not in (*flow.key, *flow.options.cursor)):
            known = saved.get(source.name)
            if known and existing and before and _was_guessed(known, source, target, existing):
                known = replace(known, type=source.type)
            mapped = _map(flow, target, source, known, before, needs.get(source.name))
            if is_new and before and source.name in needs:
                mapped = _map_returned(flow, target, source, before, needs[source.name])
            if is_new or (existing and not before):
                added = SchemaChange(source.name, "added", f'column "{source.name}" was added')
                mapped = replace(mapped, change=added, stale=before is not None)
            columns.append(mapped)
    changes = [column.change for column in columns if column.change]
    changes += [
        SchemaChange(name, "dropped", f'column "{name}" left the source; the target keeps it and its values')
        for name in saved
        if not flow.table.find(name)
    ]
    if changes and saved and policy == "fail":
        raise Refusal(
            f"The schema changed: {'; '.join(change.message for change in changes)}. Run once with"
            " --on-schema-change evolve to follow it, or use ignore.",
            "schema_change",
        )
    marked_before = (
        existing and existing.find(DELETED_AT) and not flow.table.find(DELETED_AT) and DELETED_AT not in saved
    )
    own = [target.dialect.column(DELETED_AT, INSTANT)] if flow.deletes == "mark" or marked_before else []
    return Layout(tuple(columns), tuple(own), tuple(changes))


def _as_kept(column: Column) -> Column:
    """A target's column may have a type of that database's own making, such as an enum."""
    return replace(column, native=column.local or column.native)


def _was_guessed(saved: LoadedColumn, source: Column, target: Snapshot, existing: Table) -> bool:
    """Whether a type that depends on the column's values was chosen before it had any."""
    differs = saved.source_native == source.native and saved.type != source.type and not saved.widened
    return differs and not target.exists(existing, NotNull(source.name))


def _covering(old: Type, new: Type) -> Type | None:
    """A decimal that holds the values of both, if every database has one."""
    if old.kind is not Kind.DECIMAL or old.size is None or new.size is None:
        return None
    scale = max(old.scale or 0, new.scale or 0)
    size = scale + max(old.size - (old.scale or 0), new.size - (new.scale or 0))
    return Type(Kind.DECIMAL, size, scale) if size <= MOST_DIGITS else None


def _keeps_values(saved: LoadedColumn, declared: Type) -> bool:
    """Whether the source's change of type left the text of every value as it was loaded."""
    respelled = (declared.item or declared).kind in (Kind.FLOAT, Kind.INTERVAL, Kind.JSON, Kind.OTHER)
    return declared.holds(saved.type) and not respelled and not (saved.widened and saved.type == TEXT)


def _map(
    flow: Flow, target: Snapshot, source: Column, saved: LoadedColumn | None, before: Column | None, need: Need | None
) -> Mapped:
    name, declared = source.name, source.type
    redeclared = saved is not None and saved.source_native != source.native
    type, widened = declared, False
    if saved and (not redeclared or (saved.widened and saved.type == TEXT)):
        type, widened = saved.type, saved.widened
    if need:
        type, widened = need.type_for(type), True
    read = replace(source, type=type)

    named = dict(flow.options.type).get(name)
    if named:
        wanted = _as_kept(target.column_of_type(name, named))
    elif flow.origin.engine == target.dialect.title and not widened:
        wanted = Column(name, type, source.native)
    else:
        wanted = target.dialect.column(name, type)
    record = LoadedColumn(name, source.native, source.lineage, type, widened, wanted.native)
    if before is None or saved is None:
        keep = before is not None and not named and before.native != wanted.native
        return Mapped(read, before if before and keep else wanted, before, record)

    stale = not set(saved.lineage) <= set(source.lineage)
    stale |= redeclared and not _keeps_values(saved, declared)
    stale |= type == TEXT and saved.type.kind is not Kind.TEXT and widened
    is_ours = before.native == saved.target_native
    follow = wanted.native != saved.target_native and (
        is_ours or named or (redeclared and not before.type.holds(wanted.type))
    )
    if flow.options.on_schema_change == "ignore" and not named:
        follow, record = False, replace(record, target_native=saved.target_native)
    narrowed = redeclared and not named and before.type.kind is wanted.type.kind and not wanted.type.holds(before.type)
    if before.native == wanted.native:
        kept = wanted
    elif not follow or (narrowed and before.type.holds(wanted.type)):
        kept = before
    elif narrowed and (covering := _covering(before.type, wanted.type)):
        kept = target.dialect.column(name, covering)
    else:
        kept = wanted
    mapped = Mapped(read, kept, before, record, stale=stale)
    if mapped.is_retyped:
        verb = "converted" if mapped.is_converted and before.type.kind is not kept.type.kind else "widened"
        message = f'column "{name}" was {verb} from {before.native} to {kept.native}'
        return replace(mapped, change=SchemaChange(name, verb, message))
    if redeclared:
        message = f'column "{name}" went from {saved.source_native} to {source.native}; the target keeps {kept.native}'
        return replace(mapped, change=SchemaChange(name, "retyped", message))
    return mapped


def _map_returned(flow: Flow, target: Snapshot, source: Column, before: Column, need: Need) -> Mapped:
    """A dropped column is back, with values that the one which was kept cannot hold."""
    mapped = _map(flow, target, source, None, None, None)
    if mapped.target.native == before.native:
        mapped = _map(flow, target, source, None, None, need)
    return replace(mapped, before=before)


def _check_names(flow: Flow, dialect: Dialect) -> None:
    seen: dict[str, str] = {}
    for name in (*flow.table.names, *([DELETED_AT] if flow.deletes == "mark" else [])):
        check_length(name, dialect)
        if dialect.fold(name) in seen:
            raise LoadError(
                f'Columns "{seen[dialect.fold(name)]}" and "{name}" would be one column in {dialect.title}. Load a'
                " view that renames one of them.",
                "name_collision",
            )
        seen[dialect.fold(name)] = name


def check_length(name: str, dialect: Dialect) -> None:
    if len(dialect.fold(name)) < len(name):
        raise LoadError(
            f'The name "{name}" is too long for {dialect.title}, which would cut it to "{dialect.fold(name)}". Give a'
            " table another with --into; for a column, load a view that renames it.",
            "name_too_long",
        )
