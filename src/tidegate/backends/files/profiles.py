"""What a column's values have in common, learnt from all of them, a batch at a time."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from tidegate.backends.files.forms import BY_NAME, FORMS, IN_CSV, NUMBER, READY, Form

# Typed in advance: to infer a Python value's type, Arrow tries to import optional packages, each time anew.
_NEWLINE, _ZERO, _FALSE = pa.scalar("\n", pa.string()), pa.scalar(0, pa.int32()), pa.scalar(False, pa.bool_())
_NO_TEXT = pa.scalar(None, pa.string())
_NUMBER_OR_DATE = r"^[-+ ]*\d[\d.,:/ TZ+-]*$"


def without_empties(values: pa.Array) -> pa.Array:
    """Where every field is quoted, a missing number is written as empty text."""
    lengths = pc.binary_length(values)
    return values if pc.min(lengths).as_py() != 0 else pc.if_else(pc.equal(lengths, _ZERO), _NO_TEXT, values)


@dataclass
class Profile:
    """Of one column of one file."""

    forms: set[str] = field(default_factory=lambda: set(BY_NAME))
    has_values: bool = False
    has_empties: bool = False
    digits: dict[str, tuple[int, int]] = field(default_factory=dict)  # before and after the mark, in each form
    exceeds_bigint: bool = False
    example: str = ""
    odd: str | None = None  # a word among numbers or dates

    def add(self, values: pa.Array, allowed: Collection[str]) -> None:
        if values.null_count == len(values) or (self.has_values and not self.forms):
            return
        written = without_empties(values)
        self.has_empties |= written is not values
        self.forms.intersection_update(allowed)
        if written is not values and allowed is not IN_CSV:  # only CSV has no other way to write a missing value
            self.forms, self.has_values = set(), True
        written = written.drop_null() if written.null_count else written
        if not len(written):
            return
        self.has_values = True
        if len(self.forms) > 1 and not self.example.strip("-0123456789"):
            self.example = written[max(pc.index(pc.ascii_is_decimal(written), _FALSE).as_py(), 0)].as_py()
        self._sift(written)
        if not self.forms:
            is_usual = pc.match_substring_regex(written, _NUMBER_OR_DATE)
            if len(written) > is_usual.true_count >= len(written) * 0.6:
                self.odd = written[pc.index(is_usual, _FALSE).as_py()].as_py()[:40]

    def _sift(self, values: pa.Array) -> None:
        # One search through all the values joined is several times quicker than a search in each.
        joined = pc.binary_join(pa.ListArray.from_arrays(pa.array([0, len(values)], pa.int32()), values), _NEWLINE)
        has_lines = b"\n" in values.buffers()[2].to_pybytes() and pc.match_substring(values, "\n").true_count
        first, proven = values[0].as_py()[:1000], dict[str, tuple[int, int] | None]()
        for form in FORMS:
            if form.name not in self.forms or form.name in proven or not form.pattern:
                continue
            may_fit = not has_lines and re.fullmatch(form.pattern, first)  # spares compiling most patterns anew
            if (
                may_fit
                and pc.match_substring_regex(joined, f"^(?:{form.pattern})(?:\n(?:{form.pattern}))*$").true_count
            ):
                with suppress(pa.ArrowInvalid):
                    proven |= dict.fromkeys((form.name, *form.implies), self._measure(form, values))
            if form.name not in proven:
                self.forms.remove(form.name)
        for name, digits in proven.items():
            if digits:
                whole, fraction = self.digits.get(name, digits)
                self.digits[name] = max(whole, digits[0]), max(fraction, digits[1])

    def _measure(self, form: Form, values: pa.Array) -> tuple[int, int] | None:
        if form.name in READY:
            return None
        values = form.standard(values)
        if form.type != NUMBER:
            return None
        lengths = pc.binary_length(values)
        marks = lengths if form.name == "whole" else pc.find_substring(values, ".")
        marks = marks if pc.min(marks).as_py() >= 0 else pc.if_else(pc.less(marks, _ZERO), lengths, marks)
        whole, fraction = pc.max(marks).as_py(), max(pc.max(pc.subtract(lengths, marks)).as_py() - 1, 0)
        if whole > 18:
            whole = pc.max(pc.subtract(marks, pc.starts_with(values, "-").cast(pa.int32()))).as_py()
            try:
                values.cast(pa.int64())
            except pa.ArrowInvalid:
                self.exceeds_bigint = True
        return whole, fraction
