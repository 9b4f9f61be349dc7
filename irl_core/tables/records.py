"""Tables built from records whose keys may differ, as in JSON and XML."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import orjson
import polars as pl

from irl_core.errors import InputError
from irl_core.tables import limits
from irl_core.tables.reader import TableReader


class Record(NamedTuple):
    """One row. `TableReader.read_chunks` describes the fields other than `values`."""

    row_number: int
    values: dict[Any, Any]
    group_number: int = 0
    drop_reason: str | None = None


def build_record_table(
    name: str, unit: str, iterate_records: Callable[[], Iterator[Record]]
) -> TableReader:
    """Return a reader with one text column per key.

    The records are read once here to collect the keys, since a key may first appear late.

    Raises:
        InputError: There are malformed records and no valid ones.
    """
    keys: dict[str, Any] = {}
    first_error = None
    for record in iterate_records():
        keys |= record.values
        limits.check_column_count(name, len(keys))
        if record.drop_reason and not first_error:
            first_error = f"{name} {unit} {record.row_number}: {record.drop_reason}"
    if first_error and not keys:
        raise InputError(first_error)
    columns = list(keys)

    def read_chunks(requested_columns: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        keys_by_alias = {alias: columns[index] for alias, index in requested_columns.items()}
        return build_chunks(iterate_records(), keys_by_alias)

    return TableReader(name, unit, columns, read_chunks)


def build_chunks(
    records: Iterable[Record], keys_by_alias: Mapping[str, Any]
) -> Iterator[pl.DataFrame]:
    """Yield the values under the given keys as text, in chunks of bounded size."""
    schema = {"row_number": pl.Int64, "group_number": pl.Int64, "drop_reason": pl.String}
    schema |= dict.fromkeys(keys_by_alias, pl.String)
    build_frame = partial(pl.DataFrame, schema=schema, orient="row")
    keys = list(keys_by_alias.values())
    rows = []
    character_count = 0
    for row_number, values, group_number, drop_reason in records:
        try:
            cells = [_format_value(values.get(key)) for key in keys]
        except orjson.JSONEncodeError:
            cells = [""] * len(keys)
            drop_reason = "a value is nested too deeply, or holds an integer of over 64 bits"
        rows.append((row_number, group_number, drop_reason, *cells))
        character_count += sum(map(len, cells))
        if len(rows) >= limits.CHUNK_ROWS or character_count >= limits.CHUNK_BYTES:
            yield build_frame(rows)
            rows = []
            character_count = 0
    yield build_frame(rows)


def _format_value(value: Any) -> str:
    """Return a scalar as text, and a list or an object as JSON."""
    if value is None:
        return ""
    if type(value) in (str, int, Decimal):
        return str(value)
    return orjson.dumps(value, default=float).decode()
