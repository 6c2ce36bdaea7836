"""What a topic says twice, too late or only in part, put right in the journal before anything is loaded."""

from __future__ import annotations

import json
import marshal
from collections.abc import Iterator
from itertools import groupby

from tidegate.backends.kafka.decoding import TOMBSTONE
from tidegate.backends.kafka.journal import Journal, Moment
from tidegate.changes import DELETE, TRUNCATE, UPSERT

Fault = tuple[int, int, str, bytes | None, bytes | None]  # partition, offset, reason, value and key


def void_repeats(journal: Journal) -> None:
    """After a restart Debezium sends changes again. One is dropped only on proof: the topic has it already.

    A lower position alone proves nothing, since transactions interleave and databases are restored.
    """
    journal.run("CREATE TABLE repeats (step INTEGER PRIMARY KEY)")
    steps = journal.run(
        "SELECT part, key, rowid, kind, position, row, snapshot, row_number() OVER"
        " (PARTITION BY part, key, position, kind, CASE WHEN key IS NULL THEN row END ORDER BY offset) > 1"
        " FROM steps WHERE kind <> ? ORDER BY part, key, offset, rowid",
        TRUNCATE,
    )
    for (_, key), of_key in groupby(steps, lambda step: step[:2]):
        latest, state, previous, is_void = "", ("", b""), None, False
        for _, _, step, kind, position, row, is_snapshot, is_known in of_key:
            if kind == TOMBSTONE:
                is_void = previous == DELETE
            elif key is None:  # equal rows may share a position, so one is a repeat only among others
                is_void = is_known and position and not is_snapshot and (position < latest or is_void)
                latest = max(latest, position)
            else:
                is_void = is_known and position and (position < latest or (position, state) == (latest, (kind, row)))
                latest, state = (latest, state) if is_void else (position, (kind, row))
            previous = kind
            if is_void:
                journal.run("INSERT INTO repeats VALUES (?)", step)
    journal.run("UPDATE steps SET void = 1 WHERE rowid IN repeats")


def truncates(journal: Journal, applied: Moment | None) -> list[Moment]:
    """Those that are new, in order. The others are voided."""
    found: list[Moment] = []
    for step, position, time, past in journal.run(
        "SELECT rowid, position, time, past FROM steps WHERE kind = ? AND NOT void ORDER BY position, time", TRUNCATE
    ).fetchall():
        moment, last = Moment(position, time), found[-1] if found else applied
        if past or (last and position and (position == last.position or moment.precedes(last))):
            journal.run("UPDATE steps SET void = 1 WHERE rowid = ?", step)
        else:
            found.append(moment)
    return found


def void_before(journal: Journal, truncate: Moment) -> None:
    """A partition may lag behind the one that brought an earlier run a truncate."""
    for step, position, time in journal.run("SELECT rowid, position, time FROM steps WHERE kind <> ?", TOMBSTONE):
        if Moment(position, time).precedes(truncate):
            journal.run("UPDATE steps SET void = 1 WHERE rowid = ?", step)


def pair_moves(journal: Journal) -> None:
    """Where no header names the old key of a row that moved, it is the one deleted at the same position."""
    journal.run("CREATE INDEX IF NOT EXISTS deletes ON steps (position) WHERE kind = 'd'")
    journal.run(
        "UPDATE steps SET origin = coalesce((SELECT min(d.key) FROM steps AS d WHERE d.kind = 'd'"
        " AND d.position = steps.position AND (d.position <> '' OR d.time = steps.time)"
        " HAVING count(DISTINCT d.key) = 1), '') WHERE origin = ''"
    )


def has_lone_moves(journal: Journal) -> bool:
    """Whether a row moved from a key that an earlier run may have deleted, along with the value that is wanted."""
    return bool(
        journal.one(
            "SELECT 1 FROM steps WHERE unchanged IS NOT NULL AND origin IS NOT NULL AND NOT past"
            " AND origin NOT IN (SELECT key FROM steps WHERE kind = ? AND NOT past AND key IS NOT NULL)",
            DELETE,
        )
    )


def _was_deleted(journal: Journal, step: int) -> bool:
    """Whether an earlier run took the key that this row moved from out of the target."""
    return bool(
        journal.one(
            "SELECT 1 FROM steps AS s JOIN steps AS d ON d.kind = 'd' AND d.position = s.position"
            " WHERE s.rowid = ? AND d.key = s.origin AND d.past",
            step,
        )
    )


def fill_values(journal: Journal, wanted: frozenset[str], in_target: bool) -> Iterator[Fault]:
    """Take each value that was left out from the row's previous message, or else leave it to the target."""
    journal.run("CREATE INDEX by_key ON line (key, number)")
    steps = "FROM line JOIN steps ON steps.rowid = line.step"
    for number, step, key, origin, unchanged, row, partition, offset, past, message in journal.run(
        f"SELECT number, step, line.key, origin, unchanged, row, part, offset, past, message {steps}"
        " WHERE unchanged IS NOT NULL ORDER BY number"
    ):
        values, missing = marshal.loads(row), [name for name in json.loads(unchanged) if name in wanted]
        if earlier := journal.one(
            f"SELECT row, unchanged {steps} WHERE line.key = ? AND number < ? AND kind = ? ORDER BY number DESC",
            *(key if origin is None else origin, number, UPSERT),
        ):
            held, lacking = marshal.loads(earlier[0]), json.loads(earlier[1] or "[]")
            values |= {name: held.get(name) for name in missing if name not in lacking}
            missing = [name for name in missing if name in lacking]
        is_gone = origin == "" or (missing and origin and _was_deleted(journal, step))
        is_lost = bool(missing and not past and (is_gone or not in_target or key is None))
        journal.run(
            "UPDATE steps SET row = ?, unchanged = ?, void = ? WHERE rowid = ?",
            *(marshal.dumps(values, 2), json.dumps(missing) if missing else None, is_lost, step),
        )
        if is_lost:
            reason = (
                f'it leaves out the unchanged value of column "{missing[0]}", and no earlier message has it; REPLICA'
                " IDENTITY FULL on the source's table keeps such values in the messages"
            )
            value, message_key = marshal.loads(message)
            yield partition, offset, reason, value, message_key


def ties(journal: Journal) -> Iterator[Fault]:
    """Where a key's last two messages differ, and lie in two partitions with one time, neither is the latest."""
    for step, partition, offset, key, other, row in journal.run(
        "SELECT step, part, offset, key, other, row FROM (SELECT step, part, offset, line.key, rank, row,"
        " lag(part) OVER w AS other, lag(rank) OVER w AS other_rank, lag(row) OVER w AS other_row,"
        " lead(step) OVER w AS next FROM line JOIN steps ON steps.rowid = line.step"
        " WHERE line.key IN (SELECT key FROM steps GROUP BY key HAVING min(part) < max(part))"
        " WINDOW w AS (PARTITION BY line.key ORDER BY number))"
        " WHERE next IS NULL AND part <> other AND rank = other_rank AND row <> other_row"
    ):
        journal.run("UPDATE steps SET void = 1 WHERE rowid = ?", step)
        reason = f"partition {other} has another row for the key {key} with the same time, so neither is the latest"
        yield partition, offset, reason, json.dumps(marshal.loads(row)).encode(), None
