"""Ways of applying staged rows to a table, each written once for all dialects."""

from __future__ import annotations

from typing import Protocol

from tidegate.changes import Counts
from tidegate.filters import Filter
from tidegate.modes.append import Append
from tidegate.modes.landing import Landing
from tidegate.modes.merge import Merge


class Mode(Protocol):
    def settle(self, rows: int) -> Counts:
        """Finish a load that wrote this many rows straight into the empty table."""

    def take_over(self) -> int:
        """Ready rows that another mode or tool left. Says how many had to go."""

    def upsert(self, stage: str, covers: Filter) -> Counts:
        """Apply the staged rows. `covers` only says how complete they are."""

    def remove_absent(self, stage: str, covers: Filter) -> int:
        """Delete or mark the rows among `covers` that the stage lacks."""


def mode_for(landing: Landing) -> Mode:
    """Without a key the whole row is the key, and a merge is an append that also removes."""
    return Merge(landing) if landing.flow.mode == "merge" and landing.flow.key else Append(landing)


__all__ = ["Landing", "Mode", "mode_for"]
