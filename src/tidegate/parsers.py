"""Checking the value of one option. Each raises a `ValueError` that says what the option takes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

USUAL_HISTORY = 20

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
NUMBER = r"\d{1,20}(?:\.\d{1,20})?"


class History(NamedTuple):
    """The names of the columns that `scd2` adds."""

    version_key: str = "version_key"
    valid_from: str = "valid_from"
    valid_to: str = "valid_to"
    is_current: str = "is_current"


def duration(text: str) -> timedelta:
    match = re.fullmatch(rf"({NUMBER}) ?(ms|s|m|h|d|w)", text)
    if not match or float(match[1]) * _SECONDS[match[2]] > 1e11:
        raise ValueError("a duration such as 30s, 10m, 3h or 2d")
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2]])


def share(text: str) -> float:
    match = re.fullmatch(rf"({NUMBER})(%?)", text)
    value = float(match[1]) / (100 if match[2] else 1) if match else 2
    if value > 1:
        raise ValueError("a share such as 0.5 or 50%")
    return value


def size(text: str) -> int:
    """In bytes."""
    match = re.fullmatch(rf"({NUMBER}) ?([KMGT])(I?)B", text.upper())
    if not match:
        raise ValueError("a size such as 500MB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (" KMGT".index(match[2])))


def nonempty(value: object) -> str:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}".rstrip("0").rstrip(".") + "s"
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal) or not str(value).strip():
        raise ValueError("a value that is not empty")
    if "\0" in str(value):
        raise ValueError("text without NUL characters")
    return str(value)


def path(value: object) -> str:
    return nonempty(os.fspath(value) if isinstance(value, os.PathLike) else value)


def column_names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        parts = [part.strip() for part in re.findall(r'(?:"[^"]*"|[^,])+', value)]
        value = [part[1:-1].replace('""', '"') if re.fullmatch(r'".+"', part) else part for part in parts]
    if not isinstance(value, list | tuple) or not value or len(set(map(nonempty, value))) < len(value):
        raise ValueError("column names, each once, such as a,b")
    return tuple(map(nonempty, value))


def names_or_none(value: object) -> tuple[str, ...]:
    return () if value in ("", [], ()) else column_names(value)


def history_names(value: object) -> tuple[tuple[str, str], ...]:
    entries = [value] if isinstance(value, str) else list(value.items()) if isinstance(value, Mapping) else value
    if isinstance(entries, list | tuple):
        entries = [part for entry in entries for part in (column_names(entry) if isinstance(entry, str) else [entry])]
        pairs = [entry.split("=", 1) if isinstance(entry, str) else entry for entry in entries]
        if len(pairs) == 4 and all(len(pair) == 1 for pair in pairs):
            pairs = [(old, new) for old, (new,) in zip(History._fields, pairs, strict=True)]
        if all(len(pair) == 2 and pair[0] in History._fields for pair in pairs):
            renamed = {old: nonempty(new) for old, new in pairs}
            if len({name.lower() for name in History(**renamed)}) == 4:
                return tuple(sorted(renamed.items()))
    raise ValueError(f"different new names for any of {', '.join(History._fields)}, such as valid_to=ends_at")


def zone(text: str) -> None:
    from zoneinfo import ZoneInfo

    try:
        ZoneInfo(text)
    except (KeyError, ValueError, OSError):
        raise ValueError("a time zone's name, such as Europe/Berlin") from None


def delimiter(value: object) -> str:
    mark = "\t" if value in ("tab", "\\t") else value
    if not isinstance(mark, str) or not re.fullmatch(r"[\x01-\x7f]", mark) or mark in '"\r\n' or mark.isalnum():
        raise ValueError("one ASCII mark, such as ; or |, or the word tab")
    return mark


def encoding(text: str) -> None:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise ValueError("an encoding's name, such as utf-8, cp1252 or shift_jis") from None


def code(value: object) -> str | Callable[[Any], Any]:
    return value if callable(value) else nonempty(value)


def engine(value: object) -> object:
    if hasattr(value, "createDataFrame"):  # a SparkSession, known without importing Spark
        return value
    if not isinstance(value, str) or not re.fullmatch(r"local(-cluster)?\[.+\]|local|yarn|(spark|sc|k8s)://.+", value):
        raise ValueError("a Spark master such as spark://host:7077 or local[4], or a Spark Connect URL, sc://host")
    return value


def column_types(value: object) -> tuple[tuple[str, str], ...]:
    entries = [value] if isinstance(value, str) else value
    if isinstance(entries, Mapping):
        entries = list(entries.items())
    if isinstance(entries, list | tuple):
        pairs = [entry.rsplit("=", 1) if isinstance(entry, str) else entry for entry in entries]
        spelling = r"[A-Za-z_][\w ]*(\(\d+(, ?-?\d+)?\))?[\w ]*(\[\d*\])*"
        if all(len(pair) == 2 and re.fullmatch(spelling, nonempty(pair[1]).strip()) for pair in pairs):
            return tuple(sorted({nonempty(name): native.strip() for name, native in pairs}.items()))
    raise ValueError("column=TYPE, such as amount=DECIMAL(18,4)")


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def whole(lowest: int, highest: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"\d{1,9}", str(value)) or not lowest <= int(str(value)) <= highest:
            raise ValueError(f"a whole number from {lowest} to {highest}")
        return int(str(value))

    return parse


def runs(value: object) -> int | None:
    return (USUAL_HISTORY if value else None) if isinstance(value, bool) else whole(1, 1_000_000)(value)


def checked(check: Callable[[str], object], unless: str = "") -> Callable[[object], str]:
    """Text that passes `check`, or matches the pattern `unless`."""

    def parse(value: object) -> str:
        text = nonempty(value)
        if not re.fullmatch(unless, text):
            check(text)
        return text

    return parse


def delete_limit(text: str) -> None:
    if not re.fullmatch(rf"\d+|{NUMBER}%", text) or (text.endswith("%") and float(text[:-1]) > 100):
        raise ValueError("a count such as 500, or a share such as 10%")
