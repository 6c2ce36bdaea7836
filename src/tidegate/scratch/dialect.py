"""DuckDB's SQL and types, and its conversions to and from the text form of values."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from tidegate.model.filters import Compare, Ranges, Sha256Ranges
from tidegate.model.schema import MOMENTS, NUMBERS, TEXT, Column, Kind, TableName, Type
from tidegate.sql.brackets import bracketed, named
from tidegate.sql.dialect import Dialect, any_is_true, ascii_lower, quote
from tidegate.values import DEFAULT_SCALE, MOST_DIGITS

# The first name of each type is the one that a target column gets.
_TYPES = {
    "BOOLEAN": Type(Kind.BOOL),
    **dict.fromkeys(["SMALLINT", "TINYINT", "UTINYINT"], Type(Kind.INT, 16)),
    **dict.fromkeys(["INTEGER", "USMALLINT"], Type(Kind.INT, 32)),
    **dict.fromkeys(["BIGINT", "UINTEGER"], Type(Kind.INT, 64)),
    "UBIGINT": Type(Kind.DECIMAL, 20, 0),
    **dict.fromkeys(["HUGEINT", "UHUGEINT"], Type(Kind.DECIMAL, 39, 0)),
    "BIGNUM": Type(Kind.DECIMAL, None, 0),
    "FLOAT": Type(Kind.FLOAT, 32),
    "DOUBLE": Type(Kind.FLOAT, 64),
    "VARCHAR": TEXT,
    "BLOB": Type(Kind.BINARY),
    "DATE": Type(Kind.DATE),
    "TIME": Type(Kind.TIME, 6),
    "TIME_NS": Type(Kind.TIME, 9),
    "TIME WITH TIME ZONE": Type(Kind.TIMETZ, 6),
    "TIMESTAMP": Type(Kind.TIMESTAMP, 6),
    "TIMESTAMP_S": Type(Kind.TIMESTAMP, 0),
    "TIMESTAMP_MS": Type(Kind.TIMESTAMP, 3),
    "TIMESTAMP_NS": Type(Kind.TIMESTAMP, 9),
    "TIMESTAMP WITH TIME ZONE": Type(Kind.TIMESTAMPTZ, 6),
    "TIMESTAMPTZ_NS": Type(Kind.TIMESTAMPTZ, 9),
    "INTERVAL": Type(Kind.INTERVAL, 6),
    "UUID": Type(Kind.UUID),
    "JSON": Type(Kind.JSON),
}
_BARE_IN_JSON = (Kind.INT, Kind.FLOAT, Kind.BOOL)
DOES_NOT_FIT = "tidegate misfit"


def column_of(name: str, native: str, nullable: bool = True) -> Column:
    if array := re.fullmatch(r"(.*)(\[\d*\])", native, re.DOTALL):
        item = column_of(name, array[1])
        if item.type.item or (item.type.kind is Kind.JSON and item.native != "JSON"):
            type = Type(Kind.JSON)  # the items are lists or other nested values
        else:
            type = Type(Kind.LIST, item=item.type)
    elif native.startswith("ENUM("):
        type = TEXT
        native = "VARCHAR"
    elif digits := re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", native):
        type = Type(Kind.DECIMAL, int(digits[1]), int(digits[2]))
    elif native in _TYPES:
        type = _TYPES[native]
    elif native.startswith(("STRUCT", "MAP", "UNION", "TUPLE", "VARIANT")):
        type = Type(Kind.JSON)
    else:
        type = Type(Kind.OTHER)
    return Column(name, type, native, nullable=nullable)


def _item(column: Column) -> Column:
    return column_of(column.name, column.native.rpartition("[")[0])


def _or_error(converted: str, value: str, number: int) -> str:
    return f"coalesce({converted}, error('{DOES_NOT_FIT} {number} ' || {value}))"


class DuckDBDialect(Dialect):
    name = "duckdb"
    title = "DuckDB"
    indexed_ranges = 4

    def __init__(self, catalog: str) -> None:
        self._catalog = catalog

    def table(self, name: TableName) -> str:
        # Without the catalog, a schema that has the file's name would be ambiguous.
        return f"{quote(self._catalog)}.{super().table(name)}"

    def fold(self, name: str) -> str:
        return ascii_lower(name)

    def column(self, name: str, type: Type) -> Column:
        if type.item:
            return column_of(name, self.column(name, type.item).native + "[]")
        if type.kind is Kind.DECIMAL:
            scale = DEFAULT_SCALE if type.scale is None else type.scale
            if type.size and type.size <= MOST_DIGITS:
                return column_of(name, f"DECIMAL({type.size},{scale})")
            if type.size is not None:
                scale = min(scale, DEFAULT_SCALE)
            return column_of(name, f"DECIMAL({MOST_DIGITS},{scale})")
        holding = (
            native
            for native, known in _TYPES.items()
            if known.kind is type.kind and known.holds(type)
        )
        return column_of(name, next(holding, "VARCHAR"))

    def render(self, value: str, column: Column) -> str:
        # Use the stored type: a value's text is the same when a wider type is asked for.
        column = column_of(column.name, column.native)
        kind = column.type.kind
        plain = f"CAST({value} AS VARCHAR)"
        if column.type.item:
            item = _item(column)
            item_text = self.render("item", item)
            if item.type.kind not in _BARE_IN_JSON:
                item_text = f"CAST(to_json({item_text}) AS VARCHAR)"
            elif item.type.kind is Kind.FLOAT:
                quoted = f"""'"' || {item_text} || '"'"""
                item_text = f"CASE WHEN isfinite(item) THEN {item_text} ELSE {quoted} END"
            else:
                item_text = "CAST(item AS VARCHAR)"
            items = f"list_transform({value}, lambda item: coalesce({item_text}, 'null'))"
            return (
                f"CASE WHEN {value} IS NOT NULL THEN '[' || coalesce(array_to_string({items},"
                " ','), '') || ']' END"
            )
        if kind is Kind.BOOL:
            return f"CASE {value} WHEN true THEN 't' WHEN false THEN 'f' END"
        if kind is Kind.FLOAT:
            not_finite = (
                f"CASE WHEN isnan({value}) THEN 'NaN' ELSE replace({plain}, 'inf', 'Infinity') END"
            )
            return f"CASE WHEN isfinite({value}) THEN {plain} ELSE {not_finite} END"
        if kind is Kind.DECIMAL and column.type.size == column.type.scale:
            return f"replace({plain}, '.', '0.')"
        if kind is Kind.BINARY:
            return rf"'\x' || lower(hex({value}))"
        if kind in MOMENTS and (column.type.size or 0) <= 6:
            # Convert through a plain timestamp, which needs no calendar and is much faster.
            if kind is Kind.TIMESTAMPTZ:
                utc = f"CAST(make_timestamp(epoch_us({value})) AS VARCHAR) || '+00'"
                plain = f"CASE WHEN isfinite({value}) THEN {utc} ELSE {plain} END"
            is_bc = (
                f"{value} < CAST('0001-01-01 00:00:00+00' AS {column.native}) AND isfinite({value})"
            )
            return f"CASE WHEN {is_bc} THEN replace({plain}, ' (BC)', '') || ' BC' ELSE {plain} END"
        if kind is Kind.TIMESTAMPTZ:  # with nanoseconds
            utc = f"CAST(make_timestamp_ns(epoch_ns({value})) AS VARCHAR) || '+00'"
            return f"CASE WHEN suffix({plain}, 'infinity') THEN {plain} ELSE {utc} END"
        if kind is Kind.INTERVAL:
            return _iso_interval(value)
        if kind is Kind.JSON and column.native != "JSON":
            return (
                f"CASE WHEN {value} IS NOT NULL THEN {self._document(value, column.native, 0)} END"
            )
        return plain

    def _document(self, value: str, native: str, depth: int) -> str:
        """Return SQL that renders a nested value as JSON.

        `to_json` is not used, because it rounds the numbers in JSON and VARIANT members.
        """
        item = f"item{depth}"
        container, members, _ = bracketed(native)

        def inner(value: str, native: str) -> str:
            return self._document(value, native, depth + 1)

        def each(items: str, expression: str) -> str:
            transformed = f"list_transform({items}, lambda {item}: {expression})"
            return f"coalesce(array_to_string({transformed}, ','), '')"

        def field(function: str, name: str, native: str) -> str:
            label = self.text(json.dumps(name, ensure_ascii=False) + ":")
            return f"{label} || {inner(f'{function}({value}, {self.text(name)})', native)}"

        if native.endswith("]"):
            text = f"'[' || {each(value, inner(item, native.rpartition('[')[0]))} || ']'"
        elif container == "STRUCT":
            fields = ", ".join(field("struct_extract", *named(member)) for member in members)
            text = f"'{{' || concat_ws(',', {fields or 'NULL'}) || '}}'"
        elif container == "TUPLE":
            fields = ", ".join(
                inner(f"({value})[{position}]", member)
                for position, member in enumerate(members, 1)
            )
            text = f"'[' || concat_ws(',', {fields or 'NULL'}) || ']'"
        elif container == "UNION":
            cases = (
                f"WHEN {self.text(member_parts[0])} THEN {field('union_extract', *member_parts)}"
                for member_parts in map(named, members)
            )
            text = f"'{{' || CASE union_tag({value}) {' '.join(cases)} END || '}}'"
        elif container == "MAP":
            key = self.render(f"struct_extract({item}, 'key')", column_of("", members[0]))
            entry_value = inner(f"struct_extract({item}, 'value')", members[1])
            entry = f"CAST(to_json({key}) AS VARCHAR) || ':' || {entry_value}"
            text = f"'{{' || {each(f'map_entries({value})', entry)} || '}}'"
        else:
            text = self._scalar_in_document(value, column_of("", native))
        return f"CASE WHEN {value} IS NULL THEN 'null' ELSE {text} END"

    def _scalar_in_document(self, value: str, column: Column) -> str:
        if column.type.kind in (Kind.JSON, Kind.BOOL):
            return f"CAST(CAST({value} AS JSON) AS VARCHAR)"
        text = self.render(value, column)
        quoted = f"CAST(to_json({text}) AS VARCHAR)"
        if column.type.kind is Kind.FLOAT:
            return f"CASE WHEN isfinite({value}) THEN {text} ELSE {quoted} END"
        return text if column.type.kind in NUMBERS else quoted

    def parse(self, value: str, column: Column, number: int) -> str:
        """Return SQL that does the inverse of `render`.

        A value that does not parse raises an error that carries `number`.
        """
        kind = column.type.kind
        text = value
        if column.type.item:
            if column.type.item.kind in _BARE_IN_JSON:  # the JSON reader would lose -0
                items = f"""CAST(replace({value}, '"', '') AS VARCHAR[])"""
            else:
                items = f"""from_json({value}, '["VARCHAR"]')"""
            return (
                f"list_transform({items}, lambda item: {self.parse('item', _item(column), number)})"
            )
        if column.native == "VARCHAR":
            return value
        if kind is Kind.BINARY:
            return f"unhex({value}[3:])"
        if kind in MOMENTS:  # DuckDB would silently drop a trailing BC
            moved = rf"regexp_replace({value}, '^([\d-]+)(.*) BC$', '\1 (BC)\2')"
            text = f"CASE WHEN suffix({value}, 'C') THEN {moved} ELSE {value} END"
        if kind is Kind.INTERVAL:
            parsed = _parse_interval(value)
        else:
            parsed = f"TRY_CAST({text} AS {column.native})"
        if kind is Kind.JSON and column.native != "JSON":
            parsed = f"TRY_CAST(TRY_CAST({text} AS JSON) AS {column.native})"
        if column.native == "BIGNUM" or (
            kind in (Kind.JSON, Kind.OTHER) and column.native != "JSON"
        ):
            # These casts silently round numbers and drop fields.
            parsed = f"CASE WHEN {self.render(parsed, column)} = {value} THEN {parsed} END"
        return _or_error(parsed, value, number)

    def cast(self, value: str, column: Column, number: int) -> str:
        """Like `parse`, for a value that has a type of the same kind already."""
        return _or_error(f"TRY_CAST({value} AS {column.native})", value, number)

    def unfit(self, type: Type) -> str | None:
        # More dimensions than one, or a lower bound.
        return r"^\[(\[|-?\d+:)" if type.item else None

    def differ(self, columns: Sequence[Column], left: str, right: str) -> str:
        def exactly(alias: str, column: Column) -> str:
            value = f"{alias}.{quote(column.name)}"
            if column.collation:
                return f"encode({value})"
            inexact = re.search("FLOAT|DOUBLE|INTERVAL|TIME WITH|VARIANT", column.native)
            return f"CAST({value} AS VARCHAR)" if inexact else value

        tests = [
            f"{exactly(left, column)} IS DISTINCT FROM {exactly(right, column)}"
            for column in columns
        ]
        return any_is_true(tests)

    def compare(self, column: Column, test: Compare) -> str:
        # A time with a zone and one without are compared in UTC, whatever the session's zone is.
        value = test.value
        if (
            isinstance(value, datetime)
            and column.type.kind is Kind.TIMESTAMPTZ
            and not value.tzinfo
        ):
            test = replace(test, value=value.replace(tzinfo=UTC))
        elif isinstance(value, datetime) and column.type.kind is Kind.TIMESTAMP and value.tzinfo:
            test = replace(test, value=value.astimezone(UTC).replace(tzinfo=None))
        return super().compare(column, test)

    def microseconds(self, instant: str) -> str:
        return f"coalesce(epoch_us({instant}), 0)"

    def from_microseconds(self, number: str) -> str:
        return f"make_timestamptz(CAST({number} AS BIGINT))"

    def _row_text(self, columns: Sequence[Column], prefix: str) -> str:
        texts = (self.render(prefix + quote(column.name), column) for column in columns)
        parts = (f"coalesce(replace({text}, '|', '||') || '|,', '|-')" for text in texts)
        # A chain of || would pass DuckDB's limit on the depth of an expression.
        return f"concat({', '.join(parts)})"

    def fingerprint(self, columns: Sequence[Column], alias: str) -> str:
        return f"md5_number({self._row_text(columns, f'{alias}.')})"

    def digest(self, columns: Sequence[Column]) -> str:
        return f"coalesce(sum(md5_number_lower({self._row_text(columns, '')})), 0)"

    def text_digest(self, columns: Sequence[Column]) -> str:
        """See `Snapshot.digest_text`."""
        digits = f"left(md5({self._row_text(columns, '')}), 15)"
        return f"coalesce(sum(CAST('0x' || {digits} AS BIGINT)), 0)"

    def hash_range(self, columns: Sequence[Column], ranges: Ranges) -> str:
        joined = ", '|', ".join(f"CAST({quote(column.name)} AS VARCHAR)" for column in columns)
        function = "sha256" if isinstance(ranges, Sha256Ranges) else "md5"
        return (
            f"(CAST('0x' || left({function}(concat({joined})), 15) AS BIGINT) >>"
            f" {60 - ranges.bits})"
        )


def _iso_interval(value: str) -> str:
    def part(unit: str, letter: str) -> str:
        return f"coalesce(nullif(date_part('{unit}', {value}), 0) || '{letter}', '')"

    micros = f"date_part('microseconds', {value})"
    number = f"rtrim(rtrim(CAST(CAST({micros} AS DECIMAL(9, 0)) * 0.000001 AS VARCHAR), '0'), '.')"
    clock = (
        f"{part('hour', 'H')} || {part('minute', 'M')} || CASE WHEN {micros} = 0 THEN '' ELSE"
        f" {number} || 'S' END"
    )
    whole = (
        f"{part('year', 'Y')} || {part('month', 'M')} || {part('day', 'D')} || rtrim('T' ||"
        f" {clock}, 'T')"
    )
    return f"CASE WHEN {value} IS NOT NULL THEN 'P' || coalesce(nullif({whole}, ''), 'T0S') END"


def _parse_interval(value: str) -> str:
    def part(pattern: str, type: str = "BIGINT") -> str:
        return f"coalesce(CAST(nullif(regexp_extract({value}, '{pattern}', 1), '') AS {type}), 0)"

    months = part(r"(-?\d+)Y") + " * 12 + " + part(r"^[^T]*?(-?\d+)M")
    minutes = part(r"(-?\d+)H") + " * 60 + " + part(r"T.*?(-?\d+)M")
    micros = (
        f"({minutes}) * 60000000 + CAST({part(r'(-?[0-9.]+)S', 'DECIMAL(24, 6)')} * 1000000 AS"
        " BIGINT)"
    )
    days = part(r"(-?\d+)D")
    total = (
        f"to_months(CAST({months} AS INTEGER)) + to_days(CAST({days} AS INTEGER)) +"
        f" to_microseconds({micros})"
    )
    return f"CASE WHEN prefix({value}, 'P') THEN {total} END"
