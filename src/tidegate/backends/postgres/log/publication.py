"""Whether the publication sends all of a table's changes, and what happened to the table that sends none."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tidegate.backends.postgres import catalog
from tidegate.changes import Position
from tidegate.errors import Error, LoadError
from tidegate.records import record
from tidegate.schema import Table
from tidegate.source import Row

NAME = "tidegate"

# Some columns of these catalogs came with later versions, so they are read by way of JSON.
_FACTS = f"""
WITH ours AS (SELECT xmin::text AS version, * FROM pg_publication WHERE pubname = '{NAME}'),
sent AS MATERIALIZED (
  SELECT schemaname, tablename, to_jsonb(t) AS how FROM pg_publication_tables t WHERE pubname = '{NAME}')
SELECT
  (SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot FROM ours),
  (SELECT json_object_agg(prrelid, r.oid) FROM pg_publication_rel r JOIN ours ON ours.oid = prpubid
   WHERE prrelid IN ({{family}}) OR prrelid IN (SELECT pg_partition_ancestors({{oid}}))),
  (SELECT oid || '/' || version FROM ours),
  (SELECT json_agg(json_build_object(
     'oid', c.oid::text, 'name', relname, 'file', relfilenode,
     'is_sent', how IS NOT NULL AND relpersistence = 'p' AND how ->> 'rowfilter' IS NULL AND NOT EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
          AND NOT coalesce(how -> 'attnames' ? attname, true)),
     'is_full', relreplident = 'f',
     'identity', ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
                         AND attnum = ANY((indkey::int2[])[:indnkeyatts - 1])
                       WHERE indrelid = c.oid AND indimmediate
                         AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END),
     'joined', (WITH RECURSIVE above(parent, version) AS (
                  SELECT c.oid, NULL::text UNION SELECT inhparent, i.xmin::text FROM pg_inherits i
                  JOIN above ON inhrelid = parent WHERE inhparent IN ({{family}}))
                SELECT string_agg(version, ' ' ORDER BY parent) FROM above)))
   FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
   LEFT JOIN sent ON (schemaname, tablename) = (nspname, relname) WHERE c.oid IN ({{family}}) AND relkind <> 'p'),
  (SELECT json_agg(json_build_object(
     'name', attname, 'version', a.xmin::text,
     'generated', CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid) END,
     'collation', CASE WHEN attcollation NOT IN (0, 100) THEN attcollation::regcollation::text END))
   FROM pg_attribute a LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
   WHERE attrelid = {{oid}} AND attnum > 0 AND NOT attisdropped),
  (SELECT json_agg(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = indrelid
                           AND attnum = ANY((indkey::int2[])[:indnkeyatts - 1])))
   FROM pg_index WHERE indrelid IN ({{family}}) AND NOT indimmediate AND indisunique)"""


@record
class Facts:
    sends_all: bool | None  # None if there is no publication
    leaves: Sequence[Mapping[str, Any]]  # the tables that hold its rows: itself, or its partitions and children
    generated: Mapping[str, str]  # the log has no values of these, only their expression
    collations: Mapping[str, str]
    deferred: Sequence[Sequence[str]]  # unique keys that two rows may share within a transaction
    marks: Position  # to tell later what changed


def facts(query: Callable[[str], list[Row]], table: Table) -> Facts:
    oid = catalog.oid_of(table)
    sql = _FACTS.format(oid=oid, family=", ".join([oid, *map(str, table.parts)]))
    ((sends_all, members, version, leaves, columns, deferred),) = query(sql)
    marks = {
        "table": oid,
        "publication": version,
        "members": members or {},
        "leaves": {leaf["oid"]: [leaf["file"], leaf["joined"]] for leaf in leaves or ()},
        "columns": {column["name"]: column["version"] for column in columns},
    }
    generated, collations = (
        {one["name"]: one[fact] for one in columns if one[fact]} for fact in ("generated", "collation")
    )
    return Facts(sends_all, leaves or (), generated, collations, deferred or (), marks)


def problem(table: Table, key: Sequence[str], found: Facts) -> Error | None:
    name = shlex.quote(table.name.shown("public"))
    keyed = f" --key {shlex.quote(','.join(key))}" if key and tuple(key) not in table.keys else ""
    fix = f"Run: tidegate prepare SOURCE -t {name} --track log{keyed} --apply"
    if found.sends_all is False:
        return LoadError(
            f"The publication {NAME} leaves out some kinds of change. Run: ALTER PUBLICATION {NAME} SET (publish ="
            " 'insert, update, delete, truncate', publish_via_partition_root = false)",
            "not_prepared",
        )
    for leaf in found.leaves:
        what = "It" if leaf["name"] == table.name.name else f'Its part "{leaf["name"]}"'
        if not leaf["is_sent"]:
            return LoadError(
                f"{what} is not in the publication {NAME}, with all rows and columns. {fix}", "not_prepared"
            )
        if not leaf["is_full"] and not (key and set(key) <= set(leaf["identity"])):
            needed = f"the key ({', '.join(key)})" if key else "whole rows, which a table with no key needs"
            return LoadError(f"{what} has a replica identity that does not log {needed}. {fix}", "not_prepared")
    if found.sends_all is None:
        return LoadError(f"The source has no publication {NAME}. {fix}", "not_prepared")
    for column in set(key) & found.generated.keys():
        return LoadError(
            f'The key column "{column}" is generated, and so not in the log. Use --track changelog.', "log_unavailable"
        )
    return None


def gap(found: Facts, since: Position) -> str | None:
    now = found.marks
    if since["table"] != now["table"]:
        return "the source's table was replaced"
    stayed = {
        oid: member for oid, member in since["members"].items() if oid in now["leaves"] or oid not in since["leaves"]
    }
    if since["publication"] != now["publication"] or not stayed.items() <= now["members"].items():
        return f"the publication {NAME} was altered, and may have left changes out"
    # A rewrite sends no event. One that may change values, unlike VACUUM FULL, also touches a column's definition.
    is_rewritten = any(now["leaves"].get(oid, was)[0] != was[0] for oid, was in since["leaves"].items())
    altered = [name for name, version in since["columns"].items() if now["columns"].get(name, version) != version]
    return f'the table was rewritten as "{altered[0]}" was altered' if is_rewritten and altered else None


def moved_parts(found: Facts, since: Position) -> tuple[set[str], set[str]]:
    """Those that joined the table, and those that left it. One that left and came back is in both."""
    before, now = (
        {(oid, joined) for oid, (_, joined) in marks["leaves"].items() if oid != marks["table"]}
        for marks in (since, found.marks)
    )
    return {oid for oid, _ in now - before}, {oid for oid, _ in before - now}
