"""The entry points: trips from files and data frames. See docs/formats.md."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from irl_core.errors import InputError
from irl_core.ingest.assembly import assemble_trips
from irl_core.ingest.batches import batch_trips
from irl_core.ingest.columns import get_column_positions, is_header
from irl_core.ingest.coordinates import create_transformer
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.partitions import group_trip_files
from irl_core.ingest.single_trace import read_single_trace
from irl_core.ingest.table_files import group_into_tables
from irl_core.ingest.timestamps import validate_time_zone
from irl_core.tables.files import wrap_read_errors
from irl_core.tables.ingest_stats import IngestStats
from irl_core.tables.reader import OpenOptions, TableReader
from irl_core.tables.sources import Source, find_table_paths, is_path, open_tables
from irl_core.tables.uploads import open_uploaded_tables
from irl_core.trips.traces import PrematchedTrips, Trips

__all__ = [
    "find_trip_files",
    "group_trip_files",
    "read_single_trace",
    "read_trips",
    "read_uploaded_trips",
]


def read_trips(
    sources: Sequence[Source],
    options: ReadOptions,
    stats: IngestStats,
    map_time_zone: str | None = None,
) -> Iterator[Trips | PrematchedTrips]:
    """Yield batches of the trips in files, directories, globs and data frames.

    Args:
        sources: A trip spans several files only if `group_trip_files` puts them in one group.
        options: How to read the sources.
        stats: Receives the counts, the dropped rows and the interpretation of each table.
        map_time_zone: The zone of times for which neither `options` nor the file gives one.
            UTC if None.

    Raises:
        InputError: A source is unreadable or ambiguous, or no source holds a trip.
    """
    names = [str(source) if is_path(source) else "frame" for source in sources[:3]]
    readers = open_tables(sources, _build_open_options(options), stats)
    label = ", ".join(names) or "`trips=...`"
    yield from _read_batches(label, readers, options, stats, map_time_zone)


def read_uploaded_trips(
    name: str, content: bytes, options: ReadOptions, stats: IngestStats, map_time_zone: str
) -> Generator[Trips | PrematchedTrips]:
    """Like `read_trips`, for the bytes of one untrusted file. See `open_uploaded_tables`."""
    readers = open_uploaded_tables(name, content, _build_open_options(options), stats)
    yield from _read_batches(name, readers, options, stats, map_time_zone)


def find_trip_files(source: str | Path) -> list[Path]:
    """Return the files that `read_trips` reads for a path, a directory or a glob.

    Raises:
        InputError: `source` matches no such file.
    """
    return find_table_paths(source)


def _build_open_options(options: ReadOptions) -> OpenOptions:
    return OpenOptions(
        is_header=partial(is_header, options=options),
        encoding=options.encoding,
        allow_headerless=bool(get_column_positions(options)),
    )


def _read_batches(
    label: str,
    readers: Iterable[TableReader],
    options: ReadOptions,
    stats: IngestStats,
    map_time_zone: str | None,
) -> Iterator[Trips | PrematchedTrips]:
    """Yield the trips of `readers`. If there are none, the error starts with `label`."""
    if options.time_zone is not None:
        validate_time_zone(options.time_zone)
    create_transformer(options.crs, "`crs=...`")
    previous_count = stats.read_counts["trips"]
    for batch in batch_trips(_read_trip_frames(readers, options, stats, map_time_zone), options):
        stats.read_counts["trips"] += len(batch.labels.ids)
        yield batch
    if stats.read_counts["trips"] == previous_count:
        raise InputError(f"{label}: holds no trips{_explain_no_trips(stats)}")


def _read_trip_frames(
    readers: Iterable[TableReader],
    options: ReadOptions,
    stats: IngestStats,
    map_time_zone: str | None,
) -> Iterator[pl.DataFrame]:
    for table in group_into_tables(readers):
        name = table.files[0].reader.name
        with wrap_read_errors(name, pl.exceptions.PolarsError, pl.exceptions.PanicException):
            yield from assemble_trips(table, options, stats, map_time_zone)


def _explain_no_trips(stats: IngestStats) -> str:
    for key, count in stats.dropped_counts.most_common(1):
        _, reason = key
        example = stats.examples[key][0]
        return f"; {count:,} of {stats.read_counts['rows']:,} rows, such as {example}: {reason}"
    for reason, paths in stats.skipped_files.items():
        return f"; skipped {paths[0]}: {reason}"
    return ""
