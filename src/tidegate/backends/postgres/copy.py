"""Run COPY in both directions.

This uses libpq directly, because the driver's row iterator costs more than the server's work.
"""

from __future__ import annotations

import re
import selectors
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq

from tidegate.backends.postgres.connection import Connection, log
from tidegate.model.changes import BATCH_BYTES, Batches, Chunk
from tidegate.model.schema import Column
from tidegate.runtime import memory
from tidegate.runtime.streams import read_ahead
from tidegate.values import text

if TYPE_CHECKING:
    import pyarrow as pa

BINARY_START = b"PGCOPY\n\xff\r\n\0" + bytes(8)
BINARY_END = b"\xff\xff"
_WRITE_BYTES = 128 << 10

Convert = Callable[[memoryview], bytes]


class RowChunk(Chunk, frozen=True):
    sizes: list[int]  # of the rows, as the server sent them
    start: int = 0  # of the first row in `data`


def _wait(connection: Connection, events: int = selectors.EVENT_READ) -> None:
    with selectors.DefaultSelector() as ready:
        ready.register(connection.driver.pgconn.socket, events)
        ready.select()
    connection.heard()
    connection.driver.pgconn.consume_input()


def flush(connection: Connection) -> None:
    while connection.driver.pgconn.flush():
        _wait(connection, selectors.EVENT_READ | selectors.EVENT_WRITE)


def results(connection: Connection) -> None:
    """Wait until the server has begun or finished the COPY, and raise its error if it has one."""
    channel = connection.driver.pgconn
    failure = None
    while True:
        while channel.is_busy():
            _wait(connection)
        result = channel.get_result()
        if result is None or result.status in (
            pq.ExecStatus.COPY_IN,
            pq.ExecStatus.COPY_OUT,
            pq.ExecStatus.COPY_BOTH,
        ):
            break
        if result.status == pq.ExecStatus.FATAL_ERROR:
            failure = failure or psycopg.errors.error_from_result(result)
    if failure:
        raise failure


def begin(connection: Connection, sql: str) -> None:
    log.debug("%s", sql)
    with connection.waiting():
        connection.driver.pgconn.send_query(sql.encode())
        flush(connection)
        results(connection)


def read(
    connection: Connection, sql: str, lead: bytes = b"", convert: Convert | None = None
) -> Generator[RowChunk, None, None]:
    """Yield the output of `COPY ... TO STDOUT` in chunks of whole rows, each after `lead`.

    `convert` is applied to each message, which is one row.
    """
    begin(connection, sql)
    channel = connection.driver.pgconn
    take = channel.get_copy_data
    size = 0
    streaming = False
    try:
        while size >= 0:
            data = bytearray(lead)
            sizes: list[int] = []
            memory_at_last_row = memory.touched()
            with connection.waiting():
                while len(data) < BATCH_BYTES:
                    channel.consume_input()
                    memory.admit(memory.touched() - memory_at_last_row)  # before libpq copies it
                    before = len(sizes)
                    size, row = take(1)
                    while size > 0:
                        data += convert(row) if convert else row
                        sizes.append(size)
                        size, row = take(1)
                    if size < 0:
                        results(connection)
                        break
                    if len(sizes) > before:
                        memory_at_last_row = memory.touched()
                    else:
                        if streaming:
                            # Waking for every 8 kB that the server sends slows both ends.
                            time.sleep(0.002)
                        _wait(connection)
            streaming = len(sizes) > 1000
            if sizes:
                yield RowChunk(data, len(sizes), sizes)
    finally:
        if size >= 0:
            connection.close()  # quicker and surer than cancelling the rest


def read_binary(
    connection: Connection, query: str, convert: Convert | None = None
) -> Generator[Chunk, None, None]:
    sql = f"COPY ({query}) TO STDOUT (FORMAT binary)"
    with closing(read(connection, sql, convert=convert)) as chunks:
        # The last message is the end-of-data mark, not a row. If it is the only one, there is
        # nothing to pass on.
        pending = None
        is_first = True
        for chunk in chunks:
            if pending:
                yield pending
            is_first = pending is None
            pending = chunk
        if pending and not (is_first and pending.rows == 1):
            yield Chunk(pending.data, pending.rows - 1)


def read_binary_rows(connection: Connection, query: str) -> Generator[RowChunk, None, None]:
    """Like `read_binary`, for a reader that takes the rows apart. The sizes leave out all else."""
    start = len(BINARY_START)
    with closing(read(connection, f"COPY ({query}) TO STDOUT (FORMAT binary)")) as chunks:
        for chunk in chunks:
            sizes = chunk.sizes
            sizes[0] -= start
            if sizes[-1] == len(BINARY_END):  # a row is longer
                sizes.pop()
            if sizes:
                yield RowChunk(chunk.data, len(sizes), sizes, start)
            start = 0


def read_batches(connection: Connection, query: str, width: int) -> Batches:
    # Each chunk gets a header line; without one the parser would strip a byte order mark from the
    # first value.
    names = [f"c{number}" for number in range(width)]
    chunks = read(
        connection, f"COPY ({query}) TO STDOUT (FORMAT csv)", ",".join(names).encode() + b"\n"
    )
    # Arrow is slow to import. Importing it here saves that time in a run with no rows, and overlaps
    # it with a slow query.
    with closing(read_ahead(chunks, meanwhile=lambda: import_module("pyarrow.csv"))) as ahead:
        for chunk in ahead:
            yield _parse(chunk.data, names)


def _parse(data: bytearray, names: list[str]) -> pa.RecordBatch:
    import pyarrow as pa
    from pyarrow import csv

    table = csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        csv.ReadOptions(use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    (batch,) = table.combine_chunks().to_batches()
    return batch


def write(connection: Connection, sql: str, chunks: Iterable[Any]) -> None:
    """Send the chunks to a `COPY ... FROM STDIN`."""
    begin(connection, sql)
    channel = connection.driver.pgconn
    try:
        for chunk in chunks:
            data = memoryview(chunk).cast("B")
            with connection.waiting():
                for start in range(0, len(data), _WRITE_BYTES):
                    while not channel.put_copy_data(data[start : start + _WRITE_BYTES]):
                        flush(connection)
                    flush(connection)
    except BaseException:
        with suppress(Exception):
            _end(connection, b"abandoned")
        raise
    _end(connection, None)


def _end(connection: Connection, error: bytes | None) -> None:
    with connection.waiting():
        while not connection.driver.pgconn.put_copy_end(error):
            flush(connection)
        flush(connection)
        results(connection)


def as_csv(
    batches: Iterator[pa.RecordBatch], columns: Sequence[Column]
) -> Generator[pa.Buffer, None, None]:
    import pyarrow as pa
    from pyarrow import csv

    for batch in batches:
        arrays = []
        for values, column in zip(batch.columns, columns, strict=True):
            if column.type.item:
                values = text.mapped(values, partial(_array_literal, column.native))
            arrays.append(values)
        sink = pa.BufferOutputStream()
        # Every string is quoted and NULL is not, which is how COPY tells them apart.
        csv.write_csv(
            pa.record_batch(arrays, batch.schema.names),
            sink,
            csv.WriteOptions(include_header=False),
        )
        yield sink.getvalue()


def _array_literal(native: str, value: str) -> str:
    delimiter = ";" if native == "box[]" else ","

    def literal(item: Any) -> str:
        if isinstance(item, list):
            return "{" + delimiter.join(map(literal, item)) + "}"
        if item is None:
            return "NULL"
        return '"' + str(item).replace("\\", "\\\\").replace('"', '\\"') + '"'

    if re.match(r"\[-?\d+:", value):  # already a literal, with explicit bounds
        return value
    return literal(text.parse_list(value))
