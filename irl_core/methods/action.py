"""The action-based baseline of Ziebart et al. (2008): a Boltzmann policy, `P(action) ∝ exp(Q*)`."""

import numpy as np

from irl_core.methods.gradient_descent import fit_weights_with_adam
from irl_core.problem import Learned, Problem, StepCallback, compute_linear_costs, sample_minibatch
from irl_core.utils.arrays import Floats

_STEP_COUNT = 120
_LEARNING_RATE = 0.15
_BATCH_SIZE = 250


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the linear costs that maximise the posterior of the demonstrated actions.

    Q* is piecewise linear in the weights: its gradient is minus the optimal plan's feature totals.
    """

    def compute_loss_gradient(weights: Floats) -> Floats:
        batch = sample_minibatch(problem, _BATCH_SIZE, rng)
        costs = compute_linear_costs(problem, weights)
        actions = problem.compute_action_values(costs, batch, with_features=True)
        residuals = actions.action_counts - actions.compute_expected_counts()
        return np.asarray(actions.features.T @ residuals / len(batch))

    weights = fit_weights_with_adam(
        problem,
        compute_loss_gradient,
        progress,
        step_count=_STEP_COUNT,
        learning_rate=_LEARNING_RATE,
    )
    return Learned(compute_linear_costs(problem, weights), weights, probability="local")
