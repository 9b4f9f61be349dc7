"""Fit the MLPs of the destination model: the cells' scores, and the remaining time."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest

import numpy as np

from irl_core.models.destination.features import (
    CELL_FEATURE_COUNT,
    CELL_INPUTS,
    DURATION_SHIFT_S,
    FEATURE_COUNT,
    TRIP_INPUTS,
    CellFeature,
)
from irl_core.models.destination.mlp import MLP, Layer
from irl_core.models.destination.remaining_time import TimeInputs
from irl_core.models.travel_time import QUANTILE_LEVELS
from irl_core.optimization.adam import run_adam
from irl_core.training.destination_backprop import run_forward
from irl_core.training.destination_examples import Examples
from irl_core.utils.arrays import Array, Floats, Ints
from irl_core.utils.jit import compile_kernel

_SCORE_UNITS = 48, 24
_SCORE_EPOCHS = 6
_SCORE_BATCH_SIZE = 64
_SCORE_PRIOR_PRECISION = 32.0
_ENERGY_WEIGHT = 2.0  # of the energy score in units of the mean distance to go
_TIME_UNITS = 32, 16
_TIME_EPOCHS = 12
_TIME_BATCH_SIZE = 512
_TIME_PRIOR_PRECISION = 32.0
_TIME_ENSEMBLE_SIZE = 2
_MIN_TIMED_EXAMPLES = 40
_WARM_START_SPEEDUP = 2  # divides the number of epochs
_MIN_STEPS = 300
_LEARNING_RATE = 0.01
_MIN_FEATURE_SCALE = 0.1
_MAX_STATISTICS_EXAMPLES = 5000
_MAX_DRIVER_LIFT = 20.0
_TRAINING_INPUTS = np.append(CELL_INPUTS, TRIP_INPUTS)  # the shared inputs come last


def fit_score_mlp(examples: Examples, start: MLP | None = None) -> MLP:
    """Return the MLP for examples without driver ids. With no examples, it corrects nothing.

    An earlier result, `start`, shortens the training, unless it has another architecture.
    """
    rng = np.random.default_rng(0)
    stride = examples.example_count // _MAX_STATISTICS_EXAMPLES + 1
    features = examples.take(slice(None, None, stride)).decode_features()
    cell_inputs = features.of_cells.transpose(1, 0, 2).reshape(CELL_FEATURE_COUNT, -1)
    mlp = _initialize_mlp([*cell_inputs, *features.of_trips.T], _SCORE_UNITS, 1, rng)
    if examples.example_count:
        epochs = _SCORE_EPOCHS
        if start is not None and _has_same_architecture(start, mlp):
            mlp = _transfer_weights(start.reorder_inputs(_TRAINING_INPUTS), mlp)
            epochs //= _WARM_START_SPEEDUP
        mlp = _fit_score_weights(mlp, examples, np.ones_like(mlp.pack_weights()), epochs, rng)
    return mlp.reorder_inputs(_TRAINING_INPUTS.argsort())


def fit_driver_weights(mlp: MLP, examples: Examples) -> MLP:
    """Return `mlp` with only the weights of the driver feature fitted to `examples`.

    That feature is 0 without a driver id. So these examples may be unfiltered: they change no
    score of a request without an id.
    """
    if not examples.example_count:
        return mlp
    mlp = mlp.reorder_inputs(_TRAINING_INPUTS)
    is_trainable = np.zeros_like(mlp.pack_weights())
    mask_views = mlp.unpack_weights(is_trainable)
    mask_views.hidden_layers[0].weights[:, CellFeature.DRIVER_LIFT] = 1
    mask_views.skip_weights[:, CellFeature.DRIVER_LIFT] = 1
    is_driver = np.arange(FEATURE_COUNT)[:, None] == CellFeature.DRIVER_LIFT
    mlp = mlp._replace(
        feature_min=np.where(is_driver, -_MAX_DRIVER_LIFT, mlp.feature_min),
        feature_max=np.where(is_driver, _MAX_DRIVER_LIFT, mlp.feature_max),
        feature_scale=np.where(is_driver, 1, mlp.feature_scale),  # it is a log-ratio, as scores are
    )
    mlp = _fit_score_weights(mlp, examples, is_trainable, _SCORE_EPOCHS, np.random.default_rng(0))
    return mlp.reorder_inputs(_TRAINING_INPUTS.argsort())


def fit_time_mlps(
    inputs: TimeInputs, remaining_s: Floats, starts: Sequence[MLP] = ()
) -> tuple[MLP, ...]:
    """Return an ensemble for the quantiles of `remaining_s`, or none if too few are known.

    `starts` is an earlier result, as for `fit_score_mlp`.
    """
    is_timed = remaining_s >= 0
    if is_timed.sum() < _MIN_TIMED_EXAMPLES:
        return ()
    timed_inputs = TimeInputs._make(column[:, is_timed] for column in inputs)
    log_seconds = np.log(remaining_s[is_timed] + DURATION_SHIFT_S)
    return tuple(
        _fit_time_mlp(timed_inputs, log_seconds, start, np.random.default_rng(seed))
        for seed, start in zip_longest(range(_TIME_ENSEMBLE_SIZE), starts[:_TIME_ENSEMBLE_SIZE])
    )


def compute_score_gradient(scores: Array, examples: Examples, energy_weight: float) -> Array:
    """Return the gradient of each example's loss with respect to the `scores` of its columns.

    The loss is the sampled softmax cross-entropy plus `energy_weight` times the energy score,
    E|X − y| − E|X − X'| / 2 in metres. Both are proper scoring rules, and the second rewards
    probability that is near the true end y.
    """
    logits = scores - examples.log_inclusion
    is_repeat = examples.is_true_cell.copy()
    is_repeat[:, 0] = False
    gradient = _compute_softmax(np.where(is_repeat, -np.inf, logits))
    gradient[:, 0] -= 1

    weights = _compute_softmax(logits[:, 1:])
    slopes = np.empty_like(weights)
    displacements = examples.displacements
    _fill_energy_slopes(displacements.real.copy(), displacements.imag.copy(), weights, slopes)
    slopes -= np.vecdot(weights, slopes)[:, None]
    gradient[:, 1:] += energy_weight * weights * slopes
    return gradient


@compile_kernel
def _fill_energy_slopes(x: Array, y: Array, weights: Array, slopes: Array) -> None:
    """slopes[i] = |p[i + 1] − p[0]| − Σ weights[j] · |p[i + 1] − p[j + 1]|, for p = (x, y)."""
    for row in range(len(weights)):
        slopes[row] = 0
        for column in range(x.shape[1]):
            weight = -weights[row, column - 1] if column else np.float32(1)
            column_x = x[row, column]
            column_y = y[row, column]
            for i in range(weights.shape[1]):
                east = x[row, i + 1] - column_x
                north = y[row, i + 1] - column_y
                slopes[row, i] += weight * math.sqrt(east * east + north * north)


def _compute_softmax(logits: Array) -> Array:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _initialize_mlp(
    features: Sequence[Array],
    unit_counts: Sequence[int],
    output_count: int,
    rng: np.random.Generator,
) -> MLP:
    """Return an MLP with the output 0, scaled to some values of each of `features`."""
    feature_count = len(features)
    statistics = [
        [values.min(), values.max(), values.mean(dtype=float), values.std(dtype=float)]
        if len(values)
        else [0] * 4
        for values in features
    ]
    feature_min, feature_max, mean, std = np.array(statistics, np.float32).T[:, :, None].copy()
    layers = [
        Layer(
            rng.normal(0, input_count**-0.5, (unit_count, input_count)).astype(np.float32),
            np.zeros(unit_count, np.float32),
        )
        for input_count, unit_count in pairwise([feature_count, *unit_counts])
    ]
    layers[0].weights[:, (feature_min == feature_max).ravel()] = 0
    return MLP(
        feature_min=feature_min,
        feature_max=feature_max,
        feature_mean=mean,
        feature_scale=std + _MIN_FEATURE_SCALE,
        hidden_layers=tuple(layers),
        output_weights=np.zeros((output_count, unit_counts[-1]), np.float32),
        skip_weights=np.zeros((output_count, feature_count), np.float32),
        output_bias=np.zeros((output_count, 1), np.float32),
    )


def _has_same_architecture(first: MLP, second: MLP) -> bool:
    def describe_architecture(mlp: MLP) -> tuple[object, ...]:
        layer_shapes = [layer.weights.shape for layer in mlp.hidden_layers]
        return mlp.activation, layer_shapes, mlp.output_weights.shape

    return describe_architecture(first) == describe_architecture(second)


def _transfer_weights(source: MLP, target: MLP) -> MLP:
    """Return the function of `source`, expressed with the feature statistics of `target`.

    A feature that is constant in `target` gets the weight 0, since no example could correct it.
    """
    shifts = (target.feature_mean - source.feature_mean) / source.feature_scale
    factors = (target.feature_scale / source.feature_scale).T
    factors *= (target.feature_min < target.feature_max).T
    (weights, bias), *other_layers = source.hidden_layers
    first_layer = Layer(weights * factors, bias + (weights @ shifts).ravel())
    return target._replace(
        hidden_layers=(first_layer, *other_layers),
        output_weights=source.output_weights,
        skip_weights=source.skip_weights * factors,
        output_bias=source.output_bias + source.skip_weights @ shifts,
    )


def _fit_score_weights(
    mlp: MLP, examples: Examples, is_trainable: Array, epochs: int, rng: np.random.Generator
) -> MLP:
    """`mlp` has its inputs in the order of `_TRAINING_INPUTS`."""
    example_count = examples.example_count
    energy_weight = _ENERGY_WEIGHT / (float(np.abs(examples.displacements[:, 0]).mean()) + 1)

    mean, trip_mean = np.split(mlp.feature_mean, [CELL_FEATURE_COUNT])
    scale, trip_scale = np.split(mlp.feature_scale, [CELL_FEATURE_COUNT])

    def compute_gradient(current: MLP, indices: Ints) -> Array:
        batch = examples.take(indices)
        features = batch.decode_features()
        inputs = features.of_cells.transpose(1, 0, 2).reshape(CELL_FEATURE_COUNT, -1)
        shared_inputs = (features.of_trips.T - trip_mean) / trip_scale
        corrections, run_backward = run_forward(current, (inputs - mean) / scale, shared_inputs)
        base_scores = features.of_cells[:, CellFeature.BASE_SCORE]
        scores = base_scores + corrections.reshape(base_scores.shape)
        return run_backward(compute_score_gradient(scores, batch, energy_weight).reshape(1, -1))

    step_count = max(epochs * example_count // _SCORE_BATCH_SIZE, _MIN_STEPS)
    batches = rng.integers(example_count, size=(step_count, _SCORE_BATCH_SIZE))
    weight_decay = _SCORE_PRIOR_PRECISION / example_count
    return _minimize_loss(mlp, compute_gradient, batches, weight_decay, is_trainable)


def _fit_time_mlp(
    inputs: TimeInputs, log_seconds: Floats, start: MLP | None, rng: np.random.Generator
) -> MLP:
    """Minimise the pinball loss on the log scale, with each example weighted by its median.

    To first order, that is the pinball loss in seconds.
    """
    levels = np.array(QUANTILE_LEVELS)[:, None]
    mlp = _initialize_mlp(list(inputs.features), _TIME_UNITS, len(levels), rng)
    # The bias starts at the best constant, and is not shrunk: it is added to the base instead.
    residuals = log_seconds - inputs.base_log_seconds
    bias = np.array(list(map(np.quantile, residuals, levels, strict=True)), np.float32)
    residuals -= bias
    epochs = _TIME_EPOCHS
    if start is not None and _has_same_architecture(start, mlp):
        mlp = _transfer_weights(start._replace(output_bias=start.output_bias - bias), mlp)
        epochs //= _WARM_START_SPEEDUP
    standardized = (inputs.features - mlp.feature_mean) / mlp.feature_scale
    no_inputs = np.empty((0, 1), np.float32)
    base_medians = inputs.base_log_seconds[1] + bias[1]

    def compute_gradient(current: MLP, indices: Ints) -> Array:
        corrections, run_backward = run_forward(current, standardized[:, indices], no_inputs)
        weights = np.exp(base_medians[indices] + corrections[1])
        slopes = (corrections > residuals[:, indices]) - levels
        return run_backward((slopes * weights / weights.mean()).astype(np.float32))

    example_count = len(log_seconds)
    step_count = max(epochs * example_count // _TIME_BATCH_SIZE, _MIN_STEPS)
    batches = rng.integers(example_count, size=(step_count, _TIME_BATCH_SIZE))
    mlp = _minimize_loss(mlp, compute_gradient, batches, _TIME_PRIOR_PRECISION / example_count)
    return mlp._replace(output_bias=mlp.output_bias + bias)


def _minimize_loss(
    mlp: MLP,
    compute_gradient: Callable[[MLP, Ints], Array],
    batches: Ints,
    weight_decay: float,
    is_trainable: Array | float = 1.0,
) -> MLP:
    """Run Adam, with a step for each row of `batches` and a Gaussian prior of mean 0.

    `compute_gradient` returns the sum of the gradients of the examples with the given indices.
    """
    step_count, batch_size = batches.shape

    def compute_step_gradient(weights: Array, step: int) -> Array:
        # Dead units decay towards subnormal numbers, which slow the arithmetic many times over.
        weights[np.abs(weights) < 1e-10] = 0
        gradient = compute_gradient(mlp.unpack_weights(weights), batches[step]) / batch_size
        return np.asarray(is_trainable * (gradient + weight_decay * weights))

    weights = run_adam(compute_step_gradient, mlp.pack_weights(), step_count, _LEARNING_RATE)
    return mlp.unpack_weights(weights)
