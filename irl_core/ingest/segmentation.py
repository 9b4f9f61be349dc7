"""Segmentation of sorted fixes into trips, in blocks of bounded size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from irl_core.ingest import stay_points
from irl_core.ingest.batches import compute_trip_offsets
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.table_files import TripTable
from irl_core.ingest.vehicle_keys import STARTS_KEY
from irl_core.tables import limits
from irl_core.tables.ingest_stats import IngestStats
from irl_core.utils.arrays import Floats, concatenate_ranges

REUSED_ID_GAP_SECONDS = 6 * 3600.0  # after a longer gap, a trip id names another trip
_OCCUPIED_GAP_SECONDS = 3600.0
_TRIP_NUMBER = pl.col("starts_trip").cum_sum()
_TIME = pl.col("time")


class _MarkedBlock(NamedTuple):
    marked_fixes: pl.DataFrame  # with `starts_trip` and `is_stationary`
    carried_fixes: pl.DataFrame  # the last fixes, whose trip may continue in the next block


@dataclass(frozen=True)
class TripSegmenter:
    """Splits fixes into trips at changes of id, vehicle or occupancy, at gaps and at stops."""

    table: TripTable
    options: ReadOptions
    stats: IngestStats
    has_trip_ids: bool
    has_occupancy: bool

    def segment_blocks(self, blocks: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Yield frames of whole trips, with `starts_trip`, for blocks sorted by `SORT_KEYS`.

        Raises:
            TooBigError: A trip has more than `limits.MAX_FIXES` fixes.
        """
        marked = None
        for block in blocks:
            if marked is not None:
                finished_count = len(marked.marked_fixes) - len(marked.carried_fixes)
                yield self._finish_trips(marked.marked_fixes[:finished_count])
                block = pl.concat([marked.carried_fixes, block], how="diagonal")
            marked = self._mark_trips(self._drop_redundant_fixes(block))
            carried_fixes = marked.carried_fixes
            limits.check_fix_count(self.table.format_location(carried_fixes), len(carried_fixes))
        if marked is not None:
            yield self._finish_trips(marked.marked_fixes)

    def _drop_rows(self, fixes: pl.DataFrame, mask: pl.Expr, reason: str) -> pl.DataFrame:
        return self.table.drop_rows(fixes, mask, reason, self.stats)

    def _drop_redundant_fixes(self, fixes: pl.DataFrame) -> pl.DataFrame:
        if fixes["time"].has_nulls():
            lacks_time = _TIME.is_null() & _TIME.is_not_null().any().over(STARTS_KEY.cum_sum())
            reason = "the fix has no time, unlike others of its trip"
            fixes = self._drop_rows(fixes, lacks_time, reason)
        position_columns = [name for name in ("lat", "lon", "segments", "nodes") if name in fixes]
        has_moved = pl.any_horizontal(
            pl.col(name) != pl.col(name).shift() for name in position_columns
        )
        # Without times only adjacent rows are duplicates, since a trip may pass a position twice.
        starts_instant = (
            STARTS_KEY | _TIME.ne_missing(_TIME.shift()) | (_TIME.is_null() & has_moved)
        )
        if fixes.select(starts_instant.all()).item():
            return fixes
        if "lat" in fixes:
            instant = starts_instant.cum_sum().alias("instant")
            is_duplicate = ~pl.struct(instant, *position_columns).is_first_distinct()
        else:
            is_duplicate = ~STARTS_KEY & ~has_moved
        return self._drop_rows(fixes, is_duplicate, "the row repeats another")

    def _mark_trips(self, fixes: pl.DataFrame) -> _MarkedBlock:
        max_gap = self.options.gap_seconds
        if self.has_trip_ids:
            max_gap = max(max_gap, REUSED_ID_GAP_SECONDS)
        elif self.has_occupancy:
            max_gap = max(max_gap, _OCCUPIED_GAP_SECONDS)
        starts_trip = STARTS_KEY | (_TIME.diff() > max_gap)
        if self.has_occupancy:
            starts_trip |= pl.col("occupied") != pl.col("occupied").shift()
        fixes = fixes.with_columns(starts_trip=starts_trip.fill_null(False))

        carry_start = int(compute_trip_offsets(fixes)[-2])
        if self.has_occupancy and not fixes["occupied"][-1]:
            carry_start = len(fixes) - 1
        if not self.has_trip_ids and "lat" in fixes:
            return self._mark_stops(fixes, carry_start)
        marked_fixes = fixes.with_columns(is_stationary=False)
        if self.has_trip_ids and len(self.table.files) > 1:
            marked_fixes = self._split_between_files(marked_fixes)
        return _MarkedBlock(marked_fixes, fixes[carry_start:])

    def _split_between_files(self, fixes: pl.DataFrame) -> pl.DataFrame:
        """Split a trip id at a gap that no file spans: its files neither overlap nor adjoin."""
        index = pl.col("fix_index")
        fixes = fixes.with_columns(fix_index=pl.int_range(pl.len()), trip_number=_TRIP_NUMBER)
        last_index_in_file = index.max().over("trip_number", "file_index")
        is_spanned = last_index_in_file.cum_max().shift() >= index
        is_split = ~is_spanned & (_TIME.diff() > self.options.gap_seconds)
        return fixes.with_columns(starts_trip=pl.col("starts_trip") | is_split.fill_null(False))

    def _mark_stops(self, fixes: pl.DataFrame, carry_start: int) -> _MarkedBlock:
        """Also start a trip after each stop.

        The carried fixes keep `position` and `filtered_position`, which depend on earlier fixes,
        so that the result does not depend on the block size.
        """
        fixes = _add_known_positions(fixes)
        run_offsets = compute_trip_offsets(fixes)
        times = fixes["time"].to_numpy()
        positions = stay_points.apply_median_filter(
            _convert_positions(fixes["position"]), times, run_offsets, self.options
        )
        was_filtered = fixes["filtered_position"].is_not_null().to_numpy()
        positions[was_filtered] = _convert_positions(fixes["filtered_position"].drop_nulls())

        starts_trip = fixes["starts_trip"].to_numpy().copy()
        is_stationary = np.zeros(len(fixes), bool)
        if not self.has_occupancy:
            arrivals, departures, window_ends = stay_points.find_stops(
                positions, times, run_offsets, self.options
            )
            is_stationary[concatenate_ranges(arrivals + 1, departures - arrivals - 1)] = True
            starts_trip[arrivals + 1] = True
            starts_trip[departures] = True
            # A tracker that is never off has no gap. Its block can be cut inside a stop instead,
            # at a fix whose whole window no later fix can affect.
            last_settled_fix = len(fixes) - stay_points.MEDIAN_RADIUS - 2
            is_cut_point = is_stationary & (window_ends >= 0) & (window_ends <= last_settled_fix)
            cut_points = np.flatnonzero(is_cut_point[carry_start:])
            if len(cut_points):
                carry_start += int(cut_points[-1])
                depends_on_earlier_fixes = pl.int_range(pl.len()).is_between(
                    carry_start, carry_start + stay_points.MEDIAN_RADIUS - 1
                )
                fixes = fixes.with_columns(
                    filtered_position=pl.when(depends_on_earlier_fixes).then(pl.Series(positions))
                )

        trip_offsets = np.append(np.flatnonzero(starts_trip), len(fixes))
        is_stationary_trip = stay_points.is_stationary(
            positions, trip_offsets[:-1], trip_offsets[1:] - 1, self.options
        )
        is_stationary |= np.repeat(is_stationary_trip, np.diff(trip_offsets))
        marked_fixes = fixes.with_columns(starts_trip=starts_trip, is_stationary=is_stationary)
        return _MarkedBlock(marked_fixes, fixes[carry_start:])

    def _finish_trips(self, fixes: pl.DataFrame) -> pl.DataFrame:
        if self.has_occupancy:
            fixes = self._drop_rows(fixes, ~pl.col("occupied"), "the vehicle was vacant")
        fixes = self._drop_rows(fixes, pl.col("is_stationary"), "the vehicle stood still")
        if fixes.is_empty():
            return fixes
        trip_offsets = compute_trip_offsets(fixes)
        fix_counts = np.diff(trip_offsets)
        location = self.table.format_location(fixes, int(trip_offsets[fix_counts.argmax()]))
        limits.check_fix_count(location, int(fix_counts.max()))
        fixes = _order_simultaneous_fixes(fixes.with_columns(trip_number=_TRIP_NUMBER))
        return fixes if self.has_trip_ids else self._generate_trip_ids(fixes)

    def _generate_trip_ids(self, fixes: pl.DataFrame) -> pl.DataFrame:
        first_fixes = fixes.filter("starts_trip")
        file_names = [self.table.files[index].base_name for index in first_fixes["file_index"]]
        prefix = pl.coalesce("vehicle", "driver", pl.lit(pl.Series(file_names, dtype=pl.String)))
        departure = (pl.col("departure") * 1000).cast(pl.Int64).cast(pl.Datetime("ms"))
        suffix = pl.coalesce(
            departure.dt.strftime("@%Y-%m-%dT%H:%M:%SZ"), pl.format("#{}", "row_number")
        )
        trip_ids = first_fixes.select(prefix + suffix).to_series()
        return fixes.with_columns(trip=trip_ids.gather(fixes["trip_number"] - 1))


def _order_simultaneous_fixes(fixes: pl.DataFrame) -> pl.DataFrame:
    """Put fixes with equal times in the file's order, or in its reverse if that is newest first."""
    if not fixes.select((~pl.col("starts_trip") & (_TIME.diff() == 0)).any()).item():
        return fixes
    row = pl.col("row")
    is_newest_first = (row.last() < row.first()).over("trip_number")
    fixes = fixes.sort("trip_number", "time", pl.when(is_newest_first).then(-row).otherwise(row))
    # One time on every row is the trip's departure, not the time of each fix.
    is_constant = ((_TIME.max() == _TIME.min()) & (pl.len() > 1)).over("trip_number")
    return fixes.with_columns(
        starts_trip=pl.col("trip_number").is_first_distinct(),
        time=pl.when(~is_constant).then(_TIME),
    )


def _add_known_positions(fixes: pl.DataFrame) -> pl.DataFrame:
    """Add `position`, in which a fix at 0,0 (no reception) repeats the last known position."""
    if "position" not in fixes:
        unknown = pl.lit(None, pl.Array(pl.Float64, 2))
        fixes = fixes.with_columns(position=unknown, filtered_position=unknown)
    is_known = (pl.col("lat") != 0) | (pl.col("lon") != 0)
    fixes = fixes.with_columns(
        position=pl.coalesce("position", pl.when(is_known).then(pl.concat_arr("lat", "lon")))
    )
    if not fixes["position"].has_nulls():
        return fixes
    known_index = pl.when(pl.col("position").is_not_null()).then(pl.int_range(pl.len()))
    nearest_index = pl.col("known_index").forward_fill().backward_fill().over(_TRIP_NUMBER)
    fixes = fixes.with_columns(known_index=known_index)
    return fixes.with_columns(pl.col("position").gather(nearest_index)).drop("known_index")


def _convert_positions(pairs: pl.Series) -> Floats:
    return np.column_stack([pairs.arr.get(axis).to_numpy() for axis in (0, 1)])
