"""Parquet and GeoParquet files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import orjson
import polars as pl
import pyarrow as pa
import pyarrow.parquet

from irl_core.tables import limits
from irl_core.tables.columnar import (
    build_columnar_table,
    compute_chunk_rows,
    convert_arrow_array,
    get_member_names,
)
from irl_core.tables.files import InputFile, wrap_read_errors
from irl_core.tables.reader import TableReader

_VALUE_BYTES = 8  # of a decoded number
_DICTIONARY_PROBE_ROWS = 256


def open_parquet(file: InputFile) -> TableReader:
    """Return a reader with typed columns, and with a GeoParquet file's geometry and CRS.

    Raises:
        InputError: The file or its GeoParquet metadata is corrupt.
    """
    with _open_stream(file) as stream:
        parquet = _load_parquet(stream)
        fields = [(field.name, get_member_names(field.type)) for field in parquet.schema_arrow]
        metadata = parquet.metadata.metadata or {}
        leaves = [parquet.schema.column(index) for index in range(len(parquet.schema))]
    reader = build_columnar_table(file.name, fields, partial(_read_batches, file))

    # Spark and Hive write instants as INT96, a type that cannot state its zone.
    int96_fields = {leaf.path.partition(".")[0] for leaf in leaves if leaf.physical_type == "INT96"}
    if int96_fields:
        columns = {name for name in reader.columns if name.partition(".")[0] in int96_fields}
        reader = replace(reader, time_zone="UTC", time_zone_columns=frozenset(columns))
    if b"geo" not in metadata:
        return reader
    with wrap_read_errors(f"{file.name}, GeoParquet metadata", ValueError, LookupError, TypeError):
        geo_metadata = orjson.loads(metadata[b"geo"])
        geometry = geo_metadata["primary_column"]
        crs = dict(geo_metadata["columns"][geometry]).get("crs")
    return replace(reader, geometry=geometry, crs=crs)


@contextmanager
def _open_stream(file: InputFile) -> Iterator[IO[bytes]]:
    with file.open_seekable() as stream, wrap_read_errors(file.name, ValueError, KeyError):
        yield stream


def _load_parquet(stream: IO[bytes], **options: Any) -> Any:
    return pa.parquet.ParquetFile(
        stream, pre_buffer=False, buffer_size=2**20, arrow_extensions_enabled=False, **options
    )


def _read_batches(file: InputFile, fields: list[str]) -> Iterator[pl.DataFrame]:
    with _open_stream(file) as stream:
        file_size = stream.seek(0, os.SEEK_END)
        parquet = _load_parquet(stream)
        batch_rows = _plan_batch_rows(file.name, stream, parquet.metadata, fields, file_size)
        decoded_size = 0
        for batch in parquet.iter_batches(batch_rows, columns=fields):
            chunk = pl.DataFrame({field: convert_arrow_array(batch[field]) for field in fields})
            decoded_size += int(chunk.estimated_size())
            limits.check_file_size(file.name, decoded_size, file_size)
            yield chunk


def _plan_batch_rows(
    name: str, stream: IO[bytes], metadata: Any, fields: list[str], file_size: int
) -> int:
    """Return a number of rows whose decoded size is bounded.

    Run-length and dictionary encoding make rows smaller in the file than in memory, so the bound
    comes from the counts of values and the longest dictionary entries.

    Raises:
        TooBigError: The metadata shows that the file expands past the limits.
    """
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    limits.check_file_size(name, sum(group.total_byte_size for group in row_groups), file_size)
    leaves = {
        index: leaf
        for index in range(metadata.num_columns)
        if _belongs_to_fields((leaf := metadata.schema.column(index)).path, fields)
    }
    dictionary_reader = _load_parquet(
        stream, metadata=metadata, read_dictionary=[leaf.path for leaf in leaves.values()]
    )
    batch_rows = limits.CHUNK_ROWS
    for group_index, group in enumerate(row_groups):
        typical_size = 0
        max_size = 0
        for leaf_index, leaf in leaves.items():
            column = group.column(leaf_index)
            typical_size += max(column.total_uncompressed_size, column.num_values * _VALUE_BYTES)
            value_size = 1
            if leaf.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
                value_size = _find_max_entry_size(dictionary_reader, group_index, leaf.path)
            elif leaf.physical_type == "FIXED_LEN_BYTE_ARRAY":
                value_size = leaf.length
            max_size += column.num_values * value_size
            if leaf.max_repetition_level:
                # One row of a list column can hold all of the group's values.
                limits.check_file_size(name, column.num_values * value_size, file_size)
        row_count = max(group.num_rows, 1)
        batch_rows = min(
            batch_rows,
            compute_chunk_rows(typical_size / row_count),
            limits.MAX_ROW_BYTES * row_count // max(max_size, 1) + 1,
        )
    return batch_rows


def _belongs_to_fields(leaf_path: str, fields: list[str]) -> bool:
    return any(leaf_path == field or leaf_path.startswith(f"{field}.") for field in fields)


def _find_max_entry_size(dictionary_reader: Any, group_index: int, leaf_path: str) -> int:
    """Return the size in bytes of the longest entry in a column chunk's dictionary."""
    batches = dictionary_reader.iter_batches(
        _DICTIONARY_PROBE_ROWS, row_groups=[group_index], columns=[leaf_path], use_threads=False
    )
    batch = next(batches, None)
    if batch is None or not batch.num_columns:
        return 0
    array = batch.column(0)
    while pa.types.is_nested(array.type):
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    if not pa.types.is_dictionary(array.type):
        return 0
    from pyarrow import compute  # slow to import

    return int(compute.max(compute.binary_length(array.dictionary)).as_py() or 0)
