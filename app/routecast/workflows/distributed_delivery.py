"""Reading and matching of trip files on a cluster's workers, which keep the routes.

A trip may span files, and the GPS noise is estimated from the first batch. So each of n workers
reads all files, and matches every n-th batch. The batches, and hence the results, are exactly those
of one machine.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.matching.batch import match_fleet
from irl_core.matching.matcher import Matcher
from irl_core.network.network import Network
from irl_core.tables.files import STANDARD_INPUT
from irl_core.tables.ingest_stats import IngestStats, RecordUnit
from irl_core.tables.sources import find_table_paths, is_path
from irl_core.trips.traces import PrematchedTrips, Trips
from irl_core.utils.executor import Executor, Handle, Partitioned
from routecast.storage.remote import fetch_named_sources
from routecast.urls import convert_file_url, is_url
from routecast.workflows.delivery import (
    Delivery,
    DeliveryPart,
    SourceFile,
    SourceFileCache,
    build_delivery_part,
    merge_delivery_parts,
)
from routecast.workflows.trip_source import TripSource

logger = logging.getLogger("routecast")

_DropRecord = tuple[RecordUnit, str, Sequence[str]]  # the arguments of `record_dropped`


class _Job(NamedTuple):
    """What all workers share."""

    network: Network
    source: TripSource  # absolute paths, and URLs
    local_files: list[SourceFile]  # what the paths are on the coordinator
    shard_count: int
    lists_drops: bool  # whether the caller needs every record that reading drops


class _BatchResult(NamedTuple):
    part: DeliveryPart
    drops: list[_DropRecord]  # by matching
    gps_error_counts: Counter[float]  # of the GPS trips that have a route, by metres


class _ShardSummary(NamedTuple):
    batch_count: int
    files: list[SourceFile]
    read_stats: IngestStats
    read_drops: list[_DropRecord]


class _ShardResult(NamedTuple):
    batches: list[_BatchResult]
    summary: _ShardSummary


def read_delivery_on_workers(
    network: Network, source: TripSource, stats: IngestStats, executor: Executor
) -> Delivery | None:
    """Return the trips of `source`, and fill the empty `stats` as reading them here would.

    Returns None, with `stats` unchanged, if a source is a frame or a pipe, if the workers do not
    all see the same bytes as this process, or if one finds an error in the input. The caller then
    reads `source` itself, which also reports that error in the user's terms.

    Raises:
        InputError: No trip has a route, or the cluster has no worker.
    """
    sources = [convert_file_url(item) for item in source.sources]
    if not all(is_path(item) and Path(item) != STANDARD_INPUT for item in sources):
        return None
    sources = [item if is_url(item) else Path(item).expanduser().absolute() for item in sources]
    try:
        local_files = _list_local_files(sources)
    except InputError:
        return None
    shard_count = executor.get_worker_count()
    source = replace(source, sources=sources)
    job = _Job(network, source, local_files, shard_count, stats.on_drop is not None)
    shards = Partitioned(
        [executor.submit_task(_try_read_shard, (job, index), index) for index in range(shard_count)]
    )
    results = shards.map(lambda shard: shard and shard.summary).fetch()
    summaries = [summary for summary in results if summary is not None]
    if len(summaries) < shard_count or any(item.files != summaries[0].files for item in summaries):
        logger.warning("Not every worker could read the trip files, so this process reads them.")
        return None
    batches = [
        shards.handles[index % shard_count].apply(
            _get_batch, index // shard_count, summaries[0].files
        )
        for index in range(sum(summary.batch_count for summary in summaries))
    ]
    _record_statistics(summaries[0], batches, stats)
    return merge_delivery_parts([batch.apply(attrgetter("part")) for batch in batches], stats)


def _list_local_files(sources: Sequence[Any]) -> list[SourceFile]:
    return _list_files([item for item in sources if not is_url(item)], SourceFileCache())


def _list_files(local_sources: Sequence[Any], cache: SourceFileCache) -> list[SourceFile]:
    paths = chain.from_iterable(map(find_table_paths, local_sources))
    return [cache.describe_file(str(path)) for path in paths]


def _try_read_shard(job: _Job, shard_index: int) -> _ShardResult | None:
    """Return None if this worker can't stand in for the coordinator."""
    try:
        if _list_local_files(job.source.sources) == job.local_files:
            return _read_shard(job, shard_index)
    except InputError:
        return None
    return None


def _read_shard(job: _Job, shard_index: int) -> _ShardResult:
    read_drops: list[_DropRecord] = []
    read_stats = IngestStats()
    if job.lists_drops and shard_index == 0:
        read_stats.on_drop = lambda *record: read_drops.append(record)
    with fetch_named_sources(job.source.sources) as (local_sources, source_urls):
        cache = SourceFileCache(source_urls)
        batches = replace(job.source, sources=local_sources).read(job.network, read_stats)
        results = list(_match_shard(job, shard_index, batches, cache))
        files = _list_files(local_sources, cache)
    summary = _ShardSummary(len(results), files, replace(read_stats, on_drop=None), read_drops)
    return _ShardResult(results, summary)


def _match_shard(
    job: _Job, shard_index: int, batches: Iterator[Trips | PrematchedTrips], cache: SourceFileCache
) -> Iterator[_BatchResult]:
    matcher = Matcher(job.network)
    drops: list[_DropRecord] = []
    stats = IngestStats(on_drop=lambda *record: drops.append(record))
    noise_m = None
    shard_batches = []
    indexed_batches = enumerate(batches)
    for batch_index, trips in indexed_batches:  # up to the first batch with GPS fixes
        if batch_index % job.shard_count == shard_index:
            shard_batches.append(trips)
        if isinstance(trips, Trips):
            noise_m = matcher.estimate_noise(trips.fixes, trips.fix_offsets)
            break
    later_batches = (
        trips for index, trips in indexed_batches if index % job.shard_count == shard_index
    )
    for batch in match_fleet(matcher, chain(shard_batches, later_batches), stats, noise_m):
        part = build_delivery_part(
            job.network, batch, stats, job.source.options, cache.describe_file
        )
        is_gps_trip = batch.has_route & (len(batch.fixes.lat) > 0)
        gps_errors_m = batch.matches.trips["noise"][is_gps_trip].round(1)
        yield _BatchResult(part, drops.copy(), Counter(gps_errors_m.tolist()))
        drops.clear()


def _get_batch(shard: _ShardResult | None, index: int, files: list[SourceFile]) -> _BatchResult:
    """The shard of a lost worker is read again, and must then come from the same `files`."""
    if shard is None or shard.summary.files != files:
        raise InputError(
            "a worker was lost, and its trips can't be read again because the trip files have "
            "changed or another worker can't read them; run the command again"
        )
    return shard.batches[index]


def _record_statistics(
    summary: _ShardSummary, batches: list[Handle[_BatchResult]], stats: IngestStats
) -> None:
    """Record the reading of one shard, and the matching of all `batches`."""
    for field in fields(stats):
        if field.name != "on_drop":
            setattr(stats, field.name, getattr(summary.read_stats, field.name))
    if stats.on_drop:
        for record in summary.read_drops:
            stats.on_drop(*record)
    error_counts: Counter[float] = Counter()
    for batch in batches:
        drops, batch_error_counts = batch.compute(attrgetter("drops", "gps_error_counts"))
        error_counts += batch_error_counts
        for record in drops:
            stats.record_dropped(*record)
    if error_counts:
        weights = list(error_counts.values())
        median = np.quantile(list(error_counts), 0.5, weights=weights, method="inverted_cdf")
        stats.gps_error_m = float(median)
