"""Maximum margin planning (Ratliff, Bagnell and Zinkevich, 2006), by subgradient descent."""

import numpy as np

from irl_core.methods.gradient_descent import fit_weights_with_adam
from irl_core.problem import (
    Learned,
    Problem,
    StepCallback,
    compute_linear_costs,
    sample_minibatch,
    sum_counts,
)
from irl_core.utils.arrays import Floats

_STEP_COUNT = 120
_LEARNING_RATE = 0.1
_BATCH_SIZE = 400
_MARGIN = 1.0  # per unit of structured loss


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the linear costs that minimise the structured hinge loss.

    That loss is zero if each demonstration beats every other plan by the plan's structured loss.
    """

    def compute_subgradient(weights: Floats) -> Floats:
        count_difference = compute_count_difference(
            problem, compute_linear_costs(problem, weights), rng
        )
        return np.asarray(-(problem.features.T @ count_difference))

    weights = fit_weights_with_adam(
        problem, compute_subgradient, progress, step_count=_STEP_COUNT, learning_rate=_LEARNING_RATE
    )
    return Learned(compute_linear_costs(problem, weights), weights)


def compute_count_difference(problem: Problem, costs: Floats, rng: np.random.Generator) -> Floats:
    """Return the loss-augmented plans' counts minus the expert's, averaged over a minibatch.

    It has the shape (items,), and is the negative subgradient of the hinge loss in the costs.
    """
    batch = sample_minibatch(problem, _BATCH_SIZE, rng)
    plan_counts = problem.compute_optimal_counts(costs, batch, _MARGIN)
    return sum_counts(plan_counts - problem.demonstrations[batch]) / len(batch)
