"""The learned model of where and when a trip in progress ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from irl_core.models.destination import remaining_time, summaries
from irl_core.models.destination.cell_sampling import CellSample, sample_cells
from irl_core.models.destination.features import (
    CELL_INPUTS,
    DURATION_SHIFT_S,
    TRIP_INPUTS,
    CellFeature,
    Features,
    SegmentEvidence,
    compute_features,
)
from irl_core.models.destination.horizon import Destinations
from irl_core.models.destination.mlp import MLP, FlatMLP, compute_outputs
from irl_core.models.destination.prior import DestinationPrior
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats

MIN_RADIUS_M = 75.0  # a trip does not end exactly at the centre of its cell
CELL_BUDGET = 640  # a cell with more than 1 in this many of the proposal is a stratum of its own


class SampledPosterior(NamedTuple):
    """Where some trips will end, with a row for each and a column for each stratum of cells."""

    sample: CellSample
    positions: Array  # of the sampled cells
    probabilities: Floats  # of the strata; 0 for padding
    features: Features
    segments: SegmentEvidence

    def compute_exit_probabilities(self) -> Floats:
        """Return each trip's probability of ending beyond the map."""
        is_exit = self.features.of_cells[:, CellFeature.IS_EXIT]
        return np.asarray(np.minimum((self.probabilities * is_exit).sum(axis=1), 1))

    def list_destinations(self) -> Destinations:
        """Return the sampled cells' representative segments, with their probabilities."""
        shape = len(self.probabilities), -1
        probabilities = self.probabilities[:, :, None] * self.segments.fractions
        return Destinations(self.segments.label_rows.reshape(shape), probabilities.reshape(shape))


class CalibrationCurve(NamedTuple):
    """A correction on the log scale, as a piecewise linear function of a trip's progress."""

    progress: Floats  # values of `compute_progress`, ascending
    log_factors: Floats

    def compute_log_factors(self, progress: Floats) -> Floats:
        """Return the correction at each of `progress`."""
        return np.asarray(np.interp(progress, self.progress, self.log_factors))


def compute_progress(prefixes: Array) -> Floats:
    """Return the logarithm of the elapsed time or, without times, of that for the distance."""
    elapsed_s = prefixes["elapsed_s"]
    seconds = np.where(elapsed_s >= 0, elapsed_s, prefixes["driving_s"])
    return np.asarray(np.log(seconds + DURATION_SHIFT_S))


def compute_stratum_probabilities(mlp: FlatMLP, features: Features, log_inclusion: Array) -> Floats:
    """Return the softmax over each row of the cells' scores, divided by their inclusion."""
    logits = compute_outputs(mlp, features.of_cells, features.of_trips)[:, 0]
    logits += features.of_cells[:, CellFeature.BASE_SCORE]
    logits -= log_inclusion
    logits -= np.maximum.reduce(logits, axis=1, keepdims=True)
    weights: Floats = np.exp(logits, dtype=float)
    weights /= np.add.reduce(weights, axis=1, keepdims=True)
    return weights


@dataclass(frozen=True)
class DestinationModel:
    """A prior over the cells, the MLPs that combine it with the trip so far, and calibration.

    `prefixes` are records of `PREFIX_DTYPE`, and each result has an item for each. `progress` is
    their `compute_progress`.
    """

    prior: DestinationPrior
    mlp: MLP  # corrects each cell's base score
    time_mlps: tuple[MLP, ...]  # an ensemble for the remaining time; empty without timed trips
    radius_curve: CalibrationCurve
    lower_time_curve: CalibrationCurve
    upper_time_curve: CalibrationCurve
    off_map_paces: list[float]  # quantiles of seconds per metre beyond the map; empty if unknown

    @cached_property
    def _flat_mlp(self) -> FlatMLP:
        return self.mlp.flatten(CELL_INPUTS, TRIP_INPUTS)

    @cached_property
    def _flat_time_mlps(self) -> list[FlatMLP]:
        return [mlp.flatten(np.arange(remaining_time.TIME_INPUT_COUNT)) for mlp in self.time_mlps]

    def compute_posterior(
        self,
        route_model: RouteModel,
        prefixes: Array,
        contexts: Sequence[TripContext],
        cell_budget: int = CELL_BUDGET,
    ) -> SampledPosterior:
        """Return the posteriors, which are exact if there are at most `cell_budget` cells."""
        prior = self.prior
        offsets = np.full(len(prefixes), 0.5)
        sample = sample_cells(prior.cell_table, route_model.network, prefixes, cell_budget, offsets)
        features, segments = compute_features(prior, route_model, prefixes, contexts, sample.cells)
        probabilities = compute_stratum_probabilities(
            self._flat_mlp, features, sample.log_inclusion
        )
        positions = prior.cell_positions.take(sample.cells)
        return SampledPosterior(sample, positions, probabilities, features, segments)

    def compute_circles(
        self, positions: Array, probabilities: Floats, progress: Floats
    ) -> tuple[Array, Floats]:
        """Return each row's geometric median, and the radius that holds 80% of real ends."""
        medians, radii_m = summaries.compute_credible_circles(positions, probabilities)
        factors = np.exp(self.radius_curve.compute_log_factors(progress))
        return medians, factors * np.maximum(radii_m, MIN_RADIUS_M)

    def predict_log_seconds(self, posterior: SampledPosterior) -> Floats:
        """Return the uncalibrated result of `remaining_time.predict_log_seconds`."""
        inputs = remaining_time.compute_time_inputs(posterior.features, posterior.probabilities)
        return remaining_time.predict_log_seconds(self._flat_time_mlps, inputs)

    def predict_remaining_times(self, posterior: SampledPosterior, progress: Floats) -> Floats:
        """Return the quantiles of the remaining seconds, shape (3, prefixes). Needs `time_mlps`."""
        lower, median, upper = self.predict_log_seconds(posterior)
        lower = np.minimum(lower + self.lower_time_curve.compute_log_factors(progress), median)
        upper = np.maximum(upper + self.upper_time_curve.compute_log_factors(progress), median)
        return np.asarray(np.maximum(np.exp([lower, median, upper]) - DURATION_SHIFT_S, 0))
