"""Training examples for the destination model: prefixes of trips, with sampled cells."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.destination.cell_sampling import sample_cells
from irl_core.models.destination.chunks import map_chunks
from irl_core.models.destination.features import (
    CELL_FEATURE_COUNT,
    TRIP_FEATURE_COUNT,
    CellFeature,
    Features,
    compute_features,
)
from irl_core.models.destination.prefix_summary import summarize_steps
from irl_core.models.destination.prior import DestinationPrior
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.travel_time import TravelTimes
from irl_core.training.destination_prefixes import cut_trips
from irl_core.trips.context import TripContext
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.jit import compile_kernel

SAMPLE_COUNT = 39  # the maximum number of sampled cells in an example
_CANDIDATE_BUDGET = 104  # gives about two candidates for each cell that is kept
_EVIDENCE_FRACTION = 0.8  # of the samples' proposal; the rest follows that of the candidates
_CHUNK_SIZE = 256
_FEATURE_UNIT = np.float32(1 / 512)  # of the fixed-point features, whose range is then ±64
# The fractions of examples that lack something, as some requests do.
_TIMES_AND_CONTEXT_DROPOUT = 0.1
_TIMES_DROPOUT = 0.04
_VALUES_DROPOUT = 0.15


class LabelledTrips(NamedTuple):
    """Trips to take prefixes of. The arrays have an item for each."""

    trips: Demonstrations
    contexts: list[TripContext]
    end_segments: Array  # the segment to predict, or -1 for an end beyond the map
    end_positions: Array  # complex
    on_map_spans: Floats  # as `compute_on_map_spans` gives them
    folds: Ints
    prefix_count: int  # for each trip

    def take(self, indices: Ints) -> LabelledTrips:
        """Return the trips at `indices`."""
        return self._replace(
            trips=self.trips.take(indices),
            contexts=[self.contexts[index] for index in indices],
            end_segments=self.end_segments[indices],
            end_positions=self.end_positions[indices],
            on_map_spans=self.on_map_spans[indices],
            folds=self.folds[indices],
        )

    def draw_moments(self, trip_indices: Ints, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Return the trip and the fraction of stratified random on-map moments of some trips."""
        strata = np.tile(np.arange(self.prefix_count), len(trip_indices))
        trip_indices = trip_indices.repeat(self.prefix_count)
        starts, stops = self.on_map_spans[trip_indices].T
        fractions = (strata + rng.random(len(strata))) / self.prefix_count
        return trip_indices, starts + (stops - starts) * fractions


class Examples(NamedTuple):
    """Prefixes, each with its true cell in column 0 and then an importance sample of all cells."""

    trip_features: Array  # as in `Features`
    cell_features: Array  # likewise, but in 16-bit fixed point
    log_inclusion: Array  # the log-probability of sampling each column; infinite for padding
    displacements: Array  # complex, from the vehicle to each column; for column 0 to the true end
    is_true_cell: Array  # whether each column is the true cell, which the sample may hold again
    remaining_s: Floats  # NaN for a trip without times

    @classmethod
    def allocate(cls, count: int, sample_count: int = SAMPLE_COUNT) -> Examples:
        """Return `count` examples that consist of padding."""
        shape = count, 1 + sample_count
        return cls(
            trip_features=np.zeros((count, TRIP_FEATURE_COUNT), np.float32),
            cell_features=np.zeros((count, CELL_FEATURE_COUNT, shape[1]), np.int16),
            log_inclusion=np.full(shape, np.inf, np.float32),
            displacements=np.zeros(shape, np.complex64),
            is_true_cell=np.zeros(shape, bool),
            remaining_s=np.zeros(count),
        )

    @property
    def example_count(self) -> int:
        return len(self.remaining_s)

    def take(self, indices: Array | slice) -> Examples:
        """Return the examples at `indices`."""
        return Examples._make(column[indices] for column in self)

    def decode_features(self, first_column: int = 0) -> Features:
        """Return the features of the columns from `first_column` on."""
        return Features(self.trip_features, self.cell_features[:, :, first_column:] * _FEATURE_UNIT)


def generate_examples(
    choice: RouteChoice,
    travel_times: TravelTimes,
    prior: DestinationPrior,
    labelled: LabelledTrips,
    targets: tuple[Ints, Ints],
    rng: np.random.Generator,
) -> Examples:
    """Return examples at random on-map moments of some trips, computed on all cores.

    Args:
        targets: The indices of the trips in `labelled`, and the cells in which they end.
    """
    network = choice.network
    # Consecutive rows share the solves from an equal origin, and nearby ones read the same memory.
    order = choice.symbolic.rank[labelled.trips.first_segments[targets[0]]].argsort(kind="stable")
    trip_indices, fractions = labelled.draw_moments(targets[0][order], rng)
    true_cells = targets[1][order].repeat(labelled.prefix_count).astype(np.int32)
    dropout_draws, *offsets = rng.random((3, len(trip_indices)))
    contexts = [
        _drop_context(labelled.contexts[trip], draw)
        for trip, draw in zip(trip_indices.tolist(), dropout_draws.tolist(), strict=True)
    ]
    examples = Examples.allocate(len(trip_indices))

    def fill_rows(model: RouteModel, rows: Ints) -> None:
        indices = trip_indices[rows]
        steps = cut_trips(network, labelled.trips, indices, fractions[rows])
        examples.remaining_s[rows] = labelled.trips.duration[indices] - steps.elapsed_s
        steps.elapsed_s[dropout_draws[rows] < _TIMES_AND_CONTEXT_DROPOUT + _TIMES_DROPOUT] = np.nan
        row_contexts = [contexts[row] for row in rows]
        prefixes = summarize_steps(travel_times, steps, row_contexts, [model] * len(rows))

        # The sample ignores the true cell, so its weighted quantiles estimate the posterior's.
        # Known inclusion probabilities keep the softmax over it consistent (McFadden, 1978).
        sample = sample_cells(
            prior.cell_table, network, prefixes, _CANDIDATE_BUDGET, offsets[0][rows]
        )
        candidates = np.column_stack([true_cells[rows], sample.cells])
        inclusion = np.take_along_axis(sample.cell_inclusion, candidates, axis=1) * (
            candidates >= 0
        )
        features, _ = compute_features(prior, model, prefixes, row_contexts, candidates)
        columns, log_inclusion = _subsample_candidates(features, inclusion, offsets[1][rows])

        cells = np.take_along_axis(candidates, columns, axis=1)
        positions = prior.cell_positions[cells]
        positions[:, 0] = labelled.end_positions[indices]
        positions -= network.complex_midpoints[prefixes["current_segment"], None]
        values = features.of_cells[np.arange(len(rows))[:, None], :, columns] / _FEATURE_UNIT
        examples.trip_features[rows] = features.of_trips
        examples.cell_features[rows] = np.rint(values.clip(-32767, 32767)).transpose(0, 2, 1)
        examples.log_inclusion[rows] = log_inclusion
        examples.displacements[rows] = positions
        examples.is_true_cell[rows] = cells == cells[:, :1]

    map_chunks(fill_rows, list(map(choice.get_model, contexts)), _CHUNK_SIZE)
    return examples


def _drop_context(context: TripContext, draw: float) -> TripContext:
    if draw < _TIMES_AND_CONTEXT_DROPOUT:
        return TripContext(driver=context.driver)
    return context._replace(values={}) if draw > 1 - _VALUES_DROPOUT else context


def _subsample_candidates(
    features: Features, inclusion: Array, offsets: Floats
) -> tuple[Ints, Floats]:
    """Sample each row's candidates by their base scores, which include the route evidence.

    Args:
        inclusion: (rows, candidates) The probability of being a candidate; 0 for padding.

    Returns:
        Column 0 and then the sampled columns, padded with 0; and for each, the log-probability of
        passing both stages, which is infinite for padding.
    """
    is_candidate = inclusion > 0
    weights = np.exp(features.of_cells[:, CellFeature.BASE_SCORE], dtype=float) * is_candidate
    divisors = np.where(is_candidate, inclusion, 1)
    totals = (weights / divisors)[:, 1:].sum(axis=1, keepdims=True)  # estimated over all cells
    candidate_counts = is_candidate[:, 1:].sum(axis=1, keepdims=True)
    proposal = _EVIDENCE_FRACTION * weights / totals
    proposal += (1 - _EVIDENCE_FRACTION) * inclusion / candidate_counts
    final_inclusion = np.minimum(SAMPLE_COUNT * proposal, inclusion)
    # In the order of distance, a systematic sample is stratified by it.
    order = 1 + features.of_cells[:, CellFeature.DISTANCE, 1:].argsort(axis=1)
    return _sample_systematically(order, final_inclusion / divisors, final_inclusion, offsets)


@compile_kernel
def _sample_systematically(
    order: Ints, probabilities: Floats, inclusion: Floats, offsets: Floats
) -> tuple[Ints, Floats]:
    """Take each column at which the offset plus the sum of `probabilities` passes an integer."""
    columns = np.zeros((len(order), 1 + SAMPLE_COUNT), np.int64)
    log_inclusion = np.full(columns.shape, math.inf)
    for row in range(len(order)):
        log_inclusion[row, 0] = math.log(inclusion[row, 0])
        total = offsets[row]
        count = 1
        for column in order[row]:
            total += probabilities[row, column]
            if total >= 1 and count <= SAMPLE_COUNT:
                total -= 1
                columns[row, count] = column
                log_inclusion[row, count] = math.log(inclusion[row, column])
                count += 1
    return columns, log_inclusion
