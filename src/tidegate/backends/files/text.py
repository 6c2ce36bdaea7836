"""A file's bytes as blocks of UTF-8, whatever its compression and encoding, and what all readers share."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from tidegate.changes import BATCH_BYTES, Reject
from tidegate.errors import LoadError
from tidegate.records import record
from tidegate.schema import Column

LONGEST_LINE = 16 << 20
MOST_COLUMNS = 4000
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda data: pa.CompressedInputStream(data, "zstd"),
    rb"\x04\x22\x4d\x18": lambda data: pa.CompressedInputStream(data, "lz4"),
}
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
}


@record
class Part:
    """Some rows of a file, every value as text."""

    names: Sequence[str]
    values: Sequence[pa.Array]
    declared: Mapping[str, Column] = field(default_factory=dict)  # types that the file itself states
    forms: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the only ones that a column's values may have


@dataclass
class Reading:
    """One file being read."""

    name: str
    settings: dict[str, Any]  # the options that were stated, and then what was detected
    known: Sequence[str]  # the table's columns so far
    quarantine: Callable[[Reject], None] | None
    remarks: dict[str, str] = field(default_factory=dict)  # warnings, by their code

    def error(self, problem: str, code: str = "bad_file", line: int | None = None) -> LoadError:
        return LoadError(f"{self.name}{f', line {line}' if line else ''}: {problem}", code)

    def reject(self, line: int, problem: str, content: bytes, fix: str = "Mend the file") -> None:
        if self.quarantine is None:
            raise self.error(f"{problem}. {fix}, or set such lines aside with --on-error quarantine.", "bad_line", line)
        self.settings["has_rejects"] = True
        self.quarantine(Reject(f"{self.name}, line {line}", problem, content))

    def too_long(self, line: int) -> LoadError:
        problem = f"the line is longer than the limit of {LONGEST_LINE >> 20} MiB, or a quote in it is never closed."
        return self.error(f"{problem} Mend the file.", "line_too_long", line)


@contextmanager
def unpacked(path: str, reading: Reading) -> Iterator[Any]:
    """The compression is known by the first bytes, not by the name."""
    with ExitStack() as stack:
        data = stack.enter_context(open(path, "rb"))
        head = data.peek(16)
        unpack = next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, head)), None)
        try:
            if head.startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(data))
                members = [one for one in archive.infolist() if not re.match("__MACOSX/|.*/$", one.filename)]
                if len(members) != 1 or members[0].flag_bits & 1:
                    raise reading.error("it is a workbook, or an archive that is not one plain file. Save it as CSV.")
                yield stack.enter_context(archive.open(members[0]))
            else:
                yield stack.enter_context(unpack(data)) if unpack else data
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            raise reading.error(f"it is cut off or damaged ({error}). Get the file again.") from error


def blocks(data: Any, reading: Reading) -> Iterator[bytes]:
    """They end anywhere. What claims to be UTF-8 is passed on unchecked, so that a reader can name the bad line."""
    block = data.read(BATCH_BYTES)
    marked = next((name for mark, name in _MARKS.items() if block.startswith(mark)), None)
    unmarked = re.match(rb"((?:[^\0]\0){4})|(?:\0[^\0]){4}", block)
    encoding = marked or reading.settings.get("encoding") or (unmarked and f"utf-16-{'le' if unmarked[1] else 'be'}")
    if not encoding and b"\0" in block[:8]:
        raise reading.error("it is not text. Name its --format or --encoding, or keep it out of the address.")
    while not encoding and block.isascii() and block:
        yield block
        block = data.read(BATCH_BYTES)
    if not encoding and block:
        block += data.read(4)  # so that its first character beyond ASCII is whole
        encoding = _likely_encoding(block, reading)
    decoder = None if encoding in (None, "utf-8", "utf-8-sig") else codecs.getincrementaldecoder(encoding)()
    block = block.removeprefix(codecs.BOM_UTF8)
    try:
        while block:
            yield decoder.decode(block).encode() if decoder else block
            block = data.read(BATCH_BYTES)
        if decoder:
            yield decoder.decode(b"", True).encode()
    except UnicodeError as error:
        raise reading.error(
            f"it is not {encoding} text, or is cut off. Name its --encoding.", "bad_encoding"
        ) from error


def _likely_encoding(block: bytes, reading: Reading) -> str:
    """Text in an older encoding is hardly ever valid UTF-8 in more than a place or two."""
    text = block.decode(errors="surrogateescape")
    invalid = len(text) - len(text.encode(errors="ignore").decode())
    valid = len(text) - len(text.encode("ascii", errors="ignore")) - invalid
    if valid * 50 > invalid or reading.settings.get("format") != "csv":
        return "utf-8"
    if re.search(rb"[\x80-\xff]{5}", block):  # whole words of such bytes are no Western language
        raise reading.error(
            "it is neither UTF-8 nor, it seems, Windows-1252. Name its --encoding, such as cp1251 or shift_jis.",
            "ambiguous_file",
        )
    reading.remarks["encoding_assumed"] = "is not UTF-8, and was read as Windows-1252. State --encoding to be sure."
    return "cp1252"
