"""Show that two small tables are equal, without the cost of a scratch database."""

from __future__ import annotations

from collections import Counter, deque

import pyarrow as pa

from tidegate.model.changes import Batches, Rows
from tidegate.plans.comparable import canonical_columns
from tidegate.plans.table_run import TableRun
from tidegate.values.canonical import joined_rows

# A side with more than either of these is not small.
MOST_BYTES = 2 << 20
MOST_ROWS = 20_000


class HeldRows:
    """One side's rows. The first are held in memory, so that the side is read only once."""

    def __init__(self, rows: Rows) -> None:
        self.columns = rows.columns
        self.held: deque[pa.RecordBatch] = deque()
        self._unread = rows.batches()

    def hold_if_small(self) -> bool:
        """Read until the side proves not to be small. Return whether all its rows are held."""
        size = 0
        count = 0
        for batch in self._unread:
            self.held.append(batch)
            size += batch.nbytes
            count += len(batch)
            if size > MOST_BYTES or count > MOST_ROWS:
                return False
        return True

    def all_rows(self) -> Rows:
        """The held rows and then the others. They can be read once."""

        def batches() -> Batches:
            while self.held:
                yield self.held.popleft()
            yield from self._unread

        return Rows(self.columns, batches)

    def close(self) -> None:
        self._unread.close()


def count_if_equal(source: HeldRows, target: HeldRows, run: TableRun) -> int | None:
    """Return the number of rows if the target holds just what it should, and otherwise None."""
    compared = {column.name for column in run.mapping.sources} - {run.plan.options.flag}
    if not compared:
        return None
    rows = _joined(source, compared, run)
    if rows.items() != _joined(target, compared, run).items():  # far faster than Counter's test
        return None
    # Of a repeated key, only the latest row should have been loaded.
    may_repeat = run.plan.is_keyed and not run.plan.key_is_unique
    if may_repeat and len(_joined(source, set(run.plan.key), run)) < rows.total():
        return None
    return rows.total()


def _joined(side: HeldRows, names: set[str], run: TableRun) -> Counter[bytes]:
    """Count how often each combination of values occurs. `names` are those of the source."""
    rows: Counter[bytes] = Counter()
    for batch in side.held:
        arrays = canonical_columns(batch, side.columns, run.mapping)
        pairs = zip(run.mapping.sources, arrays, strict=True)
        wanted = [values for column, values in pairs if column.name in names]
        rows.update(joined_rows(wanted).to_pylist())
    return rows
