"""Evaluation of a stored model on trips that it was not trained on."""

from typing import Any

import numpy as np

from irl_core.evaluation.report import Split, evaluate_model, split_trips
from irl_core.models.fleet_model import FleetModel
from irl_core.tables.ingest_stats import IngestStats
from irl_core.training.pipeline import train_model
from irl_core.utils.progress import ProgressCallback
from routecast.storage.model_store import Store
from routecast.storage.trip_store import TripStore
from routecast.workflows.trip_source import TripSource, build_demonstrations

_MAX_TEST_TRIPS = 5000


def evaluate_store(
    store: Store,
    model: FleetModel,
    source: TripSource,
    stats: IngestStats,
    progress: ProgressCallback,
    *,
    split: Split | None = None,
    test_fraction: float = 0.2,
    seed: int = 0,
) -> dict[str, Any]:
    """Return the scores of `model` and of the baselines on the trips of `source`, as JSON values.

    With a `split`, or if `model` was trained on every one of the trips, a model with the same
    configuration is trained on one part of them and scored on the remaining `test_fraction`.
    """
    network = model.network
    batches = source.with_context(model).read(network, stats)
    trips = build_demonstrations(network, batches, stats, progress).shuffle_unique(seed)
    if not split:
        train_set = TripStore(store).load_training_trips(model.sources, network)
        is_test = ~np.isin(trips.fingerprint, train_set.fingerprint)
        if not is_test.any():
            split = "random"
    if split:
        is_test = split_trips(trips, split, test_fraction, seed)
        train_set = trips.filter(~is_test)
        model = train_model(network, train_set, model.time_zone, model.config, progress)
    test_set = trips.take(np.flatnonzero(is_test)[:_MAX_TEST_TRIPS])
    scope = {"split": split, "seen_trips": int((~is_test).sum())}
    return scope | evaluate_model(model, train_set, test_set, progress)
