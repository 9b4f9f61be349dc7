"""Training and testing of the model that may succeed the live one."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import TrainingConfig
from irl_core.network.network import Network
from irl_core.training.pipeline import (
    attach_held_out_scores,
    requires_full_training,
    retune_model,
    tune_model,
    update_model,
)
from irl_core.training.route_choice import transfer_parameters
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.arrays import Bools
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from routecast.workflows.retrain.validation import GateResult, compare_models

_MAX_TEST_TRIPS = 1000


class Candidate(NamedTuple):
    """A model that was trained without the test trips, and how it did on them."""

    model: FleetModel
    gate: GateResult
    is_tuned: bool  # its hyperparameters were chosen again


def train_candidate(
    live: FleetModel,
    network: Network,
    trips: TripSet,
    is_new: Bools,
    config: TrainingConfig,
    progress: ProgressCallback,
    *,
    from_scratch: bool,
) -> Candidate:
    """Train on all `trips` but the newer half of the new ones, and compare with `live` on those.

    Training warm-starts from `live`, unless `from_scratch` is set, the settings have changed, or
    privacy rules it out. The hyperparameters are chosen again once the trips have doubled.

    Args:
        trips: On `network`.
        is_new: Which of them `live` was not trained on.
    """
    is_test = trips.endpoints.apply(_select_test_trips, is_new)
    train_set = trips.filter(is_test.apply(np.logical_not))
    test_set = trips.filter(is_test).fetch_trips()
    context_columns = trips.endpoints.compute(lambda trips: list(trips.context))

    live_choice = transfer_parameters(live.route_choice, network, progress)
    transferred_model = replace(live, route_choice=live_choice)
    changes_privacy = requires_full_training(transferred_model, trips)
    tuning = live.metadata.tuning
    added_trip_count = tuning.added_trip_count + int(is_new.sum())
    from_scratch = (
        from_scratch
        or live.config != config
        or live.metadata.settings.context_columns != context_columns
    )
    if changes_privacy or requires_full_training(transferred_model, train_set):
        # The filter removes knowledge on purpose, so the scores of the two are not comparable.
        model = tune_model(network, trips, live_choice.time_zone, config, progress)
        return _build_candidate(model, GateResult({"trips": 0}, None), is_tuned=True)

    has_doubled = added_trip_count > tuning.trip_count
    if from_scratch:
        model = tune_model(network, train_set, live_choice.time_zone, config, progress)
    elif has_doubled:
        model = retune_model(transferred_model, train_set, is_new[~is_test.fetch()], progress)
    else:
        model = update_model(transferred_model, train_set, progress)
        model = attach_held_out_scores(model, train_set, test_set)
        tuning = tuning.model_copy(update={"added_trip_count": added_trip_count})
        model = _update_metadata(model, tuning=tuning)
    progress(ProgressEvent("Testing the candidate"))
    gate = compare_models(live, live_choice, model, test_set)
    return _build_candidate(model, gate, is_tuned=from_scratch or has_doubled)


def _select_test_trips(trips: Demonstrations, is_new: Bools) -> Bools:
    new_indices = np.flatnonzero(is_new)
    newest_first = new_indices[np.argsort(-trips.departure[is_new], kind="stable")]
    is_test = np.zeros(trips.trip_count, bool)
    is_test[newest_first[: min(len(new_indices) // 2, _MAX_TEST_TRIPS)]] = True
    return is_test


def _build_candidate(model: FleetModel, gate: GateResult, *, is_tuned: bool) -> Candidate:
    return Candidate(_update_metadata(model, gate_scores=gate.scores), gate, is_tuned)


def _update_metadata(model: FleetModel, **fields: Any) -> FleetModel:
    return replace(model, metadata=model.metadata.model_copy(update=fields))
