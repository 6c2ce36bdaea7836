"""Read one file into scratch space, as text, and learn on the way what each column holds."""

from __future__ import annotations

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from tidegate.backends.duckdb.session import DuckDBSession
from tidegate.backends.files import delimited, jsonlines
from tidegate.backends.files.forms import IN_CSV
from tidegate.backends.files.profiles import Profile
from tidegate.backends.files.store import DATA_FILE
from tidegate.backends.files.text import Part, Reading, blocks, unpacked
from tidegate.running.streams import read_ahead
from tidegate.schema import OWN_PREFIX, Column

_BY_SUFFIX = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl", "parquet": "parquet", "pq": "parquet"}


@dataclass
class Spooled:
    reading: Reading
    path: str
    rows: int = 0
    profiles: dict[str, Profile] = field(default_factory=dict)  # in the file's order
    declared: dict[str, Column] = field(default_factory=dict)
    pieces: list[tuple[pa.Schema, int, int]] = field(default_factory=list)  # each batch's place in the spool

    def batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(self.path) as spool:
            for schema, start, size in self.pieces:
                spool.seek(start)
                yield pa.ipc.read_record_batch(spool.read_buffer(size), schema)


def spool(path: str, reading: Reading, scratch: str, session: DuckDBSession) -> Spooled:
    """Adds to the end of the file `scratch`."""
    spooled = Spooled(reading, scratch)
    spelled = {name.casefold(): name for name in reading.known}
    parts = read_ahead(_parts(path, reading, session))
    try:
        with open(scratch, "ab") as sink:
            for part in parts:
                names = [spelled.setdefault(name.casefold(), name) for name in part.names]
                _check_names(names, reading)
                for name, given, values in zip(names, part.names, part.values, strict=True):
                    profile = spooled.profiles.setdefault(name, Profile())
                    if given in part.declared:
                        spooled.declared[name] = part.declared[given]
                    else:
                        profile.add(values, part.forms.get(given, IN_CSV))
                if names and len(batch := pa.record_batch(list(part.values), names)):
                    start = sink.tell()
                    spooled.pieces.append((batch.schema, start, sink.write(batch.serialize())))
                    spooled.rows += len(batch)
    finally:
        parts.close()
    return spooled


def _check_names(names: list[str], reading: Reading) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise reading.error(f'it has two columns named "{twice}", letter case aside. Rename one.', "name_collision")
    for name in names:
        if name.lower().startswith(OWN_PREFIX):
            raise reading.error(f'names like "{name}" are tidegate\'s own. Rename the column.', "name_collision")


def _parts(path: str, reading: Reading, session: DuckDBSession) -> Generator[Part, None, None]:
    settings = reading.settings
    suffix = named[1].lower() if (named := DATA_FILE.search(reading.name)) else None
    with unpacked(path, reading) as data:
        head = data.read(64)
    by_content = "jsonl" if re.match(rb"(\xef\xbb\xbf)?\s*\{", head) and not suffix else "csv"
    is_parquet = head.startswith(b"PAR1\x15")
    format = settings.get("format") or ("parquet" if is_parquet else _BY_SUFFIX.get(suffix or "", by_content))
    settings["is_tsv"] = format == "tsv" or suffix in ("tsv", "tab")
    settings["format"] = {"tsv": "csv", "json": "jsonl"}.get(format, format)
    if format == "parquet":
        from tidegate.backends.files import parquet

        yield from parquet.read(path, reading, session)
        return
    with unpacked(path, reading) as data:
        read = delimited.read if settings["format"] == "csv" else jsonlines.read
        yield from read(blocks(data, reading), reading)
