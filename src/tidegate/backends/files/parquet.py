"""Parquet. Its types are declared, and DuckDB writes its values in the text form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq

from tidegate.backends.duckdb.session import DuckDBSession
from tidegate.backends.files.text import MOST_COLUMNS, Part, Reading
from tidegate.changes import BATCH_BYTES
from tidegate.values import MOST_DIGITS


def read(path: str, reading: Reading, session: DuckDBSession) -> Iterator[Part]:
    try:
        with pa.OSFile(path) as data:
            file = pq.ParquetFile(data, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            if len(file.schema_arrow) > MOST_COLUMNS:
                raise reading.error(f"it has more than the limit of {MOST_COLUMNS:,} columns.", "too_many_columns")
            yield _part(file.schema_arrow.empty_table(), session)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = min(max(BATCH_BYTES * 2 * group.num_rows // max(group.total_byte_size, 1), 1), 65536)
                for batch in file.iter_batches(rows, [number], use_threads=False):
                    yield _part(pa.table(batch), session)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise reading.error(f"it is cut off, damaged or not Parquet ({error}). Get the file again.") from error


def _plain(type: pa.DataType) -> pa.DataType:
    """Without the types that DuckDB would refuse or round."""
    if pa.types.is_dictionary(type):
        return _plain(type.value_type)
    if pa.types.is_decimal(type):
        return pa.decimal128(type.precision, type.scale) if type.precision <= MOST_DIGITS else pa.string()
    if pa.types.is_float16(type):
        return pa.float32()
    if type == pa.duration("ns"):
        return pa.int64()
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        return pa.large_list(_plain(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_plain(field.type)) for field in type])
    return type


def _part(table: pa.Table, session: DuckDBSession) -> Part:
    slots = [f"c{at}" for at in range(table.num_columns)]
    session.keep("arrived", pa.table([values.cast(_plain(values.type)) for values in table.columns], slots))
    columns = session.describe_query("FROM arrived")
    outputs = ", ".join(f"{session.dialect.render(one.name, one)} AS {one.name}" for one in columns)
    texts = session.arrow(f"SELECT {outputs} FROM arrived ORDER BY rowid")
    declared = {
        field.name: replace(column, name=field.name)
        for field, column in zip(table.schema, columns, strict=True)
        if not pa.types.is_null(field.type)
    }
    return Part(table.column_names, [one.cast(pa.string()).combine_chunks() for one in texts.columns], declared)
