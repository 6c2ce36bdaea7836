"""What PostgreSQL's catalog says about tables and columns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tidegate.backends.postgres.connection import Connection
from tidegate.backends.postgres.dialect import PostgresDialect, type_of
from tidegate.interfaces.source import CursorFacts
from tidegate.model.labels import label_in
from tidegate.model.schema import TEXT, TIMESTAMPS, Column, Kind, Listed, Table, TableName, Type

_dialect = PostgresDialect()
# Built-in types that name objects of their own database, or have no binary form. Their values are
# transferred as text.
_LOCAL = re.compile(
    r"reg\w+|aclitem|pg_(?!lsn|snapshot)\w+|gtsvector|refcursor|unknown|int2vector|oidvector"
)


def without_positions(tree: str) -> str:
    """Return SQL for a stored expression as text, without its offsets in the original statement."""
    return (
        f"regexp_replace({tree}::text, ':[a-z_]*(location|stmt_len|list_start|list_end) -?[0-9]+',"
        " '', 'g')"
    )


_TABLES = """
WITH RECURSIVE family(child, ancestor) AS (
  SELECT inhrelid, inhparent FROM pg_inherits
  UNION SELECT child, inhparent FROM family JOIN pg_inherits ON inhrelid = ancestor)
SELECT n.nspname, c.relname, c.relkind IN ('v', 'm', 'f'), above.names
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN (SELECT child, json_agg(json_build_array(nspname, relname)) AS names
           FROM family JOIN pg_class p ON p.oid = ancestor JOIN pg_namespace pn ON pn.oid = p.relnamespace
           GROUP BY child) above ON above.child = c.oid
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
ORDER BY 1, 2"""

_HAS_TABLE = """
SELECT FROM pg_class WHERE relname = {name}::name AND relkind IN ('r', 'p', 'v', 'm', 'f')
  AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = {schema}::name)"""

# The triggers of partitions and children are not looked at, so a table that has any counts too.
_HAS_TRIGGERS = """
SELECT FROM (VALUES {wanted}) wanted(schema, name) JOIN pg_namespace n ON nspname = schema
JOIN pg_class ON relnamespace = n.oid AND relname = name
WHERE relhastriggers OR relhasrules OR relhassubclass LIMIT 1"""

# Since PostgreSQL 18, attnotnull is also set for a constraint that is NOT VALID, under which old
# rows may be NULL.
NEVER_NULL = """(attnotnull AND NOT EXISTS (
  SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'n' AND NOT convalidated AND conkey[1] = attnum))"""

# A child table may drop the NOT NULL that it inherited, and nothing enforces that of a foreign
# table.
_ATTRIBUTES = f"""
SELECT attrelid, attnum::int, attname, {NEVER_NULL} AND attrelid NOT IN ({{unenforced}}), atttypid, atttypmod
FROM pg_attribute WHERE attrelid IN ({{oids}}) AND attnum > 0 AND NOT attisdropped"""

# The last value is the transaction that created the table. A dump restores columns under new
# numbers, and in a new cluster it may do so under the old oid.
_TABLE = f"""
WITH RECURSIVE own AS (
  SELECT at, c.oid, c.relkind FROM (VALUES {{wanted}}) wanted(at, schema, name)
  JOIN pg_namespace n ON n.nspname = schema JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = name
  WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f')),
parts(root, oid) AS (
  SELECT own.oid, inhrelid FROM pg_inherits JOIN own ON inhparent = own.oid
  UNION SELECT root, inhrelid FROM pg_inherits JOIN parts ON inhparent = parts.oid)
SELECT at, oid, obj_description(oid, 'pg_class'), relkind, has_table_privilege(oid, 'SELECT'), row_security_active(oid),
  CASE WHEN relkind = 'v' THEN md5(pg_get_viewdef(oid)) END,
  ARRAY(SELECT oid::bigint FROM parts WHERE root = own.oid ORDER BY 1),
  EXISTS (SELECT FROM parts JOIN pg_class p USING (oid) WHERE root = own.oid AND p.relkind = 'f'),
  ARRAY(SELECT DISTINCT attname::text FROM parts JOIN pg_attribute ON attrelid = parts.oid
        WHERE root = own.oid AND attnum > 0 AND NOT attisdropped
          AND attname NOT IN (SELECT attname FROM pg_attribute WHERE attrelid = own.oid)),
  (SELECT json_agg(names ORDER BY NOT indisprimary, indnkeyatts, indexrelid) FROM pg_index, LATERAL (
     SELECT array_agg(attname ORDER BY k.place) AS names, bool_and({NEVER_NULL}) AS required
     FROM unnest(indkey::int2[]) WITH ORDINALITY k(number, place)
     JOIN pg_attribute ON attrelid = indrelid AND attnum = k.number WHERE k.place <= indnkeyatts) keyed
   WHERE indrelid = own.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL AND required),
  (SELECT xmin::text FROM pg_attribute WHERE attrelid = own.oid AND attname = 'tableoid' AND attnum < 0)
FROM own"""

# A plain join would scan all types, of which each table has two.
_TYPE_OF_STEP = "LATERAL (SELECT * FROM pg_type WHERE oid = step.type OFFSET 0) pg_type"

# Follows domains down to their base type, and an array down to its item's.
_COLUMNS = f"""
WITH RECURSIVE step(owner, number, name, required, type, modifier, listed, depth) AS (
  SELECT *, 0, 0 FROM ({{attributes}}) given
  UNION ALL
  SELECT owner, number, name, required, CASE WHEN typtype = 'd' THEN typbasetype ELSE typelem END,
         CASE WHEN typtype = 'd' THEN typtypmod ELSE modifier END, listed + (typtype <> 'd')::int, depth + 1
  FROM step, {_TYPE_OF_STEP} WHERE typtype = 'd' OR typinput = 'array_in'::regproc)
SELECT DISTINCT ON (owner, number) owner, number, name, required, typname, modifier, listed,
  format_type(type, modifier), type < 10000 AND typtype <> 'c', scale(0::money::numeric),
  ARRAY(SELECT pg_enum.oid || ':' || enumlabel FROM pg_enum WHERE enumtypid = type ORDER BY 1),
  (SELECT string_agg(attnum::text, ',' ORDER BY attnum) FROM pg_attribute
   WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped),
  (SELECT md5({without_positions("adbin")}) FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
   WHERE adrelid = owner AND adnum = number AND attgenerated = 'v'),
  CASE WHEN typname = 'citext' THEN 'citext' ELSE (
    SELECT collname::text FROM pg_attribute JOIN pg_collation ON pg_collation.oid = attcollation
    WHERE attrelid = owner AND attnum = number AND NOT collisdeterministic) END
FROM step, {_TYPE_OF_STEP} ORDER BY owner, number, depth DESC"""

_CURSOR = """
SELECT DISTINCT ON (c.oid) c.oid, c.relkind, a.atthasdef,
  (SELECT json_agg(json_build_array(tgtype, prosrc || ' ' || replace(encode(tgargs, 'escape'), E'\\\\000', ' ')))
   FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid WHERE tgrelid = c.oid AND tgenabled IN ('O', 'A')),
  s.seqcache, s.seqincrement,
  CASE WHEN has_sequence_privilege(s.seqrelid, 'SELECT, USAGE') THEN pg_sequence_last_value(s.seqrelid) END,
  EXISTS (SELECT FROM pg_class p WHERE p.oid = ANY(family)
          AND (p.relkind = 'f' OR p.oid IN (SELECT srrelid FROM pg_subscription_rel)))
FROM (VALUES {wanted}) wanted(oid, family) JOIN pg_class c USING (oid)
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = {column}
LEFT JOIN LATERAL (
  SELECT refobjid FROM pg_depend JOIN pg_attrdef d ON d.oid = objid
  WHERE classid = 'pg_attrdef'::regclass AND d.adrelid = c.oid AND d.adnum = a.attnum
  UNION ALL SELECT objid FROM pg_depend
  WHERE classid = 'pg_class'::regclass AND refobjid = c.oid AND refobjsubid = a.attnum
  UNION ALL SELECT q.oid FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid JOIN pg_class q ON q.relkind = 'S'
  WHERE tgrelid = c.oid AND strpos(prosrc, a.attname) > 0 AND strpos(prosrc, q.relname) > 0) used(oid) ON true
LEFT JOIN pg_sequence s ON s.seqrelid = used.oid
ORDER BY c.oid, s.seqcache DESC NULLS LAST"""


def tables(connection: Connection) -> list[Listed]:
    return [
        Listed(
            TableName(schema, name),
            is_view,
            tuple(TableName(*parent) for parent in ancestors or ()),
        )
        for schema, name, is_view, ancestors in connection.query(_TABLES)
    ]


def has_table(connection: Connection, name: TableName) -> bool:
    sql = _HAS_TABLE.format(schema=_dialect.text(name.schema), name=_dialect.text(name.name))
    return bool(connection.query(sql))


def has_triggers(connection: Connection, names: Sequence[TableName]) -> bool:
    """Return whether one of the tables has a trigger, as one with a foreign key does, or a rule."""
    wanted = ", ".join(
        f"({_dialect.text(name.schema)}::name, {_dialect.text(name.name)}::name)" for name in names
    )
    return bool(connection.query(_HAS_TRIGGERS.format(wanted=wanted)))


def describe(connection: Connection, name: TableName) -> Table | None:
    """A run asks this for each table, and the queries take longer to plan than to run."""
    of_table = _TABLE.format(wanted="(0, $1::name, $2::name)")
    found = connection.query_prepared(
        of_table, _dialect.text(name.schema), _dialect.text(name.name)
    )
    if not found:
        return None
    ((_, *facts),) = found
    oid = str(facts[0])
    unenforced = oid if _is_unenforced(facts) else "0"
    attributes = _ATTRIBUTES.format(oids="$1::oid", unenforced="$2::oid")
    rows = connection.query_prepared(_COLUMNS.format(attributes=attributes), oid, unenforced)
    return _table(name, facts, [_column(row[1:]) for row in rows])


def describe_all(connection: Connection, names: Sequence[TableName]) -> dict[TableName, Table]:
    wanted = (
        f"({index}, {_dialect.text(name.schema)}::name, {_dialect.text(name.name)}::name)"
        for index, name in enumerate(names)
    )
    if not names:
        return {}
    found = connection.query(_TABLE.format(wanted=", ".join(wanted)))
    if not found:
        return {}
    oids = [str(oid) for _, oid, *_ in found]
    unenforced = [str(facts[0]) for _, *facts in found if _is_unenforced(facts)]
    attributes = _ATTRIBUTES.format(oids=", ".join(oids), unenforced=", ".join(["0", *unenforced]))
    columns: dict[int, list[Column]] = {}
    for owner, *column in connection.query(_COLUMNS.format(attributes=attributes)):
        columns.setdefault(owner, []).append(_column(column))
    return {
        names[index]: _table(names[index], facts, columns.get(facts[0], []))
        for index, *facts in sorted(found)
    }


def _is_unenforced(facts: Sequence[Any]) -> bool:
    """Whether a table may have NULL in a column that is NOT NULL. See `_ATTRIBUTES`."""
    _, _, kind, _, _, _, parts, *_ = facts
    return bool(kind == "f" or (kind == "r" and parts))


def _table(name: TableName, facts: Sequence[Any], columns: Sequence[Column]) -> Table:
    oid, comment, *rest = facts
    (
        kind,
        readable,
        hides_rows,
        definition,
        parts,
        has_foreign_part,
        child_columns,
        keys,
        created_by,
    ) = rest
    inherited = kind == "r" and bool(parts)
    caveat = (
        f"Child tables have columns that this table lacks ({', '.join(child_columns)}); load them"
        " by name."
    )
    return Table(
        name,
        tuple(
            replace(column, identity=f"{oid}.{created_by or 0}.{number_of(column)}")
            for column in columns
        ),
        keys=tuple(map(tuple, keys or ())),
        keys_hold=not inherited,
        is_view=kind in "vmf",
        has_row_versions=kind in "rpm" and readable and not has_foreign_part,
        hides_rows=hides_rows,
        lineage=f"{oid}:{definition or ''}",
        definition=(f"row security {'on' if hides_rows else 'off'}",),
        parts=tuple(parts),
        label=label_in(comment),
        caveats=(caveat,) if child_columns else (),
    )


def describe_query(connection: Connection, sql: str) -> tuple[Column, ...]:
    results = connection.result_columns(f"SELECT * FROM ({sql}\n) AS query LIMIT 0")
    attributes = " UNION ALL ".join(
        f"SELECT 0, {number}, {_dialect.text(name)}::name, false, {oid}::oid, {modifier}"
        for number, (name, oid, modifier) in enumerate(results)
    )
    if not results:
        return ()
    rows = connection.query(_COLUMNS.format(attributes=attributes))
    columns = (_column(row[1:]) for row in rows)
    # A query's column has no stable position, so drop the number from its lineage.
    return tuple(replace(column, lineage=column.lineage[1:]) for column in columns)


def _column(row: Sequence[Any]) -> Column:
    number, name, required, type_name, modifier, array_depth, native, built_in, *details = row
    money_scale, labels, fields, expression, collation = details
    type = type_of(type_name, modifier, money_scale)
    local = ""
    # A cast to or from a type that pads or rounds changes values, and so does a composite's new
    # field.
    if type_name == "bpchar" or _dialect.unaltered(Column(name, type, native)):
        form = native
    else:
        form = fields or ""
    if not built_in or _LOCAL.fullmatch(type_name) or array_depth > 1:
        if array_depth == 0:
            local = native
        elif array_depth == 1:
            local = f"{native}[]"
        type = TEXT if labels else Type(Kind.OTHER)
        native = "text"
    if array_depth == 1:
        type = Type(Kind.LIST, item=type)
        native = f"{native}[]"
    lineage = [str(number), f"form {form}", *labels]
    if expression:  # a virtual column's new expression changes every value, and writes nothing
        lineage.append(f"computed {expression}")
    return Column(
        name=name,
        type=type,
        native=native,
        nullable=not required,
        lineage=tuple(lineage),
        local=local,
        collation=collation or "",
    )


def collations(connection: Connection, table: Table) -> dict[str, str]:
    """Return the collation, as SQL, of each column that does not use the database's default."""
    return dict(
        connection.query(
            "SELECT attname, attcollation::regcollation::text FROM pg_attribute"
            f" WHERE attrelid = {oid_of(table)} AND attnum > 0 AND NOT attisdropped"
            " AND attcollation NOT IN (0, 100)"
        )
    )


def number_of(column: Column) -> int:
    """The `attnum` of a table's column."""
    return int(column.lineage[0])


def oid_of(table: Table) -> str:
    return "0" if table.query else table.lineage.partition(":")[0]


def cursor_facts(
    connection: Connection, tables: Sequence[Table], name: str
) -> dict[TableName, CursorFacts]:
    """Return the cursor facts of each table that has a column of this name."""
    tables = [table for table in tables if table.find(name)]
    wanted = (
        f"({oid_of(table)}::oid, ARRAY[{', '.join([oid_of(table), *map(str, table.parts)])}]::oid[])"
        for table in tables
    )
    sql = _CURSOR.format(column=_dialect.text(name), wanted=", ".join(wanted))
    found = None
    if not all(table.query for table in tables):
        found = connection.query_if_allowed(sql)
    by_oid = {str(oid): facts for oid, *facts in found or ()}
    return {
        table.name: _cursor_facts(table, table.column(name), by_oid.get(oid_of(table)))
        for table in tables
    }


def _cursor_facts(table: Table, column: Column, found: Sequence[Any] | None) -> CursorFacts:
    if table.query:
        return CursorFacts(column.type.kind)
    if not found:
        unknown = None
        if column.type.kind not in TIMESTAMPS:
            unknown = "the catalog does not show whether a sequence is cached"
        return CursorFacts(column.type.kind, unordered=unknown)
    kind, has_default, triggers, cache, increment, last_value, is_remote = found
    assigns = re.compile(
        rf'new\."?{re.escape(column.name)}"?\s*:?=|\s{re.escape(column.name)}\s*$', re.IGNORECASE
    )
    events = 0
    for flags, source in triggers or ():
        if flags & 3 == 3 and assigns.search(source):  # BEFORE ... FOR EACH ROW
            events |= flags
    on_insert = events & 4
    on_update = events & 16
    unordered = None
    if kind == "m":
        unordered = "a materialized view gains rows when it is refreshed, whatever their stamps"
    elif is_remote:
        unordered = (
            "its rows are written on another server, whose open transactions cannot be listed"
        )
    elif cache and cache > 1:
        unordered = (
            f"its sequence has CACHE {cache}, so sessions use values out of order (CACHE 1 avoids"
            " that)"
        )
    elif increment and increment < 0:
        unordered = "its sequence counts down"
    is_maintained = bool(on_update and (on_insert or has_default))
    return CursorFacts(
        kind=column.type.kind, kept=is_maintained, unordered=unordered, highest_issued=last_value
    )
