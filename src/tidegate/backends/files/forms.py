"""The forms in which files write values. A column has a form only if every one of its values does."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from tidegate.schema import BOOL, INSTANT, Kind, Type

Rewrite = Callable[[pa.Array], pa.Array]
NUMBER, DATE, TIMESTAMP = Type(Kind.DECIMAL), Type(Kind.DATE), Type(Kind.TIMESTAMP, 6)


@dataclass(frozen=True)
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
_MINUS = _sub("\u2212", "-")
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_ISO_DAY, _SECONDS = rf"{_YEAR}-\d\d-\d\d", r"(?::\d\d(?:\.\d{1,6}0{0,3})?)?"
_CLOCK = rf"(?: \d\d?:\d\d{_SECONDS}(?: ?[AaPp][Mm])?)?"
_MICROSECONDS = _sub(r"(\.\d{6})0+", r"\1")
_PADDED = (_sub(r"-(\d)\b", r"-0\1"), _sub(r" (\d):", r" 0\1:"))


def _grouped(mark: str, other: str) -> str:
    """Spaces group digits only before a fraction: without one, they may be part of a code or a telephone number."""
    groups = rf"[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+"
    spaced = rf"[1-9]\d{{0,2}}(?:[{_SPACES}]\d{{3}})+[{mark}]\d+"
    return rf" *[-\x{{2212}}]?(?:(?:{_WHOLE}|{groups})(?:[{mark}]\d+)?|{spaced}) *"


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
        rf"{_ISO_DAY}(?:[T ]\d\d:\d\d{_SECONDS})?",
        (_MICROSECONDS, _through(pa.timestamp("us"))),
        implies=("ymd time",),
    ),
    Form(
        "instant",
        INSTANT,
        rf" *{_ISO_DAY}[T ]\d\d:\d\d{_SECONDS}(?:Z| UTC| ?[-+]\d\d(?::?\d\d)?) *",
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
# What Arrow can parse as it stands, and so need not be rewritten on the way to a typed column.
ARROW_TYPES = {"date": pa.date32(), "timestamp": pa.timestamp("us"), "instant": pa.timestamp("us", "UTC")}


def without_empties(values: pa.Array) -> pa.Array:
    """Where every field is quoted, a missing number is written as empty text."""
    lengths = pc.binary_length(values)
    return values if pc.min(lengths).as_py() != 0 else pc.if_else(pc.equal(lengths, 0), None, values)


@dataclass
class Profile:
    """What one column of one file has shown so far."""

    forms: set[str] = field(default_factory=lambda: set(BY_NAME))
    has_values: bool = False
    has_empties: bool = False
    digits: dict[str, tuple[int, int]] = field(default_factory=dict)  # before and after the mark, in each form
    exceeds_bigint: bool = False
    example: str = ""

    def add(self, values: pa.Array, allowed: Collection[str]) -> None:
        if values.null_count == len(values) or (self.has_values and not self.forms):
            return
        written = without_empties(values)
        self.has_empties |= written is not values
        self.forms.intersection_update(allowed if written is values or allowed is IN_CSV else ())
        written = written.drop_null() if written.null_count else written
        if not len(written):
            return
        self.has_values = True
        if not any(mark in self.example for mark in ",./-"):
            self.example = written[0].as_py()
        # One search through all the values joined is several times quicker than a search in each.
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(written)], written), "\n").cast(pa.binary())
        has_lines = (
            written.buffers()[2].to_pybytes().find(b"\n") >= 0 and pc.any(pc.match_substring(written, "\n")).as_py()
        )
        proven: dict[str, tuple[int, int] | None] = {}
        for form in FORMS:
            if form.name in self.forms and form.name not in proven and form.pattern:
                pattern = f"^(?:{form.pattern})(?:\n(?:{form.pattern}))*$"
                if has_lines or not pc.match_substring_regex(joined.view(pa.string()), pattern)[0].as_py():
                    self.forms.remove(form.name)
                    continue
                try:
                    proven |= dict.fromkeys((form.name, *form.implies), self._measure(form, written))
                except pa.ArrowInvalid:
                    self.forms.remove(form.name)
        for name, digits in proven.items():
            if digits:
                whole, fraction = self.digits.get(name, digits)
                self.digits[name] = max(whole, digits[0]), max(fraction, digits[1])

    def _measure(self, form: Form, values: pa.Array) -> tuple[int, int] | None:
        if form.name in ARROW_TYPES:
            try:
                values.cast(ARROW_TYPES[form.name])
                return None
            except pa.ArrowInvalid:
                if not form.rewrites:
                    raise
        values = form.standard(values)
        if form.type != NUMBER:
            return None
        lengths = pc.binary_length(values)
        marks = lengths if form.name == "whole" else pc.find_substring(values, ".")
        marks = marks if pc.min(marks).as_py() >= 0 else pc.if_else(pc.less(marks, 0), lengths, marks)
        whole, fraction = pc.max(marks).as_py(), max(pc.max(pc.subtract(lengths, marks)).as_py() - 1, 0)
        if whole > 18:
            whole = pc.max(pc.subtract(marks, pc.starts_with(values, "-").cast(pa.int32()))).as_py()
            try:
                values.cast(pa.int64())
            except pa.ArrowInvalid:
                self.exceeds_bigint = True
        return whole, fraction
