"""The forward and backward pass of the destination model's MLPs, for training."""

from collections.abc import Callable

import numpy as np

from irl_core.models.destination.mlp import MLP, Layer
from irl_core.utils.arrays import Array
from irl_core.utils.jit import compile_internal, compile_kernel


def run_forward(
    mlp: MLP, inputs: Array, shared_inputs: Array
) -> tuple[Array, Callable[[Array], Array]]:
    """Return the outputs, shape (outputs, groups · columns), and the backward pass.

    The backward pass maps the gradient of a loss with respect to the outputs to that with respect
    to the weights, ordered as `MLP.pack_weights`.

    Args:
        inputs: The first inputs of `mlp`, standardised, shape (inputs, groups · columns).
        shared_inputs: The others, which are equal within each group, shape (inputs, groups).
    """
    split = len(inputs)
    group_count = shared_inputs.shape[1]
    activations = [inputs]
    for depth, layer in enumerate(mlp.hidden_layers):
        hidden = layer.weights[:, : len(activations[-1])] @ activations[-1]
        biases = layer.bias[:, None]
        if not depth:
            biases = biases + layer.weights[:, split:] @ shared_inputs
        _add_biases_and_rectify(hidden, np.ascontiguousarray(biases))
        activations.append(hidden)
    output_biases = mlp.output_bias + mlp.skip_weights[:, split:] @ shared_inputs
    outputs = mlp.output_weights @ activations[-1] + mlp.skip_weights[:, :split] @ inputs
    outputs += output_biases.repeat(inputs.shape[1] // group_count, axis=1)

    def run_backward(output_gradient: Array) -> Array:
        gradient = np.einsum("ou,on->un", mlp.output_weights, output_gradient, order="C")
        layers: list[Layer] = []
        for depth in reversed(range(len(mlp.hidden_layers))):
            totals = np.empty((len(gradient), 1 if depth else group_count), gradient.dtype)
            _mask_and_sum(gradient, activations[depth + 1], totals)
            weight_gradient = gradient @ activations[depth].T
            if depth:
                gradient = mlp.hidden_layers[depth].weights.T @ gradient
            else:
                weight_gradient = np.hstack([weight_gradient, totals @ shared_inputs.T])
            layers.insert(0, Layer(weight_gradient, totals.sum(axis=1)))
        totals = output_gradient.reshape(len(outputs), group_count, -1).sum(axis=2)
        return mlp._replace(
            hidden_layers=tuple(layers),
            output_weights=output_gradient @ activations[-1].T,
            skip_weights=np.hstack([output_gradient @ inputs.T, totals @ shared_inputs.T]),
            output_bias=totals.sum(axis=1),
        ).pack_weights()

    return outputs, run_backward


@compile_kernel
def _add_biases_and_rectify(hidden: Array, biases: Array) -> None:
    """hidden = max(hidden + bias, 0), with `biases` (units, groups) for equal runs of columns."""
    run_length = hidden.shape[1] // biases.shape[1]
    for unit in range(len(hidden)):
        for group in range(biases.shape[1]):
            bias = biases[unit, group]
            for i in range(np.uint64(group * run_length), np.uint64((group + 1) * run_length)):
                hidden[unit, i] = max(hidden[unit, i] + bias, np.float32(0))


@compile_kernel
def _mask_and_sum(gradient: Array, activations: Array, totals: Array) -> None:
    """Zero `gradient` at inactive units, and sum each run of its columns into `totals`."""
    run_length = gradient.shape[1] // totals.shape[1]
    for unit in range(len(gradient)):
        for i in range(gradient.shape[1]):
            gradient[unit, i] = gradient[unit, i] if activations[unit, i] > 0 else np.float32(0)
        for group in range(totals.shape[1]):
            totals[unit, group] = _sum_run(gradient, unit, group * run_length, run_length)


@compile_internal
def _sum_run(values: Array, row: int, start: int, length: int) -> float:
    """Unlike a kernel, an internal function may reorder the sum, so it is vectorised."""
    total = np.float32(0)
    for i in range(length):
        total += values[row, np.uint64(start + i)]
    return total  # type: ignore[return-value]
