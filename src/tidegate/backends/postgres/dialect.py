"""PostgreSQL's SQL and types."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tidegate.model.filters import Ranges, Sha256Ranges
from tidegate.model.schema import MOMENTS, NUMBERS, TEXT, Column, Kind, Type
from tidegate.sql.dialect import Dialect, quote

_SIZED = {
    "int2": Type(Kind.INT, 16),
    "int4": Type(Kind.INT, 32),
    "int8": Type(Kind.INT, 64),
    "oid": Type(Kind.INT, 64),
    "float4": Type(Kind.FLOAT, 32),
    "float8": Type(Kind.FLOAT, 64),
    "bool": Type(Kind.BOOL),
    "text": TEXT,
    "name": Type(Kind.TEXT, 63),
    "bytea": Type(Kind.BINARY),
    "date": Type(Kind.DATE),
    "uuid": Type(Kind.UUID),
    "json": Type(Kind.JSON),
    "jsonb": Type(Kind.JSON),
}
_TIMES = {
    kind.value: kind
    for kind in (Kind.TIME, Kind.TIMETZ, Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.INTERVAL)
}
_NATIVE = {
    Kind.BOOL: "boolean",
    Kind.BINARY: "bytea",
    Kind.DATE: "date",
    Kind.TIME: "time without time zone",
    Kind.TIMETZ: "time with time zone",
    Kind.TIMESTAMP: "timestamp without time zone",
    Kind.TIMESTAMPTZ: "timestamp with time zone",
    Kind.INTERVAL: "interval",
    Kind.UUID: "uuid",
    Kind.JSON: "json",  # jsonb would reorder keys and drop repeated ones
}

_PLAIN_TEXT = re.compile(r"text|character varying.*")

# DuckDB's JSON allows NaN, Infinity and a trailing comma, and its calendar is longer at both ends.
_LAX_JSON = r"""(?s)\x00|^([^"]|"([^"\\]|\\.)*")*((?i:nan|inf)|,\s*[\]}])"""
_FAR_DATE = r"^(\d{5,}|[5-9]\d{3}|4[89]\d\d|47[2-9]\d|471[4-9])-.* BC$|^58(8\d\d|7[5-9]\d|749)\d\d-"
# Patterns by an interval type's last field. The type drops all smaller units.
_INTERVAL_FIELDS = {
    "year": r"(-?\d+Y)?",
    "month": "[^DT]*",
    "day": "[^T]*",
    "hour": "[^T]*(T.*H)?",
    "minute": "[^S]*",
}


def type_of(name: str, modifier: int, money_scale: int) -> Type:
    """Return the neutral type for a built-in type, from its name in `pg_type` and its modifier."""
    if name in _TIMES:
        return Type(_TIMES[name], 6 if modifier < 0 else min(modifier & 0xFFFF, 6))
    if name in ("varchar", "bpchar"):
        return Type(Kind.TEXT, modifier - 4 if modifier >= 0 else None)
    if name == "money":
        return Type(Kind.DECIMAL, 19, money_scale)
    if name == "numeric" and modifier >= 0:
        digits = (modifier - 4) >> 16
        scale = (((modifier - 4) & 0x7FF) ^ 1024) - 1024  # a signed number of 11 bits
        return Type(Kind.DECIMAL, max(digits, scale, digits - scale), max(scale, 0))
    if name == "numeric":
        return Type(Kind.DECIMAL)
    return _SIZED.get(name, Type(Kind.OTHER))


class PostgresDialect(Dialect):
    name = "postgres"
    title = "PostgreSQL"
    seeks_rows = True

    def fold(self, name: str) -> str:
        return name.encode()[:63].decode(errors="ignore")

    def text(self, value: str) -> str:
        literal = super().text(value)
        if "\\" in value:
            # E'' reads the same whatever standard_conforming_strings is.
            return "E" + literal.replace("\\", "\\\\")
        return literal

    def column(self, name: str, type: Type) -> Column:
        if type.item:
            item = self.column(name, type.item)
            return Column(name, Type(Kind.LIST, item=item.type), f"{item.native}[]")
        if type.kind is Kind.INT:
            return Column(
                name, type, {16: "smallint", 32: "integer"}.get(type.size or 64, "bigint")
            )
        if type.kind is Kind.FLOAT:
            return Column(name, type, "real" if type.size == 32 else "double precision")
        if type.kind is Kind.DECIMAL:
            if type.size is None or type.size > 1000:
                return Column(name, Type(Kind.DECIMAL), "numeric")
            return Column(name, type, f"numeric({type.size},{type.scale})")
        if type.kind in _NATIVE:
            return Column(
                name, Type(type.kind, 6 if type.kind.value in _TIMES else None), _NATIVE[type.kind]
            )
        return Column(name, TEXT, "text")

    def render(self, value: str, column: Column) -> str:
        if column.native.startswith("money"):
            value = f"CAST({value} AS {column.native.replace('money', 'numeric')})"
        item = column.type.item
        if item is None:
            return value
        items = value
        is_number_or_bool = item.kind in (Kind.INT, Kind.FLOAT, Kind.BOOL)
        if not is_number_or_bool and not column.native.startswith("character"):
            items = f"CAST({value} AS text[])"
        elif column.native == "oid[]":
            items = f"CAST({value} AS bigint[])"
        # JSON has no place for a lower bound other than 1. Such a value stays a literal, which
        # starts "[0:".
        literal = f"CAST({value} AS text)"
        return (
            f"CASE WHEN array_dims({value}) ~ '[[](?!1:)' THEN {literal} ELSE"
            f" CAST(to_json({items}) AS text) END"
        )

    def as_text(self, value: str, column: Column) -> str:
        """Like `render`, as an expression whose type is text."""
        rendered = self.render(value, column)
        is_text = _PLAIN_TEXT.fullmatch(column.native) and column.type.kind is Kind.TEXT
        if column.type.item or (is_text and not column.local):
            return rendered
        if column.type.kind in NUMBERS | MOMENTS:
            return f"CAST({rendered} AS text)"
        # concat prints the value as COPY does, which a cast may not. IS NULL would also be true for
        # a composite of NULLs.
        return f"CASE WHEN num_nulls({value}) = 0 THEN concat({rendered}) END"

    def printed(self, value: str, column: Column) -> str:
        """Return an expression that prints as `value` would in a session in UTC."""
        return value

    def _all_printed(self, columns: Sequence[Column], prefix: str = "") -> list[str]:
        return [self.printed(prefix + quote(column.name), column) for column in columns]

    def key_text(self, value: str, column: Column) -> str:
        return super().key_text(self.printed(value, column), column)

    def unfit(self, type: Type) -> str | None:
        if type.kind in MOMENTS:
            return _FAR_DATE
        return {Kind.TEXT: "\0", Kind.OTHER: "\0", Kind.JSON: _LAX_JSON}.get(type.kind)

    def unaltered(self, column: Column) -> str | None:
        native = column.native.removesuffix("[]")
        if padded := re.fullmatch(r"character\((\d{1,3})\)", native):
            return f"(?s:.{{{padded[1]}}})"
        if rounded := re.fullmatch(r"numeric\(\d+,-(\d+)\)", native):
            return rf"NaN|(0|-?\d+0{{{rounded[1]}}})(\.0*)?"
        if native.startswith("interval ") and (
            fields := _INTERVAL_FIELDS.get(native.rpartition(" ")[2])
        ):
            return f"PT0S|P{fields}"
        return {'"char"': "[[:ascii:]]?", "name": "[[:ascii:]]{0,63}|.{0,15}"}.get(native)

    def respells_json(self, column: Column) -> bool:
        return column.native == "jsonb"

    def equal_or_null(self, left: str, right: str) -> str:
        # IS NOT DISTINCT FROM can be neither hashed nor sorted. Arrays can, and they match NULL
        # items.
        return f"ARRAY[{left}] = ARRAY[{right}]"

    def differ(self, columns: Sequence[Column], left: str, right: str) -> str:
        # Compares stored bytes, so it needs no equality operator, which json and point lack.
        def row(alias: str) -> str:
            values = []
            for column in columns:
                value = f"{alias}.{quote(column.name)}"
                # A tsquery's padding depends on whether it arrived as text.
                if "tsquery" in column.native:
                    value += "::text"
                values.append(value)
            return ", ".join(values)

        return f"record_image_ne(ROW({row(left)}), ROW({row(right)}))"

    def fingerprint(self, columns: Sequence[Column], alias: str) -> str:
        values = self._all_printed(columns, prefix=f"{alias}." if alias else "")
        return f"CAST(md5(CAST(ROW({', '.join(values)}) AS text)) AS uuid)"

    def digest(self, columns: Sequence[Column]) -> str:
        # Over text, because the types' own hashes are not exact: numeric 5 and -5 hash alike.
        values = ", ".join(self._all_printed(columns))
        row = f'CAST(ROW({values}) AS text) COLLATE "C"'
        return f"coalesce(sum(hashtextextended({row}, 0)), 0)"

    def text_digest(self, columns: Sequence[Column]) -> str:
        """See `Snapshot.digest_text`."""
        parts = []
        for column in columns:
            text = f'({self.as_text(quote(column.name), column)}) COLLATE "C"'
            parts.append(f"coalesce(replace({text}, '|', '||') || '|,', '|-')")
        row = f"array_to_string(ARRAY[{', '.join(parts)}], '')"
        digits = f"left(md5(convert_to({row}, 'UTF8')), 15)"
        return f"coalesce(sum(CAST(CAST('x' || {digits} AS bit(60)) AS bigint)), 0)"

    def ordered(self, value: str, column: Column, kind: Kind) -> str:
        if kind in NUMBERS and (column.type.kind not in NUMBERS or column.native == "money"):
            return f"CAST({value} AS numeric)"
        return super().ordered(value, column, kind)

    def hash_range(self, columns: Sequence[Column], ranges: Ranges) -> str:
        # concat prints a value as COPY does, which a cast does not: it would strip the padding of
        # char(n).
        joined = ", '|', ".join(self._all_printed(columns))
        data = f"convert_to(concat({joined}), 'UTF8')"
        if isinstance(ranges, Sha256Ranges):
            digits = f"encode(sha256({data}), 'hex')"
        else:
            digits = f"md5({data})"
        return f"(CAST(CAST('x' || left({digits}, 15) AS bit(60)) AS bigint) >> {60 - ranges.bits})"
