"""Conversion of matched trips to the form in which a store keeps them."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from irl_core.errors import InputError
from irl_core.ingest.options import ReadOptions
from irl_core.matching.batch import MatchedBatch
from irl_core.matching.to_demonstrations import (
    build_no_route_error,
    convert_batch,
)
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor, Handle, Partitioned
from irl_core.utils.hashing import hash_text
from routecast.storage.remote import normalize_source_name
from routecast.storage.trip_keys import (
    build_catalog,
    compute_id_keys,
    compute_prematched_columns,
    compute_trace_columns,
)
from routecast.storage.trip_table import PortableTrips, TripTable

FRAME_SOURCE_NAME = "(data frame)"


class SourceFile(NamedTuple):
    """The file that delivered a trip."""

    name: str  # its absolute path or URL
    key: int  # a result of `compute_file_key`


class Delivery(NamedTuple):
    """The trips of one read. Different files may hold versions of the same trip."""

    trips: TripTable
    drivers: Handle[set[str]]  # the ids, of which `trips` holds only hashes
    context_columns: set[str]


class DeliveryPart(NamedTuple):
    """The trips of one matched batch that have a route, without their fixes."""

    catalog: pl.DataFrame
    trips: PortableTrips
    trip_ids: list[str]
    drivers: set[str]
    context_columns: set[str]


class SourceFileCache:
    """Describes the items of `TripLabels.sources`, and hashes each file once."""

    def __init__(self, source_urls: Mapping[str, str] | None = None) -> None:
        """`source_urls` has the URL of each file that is a downloaded copy, by its path."""
        self._source_urls = source_urls or {}
        self._files = {"": SourceFile(FRAME_SOURCE_NAME, secrets.randbits(63))}

    def describe_file(self, path: str) -> SourceFile:
        """Return the file at `path`, which is "" for a frame. Raises as `compute_file_key`."""
        if path not in self._files:
            name = self._source_urls.get(path) or normalize_source_name(path)
            self._files[path] = SourceFile(name, compute_file_key(Path(path)))
        return self._files[path]


def compute_file_key(path: Path) -> int:
    """Return a 64-bit hash of the file's bytes. Raises InputError if it can't be read."""
    if not path.is_file():
        raise InputError(f"{path}: not a regular file")
    try:
        with path.open("rb") as file:
            return hash_text(hashlib.file_digest(file, "sha256").hexdigest())
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror})") from error


def compute_options_key(options: ReadOptions) -> int:
    """Return a hash of the options that decide where trips start and end."""
    return hash_text(repr(replace(options, context=())))


def summarize_for_store(stats: IngestStats) -> dict[str, Any]:
    """Return the summary of `stats` without trip ids, paths or the names of unused columns."""
    summary = stats.build_summary(examples=False)
    for interpretation in summary.get("interpretations", ()):
        interpretation["unused_columns"] = []
    return summary


def build_delivery(
    network: Network,
    batches: Iterable[MatchedBatch],
    stats: IngestStats,
    options: ReadOptions,
    get_source_file: Callable[[str], SourceFile],
    executor: Executor = LOCAL_EXECUTOR,
) -> Delivery:
    """Return the trips of `batches` that have a route, sending each batch's to `executor`.

    Args:
        get_source_file: Describes an item of `TripLabels.sources`.

    Raises:
        InputError: No trip has a route.
    """
    parts = (
        build_delivery_part(network, batch, stats, options, get_source_file) for batch in batches
    )
    handles = [executor.store_value(part, index) for index, part in enumerate(parts)]
    return merge_delivery_parts(handles, stats)


def build_delivery_part(
    network: Network,
    batch: MatchedBatch,
    stats: IngestStats,
    options: ReadOptions,
    get_source_file: Callable[[str], SourceFile],
) -> DeliveryPart:
    """Return what `build_delivery` keeps of one batch."""
    labels = batch.labels
    trips, batch_indices = convert_batch(network, batch, stats)
    trip_ids = [labels.ids[index] for index in batch_indices]
    if len(batch.fixes.lat):
        trace_columns = compute_trace_columns(
            batch.fixes, batch.matches.fix_offsets, labels.departure, labels.context
        )
        columns = {name: values[batch_indices] for name, values in trace_columns.items()}
    else:
        columns = compute_prematched_columns(trips, network, trip_ids)
    files = [get_source_file(labels.sources[index]) for index in batch_indices]
    catalog = build_catalog(
        trips,
        network,
        **columns,
        id_key=compute_id_keys(trip_ids),
        options_key=compute_options_key(options),
        file_key=np.array([file.key for file in files], np.int64),
        source=[file.name for file in files],
    )
    portable_trips = PortableTrips(trips, network.segment_keys)
    return DeliveryPart(catalog, portable_trips, trip_ids, set(labels.drivers), set(labels.context))


def merge_delivery_parts(handles: list[Handle[DeliveryPart]], stats: IngestStats) -> Delivery:
    """Return the trips of all parts, and count repeated ones. Raises InputError if none."""
    table = TripTable.concatenate(
        [
            TripTable.from_trips(part.apply(attrgetter("catalog")), part.apply(attrgetter("trips")))
            for part in handles
        ]
    )
    if not table.trip_count:
        raise build_no_route_error(stats)
    parts = dict(zip(table.parts, handles, strict=True))
    repeats = table.rows.apply(_find_repeated_rows)
    part_names: list[str] = repeats.compute(list)
    for name in part_names:
        trip_ids = parts[name].compute(
            lambda part, rows: [part.trip_ids[row] for row in rows], repeats.get_item(name)
        )
        stats.record_dropped("trips", "it was read before", trip_ids)

    def unite_sets(field_name: str) -> Handle[set[str]]:
        sets = Partitioned(handles).map(attrgetter(field_name))
        return sets.reduce(lambda sets: set().union(*sets))

    return Delivery(
        _drop_duplicates(table), unite_sets("drivers"), unite_sets("context_columns").fetch()
    )


def _find_repeated_rows(catalog: pl.DataFrame) -> dict[str, list[int]]:
    """Return the rows whose fingerprint an earlier row has, by the name of their part."""
    repeats = catalog.select("part", "row").filter(~catalog["fingerprint"].is_first_distinct())
    return dict(repeats.group_by("part", maintain_order=True).agg("row").iter_rows())


def _drop_duplicates(table: TripTable) -> TripTable:
    """Keep one of a file's copies of a trip: one with a driver if possible, for erasure."""
    copy_keys = "source", "fingerprint"
    preferred_index = (pl.col("driver") == 0).cast(pl.Int8).arg_min()
    return table.filter((pl.int_range(pl.len()) == preferred_index).over(copy_keys))
