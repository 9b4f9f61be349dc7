"""Tables built from typed columns, as in Parquet files, GeoPackages and data frames."""

from collections.abc import Callable, Iterator, Mapping

import polars as pl
import pyarrow as pa

from irl_core.tables import limits
from irl_core.tables.reader import TableReader


def build_columnar_table(
    name: str,
    fields: list[tuple[str, list[str]]],
    read_batches: Callable[[list[str]], Iterator[pl.DataFrame]],
) -> TableReader:
    """Return a reader in which each member of a struct is also a column, such as `points.lat`.

    Args:
        name: The name to show in messages.
        fields: The name of each field, with its `get_member_names`.
        read_batches: Yields frames with the named fields.
    """
    paths = [(field, member) for field, members in fields for member in ("", *members)]
    limits.check_column_count(name, len(paths))

    def read_chunks(requested_columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        # With no column requested, one is still read to count the rows.
        indices = list(requested_columns.values()) or [0]
        first_row_number = 1
        for batch in read_batches(list(dict.fromkeys(paths[index][0] for index in indices))):
            row_numbers = pl.int_range(len(batch), eager=True) + first_row_number
            cells = {
                alias: _select_member(batch, *paths[index])
                for alias, index in requested_columns.items()
            }
            yield pl.DataFrame(cells | {"row_number": row_numbers})
            first_row_number += len(batch)

    columns = [f"{field}.{member}" if member else field for field, member in paths]
    return TableReader(name, "row", columns, read_chunks)


def get_member_names(data_type: pa.DataType) -> list[str]:
    """Return the member names of a struct or a list of structs, or an empty list."""
    if pa.types.is_list(data_type) or pa.types.is_large_list(data_type):
        data_type = data_type.value_type
    return [field.name for field in data_type] if pa.types.is_struct(data_type) else []


def _select_member(batch: pl.DataFrame, field: str, member: str) -> pl.Series:
    if not member:
        return batch[field]
    if batch[field].dtype == pl.List:
        return batch[field].list.eval(pl.element().struct.field(member))
    return batch[field].struct.field(member)


def convert_arrow_array(array: pa.Array) -> pl.Series:
    """Return a series without the extension types, dictionaries and offsets that Polars rejects."""
    array.validate(full=True)
    array = getattr(array, "storage", array)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_timestamp(array.type) and array.type.tz:
        array = array.cast(pa.timestamp(array.type.unit, "UTC"))
    return pl.Series(array)


def compute_chunk_rows(row_bytes: float) -> int:
    """Return how many rows of `row_bytes` each make one chunk."""
    return min(limits.CHUNK_ROWS, int(limits.CHUNK_BYTES / max(row_bytes, 1)) + 1)
