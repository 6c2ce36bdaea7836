"""What the log needs of a table: a place in the publication, and a replica identity that covers the key.

PostgreSQL refuses to update a published table that has no identity. All that is done here avoids that state.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tidegate.backends.postgres.connection import Connection
from tidegate.backends.postgres.family import Relative, dialect, dollar_quoted, family, locked, oids
from tidegate.dialect import quote
from tidegate.errors import BusyError, Refusal
from tidegate.preparing import Script, noting
from tidegate.schema import Table

WAL_LEVEL_FIX = (
    "Run ALTER SYSTEM SET wal_level = logical and restart the server (a managed server has a setting of its own for"
    " this), or use --track changelog."
)
OWN_SLOTS = "pg_replication_slots WHERE database = current_database() AND starts_with(slot_name, 'tidegate_')"
_SETTINGS = "(publish = 'insert, update, delete, truncate', publish_via_partition_root = false)"
_OURS = "FROM pg_publication WHERE pubname = 'tidegate'"
# The publication's comment has a line for each identity that was changed, which is how --undo knows.
_NOTES = "obj_description(oid, 'pg_publication')"
_NOTE = re.compile(r"^Table (\d+) had replica identity (\w+)\.$", re.MULTILINE)

# Keys are read from JSON, since older servers lack the columns for filters.
_IDENTITIES = """
SELECT c.oid, relreplident,
  (SELECT json_agg(json_build_array(indexrelid::bigint, i.relname, indisprimary, indisreplident, names)
                   ORDER BY NOT indisprimary, indnkeyatts, indexrelid)
   FROM pg_index JOIN pg_class i ON i.oid = indexrelid, LATERAL (
     SELECT array_agg(attname) AS names, bool_and(attnotnull) AS required FROM pg_attribute
     WHERE attrelid = indrelid AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])) keyed
   WHERE indrelid = c.oid AND indisunique AND indisvalid AND indimmediate AND indpred IS NULL AND indexprs IS NULL
     AND required),
  ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped),
  ARRAY(SELECT pubname::text FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
        WHERE (prrelid = c.oid OR prrelid IN (SELECT pg_partition_ancestors(c.oid))) AND (pubupdate OR pubdelete)
          AND pubname <> 'tidegate' AND to_jsonb(r) ->> 'prattrs' IS NOT NULL)
FROM pg_class c WHERE c.oid IN ({oids})"""

PUBLISHED = """
SELECT c.oid, pubname::text, pubupdate OR pubdelete FROM pg_publication_tables t JOIN pg_publication USING (pubname)
JOIN pg_namespace n ON nspname = schemaname JOIN pg_class c ON relnamespace = n.oid AND relname = tablename"""


@dataclass(frozen=True)
class _Key:
    oid: int
    name: str
    is_primary: bool
    is_identity: bool
    columns: list[str]


@dataclass(frozen=True)
class Identity:
    setting: str  # DEFAULT, NOTHING, FULL, or the number of an index
    keys: tuple[_Key, ...]  # that could serve as one
    generated: list[str]
    narrow_publications: list[str]  # other people's, which list columns

    def columns(self, setting: str) -> list[str]:
        """Those of the index that `setting` stands for."""
        named = (key for key in self.keys if setting == str(key.oid) or (setting == "DEFAULT" and key.is_primary))
        return next((key.columns for key in named), [])

    @property
    def exists(self) -> bool:
        return self.setting == "FULL" or bool(self.columns(self.setting))

    def needed(self, key: tuple[str, ...]) -> str:
        """An identity that exists gives way only to FULL, since another subscriber may rely on its columns."""
        choices = (
            [self.setting] if self.exists else ["DEFAULT" if one.is_primary else str(one.oid) for one in self.keys]
        )
        return next((one for one in choices if key and set(key) <= set(self.columns(one))), "FULL")

    def spelled(self, setting: str) -> str:
        indexes = (f"USING INDEX {quote(key.name)}" for key in self.keys if str(key.oid) == setting)
        return next(indexes, "DEFAULT" if setting.isdigit() else setting)


def identities(connection: Connection, numbers: str) -> dict[int, Identity]:
    found = {}
    for oid, code, indexes, generated, narrow in connection.query(_IDENTITIES.format(oids=numbers)):
        keys = tuple(_Key(*index) for index in indexes or ())
        index = next((str(key.oid) for key in keys if key.is_identity), "NOTHING")
        found[oid] = Identity({"d": "DEFAULT", "f": "FULL", "i": index}.get(code, "NOTHING"), keys, generated, narrow)
    return found


@dataclass(frozen=True)
class _Publication:
    is_complete: bool  # it publishes every kind of change, under each partition's own name
    listed: dict[int, bool]  # the tables that it names, and whether each has a filter
    earlier: dict[int, str]  # identities, as they were before


def _publication(connection: Connection) -> _Publication | None:
    found = connection.query(
        f"""SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot, {_NOTES},
              (SELECT json_object_agg(prrelid,
                                      coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL)
               FROM pg_publication_rel r WHERE prpubid = pg_publication.oid) {_OURS}"""
    )
    if not found:
        return None
    is_complete, notes, listed = found[0]
    earlier = {int(oid): setting for oid, setting in _NOTE.findall(notes or "")}
    return _Publication(is_complete, {int(oid): narrow for oid, narrow in (listed or {}).items()}, earlier)


def _published(connection: Connection) -> set[int]:
    return {row[0] for row in connection.query(f"{PUBLISHED} WHERE pubname = 'tidegate'")}


def _rewrite_notes(text: str) -> str:
    comment = f"format('COMMENT ON PUBLICATION tidegate IS %L', (SELECT {text} {_OURS}))"
    return f"DO {dollar_quoted(f'BEGIN EXECUTE {comment}; END')}"


def _number(relative: Relative) -> str:
    return f"{dialect.text(relative.sql)}::regclass::oid"


def publish(connection: Connection, table: Table, key: tuple[str, ...]) -> Script:
    relatives, known = family(connection, table), identities(connection, oids(table))
    publication = _publication(connection)
    script = _settle_publication(connection, publication)
    publication = publication or _Publication(True, {}, {})
    changes = []
    for one in relatives:
        identity = known[one.oid]
        needed = identity.needed(key)
        _require_publishable(connection, one, identity, needed)
        if one.kind == "r" and needed != identity.setting:
            changes.append(f"ALTER TABLE ONLY {one.sql} REPLICA IDENTITY {identity.spelled(needed)}")
            if one.oid not in publication.earlier:
                note = f"'Table ' || {_number(one)} || ' had replica identity {identity.setting}.'"
                changes.append(_rewrite_notes(f"concat_ws(chr(10), {_NOTES}, {note})"))

    # A published parent publishes its later partitions too, whose only identity is a primary key that they inherit.
    root = relatives[0]
    is_whole = root.kind == "p" and bool(known[root.oid].columns("DEFAULT"))
    published = _published(connection)
    unfit = [
        one for one in relatives if publication.listed.get(one.oid) or (one.kind == "p" and not is_whole)
        if one.oid in publication.listed
    ]  # fmt: skip
    leaves = [one for one in relatives if one.kind == "r"]
    lacking = leaves if unfit else [one for one in leaves if one.oid not in published]
    if is_whole:
        lacking = [root] if lacking or not leaves else []
    lacking = [one for one in lacking if one in unfit or one.oid not in publication.listed]
    statements = changes + _alter("DROP", unfit) + _alter("ADD", lacking)
    if statements:
        script += Script((locked(table, "ACCESS EXCLUSIVE" if changes else "SHARE ROW EXCLUSIVE", statements),))
    if any(change.endswith(" FULL") for change in changes):
        script += noting("full_identity", "With REPLICA IDENTITY FULL, each update and delete logs the whole old row.")
    if statements and (table.parts or root.kind == "p") and (changes or not is_whole):
        script += noting("later_parts", "A partition or child that is added later needs prepare again.")
    (level,) = connection.query("SHOW wal_level")[0]
    if level != "logical":
        script += noting("wal_level", f"wal_level is {level}, so the log cannot be read yet. {WAL_LEVEL_FIX}")
    return script


def _alter(verb: str, relatives: Sequence[Relative]) -> list[str]:
    names = ", ".join(f"ONLY {one.sql}" for one in relatives)
    return [f"ALTER PUBLICATION tidegate {verb} TABLE {names}"] if relatives else []


def _settle_publication(connection: Connection, publication: _Publication | None) -> Script:
    if publication is None:
        return Script(((f"CREATE PUBLICATION tidegate WITH {_SETTINGS}",),))
    if publication.is_complete:
        return Script()
    members = identities(connection, ", ".join(map(str, _published(connection) | {0})))
    if not all(identity.exists for identity in members.values()):
        raise Refusal(
            'The publication "tidegate" leaves some changes out, and publishing them would make updates fail on a'
            " table of it that has no replica identity. Run DROP PUBLICATION tidegate, then prepare again.",
            "cannot_prepare",
        )
    return Script(((f"ALTER PUBLICATION tidegate SET {_SETTINGS}",),))


def _require_publishable(connection: Connection, relative: Relative, identity: Identity, needed: str) -> None:
    generated = [name for name in identity.generated if needed == "FULL" or name in identity.columns(needed)]
    if relative.kind == "f":
        cause = "is a foreign table, whose changes are not in this server's log. Use --track checksum"
    elif relative.kind != "r":
        return
    elif not relative.is_logged:
        cause = "is UNLOGGED, so its changes are not in the log. Use ALTER TABLE ... SET LOGGED, or --track changelog"
    elif needed != identity.setting and identity.narrow_publications:
        cause = (
            f'needs another replica identity, with which the column list of publication "'
            f'{identity.narrow_publications[0]}" would make updates fail. Use --track changelog'
        )
    elif generated and connection.driver.info.server_version >= 180000:
        cause = (
            f'would have the generated column "{generated[0]}" in its replica identity, which makes updates fail.'
            " Use --track changelog"
        )
    else:
        return
    raise Refusal(f'"{relative.name.name}" {cause}.', "cannot_prepare")


def unpublish(connection: Connection, table: Table, gone: Sequence[Table]) -> Script:
    publication = _publication(connection)
    if publication is None:
        return _drop_slots(connection)
    relatives = family(connection, table)
    listed = [one for one in relatives if one.oid in publication.listed]
    published = _published(connection)
    if not listed and any(one.oid in published for one in relatives):
        raise Refusal(
            'The publication "tidegate" has it through its parent, its schema or FOR ALL TABLES. Undo the parent, or'
            " change the publication by hand.",
            "cannot_prepare",
        )
    script, restoring = _restore(connection, table, relatives, publication)
    statements = _alter("DROP", listed) + restoring
    leaving = {int(oid) for one in (table, *gone) for oid in oids(one).split(", ")}
    is_last = (published | publication.listed.keys()) <= leaving
    statements += ["DROP PUBLICATION IF EXISTS tidegate"] if is_last else []
    if statements:
        script += Script((locked(table, "ACCESS EXCLUSIVE" if restoring else "SHARE UPDATE EXCLUSIVE", statements),))
    return script + _drop_slots(connection) if is_last else script


def _restore(
    connection: Connection, table: Table, relatives: Sequence[Relative], publication: _Publication
) -> tuple[Script, list[str]]:
    known = identities(connection, oids(table))
    others = {oid: name for oid, name, updates in connection.query(PUBLISHED) if updates and name != "tidegate"}
    script, statements = Script(), []
    for one in relatives:
        if (before := publication.earlier.get(one.oid)) is None:
            continue
        if one.oid in others:
            message = f'"{one.name.name}" keeps its replica identity, which publication "{others[one.oid]}" may need.'
            script += noting("identity_kept", message)
        else:
            statements.append(f"ALTER TABLE ONLY {one.sql} REPLICA IDENTITY {known[one.oid].spelled(before)}")
        note = f"'Table ' || {_number(one)} || ' had replica identity {before}.'"
        statements.append(
            _rewrite_notes(f"array_to_string(array_remove(string_to_array({_NOTES}, chr(10)), {note}), chr(10))")
        )
    return script, statements


def _drop_slots(connection: Connection) -> Script:
    slots = connection.query(f"SELECT slot_name, active_pid FROM {OWN_SLOTS} ORDER BY 1")
    for name, reader in slots:
        if reader:
            raise BusyError(
                f'Slot "{name}" is being read (by server process {reader}). Stop that sync, then undo again.',
                "slot_active",
            )
    return Script(tuple((f"SELECT pg_drop_replication_slot({dialect.text(name)})",) for name, _ in slots))
