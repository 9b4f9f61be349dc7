"""The time until a trip in progress ends. Quantiles are at the `QUANTILE_LEVELS`."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from irl_core.models.destination.cell_sampling import DISTANCE_SHIFT_M
from irl_core.models.destination.features import (
    CELL_INPUTS,
    DURATION_SHIFT_S,
    FEATURE_COUNT,
    TRIP_INPUTS,
    CellFeature,
    Features,
    TripFeature,
)
from irl_core.models.destination.mlp import FlatMLP, compute_outputs
from irl_core.models.destination.summaries import compute_weighted_quantiles, select_quantile
from irl_core.models.travel_time import QUANTILE_LEVELS
from irl_core.utils.arrays import Array, Floats
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel

_CIRCUITY = 1.35  # the length of a typical route over the straight line between its ends
_MIN_ROAD_LENGTH_M = 50.0  # added, since positions are only those of segments and cells
_NORMAL = NormalDist()
_UPPER_SCORE = _NORMAL.inv_cdf(QUANTILE_LEVELS[-1])
_INPUT_LEVELS = 0.1, 0.3, 0.5, 0.7, 0.9  # every other one is one of the `QUANTILE_LEVELS`
_MAX_LOG_CORRECTION = 2.5
TIME_INPUT_COUNT = FEATURE_COUNT + 2 * len(_INPUT_LEVELS)


class TimeInputs(NamedTuple):
    """What the remaining time is predicted from, with a column for each prefix."""

    features: Array
    base_log_seconds: Array  # the quantiles from distances and learned times alone


def compute_time_inputs(features: Features, probabilities: Floats) -> TimeInputs:
    """Return each feature's posterior mean, and the quantiles of the distance and the cost to go.

    `probabilities` has the shape (prefixes, columns), and each of its rows sums to 1.
    """
    inputs = TimeInputs(
        np.empty((TIME_INPUT_COUNT, len(probabilities)), np.float32),
        np.empty((len(QUANTILE_LEVELS), len(probabilities))),
    )
    _fill_time_inputs(features, probabilities, inputs)
    return inputs


@compile_kernel
def _fill_time_inputs(features: Features, probabilities: Floats, inputs: TimeInputs) -> None:
    values = np.empty(probabilities.shape[1])
    for row in range(len(probabilities)):
        for feature in range(len(TRIP_INPUTS)):
            inputs.features[TRIP_INPUTS[feature], row] = features.of_trips[row, feature]
        for feature in range(len(CELL_INPUTS)):
            mean = _compute_mean(features.of_cells[row, feature], probabilities[row])
            inputs.features[CELL_INPUTS[feature], row] = mean
        index = FEATURE_COUNT
        for feature in (CellFeature.DISTANCE.value, CellFeature.COST_TO_GO.value):
            for column in range(len(values)):
                values[column] = features.of_cells[row, feature, column]
            for level in _INPUT_LEVELS:
                inputs.features[index, row] = select_quantile(values, probabilities[row], level)
                index += 1
        pace = math.exp(features.of_trips[row, TripFeature.LEARNED_PACE.value])
        for i in range(len(QUANTILE_LEVELS)):
            distance_m = math.exp(inputs.features[FEATURE_COUNT + 2 * i, row]) - DISTANCE_SHIFT_M
            base_s = _estimate_length_in_kernel(distance_m) * pace
            inputs.base_log_seconds[i, row] = math.log(base_s + DURATION_SHIFT_S)


@compile_internal
def _compute_mean(values: Array, probabilities: Floats) -> float:
    mean = 0.0
    for i in range(len(values)):
        mean += values[i] * probabilities[i]
    return mean


def predict_log_seconds(mlps: Sequence[FlatMLP], inputs: TimeInputs) -> Array:
    """Return the quantiles of log(remaining seconds + DURATION_SHIFT_S), shape (3, prefixes)."""
    features = inputs.features[None]
    no_features = np.empty((1, 0), np.float32)
    corrections = compute_outputs(mlps[0], features, no_features)[0]
    for mlp in mlps[1:]:
        corrections += compute_outputs(mlp, features, no_features)[0]
    corrections /= len(mlps)
    corrections = np.maximum(np.minimum(corrections, _MAX_LOG_CORRECTION), -_MAX_LOG_CORRECTION)
    log_seconds: Array = inputs.base_log_seconds + corrections
    log_seconds.sort(axis=0)
    return log_seconds


def estimate_road_lengths(distances_m: Any) -> Any:
    """Return the typical length in metres of routes whose ends are `distances_m` apart."""
    return _CIRCUITY * distances_m + _MIN_ROAD_LENGTH_M


_estimate_length_in_kernel = compile_inline(estimate_road_lengths)


def combine_spreads(durations_s: Floats, lengths_m: Floats) -> Floats:
    """Return the quantiles of the duration of a route whose length is uncertain.

    On each side of the median, the two sources of spread add in quadrature on the log scale.

    Args:
        durations_s: The quantiles of the duration given the median length, shape (3, routes).
        lengths_m: The quantiles of the length, likewise.
    """
    durations_s = np.maximum(durations_s, 1)
    spreads = np.hypot(np.log(durations_s / durations_s[1]), np.log(lengths_m / lengths_m[1]))
    return np.asarray(durations_s[1] * np.exp(spreads * [[-1], [0], [1]]))


def compute_delay_quantiles(
    log_weights: Floats, open_log_weights: Floats, probabilities: Floats, nats_per_second: float
) -> Floats:
    """Return the quantiles of the seconds that time penalties add, shape (3, prefixes).

    A destination's delay is the increase in its cost-to-go, converted at the rate that prices
    penalties. It equals the penalty where that is unavoidable, and is less where there is a way
    around. The arrays have the shape (prefixes, destinations).

    Args:
        log_weights: The negative costs to go, with the penalties.
        open_log_weights: Those without them.
    """
    extra_nats = np.zeros(log_weights.shape)
    np.subtract(open_log_weights, log_weights, out=extra_nats, where=np.isfinite(log_weights))
    delays_s = np.maximum(extra_nats, 0) / nats_per_second
    return compute_weighted_quantiles(delays_s, probabilities, QUANTILE_LEVELS)


def compute_mixture_bounds(
    component_s: Sequence[float], weight: float
) -> tuple[list[float], list[float]]:
    """Return lower and upper bounds on the quantiles of a mixture of which one component is known.

    If the component has the quantile function Q and the weight w, the mixture's quantile at the
    level q lies between Q((q − (1 − w)) / w) and Q(q / w). Q is the split log-normal through the
    quantiles `component_s`. With a weight of 1, both bounds equal them.
    """
    lower_s, median_s, upper_s = (max(seconds, 1e-3) for seconds in component_s)

    def compute_quantile(level: float, default_s: float) -> float:
        if not 0 < level < 1:
            return default_s
        score = _NORMAL.inv_cdf(level) / _UPPER_SCORE
        return median_s * math.pow(median_s / lower_s if score < 0 else upper_s / median_s, score)

    return (
        [compute_quantile((level - (1 - weight)) / weight, 0.0) for level in QUANTILE_LEVELS],
        [compute_quantile(level / weight, math.inf) for level in QUANTILE_LEVELS],
    )
