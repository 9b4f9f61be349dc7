"""A neural cost function in JAX: `cost = base cost · (1 + MLP(features))`."""

from itertools import pairwise
from typing import Any

import numpy as np

from irl_core.methods.causal_entropy import Pullback
from irl_core.problem import Problem, compute_base_costs
from irl_core.utils.arrays import Array, Floats
from irl_core.utils.optional_imports import import_optional

_HIDDEN_SIZES = (32, 16)
_MAX_Z_SCORE = 5.0  # standardised features are clipped here, since rare ones have extreme values


class NeuralCost:
    """A multilayer perceptron with tanh activations, over the items' standardised features.

    Attributes:
        initial_parameters: (parameters,) The flattened layers, each of shape (inputs + 1, outputs)
            with the biases in its last row. The output layer is zero, which gives the base costs.

    Raises:
        InputError: JAX is not installed.
    """

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self._jax = import_optional("jax")
        self._base_costs = compute_base_costs(problem)
        inputs = problem.features.astype(np.float32).toarray()
        inputs -= inputs.mean(axis=0)
        inputs /= inputs.std(axis=0) + 1e-6
        self._inputs = self._jax.numpy.asarray(inputs.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE))
        layer_sizes = [inputs.shape[1], *_HIDDEN_SIZES, 1]
        self._layer_shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in pairwise(layer_sizes)]
        layers = [rng.normal(0, rows**-0.5, rows * columns) for rows, columns in self._layer_shapes]
        layers[-1][:] = 0
        self.initial_parameters = np.concatenate(layers)
        self._compiled_forward_pass = self._jax.jit(self._run_forward_pass)

    def compute_costs(
        self, parameters: Floats, items: Array | None = None
    ) -> tuple[Floats, Pullback]:
        """Return the costs of `items`, by default of all, and their vector-Jacobian product."""
        base_costs = self._base_costs
        inputs = self._inputs
        if items is not None:
            base_costs = base_costs[items]
            # JAX compiles once per shape, so the batch is padded to a power of two.
            inputs = inputs[np.resize(items, 1 << len(items).bit_length())]
        outputs, vjp = self._jax.vjp(
            lambda traced: self._compiled_forward_pass(traced, inputs),
            parameters.astype(np.float32),
        )

        def pull_back(cost_gradient: Floats) -> Floats:
            padding = (0, len(outputs) - len(base_costs))
            output_gradient = np.pad(cost_gradient * base_costs, padding)
            (parameter_gradient,) = vjp(output_gradient.astype(np.float32))
            return np.asarray(parameter_gradient, float)

        return base_costs * (1 + np.asarray(outputs, float)[: len(base_costs)]), pull_back

    def _run_forward_pass(self, parameters: Any, inputs: Any) -> Any:
        """Return the output for each row of `inputs`, shape (rows,)."""
        activations = inputs
        offset = 0
        for layer_index, (rows, columns) in enumerate(self._layer_shapes):
            layer = parameters[offset : offset + rows * columns].reshape(rows, columns)
            offset += rows * columns
            if layer_index > 0:
                activations = self._jax.numpy.tanh(activations)
            activations = activations @ layer[:-1] + layer[-1]
        return activations[:, 0]
