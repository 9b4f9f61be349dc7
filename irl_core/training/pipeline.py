"""The training pipeline: from whole trips to a model that may be published.

Every entry point takes whole trips and builds the privacy filter itself, so no caller can omit
it. Held-out trips are scored whole, since requests are not filtered either.

The trips may be a `TripSet` on a cluster. Each stage then runs on the workers and returns sums, or
works here on a sample of bounded size that does not depend on the partitioning.
"""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from irl_core.matching.matcher import DEFAULT_NOISE_M
from irl_core.methods.registry import get_method_spec
from irl_core.metrics.routes import (
    RouteScores,
    compute_baseline_matches,
    compute_calibration_bins,
    compute_match_means,
    is_point_to_point,
    score_routes,
)
from irl_core.models.destination.model import DestinationModel
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import (
    HeldOutScores,
    ModelMetadata,
    PrivacySummary,
    TrainingConfig,
    TripSources,
    TuningState,
)
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.detours import DetourCalibrator
from irl_core.models.route_choice.segment_statistics import (
    SegmentStatistics,
    compute_segment_statistics,
)
from irl_core.models.travel_time import TravelTimes
from irl_core.network.network import Network
from irl_core.training.destination import (
    DestinationCounts,
    build_destination_training_set,
    count_destinations,
    fit_destination_model,
)
from irl_core.training.destination_prior import list_segment_passes
from irl_core.training.fitter import Fitter
from irl_core.training.map_errors import find_map_errors
from irl_core.training.privacy import PrivacyFilter
from irl_core.training.route_choice import WarmStart, refit_route_choice, train_route_choice
from irl_core.training.training_trips import TrainingTrips
from irl_core.training.travel_time import (
    add_duration_regression,
    calibrate_times,
    copy_calibration,
    fit_travel_times,
    train_travel_times,
)
from irl_core.training.weight_report import describe_route_choice
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.arrays import Bools, Ints, sum_by_group
from irl_core.utils.concurrency import run_concurrently
from irl_core.utils.executor import Handle
from irl_core.utils.progress import ProgressCallback, ProgressEvent

_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_TRIPS = 2000
_MAX_BASELINE_ROUTES = 500


class _Split(NamedTuple):
    """Shuffled trips, divided into a training and a validation set."""

    trips: TrainingTrips
    is_validation: Handle[Bools]

    @classmethod
    def from_trips(cls, trips: TrainingTrips) -> _Split:
        """Return the split whose validation set is the first trips."""
        return cls(trips, trips.endpoints.apply(_mark_validation_trips))

    def select_train_set(self) -> TrainingTrips:
        """Validation trips are no contributors here, or each would unlock the roads it drove."""
        return self.trips.filter(self.is_validation.apply(np.logical_not))

    def select_validation_set(self) -> Demonstrations:
        return self.trips.filter(self.is_validation).fetch_trips()


class _RouteIndependentParts(NamedTuple):
    """The parts that need no route choice, so that they can be fitted beside it."""

    segment_times: TravelTimes
    destination_counts: DestinationCounts

    @classmethod
    def fit(
        cls, trips: TrainingTrips, time_zone: str, config: TrainingConfig
    ) -> _RouteIndependentParts:
        """Return the parts for all of `trips`."""
        return cls(
            fit_travel_times(trips, time_zone),
            count_destinations(trips, time_zone, config.driver_history),
        )


def train_model(
    network: Network,
    trips: Demonstrations | TripSet,
    time_zone: str,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> FleetModel:
    """Return a model trained from scratch: tuned on a split of `trips`, then refitted on all."""
    all_trips = _prepare_trips(network, trips, config)
    split = _Split.from_trips(all_trips)
    choice = _tune_routes(Fitter.from_network(network, progress), split, time_zone, config)
    finish_tuning = _start_tuning_other_parts(choice, split, config, progress)

    def refit_on_all_trips() -> tuple[_RouteIndependentParts, RouteChoice]:
        parts = _RouteIndependentParts.fit(all_trips, time_zone, config)
        return parts, _refit_routes(choice, all_trips, config, progress, is_superset=True)

    model, refitted = run_concurrently(finish_tuning, refit_on_all_trips)
    # This frees the destination examples and the tuned choice's factors.
    del finish_tuning
    parts, choice = refitted
    model = replace(model, route_choice=choice)
    return _refit_remaining_parts(model, all_trips, parts, progress)


def train_model_with_route_choice(
    choice: RouteChoice,
    trips: Demonstrations | TripSet,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> FleetModel:
    """Return a model with `choice` unchanged, and all other parts trained on `trips`.

    `choice` must name no location that the privacy filter would remove. It may have been fitted on
    every trip, so the model has no held-out scores.
    """
    all_trips = _prepare_trips(choice.network, trips, config)
    model, parts = run_concurrently(
        _start_tuning_other_parts(choice, _Split.from_trips(all_trips), config, progress),
        lambda: _RouteIndependentParts.fit(all_trips, choice.time_zone, config),
    )
    model = _update_metadata(model, {"held_out": HeldOutScores(), "baseline_comparison": {}})
    return _refit_remaining_parts(model, all_trips, parts, progress)


def tune_model(
    network: Network,
    trips: Demonstrations | TripSet,
    time_zone: str,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> FleetModel:
    """Return a model fitted on part of `trips`, and tuned, calibrated and scored on the rest."""
    split = _Split.from_trips(_prepare_trips(network, trips, config))
    choice = _tune_routes(Fitter.from_network(network, progress), split, time_zone, config)
    return _start_tuning_other_parts(choice, split, config, progress)()


def retune_model(
    model: FleetModel,
    trips: Demonstrations | TripSet,
    is_new: Bools,
    progress: ProgressCallback,
) -> FleetModel:
    """Return what `tune_model` does, with the route choice warm-started from `model`.

    `is_new` marks the trips that `model` was not trained on. If they are enough, the validation
    set is drawn from them, and the offsets and the destination MLPs are warm-started too.
    `requires_full_training` must be false for `model` and `trips`.
    """
    trips = TripSet.from_trips(trips)
    new_fingerprints = trips.endpoints.apply(lambda trips: trips.fingerprint[is_new])
    all_trips = _prepare_trips(model.network, trips, model.config)
    selection = all_trips.endpoints.apply(_mark_new_validation_trips, new_fingerprints)
    split = _Split(all_trips, selection.get_item(0))
    fitter = Fitter(model.network, model.route_choice.symbolic, progress)
    warm_start = WarmStart(model.route_choice, uses_offsets=selection.get_item(1).fetch())
    choice = _tune_routes(fitter, split, model.time_zone, model.config, warm_start)
    destination_start = model.destination_model if warm_start.uses_offsets else None
    return _start_tuning_other_parts(choice, split, model.config, progress, destination_start)()


def update_model(
    model: FleetModel, trips: Demonstrations | TripSet, progress: ProgressCallback
) -> FleetModel:
    """Return `model` refitted on `trips`, with its hyperparameters, calibration and MLP.

    If `requires_full_training`, the result is instead trained from scratch with the same config.
    """
    all_trips = _prepare_trips(model.network, trips, model.config)
    if _is_filter_changed(model, all_trips.privacy.is_enabled):
        retrained = train_model(model.network, trips, model.time_zone, model.config, progress)
        return replace(retrained, sources=model.sources)
    choice, parts = run_concurrently(
        lambda: _refit_routes(model.route_choice, all_trips, model.config, progress),
        lambda: _RouteIndependentParts.fit(all_trips, model.time_zone, model.config),
    )
    return _refit_remaining_parts(replace(model, route_choice=choice), all_trips, parts, progress)


def warm_start_route_choice(
    choice: RouteChoice,
    trips: Demonstrations | TripSet,
    config: TrainingConfig,
    progress: ProgressCallback,
) -> RouteChoice:
    """Return `choice` refitted on `trips`. Only the default method starts from its parameters."""
    return _refit_routes(choice, _prepare_trips(choice.network, trips, config), config, progress)


def requires_full_training(model: FleetModel, trips: Demonstrations | TripSet) -> bool:
    """Return whether privacy rules out a warm start from `model`. `trips` are on its network.

    It does if the model predates the filter, or is to become or cease to be a personal model.
    """
    network = model.network
    is_filtered = TripSet.from_trips(trips).endpoints.compute(
        lambda trips: PrivacyFilter.from_trips(network, trips.shuffle_unique()).is_enabled
    )
    return _is_filter_changed(model, is_filtered)


def attach_held_out_scores(
    model: FleetModel, train_set: Demonstrations | TripSet, test_set: Demonstrations
) -> FleetModel:
    """Return `model` with its `held_out` and `baseline_comparison` measured on `test_set`.

    The model must not have been trained on `test_set`. The baselines learn from `train_set`.
    """
    choice = model.route_choice
    scores = score_routes(choice, test_set)
    fields = _describe_scores(choice, TripSet.from_trips(train_set), test_set, scores)
    return _update_metadata(model, fields)


def split_validation_set(trips: Demonstrations, seed: int) -> tuple[Demonstrations, Demonstrations]:
    """Return the training set and the validation set, shuffled and without repeated trips."""
    trips = trips.shuffle_unique(seed)
    is_validation = _mark_validation_trips(trips)
    return trips.filter(~is_validation), trips.filter(is_validation)


def _mark_validation_trips(shuffled_trips: Demonstrations) -> Bools:
    trip_count = shuffled_trips.trip_count
    validation_count = min(int(trip_count * _VALIDATION_FRACTION), _MAX_VALIDATION_TRIPS)
    return np.arange(trip_count) < validation_count


def _mark_new_validation_trips(
    shuffled_trips: Demonstrations, new_fingerprints: Ints
) -> tuple[Bools, bool]:
    """Return the validation trips, and whether there are enough new trips to draw them from."""
    is_new = np.isin(shuffled_trips.fingerprint, new_fingerprints)
    is_validation = _mark_validation_trips(shuffled_trips)
    # A caller that does not know the model's trips marks all of them as new.
    if is_validation.sum() > is_new.sum() // 2 or is_new.all():
        return is_validation, False
    return is_new & (is_new.cumsum() <= is_validation.sum()), True


def _prepare_trips(
    network: Network, trips: Demonstrations | TripSet, config: TrainingConfig
) -> TrainingTrips:
    """Return `trips`, shuffled and without repeats, with their privacy filter."""
    return TrainingTrips.build(network, TripSet.from_trips(trips).shuffle_unique(config.seed))


def _is_filter_changed(model: FleetModel, is_filtered: bool) -> bool:
    summary = model.metadata.privacy
    return summary is None or (summary.filter == "applied") != is_filtered


def _tune_routes(
    fitter: Fitter,
    split: _Split,
    time_zone: str,
    config: TrainingConfig,
    warm_start: WarmStart | None = None,
) -> RouteChoice:
    train_set = split.select_train_set()
    if not get_method_spec(config.method).uses_default_pipeline:
        return _train_with_method(fitter, train_set, time_zone, config)
    validation_set = split.select_validation_set()
    return train_route_choice(fitter, train_set, validation_set, time_zone, warm_start)


def _start_tuning_other_parts(
    choice: RouteChoice,
    split: _Split,
    config: TrainingConfig,
    progress: ProgressCallback,
    destination_start: DestinationModel | None = None,
) -> Callable[[], FleetModel]:
    """Fit and calibrate the parts other than `choice` on `split`, but for the destination MLPs.

    The result fits those and returns the model. It leaves all cores but one to other work.
    """
    train_set = split.select_train_set()
    validation_set = split.select_validation_set()

    def describe_choice() -> tuple[RouteScores, SegmentStatistics, ModelMetadata]:
        # Without a validation set, there are under five trips.
        scored_trips = validation_set if validation_set.trip_count else train_set.fetch_trips()
        scores = score_routes(choice, scored_trips)
        shared_trips = train_set.split_shared()
        statistics = _compute_statistics(choice, shared_trips)
        metadata = ModelMetadata(
            privacy=_summarize_privacy(split.trips, train_set, shared_trips),
            tuning=TuningState(trip_count=split.trips.trip_count),
            **_describe_scores(choice, train_set, validation_set, scores),
        )
        return scores, statistics, metadata

    progress(ProgressEvent("Scoring held-out trips"))
    times, description = run_concurrently(
        lambda: train_travel_times(choice, train_set), describe_choice
    )
    scores, statistics, metadata = description
    progress(ProgressEvent("Learning destinations"))
    destination_set = build_destination_training_set(
        choice, times, split.trips, split.is_validation, config.driver_history
    )

    def finish_tuning() -> FleetModel:
        return FleetModel(
            route_choice=choice,
            destination_model=fit_destination_model(destination_set, destination_start),
            detour_calibrator=DetourCalibrator.fit(scores.anomaly_score, scores.best_length_m),
            travel_times=calibrate_times(times, choice, validation_set),
            segment_statistics=statistics,
            gps_noise_m=DEFAULT_NOISE_M,
            config=config,
            sources=TripSources([]),
            metadata=metadata,
        )

    return finish_tuning


def _refit_routes(
    choice: RouteChoice,
    trips: TrainingTrips,
    config: TrainingConfig,
    progress: ProgressCallback,
    *,
    is_superset: bool = False,
) -> RouteChoice:
    if get_method_spec(config.method).uses_default_pipeline:
        return refit_route_choice(choice, trips, progress, is_superset=is_superset)
    fitter = Fitter(choice.network, choice.symbolic, progress)
    return _train_with_method(fitter, trips, choice.time_zone, config)


def _refit_remaining_parts(
    model: FleetModel,
    trips: TrainingTrips,
    parts: _RouteIndependentParts,
    progress: ProgressCallback,
) -> FleetModel:
    """Adopt `parts`, refit the durations and the statistics, and describe the result."""
    progress(ProgressEvent("Learning destinations and times"))
    choice = model.route_choice

    def refit_statistics() -> FleetModel:
        shared_trips = trips.split_shared()
        fields = describe_route_choice(choice, trips, shared_trips)
        fields["map_errors"] = find_map_errors(trips)
        fields["privacy"] = _summarize_privacy(trips, trips, shared_trips)
        return replace(
            _update_metadata(model, fields),
            segment_statistics=_compute_statistics(choice, shared_trips),
            gps_noise_m=trips.endpoints.compute(_compute_median_noise),
        )

    times, refitted = run_concurrently(
        lambda: add_duration_regression(parts.segment_times, choice, trips), refit_statistics
    )
    prior, off_map_paces = parts.destination_counts
    return replace(
        refitted,
        destination_model=replace(
            model.destination_model, prior=prior, off_map_paces=off_map_paces
        ),
        travel_times=copy_calibration(model.travel_times, times),
    )


def _compute_median_noise(trips: Demonstrations) -> float:
    noise_m = trips.gps_noise_m[trips.gps_noise_m > 0]
    return float(np.median(noise_m)) if len(noise_m) else DEFAULT_NOISE_M


def _train_with_method(
    fitter: Fitter, trips: TrainingTrips, time_zone: str, config: TrainingConfig
) -> RouteChoice:
    """These methods are not partitioned, so this process receives all routes."""
    # Imported here, so that the default method does not wait for scipy.optimize.
    from irl_core.training.other_methods import train_with_method

    privacy = trips.endpoint_privacy.fetch()
    return train_with_method(
        config.method, fitter, trips.fetch_trips(), privacy, time_zone, config.seed
    )


def _compute_statistics(choice: RouteChoice, shared_trips: TrainingTrips) -> SegmentStatistics:
    """Count trips with the filter's weights, so that a commuter does not highlight a busy road."""
    trip_indices, segments = list_segment_passes(shared_trips)
    weights = shared_trips.privacy.take(trip_indices).compute_weights(segments)
    trip_counts = segments.map(sum_by_group, weights, choice.network.segment_count).compute_sum()
    return compute_segment_statistics(choice, np.rint(trip_counts).astype(np.int64))


def _summarize_privacy(
    all_trips: TrainingTrips, whole_trips: TrainingTrips, shared_trips: TrainingTrips
) -> PrivacySummary:
    """The contributors are those of `all_trips`, and the dropped steps those of `whole_trips`."""
    return PrivacySummary(
        filter="applied" if all_trips.privacy.is_enabled else "personal",
        contributor_count=all_trips.endpoint_privacy.compute(attrgetter("contributor_count")),
        dropped_step_fraction=round(1 - shared_trips.count_steps() / whole_trips.count_steps(), 4),
    )


def _update_metadata(model: FleetModel, fields: dict[str, Any]) -> FleetModel:
    return replace(model, metadata=model.metadata.model_copy(update=fields))


def _describe_scores(
    choice: RouteChoice, train_set: TripSet, test_set: Demonstrations, scores: RouteScores
) -> dict[str, Any]:
    """Return the fields `held_out` and `baseline_comparison`, from the `scores` on `test_set`."""
    means = scores.compute_means() if test_set.trip_count else {}
    return {
        "held_out": HeldOutScores(trip_count=test_set.trip_count, **means),
        "baseline_comparison": _compare_with_baselines(choice, train_set, test_set, scores),
    }


def _compare_with_baselines(
    choice: RouteChoice, train_set: TripSet, test_set: Demonstrations, scores: RouteScores
) -> dict[str, Any]:
    indices = np.flatnonzero(is_point_to_point(choice.network, test_set)[test_set.route_trip])
    if not len(indices):
        return {}
    compared = indices[:_MAX_BASELINE_ROUTES]
    matches = {"routecast": scores.match[compared]} | compute_baseline_matches(
        choice, train_set.count_turns(choice.network), test_set.routes.take(compared)
    )
    return {
        "trips": len(compared),
        "scores": {name: compute_match_means(match) for name, match in matches.items()},
        "calibration": compute_calibration_bins(
            scores.best_probability[indices], scores.is_best[indices]
        ),
    }
