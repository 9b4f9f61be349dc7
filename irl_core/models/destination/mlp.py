"""A small multilayer perceptron with a linear skip connection."""

import math
from typing import NamedTuple, Self

import numpy as np

from irl_core.utils.arrays import Array, Ints, compute_offsets
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel

_BLOCK_SIZE = 256  # columns whose inputs stay in the processor's cache together
_NO_INPUTS = np.empty(0, np.int64)


class Layer(NamedTuple):
    """An affine map."""

    weights: Array  # shape (outputs, inputs)
    bias: Array  # shape (outputs,)


class FlatMLP(NamedTuple):
    """An `MLP` as float32 arrays for `compute_outputs`. The outputs are its last layer of units."""

    statistics: Array  # shape (features, 4): the minimum, maximum, mean and scale
    unit_offsets: Ints  # of each layer
    input_weights: Array  # shape (units, features); 0 but in the first and the last layer
    unit_weights: Array  # shape (units, largest layer), for the units of the previous layer
    biases: Array
    is_tanh: bool


class MLP(NamedTuple):
    """outputs = output_weights · hidden layers(x) + skip_weights · x + output_bias.

    x are the features, clipped to the range of the training data and standardised. Without the
    clipping, an hour or a speed that no training trip had would be extrapolated without bound.
    """

    feature_min: Array  # these four have the shape (features, 1)
    feature_max: Array
    feature_mean: Array
    feature_scale: Array
    hidden_layers: tuple[Layer, ...]
    output_weights: Array  # shape (outputs, units); with one output, that axis may be absent
    skip_weights: Array  # shape (outputs, features), likewise
    output_bias: Array  # shape (outputs, 1)
    activation: str = "relu"  # or "tanh", which can't be trained

    def flatten(self, column_inputs: Ints, shared_inputs: Ints = _NO_INPUTS) -> FlatMLP:
        """Return the form for inference, given the input index of each of its features.

        A feature whose index is beyond the inputs that this MLP was trained with is ignored.
        """
        indices = np.concatenate([column_inputs, shared_inputs])
        input_count = len(self.feature_mean)
        is_used = indices < input_count
        indices = np.where(is_used, indices, 0)
        skip_weights = np.atleast_2d(self.skip_weights)
        unit_counts = [len(layer.bias) for layer in self.hidden_layers] + [len(skip_weights)]
        unit_offsets = compute_offsets(unit_counts)
        input_weights = np.zeros((unit_offsets[-1], len(indices)), np.float32)
        input_weights[: unit_offsets[1]] = self.hidden_layers[0].weights[:, indices] * is_used
        input_weights[unit_offsets[-2] :] = skip_weights[:, indices] * is_used
        unit_weights = np.zeros((unit_offsets[-1], max(unit_counts)), np.float32)
        later_weights = [layer.weights for layer in self.hidden_layers[1:]] + [self.output_weights]
        for depth, weights in enumerate(later_weights):
            units = slice(unit_offsets[depth + 1], unit_offsets[depth + 2])
            unit_weights[units, : unit_counts[depth]] = weights
        biases = [layer.bias for layer in self.hidden_layers] + [np.ravel(self.output_bias)]
        statistics = np.broadcast_arrays(
            self.feature_min, self.feature_max, self.feature_mean, self.feature_scale
        )
        return FlatMLP(
            statistics=np.hstack(statistics, dtype=np.float32)[indices],
            unit_offsets=unit_offsets,
            input_weights=input_weights,
            unit_weights=unit_weights,
            biases=np.concatenate(biases, dtype=np.float32),
            is_tanh=self.activation == "tanh",
        )

    def reorder_inputs(self, indices: Ints) -> Self:
        """Return the MLP whose input `i` is the input `indices[i]` of this one."""
        first_layer, *other_layers = self.hidden_layers
        first_layer = Layer(first_layer.weights.take(indices, axis=1), first_layer.bias)
        return self._replace(
            feature_min=self.feature_min[indices],
            feature_max=self.feature_max[indices],
            feature_mean=self.feature_mean[indices],
            feature_scale=self.feature_scale[indices],
            hidden_layers=(first_layer, *other_layers),
            skip_weights=self.skip_weights.take(indices, axis=1),
        )

    def pack_weights(self) -> Array:
        """Return the trainable weights as one vector."""
        return np.concatenate([array.ravel() for array in self._list_weights()])

    def unpack_weights(self, vector: Array) -> Self:
        """Return this MLP with its weights as views of `vector`, ordered as `pack_weights`."""
        views = []
        start = 0
        for array in self._list_weights():
            views.append(vector[start : start + array.size].reshape(array.shape))
            start += array.size
        output_weights, skip_weights, output_bias, *hidden = views
        return self._replace(
            hidden_layers=tuple(map(Layer, hidden[::2], hidden[1::2], strict=True)),
            output_weights=output_weights,
            skip_weights=skip_weights,
            output_bias=output_bias,
        )

    def _list_weights(self) -> list[Array]:
        hidden = [array for layer in self.hidden_layers for array in layer]
        return [self.output_weights, self.skip_weights, self.output_bias, *hidden]


@compile_kernel
def compute_outputs(mlp: FlatMLP, features: Array, shared_features: Array) -> Array:
    """Return the outputs, shape (groups, outputs, columns). All arrays are float32.

    BLAS would start its own threads within a request.

    Args:
        features: Shape (groups, column inputs, columns).
        shared_features: Shape (groups, shared inputs). They are folded into each group's biases.
    """
    group_count, feature_count, column_count = features.shape
    first_output = mlp.unit_offsets[-2]
    outputs = np.empty((group_count, len(mlp.biases) - first_output, column_count), np.float32)
    inputs = np.empty((feature_count, _BLOCK_SIZE), np.float32)
    units = np.empty((len(mlp.biases), _BLOCK_SIZE), np.float32)
    for group in range(group_count):
        biases = mlp.biases.copy()
        for k in range(shared_features.shape[1]):
            value = _standardize(mlp.statistics[feature_count + k], shared_features[group, k])
            for unit in range(len(biases)):
                biases[unit] += mlp.input_weights[unit, feature_count + k] * value
        for start in range(0, column_count, _BLOCK_SIZE):
            width = min(_BLOCK_SIZE, column_count - start)
            for k in range(feature_count):
                source = features[group, k, start:]
                for j in range(width):
                    inputs[k, j] = _standardize(mlp.statistics[k], source[j])
            _run_layers(mlp, biases, inputs, units, width)
            for output in range(outputs.shape[1]):
                for j in range(width):
                    outputs[group, output, start + j] = units[first_output + output, j]
    return outputs


@compile_inline
def _standardize(statistics: Array, value: float) -> float:
    clipped = min(max(value, statistics[0]), statistics[1])
    return (clipped - statistics[2]) / statistics[3]  # type: ignore[no-any-return]


@compile_internal
def _run_layers(mlp: FlatMLP, biases: Array, inputs: Array, units: Array, width: int) -> None:
    """Write the activations of all units for the first `width` columns of `inputs`."""
    offsets = mlp.unit_offsets
    last_depth = len(offsets) - 2
    for depth in range(last_depth + 1):
        for unit in range(offsets[depth], offsets[depth + 1]):
            values = units[unit]
            for j in range(width):
                values[j] = biases[unit]
            if depth in (0, last_depth):
                _add_weighted_rows(values, mlp.input_weights[unit], inputs, width)
            if depth:
                previous = units[offsets[depth - 1] : offsets[depth]]
                _add_weighted_rows(values, mlp.unit_weights[unit], previous, width)
            if depth < last_depth and mlp.is_tanh:
                for j in range(width):
                    values[j] = math.tanh(values[j])
            elif depth < last_depth:
                for j in range(width):
                    values[j] = max(values[j], np.float32(0))


@compile_inline
def _add_weighted_rows(values: Array, weights: Array, rows: Array, width: int) -> None:
    """values[:width] += weights[k] · rows[k, :width] over all rows k, four at a time."""
    unrolled_count = len(rows) & -4
    for k in range(0, unrolled_count, 4):
        block = rows[k:]
        weight0 = weights[k]
        weight1 = weights[k + 1]
        weight2 = weights[k + 2]
        weight3 = weights[k + 3]
        for j in range(width):
            first_pair = weight0 * block[0, j] + weight1 * block[1, j]
            values[j] += first_pair + weight2 * block[2, j] + weight3 * block[3, j]
    for last in range(unrolled_count, len(rows)):
        weight = weights[last]
        for j in range(width):
            values[j] += weight * rows[last, j]
