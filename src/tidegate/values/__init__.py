r"""The text form in which values travel between databases, and the checks that keep them exact.

A batch is Arrow, and every value in it is text. Arrow's own types cannot carry all that databases
hold (infinite and BC dates, NaN in a decimal, 24:00), while text can, and every database parses it
at native speed.

    BOOL         t  f                       DATE         2026-03-14  0044-03-15 BC  infinity
    INT          -12                        TIME         24:00:00  03:59:55.5
    DECIMAL      -0.50  NaN                 TIMETZ       03:59:55+05:30
    FLOAT        0.1  1e+20  -0  Infinity   TIMESTAMP    2026-03-14 03:59:55.000001
    BINARY       \x00ff                     TIMESTAMPTZ  2026-03-14 03:59:55.000001+00 (always UTC)
    UUID         lower case, with dashes    INTERVAL     P1Y2M-3DT4H5M6.5S
    LIST         a JSON array: numbers for INT and finite FLOAT, true and false, and otherwise
                 strings as above

Between some databases, a large read skips the text of numbers and times: see `typed`.

A source that does not enforce its column types passes a value of the wrong type unchanged. It also
reports the value in the batch's metadata, which maps the column's name to the value.
"""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from tidegate.errors import LoadError
from tidegate.model.schema import TEXT, Kind, Type

MOST_DIGITS = 38  # of a fixed-point decimal, in the databases that have no unlimited one
DEFAULT_SCALE = 9


class RequiredWidth(Struct, frozen=True):
    """The type that a column's values need: a decimal with this many digits, or text."""

    whole: int = 0
    fraction: int = 0
    text: bool = False

    def merged(self, other: RequiredWidth) -> RequiredWidth:
        return RequiredWidth(
            max(self.whole, other.whole),
            max(self.fraction, other.fraction),
            self.text or other.text,
        )

    def type_for(self, declared: Type) -> Type:
        if declared.item and (item := self.type_for(declared.item)) != TEXT:
            return replace(declared, item=item)
        if self.text or declared.kind is not Kind.DECIMAL:
            return TEXT
        scale = max(self.fraction, min(DEFAULT_SCALE, MOST_DIGITS - self.whole))
        return replace(declared, size=None, scale=min(scale, MOST_DIGITS))


NEEDS_TEXT = RequiredWidth(text=True)


class ValueDoesNotFit(LoadError):
    """A value that its column cannot hold.

    If tidegate may choose the column's type, it retries the load with a wider one.
    """

    def __init__(
        self, column: str, value: str, native: str, need: RequiredWidth = NEEDS_TEXT
    ) -> None:
        shown = repr(value if len(value) <= 60 else value[:57] + "...")
        if "\0" in value:
            fix = "No text type there holds a NUL character: remove it in the source."
        else:
            fix = f'Name a type that holds it, such as --type "{column}=TEXT".'
        super().__init__(
            f'column "{column}" has the value {shown}, which {native or "its type"} cannot hold'
            f" exactly. {fix}",
            "inexact_value",
        )
        self.column = column
        self.slot = column  # the key under which `need` is recorded
        self.shown = shown
        self.need = need
        self.is_hopeless = "\0" in value  # no wider column would help
