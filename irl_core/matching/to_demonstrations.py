"""Conversion of matched trips to demonstrations."""

import re
from collections.abc import Iterable

import numpy as np

from irl_core.errors import InputError
from irl_core.matching.batch import MatchedBatch
from irl_core.matching.entry_times import interpolate_entry_seconds
from irl_core.matching.screening import compute_piece_lengths
from irl_core.matching.trace_ends import classify_trace_ends
from irl_core.matching.u_turns import split_at_u_turns
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.context import compute_driver_key
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import (
    Bools,
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    take_ragged,
)
from irl_core.utils.hashing import hash_rows, hash_text

# The end of an id that the reader generates from a file name and a row number: `trips.csv#12`.
GENERATED_ID_PATTERN = re.compile(r"\.\w+#(\d+)$")
_OFF_MAP_END_STEP_DEGREES = 0.002  # about 200 m; an end beyond the map is stored no more exactly
_MAX_UNDRIVEN_M = 100.0  # of a segment, beyond a U-turn in mid-block


def collect_demonstrations(
    network: Network, batches: Iterable[MatchedBatch], stats: IngestStats
) -> Demonstrations:
    """Return each distinct trip that has a route. Raises InputError if there is none."""
    fingerprints: set[int] = set()
    parts = []
    for batch in batches:
        trips, batch_indices = convert_batch(network, batch, stats)
        trip_ids = [batch.labels.ids[index] for index in batch_indices]
        is_duplicate = record_duplicates(trips, trip_ids, fingerprints, stats)
        parts.append(trips.filter(~is_duplicate))
    if not fingerprints:
        raise build_no_route_error(stats)
    return Demonstrations.concatenate(parts)


def build_no_route_error(stats: IngestStats) -> InputError:
    """Return the error for input without a usable trip, with the reasons that `stats` counted."""
    reasons = [
        f"{count:,}: {reason}"
        for (unit, reason), count in stats.dropped_counts.items()
        if unit == "trips"
    ]
    return InputError(f"no trip gives a route to learn from ({'; '.join(reasons)})")


def record_duplicates(
    trips: Demonstrations, trip_ids: list[str], fingerprints: set[int], stats: IngestStats
) -> Bools:
    """Return which `trips` repeat an earlier one, and add the others to `fingerprints`."""
    is_duplicate = np.zeros(trips.trip_count, bool)
    for index, fingerprint in enumerate(trips.fingerprint.tolist()):
        is_duplicate[index] = fingerprint in fingerprints
        fingerprints.add(fingerprint)
    _record_dropped(stats, "it was read before", trip_ids, is_duplicate)
    return is_duplicate


def convert_batch(
    network: Network, batch: MatchedBatch, stats: IngestStats
) -> tuple[Demonstrations, Ints]:
    """Return the trips that show a route choice, and the index of each in `batch`.

    Only the sub-matchings that contain a turn become routes. A route consists of whole segments,
    so it is split at a U-turn that is far from its segment's end.
    """
    matches = split_at_u_turns(network, batch.matches, _MAX_UNDRIVEN_M)
    batch = batch._replace(matches=matches, lengths=compute_piece_lengths(network, matches))
    labels = batch.labels
    pieces = Routes.from_segments(
        network, matches.state_offsets, network.turns.state_segment[matches.states]
    )
    is_inferred = batch.has_route & batch.has_only_endpoints
    reason = "it has only two fixes, which show no route choice"
    _record_dropped(stats, reason, labels.ids, is_inferred)

    is_observed = batch.has_route & ~is_inferred
    piece_trip = compute_row_indices(matches.piece_offsets)
    is_route = (matches.pieces["steps"] > 1) & is_observed[piece_trip]
    route_counts = np.bincount(piece_trip[is_route], minlength=len(is_observed))
    _record_dropped(stats, "its route has no turn", labels.ids, is_observed & (route_counts == 0))

    end_observed = route_counts > 0
    end_observed[end_observed] = is_route[matches.piece_offsets[1:][end_observed] - 1]
    entry_seconds = np.full(len(pieces.segment), np.nan)
    duration = np.full(len(route_counts), np.nan)
    off_map_end = np.full((len(route_counts), 2), np.nan)
    if len(matches.fixes) and pieces.route_count:
        start_times = _compute_start_times(batch)
        entry_seconds = interpolate_entry_seconds(
            network, batch.fixes, matches, pieces, start_times
        )
        duration = batch.fixes.time[matches.fix_offsets[1:] - 1] - start_times
        last_fixes = matches.fix_offsets[1:] - 1
        ends = classify_trace_ends(network, batch.fixes, matches)
        end_observed &= ends.is_near_match
        last_points = np.column_stack([batch.fixes.lat[last_fixes], batch.fixes.lon[last_fixes]])
        grid_points = np.round(last_points / _OFF_MAP_END_STEP_DEGREES) * _OFF_MAP_END_STEP_DEGREES
        off_map_end[ends.has_left_map] = grid_points[ends.has_left_map]

    route_indices = np.flatnonzero(is_route)
    _, step_indices = take_ragged(pieces.offsets, route_indices)
    all_trips = Demonstrations(
        fingerprint=_compute_fingerprints(network, batch),
        driver=np.array([compute_driver_key(driver) for driver in labels.drivers], np.int64),
        departure=labels.departure,
        context=labels.context,
        end_observed=end_observed,
        gps_noise_m=matches.trips["noise"],
        duration=duration,
        route_offsets=compute_offsets(route_counts),
        routes=pieces.take(route_indices),
        entry_seconds=entry_seconds[step_indices],
        off_map_end=off_map_end,
    )
    batch_indices = np.flatnonzero(route_counts)
    return all_trips.take(batch_indices), batch_indices


def _record_dropped(stats: IngestStats, reason: str, trip_ids: list[str], mask: Bools) -> None:
    stats.record_dropped("trips", reason, [trip_ids[index] for index in np.flatnonzero(mask)])


def _compute_fingerprints(network: Network, batch: MatchedBatch) -> Ints:
    """Hash each trip's id, departure and endpoints. Stores hold the result: it must not change.

    A generated id is ignored if the departure is known, so that renaming a file has no effect.
    """
    labels = batch.labels
    matches = batch.matches
    id_keys = [
        0 if has_departure and GENERATED_ID_PATTERN.search(trip_id) else hash_text(trip_id)
        for trip_id, has_departure in zip(labels.ids, np.isfinite(labels.departure), strict=True)
    ]
    columns = [np.array(id_keys, np.int64), np.nan_to_num(labels.departure).round()]
    if len(batch.fixes.lat):
        for degrees in (batch.fixes.lat, batch.fixes.lon):
            for fix_indices in (matches.fix_offsets[:-1], matches.fix_offsets[1:] - 1):
                columns.append((degrees[fix_indices] * 1e5).round())
    else:
        nodes = network.segments.to_node[network.turns.state_segment[matches.states]]
        node_sums = np.cumsum(np.append(0, nodes))[matches.state_offsets[matches.piece_offsets]]
        columns.append(np.diff(node_sums))
    return hash_rows(*(column.astype(np.int64) for column in columns))


def _compute_start_times(batch: MatchedBatch) -> Floats:
    """Return each trip's departure or, if its times are relative, the time of its first fix."""
    first_fix_times = batch.fixes.time[batch.matches.fix_offsets[:-1]]
    return np.where(np.isnan(batch.labels.departure), first_fix_times, batch.labels.departure)
