"""Make part of the target equal to the source, through the table's own mode.

Only rows that differ are written.
"""

from __future__ import annotations

from msgspec.structs import replace

from tidegate.engine.audit.digests import count_if_equal
from tidegate.engine.audit.slices import Slice
from tidegate.engine.steps import transfer
from tidegate.engine.steps.apply import remove_lost_keys, remove_suspects, stage_rows
from tidegate.interfaces.snapshot import Snapshot
from tidegate.model.changes import Changes, Counts
from tidegate.model.filters import EVERYTHING, NOTHING, Filter, Groups, all_of
from tidegate.modes import mode_for, upsert_staged
from tidegate.modes.context import MergeContext
from tidegate.trackers.deletes import searching


class Mender:
    """Compares and reloads rows, in the load's snapshot and transaction, after the load.

    Each method returns what it changed. `read` in those counts is the number of source rows that it
    compared.
    """

    def __init__(
        self, snapshot: Snapshot, context: MergeContext, advance: transfer.Advance
    ) -> None:
        self._snapshot = snapshot
        self._context = context
        self._advance = advance
        self._run = context.run
        self._plan = context.plan
        self.total = Counts()

    def compare(self, piece: Slice) -> Counts:
        if piece.target_rows is None:
            return self.reload(piece.source_rows, covers=NOTHING)
        count = count_if_equal(
            self._snapshot, self._context, piece.source_rows, piece.target_rows, self._advance
        )
        if count is not None:
            return Counts(read=count)
        duplicates = self.remove_doubled_keys(piece.target_rows)
        return duplicates + self.reload(piece.source_rows, covers=piece.target_rows)

    def reload(self, rows: Filter, covers: Filter) -> Counts:
        """Load these source rows again.

        A target row among `covers` is removed if the source does not have it.
        """
        plan = self._plan
        context = self._context
        within = all_of(plan.scope, plan.due)
        wanted: Filter | Groups = all_of(rows, within)
        if plan.key and not plan.key_is_unique and covers == NOTHING and rows != EVERYTHING:
            wanted = Groups(plan.key, rows, within)  # a mode needs all rows of a key together
        source_rows = self._run.mapping.rows(self._snapshot, plan.table, wanted)
        stage, staged = stage_rows(context.target, self._run, source_rows, self._advance)

        # Rows past `end` are not staged, so their absence from the stage proves nothing.
        is_complete = plan.due == EVERYTHING
        counts = Counts(read=staged)
        if staged:
            counts += upsert_staged(context, stage, covers if is_complete else NOTHING)
        if covers != NOTHING and self._run.deletes != "ignore":
            target_rows = all_of(covers, plan.scope)
            if is_complete:
                deleted = mode_for(context).remove_absent(stage, target_rows)
            else:
                deleted = remove_lost_keys(self._snapshot, context, rows, target_rows)
            counts += Counts(deleted=deleted)
        return self._add_to_total(counts)

    def find_deletes(self) -> Counts:
        """Search the whole table for deleted rows.

        This reads keys or their digests, not whole rows.
        """
        context = self._context
        changes = Changes(NOTHING, "the audit")
        with searching(
            self._snapshot, context.target, context.table, self._run, changes
        ) as suspects:
            keys = suspects()
        counts = remove_suspects(self._snapshot, context, keys, changes)
        return self._add_to_total(replace(counts, read=0))

    def remove_doubled_keys(self, rows: Filter) -> Counts:
        """Remove duplicate keys, which a target that does not enforce the key can have."""
        context = self._context
        if not self._plan.is_keyed:
            return Counts()
        candidates = context.target.select(context.table, "1", all_of(rows, self._run.live))
        duplicates = f"{candidates} GROUP BY {context.by_key()} HAVING count(*) > 1 LIMIT 1"
        if not context.target.query(duplicates):
            return Counts()
        return self._add_to_total(Counts(deleted=mode_for(context).take_over()))

    def _add_to_total(self, counts: Counts) -> Counts:
        self.total += replace(counts, read=0)
        return counts
