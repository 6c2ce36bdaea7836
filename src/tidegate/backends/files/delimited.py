"""CSV and TSV. Arrow parses each block that is well formed; any other goes record by record."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tidegate.backends.files.header import Header, find_header
from tidegate.backends.files.records import Record, line_ends, records
from tidegate.backends.files.text import LONGEST_LINE, Part, Reading


def read(blocks: Iterator[bytes], reading: Reading) -> Iterator[Part]:
    blocks = _without_footer(blocks, reading) if reading.settings.get("footer_lines") else blocks
    pending = next(blocks, b"")
    following = next(blocks, None)
    while following is not None and len(pending) < 1 << 16:
        pending, following = pending + following, next(blocks, None)
    header = find_header(pending, following is None, reading)
    if header is None and following is not None:
        raise reading.error("it starts with megabytes of blanks. Mend the file.")
    if header is None:
        return
    names = [name or f"column_{at}" for at, name in enumerate(header.names, 1)]
    yield Part([name for name in header.names if name], [pa.nulls(0, pa.string()) for name in header.names if name])
    pending, line = pending[header.size :], header.lines + 1
    while True:
        is_last = following is None
        if len(pending) > LONGEST_LINE and _first_length(pending, header) > LONGEST_LINE:
            raise reading.too_long(line)
        used, columns = _quickly(pending, header, reading, is_last) or _carefully(
            pending, header, reading, is_last, line
        )
        columns = _without_blank_rows(columns)
        # A column with neither a name nor a value is a spreadsheet's leftover.
        kept = [at for at, name in enumerate(header.names) if name or pc.max(pc.binary_length(columns[at])).as_py()]
        if len(columns[0]):
            yield Part([names[at] for at in kept], [columns[at] for at in kept])
        if following is None:
            _refuse_total(columns, reading)
            return
        line += line_ends(pending[:used])
        pending, following = pending[used:] + following, next(blocks, None)


def _without_footer(blocks: Iterator[bytes], reading: Reading) -> Iterator[bytes]:
    held = b""
    for block in blocks:
        held += block
        lines = held.rstrip().splitlines(keepends=True)
        body = b"".join(lines[: -reading.settings["footer_lines"]])
        if len(held := held[len(body) :]) > LONGEST_LINE:
            raise reading.error(f"a line is longer than the limit of {LONGEST_LINE >> 20} MiB.", "line_too_long")
        yield body


def _refuse_total(columns: list[pa.Array], reading: Reading) -> None:
    """A spreadsheet's sum, loaded as a row, would count everything twice."""
    if "footer_lines" in reading.settings or len(columns[0]) < 2:
        return
    before, last = ([column[at].as_py() or "" for column in columns] for at in (-2, -1))
    stands_out = before[0].isdigit() or last.count("") > before.count("")
    if stands_out and re.fullmatch(r"(grand )?(totals?|sum|summe|gesamt):?", last[0].strip(), re.IGNORECASE):
        raise reading.error(
            f'its last line, "{last[0]}", may be a sum. State --footer-lines 1 to skip it, or 0 to load it.',
            "ambiguous_file",
        )


def _first_length(text: bytes, header: Header) -> int:
    first = next(records(text.decode("latin-1"), header.delimiter, 1, False, header.is_padded), None)
    return len(first.text) if first else len(text)


def _quickly(text: bytes, header: Header, reading: Reading, is_last: bool) -> tuple[int, list[pa.Array]] | None:
    end = len(text) if is_last else text.rfind(b"\n") + 1
    if header.is_padded or header.has_tail or not end or text.startswith(b"\xef\xbb\xbf"):
        return None
    has_quotes = b'"' in text
    if has_quotes and not is_last and text.count(b'"', 0, end) % 2:  # the last line end is within quotes
        for _ in range(1000):
            end, after = text.rfind(b"\n", 0, max(end - 1, 0)) + 1, end
            if text.count(b'"', end, after) % 2:
                break
    whole = pa.py_buffer(text).slice(0, end)
    if has_quotes:  # Arrow would take an open quote, or drop those of "a"b, without a word
        mark = rf"\x{ord(header.delimiter):02x}\r\n"
        field = rf'(?:"(?:[^"]|"")*"|[^"{mark}][^{mark}]*|)'
        if not pc.match_substring_regex(pa.scalar(text[:end], pa.binary()), rf"^{field}(?:[{mark}]{field})*$").as_py():
            return None
    slots = [f"c{at}" for at in range(len(header.names))]
    try:
        table = csv.read_csv(
            pa.BufferReader(whole),
            csv.ReadOptions(use_threads=False, block_size=end + 1, column_names=slots),
            csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=has_quotes),
            csv.ConvertOptions(
                check_utf8=not text.isascii(),
                column_types=dict.fromkeys(slots, pa.string()),
                null_values=["", *reading.settings.get("null_values", ())],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    return end, [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]


def _carefully(text: bytes, header: Header, reading: Reading, is_last: bool, line: int) -> tuple[int, list[pa.Array]]:
    decoded, width = text.decode(errors="surrogateescape"), len(header.names)
    nulls, rows, used = reading.settings.get("null_values"), [], 0
    for record in records(decoded, header.delimiter, line, is_last, header.is_padded):
        used += len(record.text)
        fields = record.fields[:-1] if header.has_tail and record.fields[width:] == [None] else record.fields
        if len(fields) != width and not (record.filled or record.problem):
            continue
        if record.problem or len(fields) != width or not _is_utf8(record.text):
            _reject(record, header, reading)
        elif nulls:
            rows.append([None if one in nulls and at not in record.quoted else one for at, one in enumerate(fields)])
        else:
            rows.append(fields)
    columns = [pa.array(values, pa.string()) for values in (zip(*rows, strict=True) if rows else [()] * width)]
    return len(decoded[:used].encode(errors="surrogateescape")), columns


def _is_utf8(text: str) -> bool:
    return text.isascii() or not re.search("[\udc80-\udcff]", text)


def _reject(record: Record, header: Header, reading: Reading) -> None:
    content, count = record.text.rstrip("\r\n").encode(errors="surrogateescape"), len(record.fields)
    if record.problem:
        reading.reject(record.line, record.problem, content)
    elif not _is_utf8(record.text):
        reading.reject(record.line, "it is not UTF-8", content, "Name the file's --encoding")
    else:
        problem = f"it has {count:,} field{'s' * (count != 1)}, and the header has {len(header.names):,}"
        is_near_top = record.line <= header.lines + 2
        fix = "Mend the file, name its --header-line or --delimiter" if is_near_top else "Mend the file"
        reading.reject(record.line, problem, content, fix)


def _without_blank_rows(columns: list[pa.Array]) -> list[pa.Array]:
    if not all(column.null_count for column in columns):
        return columns
    has_value = reduce(pc.or_, (column.is_valid() for column in columns))
    return [column.filter(has_value) for column in columns]
