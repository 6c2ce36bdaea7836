"""PostgreSQL's logical log, through `pgoutput`.

A position is a snapshot: the target has exactly the transactions that were visible in it. So a first load and the
log join with no gap and no overlap, and every later load ends on a state that the source really had. With it go two
places in the log. All commits before `lsn` were visible, and none from `until` on; between them the snapshot decides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tidegate.abilities.logs import Log, Passage
from tidegate.backends.postgres.log import publication, slots
from tidegate.backends.postgres.log.moments import Moment, shown
from tidegate.changes import Position
from tidegate.dialect import listed, quote
from tidegate.errors import Transient
from tidegate.filters import EVERYTHING, Filter, IsNull, Raw, any_of
from tidegate.planning.flow import Flow
from tidegate.schema import Column, Table
from tidegate.source import Snapshot

if TYPE_CHECKING:
    from tidegate.backends.postgres.database import Postgres


class PostgresLog(Log):
    def __init__(self, database: Postgres) -> None:
        self._database, self._connection = database, database.connection
        self._slots: set[str] | None = None

    def check(self, flow: Flow) -> None:
        slots.check_server(self._connection)
        if problem := publication.problem(flow.table, flow.key, publication.facts(self._connection.query, flow.table)):
            raise problem

    def is_kept(self, table: Table, name: str) -> bool:
        if self._slots is None:
            self._slots = slots.names(self._connection)
        key = next(iter(table.keys), ())
        return name in self._slots and not publication.problem(
            table, key, publication.facts(self._connection.query, table)
        )

    def mark(self, flow: Flow, columns: Sequence[Column], since: Position | None) -> Callable[[Snapshot], Passage]:
        from tidegate.backends.postgres.log.journal import Journal

        name, reader = flow.reader_name, flow.reader
        journal = reader.feeds.get(name, lambda: Journal(self._database.url, self._database.timeout, name, reader))
        slot = journal.open_slot(self._connection)
        if slot is None:
            return lambda snapshot: Passage({}, None, gap=f"the slot {name} does not exist")
        gap = slot.gap(since) if since else "no position is stored"
        if gap and since and slot.is_active and not reader.consumes and slot.confirmed > since["lsn"]:
            raise Transient("A sync that follows the log moved on meanwhile. Run again.", "source_changed")

        def take(snapshot: Snapshot) -> Passage:
            table, moment = flow.table, journal.moment(snapshot)
            facts = publication.facts(snapshot.query, table)
            if problem := publication.problem(table, flow.key, facts):
                raise problem
            known: Position = {"timeline": slot.timeline, **facts.marks}
            why = gap or publication.gap(facts, since or {})
            if why or not since:
                journal.skip(table, slot.settled)
                return Passage(moment.position(slot.settled) | known, shown(moment.lsn), gap=why)
            from tidegate.backends.postgres.log.passage import passage

            stretch = journal.read(table, since["lsn"], Moment.of(since), moment)
            return passage(snapshot, flow, columns, facts, since, stretch, moment.position(stretch.end) | known)

        return take

    def having(self, table: Table, key: Sequence[str], values: Sequence[Sequence[str | None]]) -> Filter:
        from tidegate.backends.postgres.log.evaluating import as_rows, is_respelled

        columns = [table.column(name) for name in key]
        if any(map(is_respelled, columns)):
            return EVERYTHING
        own = (
            f"({listed(key, quote(table.name.name))}) IN (SELECT {listed(key)} FROM {as_rows(columns, values)} AS keys)"
        )
        return any_of(Raw(own), *(IsNull(name) for name, some in zip(key, values, strict=True) if None in some))

    def release(self, name: str) -> None:
        slots.drop(self._connection, name)


offer = PostgresLog
