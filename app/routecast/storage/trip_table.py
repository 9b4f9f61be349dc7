"""Matched trips that depend on no map or model, on an executor and as batch files."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.schema import decode_demonstrations, encode_demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.archive import Document, read_archive, write_archive
from irl_core.utils.arrays import Bools, Ints, compute_offsets
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor, Handle, Partitioned
from irl_core.utils.hashing import find_keys
from routecast.storage.trip_keys import CATALOG_SCHEMA
from routecast.storage.trip_linkage import (
    drop_rows,
    link_trips,
    merge_catalog_groups,
    merge_catalogs,
)

_KIND = "trip batch"
# Columns that are not stored: where a trip's route is, and an input of `merge_catalogs`.
_TRANSIENT_SCHEMA = {"part": pl.String, "row": pl.Int64, "is_reread": pl.Boolean}


class PortableTrips(NamedTuple):
    """Demonstrations whose segments index `segment_keys`, rather than a network.

    Their turns only mark where a route starts.
    """

    trips: Demonstrations
    segment_keys: Ints

    @classmethod
    def concatenate(cls, parts: Sequence[PortableTrips]) -> PortableTrips:
        """Return the trips of all `parts`, with the keys of only the segments that they use."""
        step_keys = np.concatenate([part.segment_keys[part.trips.routes.segment] for part in parts])
        segment_keys, segments = np.unique(step_keys, return_inverse=True)
        trips = Demonstrations.concatenate([part.trips for part in parts])
        routes = trips.routes._replace(
            segment=segments.astype(np.int32), turn=np.minimum(trips.routes.turn, 0)
        )
        return cls(replace(trips, routes=routes), segment_keys)


def _create_empty_rows() -> Handle[pl.DataFrame]:
    return LOCAL_EXECUTOR.store_value(pl.DataFrame(schema={**CATALOG_SCHEMA, **_TRANSIENT_SCHEMA}))


@dataclass(frozen=True)
class TripTable:
    """A catalog of trips, in which the columns `part` and `row` locate each trip in `parts`.

    Merging and filtering change only the catalog, so they never copy a route. On a cluster, one
    worker holds the catalog, and the parts are spread over all.
    """

    rows: Handle[pl.DataFrame] = field(default_factory=_create_empty_rows)
    parts: dict[str, Handle[PortableTrips]] = field(default_factory=dict)

    @classmethod
    def from_trips(
        cls,
        catalog: Handle[pl.DataFrame],
        trips: Handle[PortableTrips],
        part_name: str | None = None,
    ) -> TripTable:
        """Return the table of `trips`, whose `catalog` has one row per trip, in their order."""
        part_name = part_name or secrets.token_hex(8)
        return cls(catalog.apply(_locate_rows, part_name), {part_name: trips})

    @classmethod
    def concatenate(cls, tables: Sequence[TripTable]) -> TripTable:
        """Return the rows of all `tables`, without looking for versions of the same trip."""
        rows = Partitioned([cls().rows, *(table.rows for table in tables)]).reduce(pl.concat)
        return cls(rows, {name: part for table in tables for name, part in table.parts.items()})

    @property
    def catalog(self) -> pl.DataFrame:
        """The whole catalog in this process. On a cluster, prefer a task on `rows`."""
        return self.rows.fetch()

    @property
    def trip_count(self) -> int:
        return self.rows.compute(len)

    def get_column(self, name: str) -> Ints:
        """Return an integer column of the catalog."""
        return self.rows.get_item(name).compute(pl.Series.to_numpy)

    def transform(self, function: Callable[..., pl.DataFrame], *arguments: Any) -> TripTable:
        """Return the table whose catalog is `function(catalog, *arguments)`."""
        return replace(self, rows=self.rows.apply(function, *arguments))

    def filter(self, predicate: pl.Expr | Bools) -> TripTable:
        """Return the trips that satisfy `predicate`."""
        return self.transform(lambda rows: rows.filter(predicate))

    def with_columns(self, **columns: pl.Expr | bool) -> TripTable:
        """Return the table with some catalog columns replaced."""
        return self.transform(lambda rows: rows.with_columns(**columns))

    def take_sample(self, trip_count: int) -> TripTable:
        """Return up to `trip_count` pseudorandom trips: those with the smallest fingerprints."""
        return self.transform(lambda rows: rows.sort("fingerprint").head(trip_count))

    def merge(self, incoming: TripTable) -> TripTable:
        """Return one version of each trip of both tables, as `merge_catalogs` selects it."""
        rows = self.rows.apply(merge_catalogs, incoming.rows)
        return TripTable(rows, self.parts | incoming.parts)

    def merge_groups(self, column: str) -> TripTable:
        """Return one version of each trip, as `merge_catalog_groups` selects it."""
        return self.transform(merge_catalog_groups, column)

    def drop_versions_of(self, other: TripTable) -> TripTable:
        """Return the trips of which `other` holds no version."""
        return self.transform(
            lambda rows, other_rows: drop_rows(rows, link_trips(rows, other_rows)["index_stored"]),
            other.rows,
        )

    def build_trip_set(
        self, network: Network, context_columns: Collection[str] | None = None
    ) -> TripSet:
        """Return the trips on `network`, as far as it has their segments, in a canonical order.

        They have those of `context_columns` that are stored, or by default all.
        """
        if not self.trip_count:
            return TripSet.from_trips(Demonstrations.create_empty())
        _, parts = self._select_parts()
        trips = parts.map(_transfer_to_network, network, context_columns)
        return TripSet.from_partitions(trips).shuffle_unique()

    def build_demonstrations(self, network: Network) -> Demonstrations:
        """Return the trips of `build_trip_set` in this process."""
        return self.build_trip_set(network).fetch_trips()

    def save(self, path: Path, part_name: str, worker_index: int = 0) -> TripTable:
        """Write one batch file atomically, and return the table as `read` would.

        A worker assembles the file's content, and this process writes it.

        Raises:
            InputError: `path` can't be written.
        """
        groups, parts = self._select_parts()
        catalog = groups.apply(pl.concat)
        trips = parts.reduce(PortableTrips.concatenate, worker_index=worker_index)
        write_archive(path, _KIND, trips.compute(_encode_batch, catalog))
        return TripTable.from_trips(catalog, trips, part_name)

    @classmethod
    def read(
        cls, path: Path, part_name: str, executor: Executor = LOCAL_EXECUTOR, worker_index: int = 0
    ) -> TripTable:
        """Read a batch file onto `executor`. Raises InputError if it is unreadable or corrupt."""
        catalog, trips = read_archive(path, _KIND, _decode_batch)
        return cls.from_trips(
            executor.store_value(catalog), executor.store_value(trips, worker_index), part_name
        )

    def _select_parts(self) -> tuple[Handle[list[pl.DataFrame]], Partitioned[PortableTrips]]:
        """Return the catalog rows of each part that has any, and the trips of those rows.

        The order is that of `parts` and their trips, whatever the order of the catalog.
        """
        used_names = self.rows.compute(lambda rows: set(rows["part"].unique()))
        names = [name for name in self.parts if name in used_names]
        groups = self.rows.apply(_group_rows, names)
        selections = groups.apply(lambda groups: [rows.select("row", "driver") for rows in groups])
        parts = Partitioned([self.parts[name] for name in names])
        return groups, parts.map(_select_trips, selections.scatter_items(len(names)))


def _group_rows(catalog: pl.DataFrame, part_names: list[str]) -> list[pl.DataFrame]:
    groups = catalog.partition_by("part", as_dict=True)
    return [groups[name,].sort("row") for name in part_names]


def _locate_rows(catalog: pl.DataFrame, part_name: str) -> pl.DataFrame:
    return catalog.select(CATALOG_SCHEMA.names()).with_columns(
        part=pl.repeat(part_name, pl.len()),
        row=pl.int_range(pl.len(), dtype=pl.Int64),
        is_reread=pl.repeat(False, pl.len()),
    )


def _select_trips(part: PortableTrips, rows: pl.DataFrame) -> PortableTrips:
    """Return the trips of some catalog `rows` of `part`. The catalog's drivers prevail."""
    trips = part.trips
    row_numbers = rows["row"].to_numpy()
    if not np.array_equal(row_numbers, np.arange(trips.trip_count)):
        trips = trips.take(row_numbers)
    return part._replace(trips=replace(trips, driver=rows["driver"].to_numpy(writable=True)))


def _transfer_to_network(
    part: PortableTrips, network: Network, context_columns: Collection[str] | None
) -> Demonstrations:
    context = {
        name: values
        for name, values in sorted(part.trips.context.items())
        if context_columns is None or name in context_columns
    }
    segment_map = find_keys(network.segment_keys, part.segment_keys)
    return replace(part.trips, context=context).reindex_segments(segment_map, network)


def _encode_batch(part: PortableTrips, catalog: pl.DataFrame) -> Document:
    return {
        "catalog": _encode_catalog(catalog),
        "trips": encode_demonstrations(part.trips),
        "segment_keys": part.segment_keys,
    }


def _decode_batch(document: Document) -> tuple[pl.DataFrame, PortableTrips]:
    trips = PortableTrips(decode_demonstrations(document["trips"]), document["segment_keys"])
    return _decode_catalog(document["catalog"]), trips


def _encode_catalog(catalog: pl.DataFrame) -> Document:
    document: Document = {}
    for name, dtype in CATALOG_SCHEMA.items():
        column = catalog[name]
        if dtype == pl.String:
            values = column.unique().sort()
            indices = column.cast(pl.Enum(values)).to_physical().to_numpy()
            document[name] = {"values": values.to_list(), "indices": indices}
        elif dtype == pl.Binary:
            content = np.frombuffer(b"".join(column), np.uint8)
            document[name] = {"bytes": content, "sizes": column.bin.size().to_numpy()}
        else:
            document[name] = column.to_numpy()
    return document


def _decode_catalog(document: Document) -> pl.DataFrame:
    columns = {}
    for name, dtype in CATALOG_SCHEMA.items():
        column = document[name]
        if dtype == pl.String:
            column = pl.Series(column["values"], dtype=pl.String).gather(column["indices"])
        elif dtype == pl.Binary:
            content = column["bytes"].tobytes()
            offsets = compute_offsets(column["sizes"]).tolist()
            column = [content[start:end] for start, end in pairwise(offsets)]
        columns[name] = column
    return pl.DataFrame(columns, CATALOG_SCHEMA)
