"""`merge`: one row a key, overwritten when it really changed."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from tidegate.changes import Counts
from tidegate.dialect import listed, quote
from tidegate.errors import LoadError, Refusal
from tidegate.filters import NOTHING, Filter, all_of
from tidegate.layout import DELETED_AT
from tidegate.modes.landing import Landing


class Merge:
    def __init__(self, landing: Landing) -> None:
        self._landing, self._target, self._flow = landing, landing.target, landing.flow
        self._key = landing.flow.key
        self._names = [column.name for column in landing.columns]

    def settle(self, rows: int) -> Counts:
        return Counts(inserted=rows - self._keep_latest(self._landing.relation, self._landing.table.names))

    def take_over(self) -> int:
        landing = self._landing
        repeated = self._repeated_keys(landing.relation)
        if repeated is None:
            return 0
        if landing.job.last is None:
            raise Refusal(
                f"The target has the key {self._shown(repeated)} more than once. Remove the spare rows, or replace"
                " them all with --full-refresh.",
                "duplicate_key",
            )
        return self._keep_first(landing.relation, landing.table.names, repeated)

    def upsert(self, stage: str, covers: Filter) -> Counts:
        landing, dialect = self._landing, self._target.dialect
        self._target.prepare_lookup(stage, self._key)
        self._keep_latest(stage, self._names)
        match = landing.matching(stage, self._key)
        values = {name: f"s.{quote(name)}" for name in self._names}
        returned = 0
        if landing.job.layout.marks_deletes:
            marked = f"{match} AND t.{DELETED_AT} IS NOT NULL"
            returned = self._target.update(landing.table, values | {DELETED_AT: "NULL"}, marked, stage)
        changed = f"{match} AND {dialect.differ(landing.columns, 't', 's')}"
        if self._flow.cursor and not self._flow.key_is_unique and covers == NOTHING:
            # The source may hold older rows of the key beside the newest, and this read may have only those.
            changed += f" AND NOT coalesce({self._order('t')} > {self._order('s')}, false)"
        updated = self._target.update(landing.table, values, changed, stage)
        inserted = landing.insert(f"{stage} AS s", f"NOT EXISTS (SELECT 1 FROM {landing.relation} AS t WHERE {match})")
        return Counts(inserted=inserted + returned, updated=updated)

    def remove_absent(self, stage: str, covers: Filter) -> int:
        landing = self._landing
        self._target.prepare_lookup(stage, self._key)
        absent = (
            f"{landing.where(all_of(covers, landing.job.live))}"
            f" AND NOT EXISTS (SELECT 1 FROM {stage} AS s WHERE {landing.matching(stage, self._key)})"
        )
        if landing.job.deletes == "mark":
            return self._target.update(
                landing.table, {DELETED_AT: self._target.dialect.literal(datetime.now(UTC))}, absent
            )
        return self._target.execute(f"DELETE FROM {landing.relation} AS t WHERE {absent}")

    def _order(self, alias: str) -> str:
        cursor = self._flow.cursor
        if cursor is None:
            return "CAST(NULL AS INTEGER)"
        column = self._landing.table.column(cursor.column)
        return self._target.dialect.ordered(f"{alias}.{quote(cursor.column)}", column, cursor.kind)

    def _repeated_keys(self, relation: str) -> str | None:
        key = listed(self._key)
        repeated = self._target.temporary(f"AS SELECT {key} FROM {relation} GROUP BY {key} HAVING count(*) > 1")
        if not self._landing.any_row(repeated):
            return None
        self._target.prepare_lookup(repeated, self._key)
        return repeated

    def _ranked(self, relation: str, repeated: str, function: str) -> tuple[str, str]:
        """The condition that finds the rows of repeated keys, and a query that ranks them, latest first."""
        among = f"EXISTS (SELECT 1 FROM {repeated} AS s WHERE {self._landing.matching(repeated, self._key)})"
        window = f"PARTITION BY {listed(self._key, 't')} ORDER BY {self._order('t')} DESC NULLS LAST"
        return among, f"SELECT t.*, {function} OVER ({window}) AS _tidegate_rank FROM {relation} AS t WHERE {among}"

    def _keep_latest(self, relation: str, names: Sequence[str]) -> int:
        """Leave one row a key, where the source does not see to that. Says how many went."""
        # Keys that the source tells apart by type alone, as SQLite does 1 and '1', are one key once read as text.
        key_columns = self._landing.job.layout.only(self._key).columns
        is_unique = self._flow.key_is_unique and not any(column.saved.widened for column in key_columns)
        repeated = None if is_unique else self._repeated_keys(relation)
        if repeated is None:
            return 0
        _, ranked = self._ranked(relation, repeated, "rank()")
        key, row = listed(self._key), self._target.dialect.fingerprint(self._landing.columns, "t")
        draws = self._target.temporary(
            f"AS SELECT {key} FROM ({ranked}) AS t WHERE _tidegate_rank = 1"
            f" GROUP BY {key} HAVING count(DISTINCT {row}) > 1"
        )
        if self._landing.any_row(draws):
            order = f'the same "{self._flow.cursor.column}"' if self._flow.cursor else "no --cursor to order them"
            raise LoadError(
                f"The source has different rows with the key {self._shown(draws)}, and {order}. Name a --key that"
                " is unique, or use --mode append.",
                "duplicate_key",
            )
        return self._keep_first(relation, names, repeated)

    def _keep_first(self, relation: str, names: Sequence[str], repeated: str) -> int:
        among, ranked = self._ranked(relation, repeated, "row_number()")
        return self._landing.rewrite(relation, names, among, f"SELECT * FROM ({ranked}) AS t WHERE _tidegate_rank = 1")

    def _shown(self, keys: str) -> str:
        outputs = ", ".join(f"CAST({quote(name)} AS TEXT)" for name in self._key)
        (row,) = self._target.query(f"SELECT {outputs} FROM {keys} LIMIT 1")
        return ", ".join(
            f"{name} = {'NULL' if value is None else value}" for name, value in zip(self._key, row, strict=True)
        )
