"""Maximum a posteriori estimation of feature weights with Adam, which several methods share."""

from collections.abc import Callable

import numpy as np

from irl_core.optimization.adam import run_adam
from irl_core.problem import Problem, StepCallback
from irl_core.utils.arrays import Floats


def fit_weights_with_adam(
    problem: Problem,
    compute_loss_gradient: Callable[[Floats], Floats],
    progress: StepCallback,
    *,
    step_count: int,
    learning_rate: float,
) -> Floats:
    """Return the weights, shape (features,), that minimise a loss plus the negative log prior.

    Args:
        problem: Supplies the prior, whose mean is the starting point.
        compute_loss_gradient: Maps weights to the gradient of the mean loss per demonstration.
        progress: Called before each step.
        step_count: The number of steps.
        learning_rate: The initial learning rate, in prior standard deviations.
    """
    demonstration_count = problem.demonstrations.shape[0]

    def compute_gradient(weights: Floats, step: int) -> Floats:
        progress(step, step_count)
        prior_gradient = (weights - problem.prior_mean) / problem.prior_std**2
        return np.asarray(compute_loss_gradient(weights) + prior_gradient / demonstration_count)

    return run_adam(
        compute_gradient, problem.prior_mean, step_count, learning_rate * problem.prior_std
    )
