"""Assembly of one table's rows into trips."""

from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import polars as pl

from irl_core.ingest.interpretation import RowSummary, record_interpretation
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.rows import RowReader, create_row_readers
from irl_core.ingest.segmentation import TripSegmenter
from irl_core.ingest.table_files import TripTable
from irl_core.ingest.vehicle_inference import VehicleSeparation, infer_vehicle_separation
from irl_core.ingest.vehicle_keys import SORT_KEYS, add_sort_keys, fill_vehicle_keys
from irl_core.tables.external_sort import ExternalSorter
from irl_core.tables.ingest_stats import IngestStats


def assemble_trips(
    table: TripTable, options: ReadOptions, stats: IngestStats, map_time_zone: str | None
) -> Iterator[pl.DataFrame]:
    """Yield non-empty frames of whole trips, with one row per fix and each fix's `source`."""
    stats.file_count += len(table.files)
    # Files are sorted together only if their rows are split into trips by the same rule.
    reader_groups = defaultdict(list)
    for reader in create_row_readers(table, options, map_time_zone):
        rule = (reader.step_role, reader.has_trip_ids, "occupied" in reader.roles)
        reader_groups[rule].append(reader)
    sources = pl.Series([file.source for file in table.files], dtype=pl.String)
    source = pl.lit(sources[0]) if len(sources) == 1 else pl.lit(sources).gather("file_index")
    for readers in reader_groups.values():
        with ExitStack() as exit_stack:
            for fixes in _Assembler(table, readers, options, stats, exit_stack).read_trips():
                if len(fixes):
                    yield fixes.with_columns(source=source)


class _Assembler:
    """Passes on rows of whole trips at once, and sorts and segments rows of one fix."""

    def __init__(
        self,
        table: TripTable,
        readers: Sequence[RowReader],
        options: ReadOptions,
        stats: IngestStats,
        exit_stack: ExitStack,
    ) -> None:
        self._table = table
        self._readers = readers
        self._options = options
        self._stats = stats
        self._exit_stack = exit_stack
        self._has_trip_ids = readers[0].has_trip_ids
        self._summaries = {reader: RowSummary() for reader in readers}
        self._trip_row_files: set[int] = set()
        self._has_vehicle_keys = False
        self._has_null_vehicle_keys = False

    def read_trips(self) -> Iterator[pl.DataFrame]:
        sorter = yield from self._read_rows(self._stats)
        blocks = iter(sorter)
        first_block = next(blocks, None)
        if first_block is not None:
            blocks = chain([first_block], blocks)
            if not self._trip_row_files:
                separation = infer_vehicle_separation(
                    self._table, self._readers, first_block, self._options
                )
                if separation:
                    blocks = yield from self._read_rows_again(separation)
            yield from self._segment_fixes(blocks)
        for reader, summary in self._summaries.items():
            record_interpretation(reader, summary, self._options, self._stats)

    def _create_sorter(self) -> ExternalSorter:
        return self._exit_stack.enter_context(ExternalSorter(SORT_KEYS))

    def _read_rows(
        self, stats: IngestStats, *, separate_files: bool = False
    ) -> Generator[pl.DataFrame, None, ExternalSorter]:
        """Yield the fixes of trip rows, and return a sorter that holds those of point rows."""
        sorter = self._create_sorter()
        for reader, summary in self._summaries.items():
            for fixes in reader.read_fixes(stats):
                summary.add_fixes(fixes)
                trip_rows = fixes.filter("is_trip_row")
                if len(trip_rows):
                    self._trip_row_files.add(trip_rows["file_index"][0])
                    yield trip_rows
                if len(trip_rows) == len(fixes):
                    continue
                point_rows = fixes.filter(~pl.col("is_trip_row"))
                point_rows = add_sort_keys(
                    point_rows, reader.roles, has_trip_ids=self._has_trip_ids
                )
                if separate_files:
                    group = pl.col("group_number")
                    file_group = -pl.col("file_index").cast(pl.Int64)
                    point_rows = point_rows.with_columns(
                        group_number=pl.when(group > 0).then(group).otherwise(file_group)
                    )
                self._has_vehicle_keys |= point_rows["vehicle_key"].count() > 0
                self._has_null_vehicle_keys |= point_rows["vehicle_key"].has_nulls()
                sorter.add(point_rows)
        return sorter

    def _read_rows_again(
        self, separation: VehicleSeparation
    ) -> Generator[pl.DataFrame, None, Iterator[pl.DataFrame]]:
        for reader in self._readers:
            if separation.column in reader.columns:
                reader.add_inferred_roles({"vehicle": reader.columns.index(separation.column)})
            else:
                reader.restart_reading()
        self._has_null_vehicle_keys = False
        # The first pass has already counted the rows and recorded the invalid ones.
        sorter = yield from self._read_rows(IngestStats(), separate_files=not separation.column)
        return iter(sorter)

    def _segment_fixes(self, blocks: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        if self._trip_row_files:
            is_stray = pl.col("file_index").is_in(self._trip_row_files)
            reason = "a lone point among rows of whole trips"
            blocks = (self._table.drop_rows(rows, is_stray, reason, self._stats) for rows in blocks)
            blocks = (block for block in blocks if len(block))
        if self._has_trip_ids and self._has_vehicle_keys and self._has_null_vehicle_keys:
            sorter = self._create_sorter()
            for block in fill_vehicle_keys(blocks):
                sorter.add(block)
            blocks = iter(sorter)
        has_occupancy = "occupied" in self._readers[0].roles and not self._has_trip_ids
        segmenter = TripSegmenter(
            self._table, self._options, self._stats, self._has_trip_ids, has_occupancy
        )
        return segmenter.segment_blocks(blocks)
