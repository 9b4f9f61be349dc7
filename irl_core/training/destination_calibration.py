"""Calibrate the destination model's forecasts on prefixes of validation trips."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from irl_core.models.calibration import fit_binned_quantiles
from irl_core.models.destination import summaries
from irl_core.models.destination.chunks import map_chunks
from irl_core.models.destination.features import CELL_INPUTS, DURATION_SHIFT_S, CellFeature
from irl_core.models.destination.model import (
    CELL_BUDGET,
    MIN_RADIUS_M,
    CalibrationCurve,
    DestinationModel,
    SampledPosterior,
    compute_progress,
)
from irl_core.models.destination.prefix_summary import summarize_steps
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.travel_time import QUANTILE_LEVELS, TravelTimes
from irl_core.training.destination_examples import LabelledTrips
from irl_core.training.destination_prefixes import cut_trips
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats, Ints

IDENTITY_CURVE = CalibrationCurve(np.zeros(1), np.zeros(1))
_CHUNK_SIZE = 64
_CALIBRATION_BIN_SIZE = 800
_MAX_CALIBRATION_BINS = 6
_CALIBRATION_PRIOR_COUNT = 50  # examples that support a correction of 0
_EXIT_PRIOR_PRECISION = 4.0  # of the correction to the log-odds of leaving the map
_EXIT_ITERATIONS = 20
_EXIT_CELL_BUDGET = 200  # enough for one sum over each posterior


class ValidationPrefixes(NamedTuple):
    """Prefixes of validation trips with their outcomes. All fields have an item for each."""

    prefixes: Array
    contexts: list[TripContext]
    route_models: list[RouteModel]
    end_positions: Array
    leaves_map: Array
    remaining_s: Floats

    @classmethod
    def from_trips(
        cls, choice: RouteChoice, travel_times: TravelTimes, labelled: LabelledTrips
    ) -> ValidationPrefixes:
        """Return prefixes at random on-map moments of `labelled`, which has at least one trip."""
        trips = labelled.trips
        rng = np.random.default_rng(0)
        indices, fractions = labelled.draw_moments(np.arange(trips.trip_count), rng)
        steps = cut_trips(choice.network, trips, indices, fractions)
        contexts = [labelled.contexts[index]._replace(driver=0) for index in indices]
        route_models = list(map(choice.get_model, contexts))
        return cls(
            prefixes=summarize_steps(travel_times, steps, contexts, route_models),
            contexts=contexts,
            route_models=route_models,
            end_positions=labelled.end_positions[indices],
            leaves_map=labelled.end_segments[indices] < 0,
            remaining_s=trips.duration[indices] - steps.elapsed_s,
        )

    def map_posteriors(
        self,
        model: DestinationModel,
        function: Callable[[SampledPosterior, Ints], Array],
        cell_budget: int = CELL_BUDGET,
    ) -> Array:
        """Return a row for each prefix, which `function` computes from a chunk's posterior."""

        def process_rows(route_model: RouteModel, rows: Ints) -> Array:
            contexts = [self.contexts[row] for row in rows]
            return function(
                model.compute_posterior(route_model, self.prefixes[rows], contexts, cell_budget),
                rows,
            )

        chunks, order = map_chunks(process_rows, self.route_models, _CHUNK_SIZE)
        return np.asarray(np.concatenate(chunks)[order])


def calibrate_exits(model: DestinationModel, validation: ValidationPrefixes) -> DestinationModel:
    """Return `model` with the log-odds of leaving the map shifted to fit `validation`.

    Exit cells are distant and seldom sampled, so the sampled loss underestimates them. The shift
    is the intercept of a logistic regression, found by Newton's method with a limited step.
    """
    if not model.prior.cells.exit_count:
        return model
    probabilities = validation.map_posteriors(
        model, lambda posterior, _: posterior.compute_exit_probabilities(), _EXIT_CELL_BUDGET
    )
    log_odds = logit(probabilities.clip(1e-4, 1 - 1e-4))
    shift = 0.0
    for _ in range(_EXIT_ITERATIONS):
        predicted = expit(log_odds + shift)
        gradient = (predicted - validation.leaves_map).sum() + _EXIT_PRIOR_PRECISION * shift
        curvature = (predicted * (1 - predicted)).sum() + _EXIT_PRIOR_PRECISION
        shift -= np.clip(gradient / curvature, -0.5, 0.5)
    exit_input = CELL_INPUTS[CellFeature.IS_EXIT]
    skip_weights = model.mlp.skip_weights.copy()
    skip_weights[:, exit_input] += shift * model.mlp.feature_scale[exit_input]
    return replace(model, mlp=model.mlp._replace(skip_weights=skip_weights))


def calibrate_intervals(
    model: DestinationModel, validation: ValidationPrefixes
) -> DestinationModel:
    """Return `model` with the curves of the radius and the time, by split conformal prediction."""

    def compute_residuals(posterior: SampledPosterior, rows: Ints) -> Floats:
        """Return columns for the radius and for the time's quantiles, on the log scale."""
        residuals = np.full((len(rows), 1 + len(QUANTILE_LEVELS)), np.nan)
        estimates, radii_m = summaries.compute_credible_circles(
            posterior.positions, posterior.probabilities
        )
        errors_m = np.abs(validation.end_positions[rows] - estimates)
        residuals[:, 0] = np.log(errors_m.clip(MIN_RADIUS_M) / radii_m.clip(MIN_RADIUS_M))
        if model.time_mlps:
            log_seconds = np.log(np.maximum(validation.remaining_s[rows], 0) + DURATION_SHIFT_S)
            residuals[:, 1:] = (log_seconds - model.predict_log_seconds(posterior)).T
        return residuals

    radius, lower, _, upper = validation.map_posteriors(model, compute_residuals).T
    progress = compute_progress(validation.prefixes)
    return replace(
        model,
        radius_curve=_fit_curve(progress, radius, summaries.CREDIBLE_LEVEL),
        lower_time_curve=_fit_curve(progress, lower, QUANTILE_LEVELS[0]),
        upper_time_curve=_fit_curve(progress, upper, QUANTILE_LEVELS[-1]),
    )


def _fit_curve(progress: Floats, residuals: Floats, level: float) -> CalibrationCurve:
    """Return the quantile of the known `residuals` at `level`, shrunk towards 0 if they are few."""
    is_known = np.isfinite(residuals)
    known_count = int(is_known.sum())
    if not known_count:
        return IDENTITY_CURVE
    bin_medians, quantiles = fit_binned_quantiles(
        progress[is_known],
        residuals[is_known],
        [level],
        samples_per_bin=_CALIBRATION_BIN_SIZE,
        max_bin_count=_MAX_CALIBRATION_BINS,
    )
    shrinkage = known_count / (known_count + _CALIBRATION_PRIOR_COUNT)
    return CalibrationCurve(bin_medians, shrinkage * quantiles[:, 0])
