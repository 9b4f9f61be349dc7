"""Adam (Kingma and Ba, 2015), for stochastic gradients and subgradients."""

from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from irl_core.utils.arrays import Array

_BETA1 = 0.9  # the decay rate of the first moment
_BETA2 = 0.99  # the decay rate of the second moment
_EPSILON = 1e-8


def run_adam(
    compute_gradient: Callable[[Array, int], Array],
    initial_parameters: Array,
    step_count: int,
    learning_rate: Array | float,
) -> Array:
    """Return the parameters after `step_count` steps of Adam.

    Args:
        compute_gradient: Maps the parameters and the zero-based step index to the gradient.
        initial_parameters: (parameters,) It is not modified.
        step_count: The number of steps.
        learning_rate: A scalar, or one value per parameter. It decays linearly to zero.
    """
    parameters = initial_parameters.copy()
    first_moment = np.zeros_like(parameters)
    second_moment = np.zeros_like(parameters)
    # On small products, BLAS threads that wait for a busy core make each step many times slower.
    with threadpool_limits(1, "blas"):
        for step in range(1, step_count + 1):
            gradient = compute_gradient(parameters, step - 1)
            first_moment += (1 - _BETA1) * (gradient - first_moment)
            second_moment += (1 - _BETA2) * (gradient**2 - second_moment)
            decay = 1 - step / step_count
            corrected_decay = decay * (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
            step_size = learning_rate * corrected_decay
            parameters -= step_size * first_moment / (np.sqrt(second_moment) + _EPSILON)
    return parameters
