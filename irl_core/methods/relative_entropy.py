"""Relative entropy IRL (Boularias, Kober and Peters, 2011): model-free, by importance sampling."""

import numpy as np
from scipy.special import softmax

from irl_core.methods.gradient_descent import fit_weights_with_adam
from irl_core.problem import Learned, Problem, StepCallback, sample_minibatch
from irl_core.utils.arrays import Floats

_MAX_DEMONSTRATIONS = 2000
_SAMPLES_PER_DEMONSTRATION = 40
_STEP_COUNT = 300
_LEARNING_RATE = 0.05


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the linear costs with minimum KL divergence from a baseline policy.

    The expected features must match the demonstrations' within their standard errors, which gives
    the dual an L1 term. The baseline is the policy of the prior mean, and is sampled only once.
    """
    indices = sample_minibatch(problem, _MAX_DEMONSTRATIONS, rng)
    baseline_costs = problem.features @ problem.prior_mean
    samples = problem.sample_trajectories(baseline_costs, indices, _SAMPLES_PER_DEMONSTRATION, rng)
    feature_totals = (samples.counts @ problem.features).toarray()
    feature_totals = feature_totals.reshape(len(indices), _SAMPLES_PER_DEMONSTRATION + 1, -1)
    # Column 0 is the demonstration, which also counts as a sample.
    feature_differences = feature_totals - feature_totals[:, :1]
    standard_errors = feature_differences.mean(axis=1).std(axis=0) / np.sqrt(len(indices))

    def compute_subgradient(weights: Floats) -> Floats:
        weight_changes = weights - problem.prior_mean
        importance_weights = softmax(-feature_differences @ weight_changes, axis=1)
        gradient = -np.einsum("ij,ijk->k", importance_weights, feature_differences) / len(indices)
        return np.asarray(gradient + standard_errors * np.sign(weight_changes))

    weights = fit_weights_with_adam(
        problem, compute_subgradient, progress, step_count=_STEP_COUNT, learning_rate=_LEARNING_RATE
    )
    return Learned(problem.features @ weights, weights, probability="global")
