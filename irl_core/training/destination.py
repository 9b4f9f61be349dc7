"""Train the destination model on prefixes of trips, with cross-fitted priors."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from irl_core.models.destination.cells import find_exit_cells
from irl_core.models.destination.features import CELL_INPUTS, TRIP_INPUTS
from irl_core.models.destination.mlp import MLP
from irl_core.models.destination.model import DestinationModel, compute_stratum_probabilities
from irl_core.models.destination.prior import DestinationPrior
from irl_core.models.destination.remaining_time import TimeInputs, compute_time_inputs
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.travel_time import TravelTimes
from irl_core.network.network import Network
from irl_core.training.destination_calibration import (
    IDENTITY_CURVE,
    ValidationPrefixes,
    calibrate_exits,
    calibrate_intervals,
)
from irl_core.training.destination_examples import Examples, LabelledTrips, generate_examples
from irl_core.training.destination_exits import (
    estimate_off_map_paces,
    generalise_exits,
    locate_trip_ends,
)
from irl_core.training.destination_mlp import fit_driver_weights, fit_score_mlp, fit_time_mlps
from irl_core.training.destination_prefixes import compute_on_map_spans
from irl_core.training.destination_prior import (
    EndAreas,
    PriorFitter,
)
from irl_core.training.privacy import PrivacyFilter
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, Ints
from irl_core.utils.executor import Handle
from irl_core.utils.threads import map_in_threads

_FOLD_COUNT = 4
_PREFIXES_PER_TRIP = 2
_MAX_EXAMPLES = 100_000  # 2 kB each. A larger fleet gives one prefix a trip, and then a sample
_MAX_HISTORY_TRIPS = 2000  # enough for the few weights of the driver feature
_EXAMPLES_PER_CHUNK = 1000


class _EndLabels(NamedTuple):
    """The generalised end of each trip, as in `LabelledTrips`. A position is NaN if it has none."""

    segments: Array
    positions: Array


class DestinationCounts(NamedTuple):
    """The fields of a `DestinationModel` that are counted from the trips."""

    prior: DestinationPrior
    off_map_paces: list[float]


class DestinationTrainingSet(NamedTuple):
    """All that `fit_destination_model` needs from the trips."""

    counts: DestinationCounts
    shared_examples: Examples  # filtered, and without driver ids
    history_examples: Examples  # unfiltered, for the driver feature alone
    validation: ValidationPrefixes | None


def build_destination_training_set(
    choice: RouteChoice,
    travel_times: TravelTimes,
    trips: TrainingTrips,
    is_validation: Handle[Bools],
    driver_history: bool,
) -> DestinationTrainingSet:
    """Return the prior of the shuffled `trips`, and examples from a bounded sample of them.

    The validation trips calibrate exits, the radius and the interval, and the others fit the rest.
    Each example's features come from a prior that was fitted without its trip.
    """
    fitter = PriorFitter(trips, choice.time_zone, driver_history)
    is_training: Handle[Bools] = is_validation.apply(np.logical_not)
    history_indices = trips.endpoints.apply(_find_history_trips, driver_history)
    validation_indices = trips.endpoints.apply(_find_ended_trips, is_validation)

    # One prior at a time, since fitting one takes much memory, beside work that leaves a core idle.
    with ThreadPoolExecutor(1) as pool:
        masks = [trips.endpoints.apply(_exclude_fold, fold) for fold in range(_FOLD_COUNT)]
        priors = deque(pool.submit(fitter.fit_prior, mask) for mask in [*masks, is_training])
        labelled_sets = (
            _label_shared_trips(trips, is_training, fitter.end_areas, choice.time_zone),
            _label_whole_trips(trips, history_indices, choice.time_zone),
        )
        fold_priors = (priors.popleft().result() for _ in range(_FOLD_COUNT))
        shared_examples, history_examples = _generate_cross_fitted_examples(
            choice, travel_times, fold_priors, labelled_sets
        )
    validation = None
    if validation_indices.compute(len):  # calibration names no location, so it may use whole trips
        labelled = _label_whole_trips(trips, validation_indices, choice.time_zone)
        validation = ValidationPrefixes.from_trips(choice, travel_times, labelled)
    counts = DestinationCounts(priors.pop().result(), _estimate_paces(trips))
    return DestinationTrainingSet(counts, shared_examples, history_examples, validation)


def fit_destination_model(
    training_set: DestinationTrainingSet, start: DestinationModel | None = None
) -> DestinationModel:
    """Return the calibrated model. Most of this runs on one core.

    The MLPs are warm-started from `start`, which must not have been fitted on a validation trip.
    """
    counts, shared_examples, history_examples, validation = training_set
    model = DestinationModel(
        prior=counts.prior,
        mlp=fit_score_mlp(shared_examples, start.mlp if start else None),
        time_mlps=(),
        radius_curve=IDENTITY_CURVE,
        lower_time_curve=IDENTITY_CURVE,
        upper_time_curve=IDENTITY_CURVE,
        off_map_paces=counts.off_map_paces,
    )
    if validation is not None:
        model = calibrate_exits(model, validation)
    time_inputs = _compute_time_inputs(model.mlp, shared_examples)
    time_starts = start.time_mlps if start else ()
    time_mlps = fit_time_mlps(time_inputs, shared_examples.remaining_s, time_starts)
    model = replace(model, time_mlps=time_mlps)
    if validation is not None:
        model = calibrate_intervals(model, validation)
    return replace(model, mlp=fit_driver_weights(model.mlp, history_examples))


def count_destinations(
    trips: TrainingTrips, time_zone: str, driver_history: bool
) -> DestinationCounts:
    """Return the parts of a model that are refitted on `trips` while its MLPs and curves stay."""
    prior = PriorFitter(trips, time_zone, driver_history).fit_prior()
    return DestinationCounts(prior, _estimate_paces(trips))


def _estimate_paces(trips: TrainingTrips) -> list[float]:
    network = trips.network
    return trips.endpoints.compute(lambda trips: estimate_off_map_paces(network, trips))


def _find_history_trips(trips: Demonstrations, driver_history: bool) -> Ints:
    has_history = trips.end_observed & (trips.driver != 0) & driver_history
    return np.flatnonzero(has_history)[:_MAX_HISTORY_TRIPS]


def _find_ended_trips(trips: Demonstrations, mask: Bools) -> Ints:
    return np.flatnonzero(mask & (trips.end_observed | trips.leaves_map))


def _exclude_fold(trips: Demonstrations, fold: int) -> Bools:
    return np.asarray(np.arange(trips.trip_count) % _FOLD_COUNT != fold)


def _label_whole_trips(
    trips: TrainingTrips, indices: Handle[Ints], time_zone: str
) -> LabelledTrips:
    """Return the trips at `indices`, unfiltered and with their true ends."""
    sample = trips.take(indices).fetch_trips()
    return LabelledTrips(
        trips=sample,
        contexts=sample.build_contexts(time_zone),
        end_segments=np.where(sample.leaves_map, -1, sample.last_segments),
        end_positions=locate_trip_ends(trips.network, sample),
        on_map_spans=compute_on_map_spans(trips.network, sample),
        folds=indices.fetch() % _FOLD_COUNT,
        prefix_count=_PREFIXES_PER_TRIP,
    )


def _label_shared_trips(
    trips: TrainingTrips, mask: Handle[Bools], end_areas: Handle[EndAreas], time_zone: str
) -> LabelledTrips:
    """Return the shared pieces of the first trips in `mask`, without ids, with generalised ends."""
    network = trips.network
    labels = trips.endpoints.apply(_draw_end_labels, trips.endpoint_privacy, network, end_areas)
    shared_trips = trips.split_shared()
    has_piece = shared_trips.partitions.map(lambda trips: np.diff(trips.route_offsets) > 0)
    indices = labels.apply(_select_labelled_trips, mask, trips.gather_column(has_piece))
    shared_trips = shared_trips.take(indices)
    sample = shared_trips.fetch_trips()
    sample = replace(sample, driver=np.zeros_like(sample.driver))
    spans = shared_trips.endpoints.compute(lambda trips: compute_on_map_spans(network, trips))
    return LabelledTrips(
        trips=sample,
        contexts=sample.build_contexts(time_zone),
        end_segments=labels.compute(lambda labels, indices: labels.segments[indices], indices),
        end_positions=labels.compute(lambda labels, indices: labels.positions[indices], indices),
        on_map_spans=spans,
        folds=indices.fetch() % _FOLD_COUNT,
        prefix_count=min(_PREFIXES_PER_TRIP, _MAX_EXAMPLES // max(sample.trip_count, 1)),
    )


def _select_labelled_trips(labels: _EndLabels, mask: Bools, has_piece: Bools) -> Ints:
    return np.flatnonzero(mask & has_piece & np.isfinite(labels.positions))[:_MAX_EXAMPLES]


def _draw_end_labels(
    trips: Demonstrations, privacy: PrivacyFilter, network: Network, end_areas: EndAreas
) -> _EndLabels:
    """Draw each label from the area to which the true end is generalised.

    It is never the point at which the route was cut.
    """
    rng = np.random.default_rng(0)
    end_segments = np.full(trips.trip_count, -1)
    end_positions = np.full(trips.trip_count, np.nan, complex)

    ended = np.flatnonzero(trips.end_observed)
    ends = privacy.take(ended).generalise_areas(end_areas.areas, trips.last_segments[ended])
    is_sampled = rng.random(len(ended)) < ends.weight
    sampled_segments = end_areas.sample_segments(ends.area[is_sampled], rng)
    end_segments[ended[is_sampled]] = sampled_segments
    end_positions[ended[is_sampled]] = network.complex_midpoints[sampled_segments]

    exits = generalise_exits(network, trips, privacy)
    is_sampled = rng.random(len(exits.trip)) < exits.weight
    offsets = rng.uniform(-0.5, 0.5, (len(exits.trip), 2)) @ [1, 1j]
    end_positions[exits.trip[is_sampled]] = (exits.centre + offsets * exits.size_m)[is_sampled]
    return _EndLabels(end_segments, end_positions)


def _generate_cross_fitted_examples(
    choice: RouteChoice,
    travel_times: TravelTimes,
    fold_priors: Iterable[DestinationPrior],
    labelled_sets: Sequence[LabelledTrips],
) -> list[Examples]:
    """Return the examples of each set, each fold's from the prior that was fitted without it."""
    buffers = [Examples.allocate(len(item.folds) * item.prefix_count) for item in labelled_sets]
    counts = [0] * len(buffers)
    for fold, prior in enumerate(fold_priors):
        rng = np.random.default_rng(fold)
        for index, labelled in enumerate(labelled_sets):
            targets = _find_true_cells(prior, labelled, fold)
            examples = generate_examples(choice, travel_times, prior, labelled, targets, rng)
            start = counts[index]
            counts[index] += examples.example_count
            for buffer, column in zip(buffers[index], examples, strict=True):
                buffer[start : counts[index]] = column
    return [buffer.take(slice(count)) for buffer, count in zip(buffers, counts, strict=True)]


def _find_true_cells(
    prior: DestinationPrior, labelled: LabelledTrips, fold: int
) -> tuple[Ints, Ints]:
    """Return the trips in `fold` for whose ends `prior` has a cell, and those cells."""
    cells = prior.cells
    has_cell = (labelled.end_segments >= 0) | (cells.exit_count > 0)
    indices = np.flatnonzero((labelled.folds == fold) & has_cell)
    end_segments = labelled.end_segments[indices]
    true_cells = cells.segment_cell[end_segments].astype(np.int64)
    is_exit = end_segments < 0
    true_cells[is_exit] = find_exit_cells(cells, labelled.end_positions[indices[is_exit]])
    return indices, true_cells


def _compute_time_inputs(mlp: MLP, examples: Examples) -> TimeInputs:
    """Return the inputs for each example's time, from the posterior over its sampled cells."""
    flat_mlp = mlp.flatten(CELL_INPUTS, TRIP_INPUTS)

    def process_chunk(start: int) -> TimeInputs:
        chunk = examples.take(slice(start, start + _EXAMPLES_PER_CHUNK))
        features = chunk.decode_features(first_column=1)
        log_inclusion = chunk.log_inclusion[:, 1:]
        probabilities = compute_stratum_probabilities(flat_mlp, features, log_inclusion)
        return compute_time_inputs(features, probabilities)

    starts = range(0, max(examples.example_count, 1), _EXAMPLES_PER_CHUNK)
    chunks = map_in_threads(process_chunk, starts)
    return TimeInputs._make(map(np.hstack, zip(*chunks, strict=True)))
