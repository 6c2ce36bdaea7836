"""Apply ordered events. Each mode keeps what it needs of them: a key's last state, or every committed one."""

from __future__ import annotations

from tidegate.changes import Counts
from tidegate.dialect import listed
from tidegate.filters import EVERYTHING, NOTHING, Raw
from tidegate.modes import mode_for
from tidegate.modes.append import Append
from tidegate.modes.landing import COMMIT, ORDER, Landing, Staged
from tidegate.modes.timeline import Timeline


def replay(landing: Landing, staged: Staged) -> Counts:
    flow, target = landing.flow, landing.target
    if flow.mode == "scd2":
        return Timeline(landing).replay(staged)
    for stage in staged.tables if staged.truncates else ():
        target.execute(f"DELETE FROM {stage} WHERE {ORDER} < {staged.truncates[-1][0]}")
    if flow.key and flow.mode != "append":
        return _last_states(landing, staged)
    if flow.key_is_unique and flow.key:
        _drop_superseded(landing, [staged.upserts], [staged.upserts], (COMMIT,))
        return Append(landing).add_versions(staged.upserts)
    cleared = target.execute(f"DELETE FROM {landing.relation}") if staged.truncates else 0
    return Counts(deleted=cleared) + Append(landing).balance(staged.upserts, staged.deletes)


def _last_states(landing: Landing, staged: Staged) -> Counts:
    mode, key = mode_for(landing), landing.flow.key
    if landing.job.deletes == "mark" and staged.deletes:  # a marked row shows the last values that it had
        _drop_superseded(landing, staged.tables, [staged.deletes])
        _drop_superseded(landing, [staged.upserts], [staged.upserts])
    else:
        _drop_superseded(landing, staged.tables, staged.tables)
    counts = mode.upsert(staged.upserts, NOTHING) if staged.written else Counts()
    if staged.truncates:
        counts += Counts(deleted=mode.remove_absent(staged.upserts, EVERYTHING))
    if staged.deletes:
        nothing = landing.target.temporary(f"AS SELECT {listed(key)} FROM {staged.deletes} WHERE 1 = 0")
        counts += Counts(deleted=mode.remove_absent(nothing, Raw(landing.among(staged.deletes, key))))
    return counts


def _drop_superseded(landing: Landing, among: list[str], stages: list[str], within: tuple[str, ...] = ()) -> None:
    """Remove from `stages` each event that a later one of `among` follows, for the same key and `within`."""
    target, key = landing.target, landing.flow.key
    group = listed([*key, *within])
    events = " UNION ALL ".join(f"SELECT {group}, {ORDER} FROM {stage}" for stage in among)
    last = target.temporary(
        f"AS SELECT {group}, max({ORDER}) AS {ORDER} FROM ({events}) AS e GROUP BY {group} HAVING count(*) > 1"
    )
    if not landing.any_row(last):
        return
    target.prepare_lookup(last, [*key, *within])
    match = " AND ".join([landing.matching(last, key), *(f"t.{name} = s.{name}" for name in within)])
    for stage in stages:
        target.execute(
            f"DELETE FROM {stage} AS t WHERE EXISTS (SELECT 1 FROM {last} AS s WHERE {match} AND t.{ORDER} < s.{ORDER})"
        )
