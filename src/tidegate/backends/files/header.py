"""The top of a delimited file: its delimiter, the lines to skip, and the names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from tidegate.backends.files.records import Record, records
from tidegate.backends.files.text import MOST_COLUMNS, Reading
from tidegate.records import record

_DELIMITERS = ",;\t|"
_SAMPLE = 200  # records; they choose the layout, which every later line is then held to
_VALUE = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*")


@record
class Header:
    delimiter: str
    names: list[str]  # empty where a column has none
    size: int  # of all that comes before the rows, in bytes
    lines: int
    is_padded: bool = False  # a space follows each delimiter
    has_tail: bool = False  # the rows end in a delimiter, though the names do not


def find_header(top: bytes, is_whole: bool, reading: Reading) -> Header | None:
    """None if the file is blank."""
    text, stated = top.decode(errors="surrogateescape"), reading.settings.get("header_line")
    hint = re.match(r'"?sep=(.)"?\r?\n', text)  # Excel's
    lines = re.match(rf"(?:[^\r\n]*(?:\r\n?|\n|\Z)){{{max(stated - 1, 0) if stated else int(bool(hint))}}}", text)
    assert lines
    first_line, body = stated or 1 + bool(hint), text[lines.end() :]
    if not body.strip():
        if text.strip() and stated:
            raise reading.error(f"it has no line {stated}. Check --header-line.")
        return None

    def sample(delimiter: str, is_padded: bool = True) -> list[Record]:
        return list(islice(records(body, delimiter, first_line, is_whole, is_padded and delimiter != " "), _SAMPLE))

    delimiter = reading.settings.get("delimiter") or (hint and hint[1])
    delimiter = delimiter or _delimiter({one: sample(one) for one in _DELIMITERS}, reading)
    found = sample(delimiter)
    if not found:
        raise reading.too_long(first_line)
    if not any(one.filled or one.problem for one in found):
        if len(found) < _SAMPLE:
            return None
        raise reading.error(f"its first {_SAMPLE} lines are blank. Name the --header-line.")
    at = (
        _header_place(found, reading)
        if stated is None
        else next(at for at, one in enumerate(found) if one.text.strip())
    )
    head, rows = found[at], [one for one in found[at + 1 :] if one.filled]
    if head.problem or not _is_text(head.text):
        problem = head.problem or "it is not UTF-8"
        raise reading.error(f"{problem}. Mend it, or name the --header-line or --encoding.", "bad_line", head.line)
    if len(head.fields) > MOST_COLUMNS:
        raise reading.error(f"it has more than the limit of {MOST_COLUMNS:,} columns.", "too_many_columns", head.line)
    names = [(one or "").strip() if stated != 0 else f"column_{at}" for at, one in enumerate(head.fields, 1)]
    for place, name in enumerate(names):
        if not name and any("".join(filter(None, one.fields[place : place + 1])).strip() for one in rows):
            names[place] = f"column_{place + 1}"
    reading.settings |= {"delimiter": delimiter, "header_line": head.line if stated != 0 else 0}
    skipped = lines[0] + "".join(one.text for one in found[: at + (stated != 0)])
    before = skipped.encode(errors="surrogateescape")
    return Header(
        delimiter,
        names,
        len(before),
        len(re.findall(r"\r\n?|\n", skipped)),
        is_padded=delimiter != " "
        and 0 < head.text.count(f"{delimiter} ") >= len(names) - 1 > 0
        and not (head.quoted and f'"{delimiter}"' in head.text),
        has_tail=len(rows) > 1 and all(one.fields[len(names) :] == [None] for one in rows),
    )


def _is_text(text: str) -> bool:
    return not re.search("[\0\udc80-\udcff]", text)


def _usual_width(found: Sequence[Record]) -> tuple[int, int]:
    """The most common number of fields, and how many records have it."""
    widths = Counter(len(one.fields) for one in found if one.filled and not one.problem)
    return max(widths.items(), key=lambda one: (one[1], one[0]), default=(1, 0))


def _delimiter(samples: dict[str, list[Record]], reading: Reading) -> str:
    """The one under which the most lines are equally wide."""
    scores = {}
    for delimiter, found in samples.items():
        widths = Counter(len(one.fields) for one in found if one.filled and not one.problem and len(one.fields) > 1)
        is_split = [len(one.fields) > 1 for one in found if one.filled]
        is_stray = widths and not is_split[0] and is_split[is_split.index(True) :].count(False) >= sum(is_split)
        if widths and not is_stray:  # in a file of one column, it is part of some values
            scores[delimiter] = max(widths.values())
    best = [one for one, score in scores.items() if score == max(scores.values())]
    is_tsv = reading.settings.get("is_tsv")
    if not best or (is_tsv and "\t" in best):
        return "\t" if is_tsv else ","
    if len(best) > 1:  # of two that fit, one may split the names as the table has them, or leave quotes in fields
        named = [one for one in best if any(_is_known(record, reading) for record in samples[one])]
        whole = [one for one in best if not any('"' in text for record in samples[one] for text in record.filled)]
        widest = [one for one in best if _usual_width(samples[one])[0] > 2]
        best = next((some for some in (named, whole, widest) if len(some) == 1), best)
    if len(best) > 1:
        choices = " and ".join("tab" if one == "\t" else f'"{one}"' for one in best)
        raise reading.error(f"both {choices} could part its fields. Name the --delimiter.", "ambiguous_file")
    return best[0]


def _is_known(record: Record, reading: Reading) -> bool:
    names, known = {one.casefold() for one in record.filled}, {one.casefold() for one in reading.known}
    return len(names & known) * 2 > max(len(names), len(known))


def _has_values(record: Record) -> bool:
    return any(map(_VALUE.fullmatch, record.filled))


def _header_place(found: Sequence[Record], reading: Reading) -> int:
    """The first line, unless that is plainly a title: a header is never skipped for being narrower than its rows."""
    places = [at for at, one in enumerate(found) if one.filled or one.problem]
    first = found[places[0]]
    for number, at in enumerate(places[:30]):
        record, above = found[at], [found[one] for one in places[:number]]
        if _is_known(record, reading) or (above and _follows_title(found, at, above)):
            if above:
                reading.remarks["lines_skipped"] = (
                    f"has its names on line {record.line}; what is above was skipped. State --header-line to be sure."
                )
            return at
    if first.filled and _VALUE.fullmatch(first.filled[0]) and first.fields[0]:
        raise reading.error(
            f"it looks like values, not names. State --header-line {first.line} if these are the names, or"
            " --header-line 0 if the file has none.",
            "ambiguous_file",
            first.line,
        )
    return places[0]


def _is_remark(record: Record, width: int) -> bool:
    """Too short, or too unlike names, to be a header that its rows overrun."""
    return len(record.filled) <= 1 or (
        len(record.filled) == 2 and (width > 3 or _has_values(record) or ":" in record.text)
    )


def _follows_title(found: Sequence[Record], at: int, above: Sequence[Record]) -> bool:
    record, rows = found[at], [one for one in found[at + 1 :] if one.filled]
    width, is_set_off = len(record.filled), not found[at - 1].filled
    if record.problem or not record.filled or _VALUE.fullmatch(record.filled[0]):
        return False
    if rows and _usual_width(rows)[0] not in (len(record.fields), len(record.fields) + 1):
        return False
    # Names are told from a row of words by a column that has numbers or dates under them.
    is_above_values = not _has_values(record) and bool(rows) and all(map(_has_values, rows[:20]))
    if all(one.text.startswith("#") and len(one.fields) != len(record.fields) for one in above):
        return not record.text.startswith("#")
    if all(len(one.filled) < width and (is_set_off or _is_remark(one, width)) for one in above):
        is_cut = any(len(one.fields) == len(record.fields) and not one.fields[0] for one in above)
        return not is_cut and (is_above_values or (is_set_off and not _has_values(record)))
    return is_set_off and is_above_values and len(above) == 1
