"""The files of a table of trips, with the virtual columns that their paths define."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

import polars as pl

from irl_core.ingest.partitions import compute_table_key, parse_partition_values
from irl_core.ingest.roles import DIRECTORY_NAME_COLUMN, FILE_NAME_COLUMN
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.reader import TableReader

FILE_INDEX_SHIFT = 40  # a file has under 2^40 rows, so its index fits in the bits above
_FILE_SUFFIXES = re.compile(r"(?i)(\.[a-z]\w*)?(\.(gz|bz2|xz|zst))?$")


@dataclass(frozen=True)
class TableFile:
    """One file, archive member or data frame of a table."""

    reader: TableReader
    index: int  # among the table's files
    directory_index: int  # among the directories of the table's files
    virtual_columns: dict[str, str]  # the constant value of each

    @property
    def columns(self) -> list[str]:
        """The stored columns, followed by the virtual columns."""
        return [*self.reader.columns, *self.virtual_columns]

    @property
    def source(self) -> str:
        """The value for `TripLabels.sources`."""
        return str(self.reader.path or "")

    @property
    def base_name(self) -> str:
        return PurePath(self.reader.name).name

    def read_chunks(self, column_indices: Mapping[str, int]) -> Iterator[pl.DataFrame]:
        """Yield the non-empty chunks of `TableReader.read_chunks`, for indices into `columns`.

        Each chunk also has `file_index`, and `row`, which orders and identifies the table's rows.
        """
        stored_count = len(self.reader.columns)
        virtual_values = list(self.virtual_columns.values())
        stored_indices = {}
        constants = {"file_index": pl.lit(self.index, pl.Int32)}
        for alias, index in column_indices.items():
            if index < stored_count:
                stored_indices[alias] = index
            else:
                constants[alias] = pl.lit(virtual_values[index - stored_count])
        first_row = self.index << FILE_INDEX_SHIFT
        # A reader needs at least one column to count its rows.
        for chunk in self.reader.read_chunks(stored_indices or {"first_column": 0}):
            if len(chunk):
                rows = pl.int_range(first_row, first_row + len(chunk), dtype=pl.Int64)
                yield chunk.with_columns(**constants, row=rows)
                first_row += len(chunk)


@dataclass(frozen=True)
class TripTable:
    """The files whose rows may belong to the same trip."""

    files: Sequence[TableFile]

    def format_location(self, rows: pl.DataFrame, index: int = 0) -> str:
        """Return the file name and the line or record number of `rows[index]`."""
        file_index: int = rows["file_index"][index]
        return self.files[file_index].reader.format_location(rows["row_number"][index])

    def drop_rows(
        self, rows: pl.DataFrame, mask: pl.Expr, reason: str, stats: IngestStats
    ) -> pl.DataFrame:
        """Return `rows` without those selected by `mask`, which are recorded in `stats`."""
        is_dropped = rows.with_columns(is_dropped=mask)["is_dropped"].fill_null(False)
        if not is_dropped.any():
            return rows
        locations = rows.select("file_index", "row_number").filter(is_dropped)
        for file_rows in locations.partition_by("file_index"):
            reader = self.files[file_rows["file_index"][0]].reader
            reader.drop_rows(file_rows, pl.lit(True), reason, stats)
        return rows.filter(~is_dropped)


def group_into_tables(readers: Iterable[TableReader]) -> Iterator[TripTable]:
    """Yield the tables that `readers` form: single files at once, and then those in many files."""
    groups: dict[Hashable, list[TableReader]] = {}
    for reader in readers:
        table_key = compute_table_key(reader.name) if reader.path else None
        if isinstance(table_key, tuple):
            groups.setdefault(table_key, []).append(reader)
        else:
            yield _build_table([reader])
    for group in groups.values():
        # Rows without times keep the order of their files, in which part 2 precedes part 10.
        yield _build_table(sorted(group, key=_compute_natural_sort_key))


def _compute_natural_sort_key(reader: TableReader) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), reader.name)


def _build_table(readers: Sequence[TableReader]) -> TripTable:
    directory_indices: dict[PurePath, int] = {}
    files = []
    for index, reader in enumerate(readers):
        directory = PurePath(reader.name).parent
        directory_index = directory_indices.setdefault(directory, len(directory_indices))
        files.append(TableFile(reader, index, directory_index, _build_virtual_columns(reader)))
    return TripTable(files)


def _build_virtual_columns(reader: TableReader) -> dict[str, str]:
    if reader.path is None:
        return {}
    partition_values = parse_partition_values(reader.name)
    columns = {key: value for key, value in partition_values.items() if key not in reader.columns}
    path = PurePath(reader.path.absolute(), reader.member or "")
    columns[FILE_NAME_COLUMN] = _FILE_SUFFIXES.sub("", path.name, count=1)
    columns[DIRECTORY_NAME_COLUMN] = path.parent.name
    return columns
