"""The forms in which files write values. A column has a form only if every one of its values does."""

from __future__ import annotations

from collections.abc import Callable
from decimal import Decimal
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from tidegate.records import record
from tidegate.schema import BOOL, INSTANT, Kind, Type

Rewrite = Callable[[pa.Array], pa.Array]
NUMBER, DATE, TIMESTAMP = Type(Kind.DECIMAL), Type(Kind.DATE), Type(Kind.TIMESTAMP, 6)


@record
class Form:
    name: str
    type: Type
    pattern: str
    rewrites: tuple[Rewrite, ...] = ()  # to the text form of `tidegate.values`
    implies: tuple[str, ...] = ()  # forms that its values have too, with the same meaning
    choice: tuple[str, str] | None = None  # the option and value that choose it, where another form may fit too

    def standard(self, values: pa.Array) -> pa.Array:
        return reduce(lambda values, rewrite: rewrite(values), self.rewrites, values)


def _sub(pattern: str, replacement: str) -> Rewrite:
    return partial(pc.replace_substring_regex, pattern=pattern, replacement=replacement)


def _each(convert: Callable[[str], str]) -> Rewrite:
    """In Python, once for each distinct value."""

    def rewrite(values: pa.Array) -> pa.Array:
        coded = values.dictionary_encode()
        return pa.array(map(convert, coded.dictionary.to_pylist()), pa.string()).take(coded.indices)

    return rewrite


def _through(type: pa.DataType, suffix: str = "") -> Rewrite:
    """Raises for a day or an hour that does not exist."""

    def rewrite(values: pa.Array) -> pa.Array:
        plain = values.cast(type).cast(pa.timestamp("us") if suffix else type).cast(pa.string())
        bare = pc.utf8_rtrim(pc.utf8_rtrim(plain, "0"), ".") if pa.types.is_timestamp(type) else plain
        return pc.binary_join_element_wise(bare, suffix, "") if suffix else bare

    return rewrite


_MONTHS = ["january", "february", "march", "april", "may", "june"]
_MONTHS += ["july", "august", "september", "october", "november", "december"]
_MONTH = f"(?i:{'|'.join(f'{name}|{name[:3]}' for name in _MONTHS)}|sept)"


def _named_month(value: str) -> str:
    parts = "".join(one if one.isalnum() else " " for one in value.lower()).split()
    (day, year), (month,) = filter(str.isdigit, parts), filter(str.isalpha, parts)
    return f"{year}-{[name[:3] for name in _MONTHS].index(month[:3]) + 1:02}-{int(day):02}"


def _full_day(value: str) -> str:
    if not value.upper().endswith("M"):
        return value
    day, clock = value[:-2].split()
    hour, rest = clock.split(":", 1)
    if not 1 <= int(hour) <= 12:
        raise pa.ArrowInvalid(value)
    return f"{day} {int(hour) % 12 + 12 * (value[-2] in 'pP'):02}:{rest}"


_trim: Rewrite = partial(pc.utf8_trim, characters=" ")
_WHOLE = r"(?:0|[1-9]\d*)"
_SPACES = "'’ \u00a0\u202f"  # noqa: RUF001
_MINUS = _sub("^[(\u2212]([^)]*)\\)?$|^(.*)-$", r"-\1\2")
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
# The ISO patterns admit only days and times that exist, so those values need no parsing to be checked.
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_MONTH_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_ISO_DAY = rf"(?:{_YEAR}-{_MONTH_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_HOUR, _SECONDS = r"(?:[01]\d|2[0-3])", r"(?::[0-5]\d(?:\.\d{1,6}0{0,3})?)?"
_ISO_CLOCK = rf"[T ]{_HOUR}:[0-5]\d{_SECONDS}"
_CLOCK = rf"(?: \d\d?:\d\d{_SECONDS}(?: ?[AaPp][Mm])?)?"
_MICROSECONDS = _sub(r"(\.\d{6})0+", r"\1")
_PADDED = (_sub(r"-(\d)\b", r"-0\1"), _sub(r" (\d):", r" 0\1:"))


def _grouped(mark: str, other: str) -> str:
    """Spaces group digits only before a fraction: without one, they may be part of a code or a telephone number."""
    groups = rf"[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+"
    spaced = rf"[1-9]\d{{0,2}}(?:[{_SPACES}]\d{{3}})+[{mark}]\d+"
    amount = rf"(?:{_WHOLE}|{groups})[{mark}]\d+"  # accountants write a negative one as (1.50) or 1.50-
    return f" *(?:[-\u2212]?(?:{_WHOLE}|{groups}|{amount}|{spaced})|[(]{amount}[)]|{amount}-) *"


def _days(name: str, pattern: str, order: str, choice: tuple[str, str] | None) -> tuple[Form, Form]:
    rewrites = (_trim, _sub(r"^(\d+)\D(\d+)\D(\d+)", order), *_PADDED)
    timed = (*rewrites, _each(_full_day), _MICROSECONDS, _through(pa.timestamp("us")))
    return (
        Form(name, DATE, f" *{pattern} *", (*rewrites, _through(pa.date32())), (f"{name} time",), choice),
        Form(f"{name} time", TIMESTAMP, f" *{pattern}{_CLOCK} *", timed, (), choice),
    )


_YEAR_LAST = rf"\d\d?(?:/\d\d?/|\.\d\d?\.|-\d\d?-){_YEAR}"
_LOOSE = ("exponent", "point", "comma")
# In the order of preference. A number has no leading zero and no plus sign: those belong to codes.
FORMS = (
    Form("whole", NUMBER, r"0|-?[1-9]\d*", implies=("plain", *_LOOSE)),
    Form("plain", NUMBER, rf"-?{_WHOLE}(?:\.\d+)?", implies=_LOOSE[:2], choice=("decimal_mark", "point")),
    Form(
        "exponent",
        NUMBER,
        rf"-?{_WHOLE}(?:(?:\.\d+)?(?:[eE][-+]\d\d?\d?)?|\.\d+[eE]\d\d?)",
        (_each(lambda value: f"{Decimal(value):f}"),),
        choice=("decimal_mark", "point"),
    ),
    Form("json number", NUMBER, r"-?[\d.]+(?:[eE][-+]?\d\d?\d?)?", (_each(lambda value: f"{Decimal(value):f}"),)),
    Form("point", NUMBER, _grouped(".", ","), (_sub(f"[,{_SPACES}]", ""), _MINUS), choice=("decimal_mark", "point")),
    Form(
        "comma",
        NUMBER,
        _grouped(",", "."),
        (_sub(f"[.{_SPACES}]", ""), partial(pc.replace_substring, pattern=",", replacement="."), _MINUS),
        choice=("decimal_mark", "comma"),
    ),
    Form(
        "bool", BOOL, r" *(?i:true|false) *", (_trim, pc.ascii_lower, partial(pc.utf8_slice_codeunits, start=0, stop=1))
    ),
    Form("date", DATE, _ISO_DAY, implies=("timestamp", "ymd", "ymd time")),
    Form(
        "timestamp",
        TIMESTAMP,
        rf"{_ISO_DAY}(?:{_ISO_CLOCK})?",
        (_MICROSECONDS, _through(pa.timestamp("us"))),
        implies=("ymd time",),
    ),
    Form(
        "instant",
        INSTANT,
        rf" *{_ISO_DAY}{_ISO_CLOCK}(?:Z| UTC| ?[-+]{_HOUR}(?::?[0-5]\d)?) *",
        (_trim, _sub(" UTC", "Z"), _sub(" ([-+])", r"\1"), _MICROSECONDS, _through(pa.timestamp("us", "UTC"), "+00")),
    ),
    *_days("ymd", rf"{_YEAR}(?:/\d\d?/\d\d?|-\d\d-\d\d|\.\d\d\.\d\d)", r"\1-\2-\3", None),
    *_days("dmy", _YEAR_LAST, r"\3-\2-\1", ("date_order", "dmy")),
    *_days("mdy", _YEAR_LAST, r"\3-\1-\2", ("date_order", "mdy")),
    Form(
        "month name",
        DATE,
        rf" *(?:\d\d?[ -]{_MONTH},?[ -]|{_MONTH}\.? \d\d?,? ){_YEAR} *",
        (_each(_named_month), _through(pa.date32())),
    ),
    Form("json", Type(Kind.JSON), ""),  # only a reader can vouch for it
)
BY_NAME = {form.name: form for form in FORMS}
JSON_NUMBERS = frozenset({"whole", "plain", "json number"})
IN_JSON_STRINGS = frozenset({"date", "timestamp", "instant"})
IN_CSV = frozenset(BY_NAME) - {"json", "json number"}
# Arrow parses these as they stand, but for rare spellings.
READY = frozenset({"bool", "date", "timestamp", "instant"})
