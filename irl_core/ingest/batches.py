"""Conversion of frames of whole trips, with one row per fix, to batches of similar size."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
import polars as pl

from irl_core.ingest.columns import get_context_alias
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.roles import STEP_ROLES
from irl_core.ingest.timestamps import MIN_ABSOLUTE_TIME
from irl_core.tables import limits
from irl_core.trips.traces import Fixes, PrematchedTrips, TripLabels, Trips
from irl_core.utils.arrays import Floats, Ints

_LABEL_COLUMNS = ("starts_trip", "trip", "driver", "vehicle", "departure", "time", "source")


def compute_trip_offsets(fixes: pl.DataFrame) -> Ints:
    """Return the index of each trip's first fix, followed by the number of fixes."""
    return np.append(fixes["starts_trip"].arg_true().to_numpy(), len(fixes)).astype(np.int64)


def extract_fixes(fixes: pl.DataFrame) -> Fixes:
    """Return the columns of `Fixes` as writable arrays, with NaN for null."""
    return Fixes._make(_convert_to_floats(fixes[name]) for name in Fixes._fields)


def batch_trips(
    frames: Iterable[pl.DataFrame], options: ReadOptions
) -> Iterator[Trips | PrematchedTrips]:
    """Yield batches that end with the trip that reaches `limits.BATCH_FIXES` fixes."""
    context_names = {get_context_alias(index): name for index, name in enumerate(options.context)}
    for step_role, group in groupby(frames, _get_step_role):
        position_columns = [step_role] if step_role else ["lat", "lon", "accuracy", "heading"]
        pending_frames: list[pl.DataFrame] = []
        fix_count = 0
        for frame in group:
            pending_frames.append(frame.select(*_LABEL_COLUMNS, *context_names, *position_columns))
            fix_count += len(frame)
            while fix_count >= limits.BATCH_FIXES:
                fixes = pl.concat(pending_frames)
                offsets = compute_trip_offsets(fixes)
                batch_end = int(offsets[np.searchsorted(offsets, limits.BATCH_FIXES)])
                yield _build_batch(fixes[:batch_end], context_names)
                pending_frames = [fixes[batch_end:]]
                fix_count -= batch_end
        if fix_count:
            yield _build_batch(pl.concat(pending_frames), context_names)


def _get_step_role(fixes: pl.DataFrame) -> str | None:
    return next((role for role in STEP_ROLES if role in fixes), None)


def _convert_to_floats(values: pl.Series) -> Floats:
    return np.array(values.to_numpy(), np.float64)


def _build_batch(fixes: pl.DataFrame, context_names: dict[str, str]) -> Trips | PrematchedTrips:
    step_role = _get_step_role(fixes)
    aggregations = [
        pl.col("trip", "departure", "time", "source").first(),
        pl.col("driver", "vehicle", *context_names).drop_nulls().first(),
    ]
    if step_role:
        aggregations.append(pl.col(step_role))
    trips = fixes.group_by(pl.col("starts_trip").cum_sum(), maintain_order=True).agg(aggregations)
    departures = _convert_to_floats(trips["time"].fill_null(trips["departure"]))
    departures[departures < MIN_ABSOLUTE_TIME] = np.nan
    labels = TripLabels(
        ids=trips["trip"].to_list(),
        drivers=trips["driver"].fill_null(trips["vehicle"]).fill_null("").to_list(),
        departure=departures,
        context={
            name: trips[alias].fill_null("").to_list() for alias, name in context_names.items()
        },
        sources=trips["source"].to_list(),
    )
    if step_role:
        return PrematchedTrips(labels, trips[step_role].to_list(), by_node=step_role == "nodes")
    return Trips(labels, compute_trip_offsets(fixes), extract_fixes(fixes))
