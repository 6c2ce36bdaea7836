"""Delimited text, record by record. Slow beside Arrow's parser, but it knows each line's number and what is wrong."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tidegate.records import record

_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")


@record
class Record:
    line: int
    text: str  # as written, with its line end
    fields: list[str | None]  # None where nothing is written, not even quotes
    problem: str | None = None
    quoted: frozenset[int] = frozenset()

    @property
    def filled(self) -> list[str]:
        return [one.strip() for one in self.fields if one and not one.isspace()]


def line_ends(text: bytes) -> int:
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


def records(text: str, delimiter: str, line: int, is_last: bool, is_padded: bool = False) -> Iterator[Record]:
    """Unless this is the file's last text, a record that may go on is left out."""
    mark = re.escape(delimiter)
    pad, tail = " *+" if is_padded else "", "" if delimiter == " " else " *+"
    field = re.compile(rf'{pad}(?:"((?:[^"]++|"")*+)"{tail}|(?!")([^{mark}\r\n]*+))({mark}|\r\n?|\n|\Z)')
    opened = re.compile(rf'{pad}"(?:[^"]++|"")*+\Z')
    at = 0
    while at < len(text):
        first = _LINE.match(text, at)
        assert first
        end, problem, quoted = first.end(), None, set[int]()
        fields: list[str | None] = []
        if '"' not in first[1]:
            fields = [(one.lstrip(" ") if is_padded else one) or None for one in first[1].split(delimiter)]
        else:
            place = at
            while found := field.match(text, place):
                if found[1] is not None:
                    quoted.add(len(fields))
                fields.append((found[2] or None) if found[1] is None else found[1].replace('""', '"'))
                place = found.end()
                if found[3] != delimiter:
                    end = place
                    break
            else:
                if opened.match(text, place) and not is_last:
                    return
                problem = "a quote is never closed" if opened.match(text, place) else "text follows a closing quote"
        if end == len(text) and not is_last and not text.endswith("\n"):
            return
        yield Record(line, text[at:end], fields, problem, frozenset(quoted))
        line += 1 if end == first.end() else len(re.findall(r"\r\n?|\n", text[at:end]))
        at = end
