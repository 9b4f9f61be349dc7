"""Quarantine of files whose trips are anomalous under the live model, and its release."""

from typing import NamedTuple

import numpy as np
import polars as pl

from irl_core.metrics.routes import score_routes
from irl_core.models.fleet_model import FleetModel
from irl_core.trips.demonstrations import Demonstrations
from routecast.storage.trip_store import IS_QUARANTINED, TripIndex
from routecast.storage.trip_table import TripTable
from routecast.workflows.retrain.validation import compute_duration_errors

LASTING_CHANGE_RUNS = 3  # consecutive runs with anomalous files, after which those are accepted

_MIN_SCREENED_TRIPS = 20
_MAX_SCREENED_TRIPS = 150  # of one file
_MIN_CALIBRATION_TRIPS = 100  # with fewer, the live model has too few held-out detour scores
_MAX_ORDINARY_DETOUR_SCORE = 0.8  # so a fifth of ordinary routes count as anomalous
_MAX_ORDINARY_ROUTE_COUNT = 2  # sub-matchings of one trip
_MAX_ORDINARY_DURATION_FACTOR = 3.0  # between the observed and the predicted duration


class ScreeningResult(NamedTuple):
    """The incoming trips with `quarantine_run` set, and why each anomalous file is, by name."""

    trips: TripTable
    anomalies: dict[str, str]


def screen_trips(
    incoming: TripTable,
    history: TripTable,
    index: TripIndex,
    model: FleetModel | None,
    max_anomalous_fraction: float,
) -> ScreeningResult:
    """Quarantine each file's new trips if too many are anomalous, and update `index`'s streak.

    Files that are too small to test are tested together. Trips that are already quarantined stay
    so if a later file repeats them, and are tested again only if their file is read again.
    """
    incoming = incoming.transform(_copy_quarantine_runs, history.rows)
    if model is None or model.metadata.tuning.trip_count < _MIN_CALIBRATION_TRIPS:
        return ScreeningResult(incoming, {})

    incoming = incoming.transform(_mark_tested_rows, history.rows)
    is_tested = pl.col("is_tested")
    tested_trips = incoming.filter(is_tested)
    source_groups = tested_trips.rows.compute(_group_sources)
    anomalies: dict[str, str] = {}
    for sources in source_groups:
        sample = tested_trips.filter(pl.col("source").is_in(sources))
        trips = sample.take_sample(_MAX_SCREENED_TRIPS).build_demonstrations(model.network)
        if reason := find_anomaly(model, trips, max_anomalous_fraction):
            anomalies |= dict.fromkeys(sources, reason)

    is_anomalous = is_tested & pl.col("source").is_in(list(anomalies))
    if incoming.filter(is_anomalous & ~IS_QUARANTINED).trip_count:
        index.anomalous_run_count += 1
        index.anomaly_streak += 1
    elif source_groups and not anomalies and tested_trips.filter(~pl.col("is_reread")).trip_count:
        index.anomaly_streak = 0
    quarantine_run = (
        pl.when(is_anomalous & ~IS_QUARANTINED)
        .then(index.anomalous_run_count)
        .when(is_tested & ~is_anomalous)
        .then(0)
        .otherwise("quarantine_run")
    )
    incoming = incoming.with_columns(quarantine_run=quarantine_run)
    return ScreeningResult(incoming.transform(pl.DataFrame.drop, "is_tested"), anomalies)


def release_lasting_change(history: TripTable, index: TripIndex) -> TripTable | None:
    """Return `history` with the streak's quarantined trips accepted, if it is long enough."""
    if index.anomaly_streak < LASTING_CHANGE_RUNS:
        return None
    is_released = pl.col("quarantine_run") > index.anomalous_run_count - index.anomaly_streak
    index.anomaly_streak = 0
    released = history.filter(is_released).with_columns(quarantine_run=pl.lit(0, pl.Int64))
    accepted = history.filter(~IS_QUARANTINED).merge(released)
    return TripTable.concatenate([accepted, history.filter(IS_QUARANTINED & ~is_released)])


def find_anomaly(model: FleetModel, trips: Demonstrations, max_fraction: float) -> str | None:
    """Return a reason if over `max_fraction` of `trips` have an anomalous route or duration."""
    if not trips.trip_count:
        return None
    connected_trips = trips.filter(np.diff(trips.route_offsets) <= _MAX_ORDINARY_ROUTE_COUNT)
    ordinary_count = connected_trips.trip_count
    if ordinary_count:
        scores = score_routes(model.route_choice, connected_trips)
        detour_scores = model.detour_calibrator.compute_scores(
            scores.anomaly_score, scores.best_length_m
        )
        is_detour = detour_scores > _MAX_ORDINARY_DETOUR_SCORE
        ordinary_count -= len(np.unique(connected_trips.route_trip[is_detour]))
    route_fraction = 1 - ordinary_count / trips.trip_count
    if route_fraction > max_fraction:
        return f"{route_fraction:.0%} of the routes are odd; about 20% is usual"

    if model.travel_times.is_calibrated:
        errors = compute_duration_errors(model, trips)
        duration_fraction = (errors > np.log(_MAX_ORDINARY_DURATION_FACTOR)).mean()
        if duration_fraction > max_fraction:
            return (
                f"{duration_fraction:.0%} of the durations are off by a factor of over "
                f"{_MAX_ORDINARY_DURATION_FACTOR:.0f}"
            )
    return None


def _copy_quarantine_runs(incoming: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    quarantined = history.filter(IS_QUARANTINED).unique("content_key", keep="first")
    earlier_run = pl.col("content_key").replace_strict(
        quarantined["content_key"], quarantined["quarantine_run"], default=0, return_dtype=pl.Int64
    )
    return incoming.with_columns(quarantine_run=earlier_run)


def _mark_tested_rows(incoming: pl.DataFrame, history: pl.DataFrame) -> pl.DataFrame:
    """Return `incoming` with the column `is_tested`."""
    accepted_keys = history.filter(~IS_QUARANTINED)["content_key"].implode()
    # The content key of a trip from a format 1 store is its fingerprint.
    is_accepted = pl.any_horizontal(pl.col("content_key", "fingerprint").is_in(accepted_keys))
    return incoming.with_columns(is_tested=~is_accepted & (~IS_QUARANTINED | pl.col("is_reread")))


def _group_sources(catalog: pl.DataFrame) -> list[list[str]]:
    """Return the groups of files to test: all small ones if they are enough, and each other one."""
    counts = catalog.group_by("source", maintain_order=True).len()
    is_small = pl.col("len") < _MIN_SCREENED_TRIPS
    groups = [counts.filter(is_small), *counts.filter(~is_small).iter_slices(1)]
    return [
        group["source"].to_list() for group in groups if group["len"].sum() >= _MIN_SCREENED_TRIPS
    ]
