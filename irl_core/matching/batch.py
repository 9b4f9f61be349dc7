"""Matching of a fleet's batches of trips, with checks that they fit the map."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.ingest.coordinate_diagnosis import diagnose_coordinates
from irl_core.matching.datum_shift import detect_datum_shift
from irl_core.matching.matcher import Matcher
from irl_core.matching.prematched import convert_prematched_trips
from irl_core.matching.results import Matches
from irl_core.matching.screening import OFF_MAP_REASON, compute_piece_lengths, find_drop_reasons
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.traces import Fixes, PrematchedTrips, TripLabels, Trips
from irl_core.utils.arrays import Array, Bools, Floats
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor

_NO_FIXES = Fixes._make(np.empty(0) for _ in Fixes._fields)
_MIN_TRIPS_FOR_EARLY_STOP = 500


class MatchedBatch(NamedTuple):
    """A batch of trips with their matches. Prematched trips have no fixes."""

    labels: TripLabels
    fixes: Fixes
    matches: Matches
    lengths: Floats  # of each piece, in metres
    failures: Array  # why each trip has no usable route, or ""

    @property
    def has_route(self) -> Bools:
        return np.asarray(self.failures == "")

    @property
    def has_only_endpoints(self) -> Bools:
        """Whether each trip has just two fixes, so that its route is inferred and not observed."""
        return np.asarray(self.matches.trips["fixes"] == 2)


class _MatchTask(NamedTuple):
    trips: Trips | PrematchedTrips
    noise_m: float


def match_fleet(
    matcher: Matcher,
    batches: Iterable[Trips | PrematchedTrips],
    stats: IngestStats,
    noise_m: float | None = None,
    executor: Executor = LOCAL_EXECUTOR,
) -> Iterator[MatchedBatch]:
    """Yield each batch with its matches.

    Args:
        matcher: The matcher of the map.
        batches: The trips, which are read lazily.
        stats: Receives the trips without a usable route, and the median GPS error of the others.
        noise_m: The fleet's GPS noise. By default it is estimated from the first batch.
        executor: Runs the matcher.

    Raises:
        InputError: If most trips miss the map, or a batch has a constant offset from it.
    """
    network = matcher.network
    trip_count = off_map_count = 0
    off_map_cause = ""
    noise_histogram: Counter[float] = Counter()
    tasks = _iterate_tasks(matcher, batches, noise_m)
    for task, matches in executor.map_ordered(_run_task, matcher, tasks):
        fixes = task.trips.fixes if isinstance(task.trips, Trips) else _NO_FIXES
        lengths = compute_piece_lengths(network, matches)
        failures = find_drop_reasons(network, fixes, matches, lengths)
        batch = MatchedBatch(task.trips.labels, fixes, matches, lengths, failures)
        _record_failures(batch, stats)
        _record_gps_error(batch, noise_histogram, stats)

        is_off_map = failures == OFF_MAP_REASON
        trip_count += len(failures)
        off_map_count += int(is_off_map.sum())
        if is_off_map.mean() > 0.5:
            off_map_cause = _diagnose_off_map(network, fixes)
        if trip_count >= _MIN_TRIPS_FOR_EARLY_STOP and off_map_count > trip_count / 2:
            break
        yield batch
    if off_map_count > trip_count / 2:
        raise InputError(f"{off_map_count:,} of {trip_count:,} trips miss the map: {off_map_cause}")


def _iterate_tasks(
    matcher: Matcher, batches: Iterable[Trips | PrematchedTrips], noise_m: float | None
) -> Iterator[_MatchTask]:
    """Check each batch for a datum shift, before any time is spent on matching it."""
    for trips in batches:
        if isinstance(trips, Trips):
            shift = detect_datum_shift(matcher, trips.fixes, trips.fix_offsets)
            if shift is not None:
                raise InputError(shift.format_message())
            noise_m = noise_m or matcher.estimate_noise(trips.fixes, trips.fix_offsets)
        yield _MatchTask(trips, noise_m or 0.0)


def _run_task(matcher: Matcher, task: _MatchTask) -> Matches:
    if isinstance(task.trips, Trips):
        return matcher.match(task.trips.fixes, task.trips.fix_offsets, task.noise_m)
    return convert_prematched_trips(matcher.network, task.trips)


def _record_failures(batch: MatchedBatch, stats: IngestStats) -> None:
    for reason in np.unique(batch.failures[~batch.has_route]).tolist():
        indices = np.flatnonzero(batch.failures == reason)
        stats.record_dropped("trips", reason, [batch.labels.ids[index] for index in indices])


def _record_gps_error(batch: MatchedBatch, histogram: Counter[float], stats: IngestStats) -> None:
    """Add the batch to `histogram`, which bounds the memory, and store the median so far."""
    if not (len(batch.fixes.lat) and batch.has_route.any()):
        return
    histogram.update(batch.matches.trips["noise"][batch.has_route].round(1).tolist())
    median = np.quantile(
        list(histogram), 0.5, weights=list(histogram.values()), method="inverted_cdf"
    )
    stats.gps_error_m = float(median)


def _diagnose_off_map(network: Network, fixes: Fixes) -> str:
    if not len(fixes.lat):
        return "their ids are not on it; were they matched on another map?"
    return str(diagnose_coordinates(fixes.lat, fixes.lon, network.summary["bounds"]))
