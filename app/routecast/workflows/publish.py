"""The steps that every command which trains on a store's trips has in common."""

import hashlib
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import polars as pl

from irl_core.errors import InputError, NoModelError
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import ModelMetadata, TrainingConfig, TripSources
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.training.pipeline import train_model
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.hashing import compute_digest, hash_rows
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from routecast.report import write_report
from routecast.storage.drift import read_drift_history
from routecast.storage.filesystem import RemoteError
from routecast.storage.model_store import Store
from routecast.storage.trip_store import IS_QUARANTINED, TripStore, build_departure_predicate
from routecast.storage.trip_table import TripTable
from routecast.workflows.delivery import summarize_for_store

_MIN_TRIP_FRACTION = 0.5  # of the live model's trips


class TrainingSet(NamedTuple):
    """The stored trips that a model is trained on."""

    trips: TripSet
    context_columns: list[str]
    sources: TripSources  # its one key is a digest of the trips and context columns
    file_count: int


def select_training_set(
    history: TripTable,
    network: Network,
    context_columns: Collection[str],
    window_start: float = 0.0,
) -> TrainingSet:
    """Return the trips of `history` on `network`, except quarantined and expired ones."""
    table = drop_expired_trips(history, window_start).filter(~IS_QUARANTINED)
    trips = table.build_trip_set(network, context_columns)
    stored_columns = trips.endpoints.compute(lambda trips: list(trips.context))
    key = compute_digest(table.rows.compute(_compute_content_digest), stored_columns)
    file_count = table.rows.compute(lambda rows: rows["source"].n_unique())
    return TrainingSet(trips, stored_columns, TripSources([key], window_start), file_count)


def drop_expired_trips(history: TripTable, window_start: float) -> TripTable:
    """Return the trips that have no departure, or depart at or after `window_start`."""
    return history.filter(~build_departure_predicate(None, window_start))


def compute_candidate_digest(sources: TripSources, map_digest: str, config: TrainingConfig) -> str:
    """Return a digest of everything that determines a model."""
    return compute_digest(list(sources.keys), map_digest, tuple(config))


def load_live_model(store: Store) -> tuple[str, FleetModel] | None:
    """Return what `Store.load_live` does, or None if the store has no intact live model."""
    try:
        store.get_live_version()
    except NoModelError:
        return None
    try:
        return store.load_live()
    except RemoteError:
        raise
    except InputError:
        return None


def check_trip_count(store: Store, trip_count: int) -> str | None:
    """Return the reason not to replace the live model by one with `trip_count` trips, if any."""
    try:
        live_version = store.get_live_version()
        live_count = store.read_header(live_version).metadata.training_trip_count
    except RemoteError:
        raise
    except NoModelError, InputError, KeyError:
        return None
    if trip_count >= _MIN_TRIP_FRACTION * live_count:
        return None
    return (
        f"the model would be trained on {trip_count:,} trips, under half of the {live_count:,} of "
        f"{live_version}; check the map and the window, or publish it with `force=True`"
    )


def publish_model(
    trip_store: TripStore,
    model: FleetModel,
    training_set: TrainingSet,
    map_digest: str,
    stats: IngestStats | None = None,
) -> str:
    """Publish `model` with its record and report, and return its version."""
    model = _attach_metadata(model, training_set, map_digest, stats)
    trip_store.save_members(training_set.sources, training_set.trips)
    drift = read_drift_history(trip_store.store)
    model_version = trip_store.store.publish(model, partial(write_report, drift=drift))
    trip_store.index.last_candidate = compute_candidate_digest(
        training_set.sources, map_digest, model.config
    )
    trip_store.index.last_inputs = ""
    trip_store.save_index()
    return model_version


def replace_history(
    trip_store: TripStore, history: TripTable, progress: ProgressCallback
) -> str | None:
    """Commit `history`, and publish a model trained on it from scratch with the live settings.

    Returns:
        The new version or, if no trip or intact model is left, None. No version is then live.
    """
    store = trip_store.store
    if live := load_live_model(store):
        _, old_model = live
        training_set = select_training_set(
            history,
            old_model.network,
            old_model.metadata.settings.context_columns,
            old_model.sources.since,
        )
        if training_set.trips.trip_count:
            model = train_model(
                old_model.network,
                training_set.trips,
                old_model.time_zone,
                old_model.config,
                progress,
            )
            progress(ProgressEvent("Publishing"))
            trip_store.commit(history)
            return publish_model(trip_store, model, training_set, old_model.metadata.map_digest)
    trip_store.commit(history)
    store.unpublish()
    return None


def _compute_content_digest(catalog: pl.DataFrame) -> str:
    columns = (catalog[name].to_numpy() for name in ("content_key", "driver", "length_m"))
    return hashlib.sha256(np.sort(hash_rows(*columns))).hexdigest()


def _attach_metadata(
    model: FleetModel, training_set: TrainingSet, map_digest: str, stats: IngestStats | None
) -> FleetModel:
    """Add the record of the map, data and settings, which names no trip and no driver."""
    trips = training_set.trips
    if stats is None:
        read_counts = Counter({"trips": trips.trip_count})
        stats = IngestStats(file_count=training_set.file_count, read_counts=read_counts)  # type: ignore[arg-type]
    data_summary = summarize_for_store(stats)
    data_summary["trips"]["used"] = trips.trip_count
    data_summary["days"] = trips.endpoints.compute(_format_day_range)
    data_summary["drivers"] = trips.endpoints.compute(_count_drivers)
    data_summary["noise_m"] = round(model.gps_noise_m, 1)
    provenance = {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "routecast": version("routecast"),
        "method": model.config.method,
        "map": model.network.summary | {"digest": map_digest},
        "data": data_summary,
        "settings": model.config._asdict() | {"context": training_set.context_columns},
        "time_zone": model.time_zone,
    }
    metadata = ModelMetadata.from_record(model.record | provenance)
    return replace(model, sources=training_set.sources, metadata=metadata)


def _count_drivers(trips: Demonstrations) -> int:
    return len(np.unique(trips.driver[trips.driver != 0]))


def _format_day_range(trips: Demonstrations) -> list[str]:
    """Return the UTC dates of the first and last departure, or nothing if none is known."""
    departures = trips.departure[np.isfinite(trips.departure)]
    if not len(departures):
        return []
    bounds = np.array([departures.min(), departures.max()]).astype("datetime64[s]")
    return [str(day) for day in bounds.astype("datetime64[D]")]
