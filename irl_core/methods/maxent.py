"""Maximum entropy IRL, by Algorithm 1 of Ziebart, Maas, Bagnell and Dey (2008).

With stochastic transitions, the algorithm's counts only approximate the gradient, so a line search
cannot be used. On road networks, `irl_core.training` implements the exact and complete model.
"""

import numpy as np

from irl_core.methods.gradient_descent import fit_weights_with_adam
from irl_core.problem import Learned, Problem, StepCallback, sum_counts
from irl_core.utils.arrays import Floats

_STEP_COUNT = 200
_LEARNING_RATE = 0.05


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the linear costs whose feature expectations match the expert's, up to the prior."""
    features = problem.features
    expert_counts = sum_counts(problem.demonstrations)

    def compute_loss_gradient(weights: Floats) -> Floats:
        _, expected_counts = problem.compute_expected_counts(features @ weights, causal=False)
        feature_difference = features.T @ (expert_counts - expected_counts)
        return np.asarray(feature_difference / problem.demonstrations.shape[0])

    weights = fit_weights_with_adam(
        problem,
        compute_loss_gradient,
        progress,
        step_count=_STEP_COUNT,
        learning_rate=_LEARNING_RATE,
    )
    return Learned(features @ weights, weights, probability="global")
