"""From what the files showed to the table's columns: one form for each column of a file, and one type for all."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tidegate.backends.duckdb.dialect import DuckDBDialect
from tidegate.backends.files.forms import FORMS, NUMBER, Form
from tidegate.backends.files.profiles import Profile
from tidegate.backends.files.spool import Spooled
from tidegate.records import record
from tidegate.schema import BIGINT, DOUBLE, INTEGER_DIGITS, TEXT, Column, Kind, Type
from tidegate.values import MOST_DIGITS

Habit = tuple[str, str]  # an option, and the value that a file proves
_ROOM = (12, 19, 28)  # digits before the point, in steps, so that a column is seldom altered
_DOUBTS = {
    "date_order": "may have the day or the month first. State --date-order dmy or mdy",
    "decimal_mark": "may have a fraction or thousands. State --decimal-mark point or comma",
}


@record
class Chosen:
    """How one file's column is read. With no form, its text stands as it is."""

    form: Form | None
    column: Column | None  # None if it has no value
    whole: int = 0  # the digits that its numbers have before the point
    has_empties: bool = False


def _fitting(profile: Profile, spooled: Spooled) -> list[Form]:
    """The best form; or, where two with different meanings fit, both."""
    forms = [form for form in FORMS if form.name in profile.forms and profile.has_values]
    if not forms or not forms[0].choice:
        return forms[:1]
    first, settings = forms[0], spooled.reading.settings
    rival = next((form for form in forms if form.choice and form.choice != first.choice), None)
    if first.type == NUMBER and settings.get("decimal_mark") != "comma":
        if first.name == "comma" and settings.get("delimiter") == ",":
            return []  # "1,2" among commas is as likely a list
        if first.name == "plain" and settings.get("delimiter") == ",":
            return [first]
    if rival and first.type == NUMBER and profile.digits[first.name] == profile.digits[rival.name]:
        return [replace(first, choice=None)]  # whole numbers, only padded
    return [first, rival] if rival else [first]


def choose_forms(
    spooled: Spooled, as_text: Collection[str], habits: set[Habit], dialect: DuckDBDialect
) -> dict[str, Chosen]:
    """A doubt is settled by the option, else by the file's other columns, else by the table's other files."""
    settings, shown, chosen = spooled.reading.settings, evidence(spooled, as_text), {}
    for name, profile in spooled.profiles.items():
        forms = [] if name in as_text else _fitting(profile, spooled)
        if name in spooled.declared:
            chosen[name] = Chosen(None, spooled.declared[name], _whole(spooled.declared[name].type))
            continue
        if forms and forms[0].choice:
            option, value = forms[0].choice
            if forms[1:]:
                own, others = ({said for one, said in some if one == option} for some in (shown, habits))
                is_clean = forms[0].name == "plain" and settings.get("delimiter") != ";"
                settings[option] = settings.get(option) or _settled(own or others, is_clean, option, name, spooled)
                forms = [form for form in forms if form.choice == (option, settings[option])]
            elif option == "date_order" and settings.get(option, value) != value:
                problem = f'the dates of column "{name}" fit only --date-order {value}, not {settings[option]}.'
                problem += f" State --date-order {value}, and --full-refresh if its first lines are loaded."
                raise spooled.reading.error(problem, "ambiguous_file")
        chosen[name] = _typed(name, profile, forms[0] if forms else None, dialect)
    return chosen


def _settled(usual: set[str], is_clean: bool, option: str, name: str, spooled: Spooled) -> str:
    if len(usual) == 1:
        return min(usual)
    if is_clean and not usual:
        return "point"
    doubt = f'column "{name}" has values such as {spooled.profiles[name].example.strip()!r}, which {_DOUBTS[option]}'
    raise spooled.reading.error(f'{doubt}, or keep the text with --type "{name}=TEXT".', "ambiguous_file")


def evidence(spooled: Spooled, as_text: Collection[str]) -> set[Habit]:
    """The date orders and decimal marks that the file's columns prove."""
    shown = set()
    for name, profile in spooled.profiles.items() if spooled.reading.settings["format"] == "csv" else ():
        forms = [] if name in as_text else _fitting(profile, spooled)
        if len(forms) == 1 and forms[0].choice:
            shown.add(forms[0].choice)
    return shown


def _typed(name: str, profile: Profile, form: Form | None, dialect: DuckDBDialect) -> Chosen:
    if form is None:
        return Chosen(None, dialect.column(name, TEXT) if profile.has_values else None, has_empties=profile.has_empties)
    if form.type != NUMBER:
        return Chosen(form, dialect.column(name, form.type))
    whole, scale = profile.digits[form.name]
    type = BIGINT if not scale and not profile.exceeds_bigint else _decimal(whole, scale)
    return Chosen(None if type == TEXT else form, dialect.column(name, type), whole)


def _decimal(whole: int, scale: int) -> Type:
    if whole + scale > MOST_DIGITS:
        return TEXT
    room = next((room for room in _ROOM if room >= whole), MOST_DIGITS)
    return Type(Kind.DECIMAL, min(room + scale, MOST_DIGITS), scale)


def _whole(type: Type) -> int:
    if type.kind is Kind.INT:
        return INTEGER_DIGITS[type.size or 64]
    return (type.size or 0) - (type.scale or 0) if type.kind is Kind.DECIMAL else 0


def _joined(one: Column, other: Column, dialect: DuckDBDialect) -> Column:
    """A column that holds the values of both exactly. Text always does."""
    types, kinds = (one.type, other.type), {one.type.kind, other.type.kind}
    if one.native == other.native:
        return one
    if kinds <= {Kind.INT, Kind.DECIMAL} and not any(map(Type.holds, types, types[::-1])):
        return dialect.column(one.name, _decimal(max(map(_whole, types)), max(type.scale or 0 for type in types)))
    if kinds == {Kind.DATE, Kind.TIMESTAMP}:
        return dialect.column(one.name, Type(Kind.TIMESTAMP, max(6, *(type.size or 0 for type in types))))
    wider = next((wide for wide, narrow in (types, types[::-1]) if wide.holds(narrow)), TEXT)
    return dialect.column(one.name, wider)


def _fits(column: Column, chosen: Chosen) -> bool:
    """Whether the file's own numbers fit, though the type that they would get on their own does not."""
    assert chosen.column
    scale = chosen.column.type.scale or 0
    if chosen.form is None or chosen.form.type != NUMBER:
        return False
    if column.type == DOUBLE:
        return chosen.whole + scale <= 15
    room = _whole(column.type) - (column.type.kind is Kind.INT)
    return chosen.whole <= room and scale <= (column.type.scale or 0)


def table_columns(
    known: Mapping[str, Column | None],
    files: Sequence[Mapping[str, Chosen]],
    as_text: Collection[str],
    dialect: DuckDBDialect,
) -> dict[str, Column | None]:
    """In the order of their first appearance. A column never gets a narrower type than it had."""
    columns = dict(known)
    for file in files:
        for name, chosen in file.items():
            column = columns.setdefault(name, None)
            if chosen.column is None or (column and _fits(column, chosen)):
                continue
            own = replace(chosen.column, name=name)
            if column and column.type.kind is Kind.DECIMAL and chosen.form and chosen.form.type == NUMBER:
                own = dialect.column(name, _decimal(chosen.whole, own.type.scale or 0))
            columns[name] = _joined(column, own, dialect) if column else own
    empty = {name for file in files for name, chosen in file.items() if chosen.has_empties and not columns[name]}
    return columns | {name: dialect.column(name, TEXT) for name in columns if name in as_text or name in empty}
