"""Guided cost learning (Finn, Levine and Abbeel, 2016): adaptive importance sampling of Z."""

import numpy as np
from scipy.special import softmax

from irl_core.methods.neural import NeuralCost
from irl_core.optimization.adam import run_adam
from irl_core.problem import Learned, Problem, StepCallback, TrajectorySamples, sample_minibatch
from irl_core.utils.arrays import Floats

_ROUND_COUNT = 50
_STEPS_PER_ROUND = 4
_LEARNING_RATE = 0.01
_BATCH_SIZE = 200
_SAMPLES_PER_DEMONSTRATION = 10


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the costs of a neural network that is fitted to the sampled likelihood.

    Each round samples from the policy of the current costs, and takes several steps on that batch.
    """
    network = NeuralCost(problem, rng)
    samples: TrajectorySamples

    def compute_gradient(parameters: Floats, step: int) -> Floats:
        nonlocal samples
        if step % _STEPS_PER_ROUND == 0:
            progress(step // _STEPS_PER_ROUND, _ROUND_COUNT)
            costs, _ = network.compute_costs(parameters)
            batch = sample_minibatch(problem, _BATCH_SIZE, rng)
            samples = problem.sample_trajectories(costs, batch, _SAMPLES_PER_DEMONSTRATION, rng)
        prior_gradient = parameters / problem.demonstrations.shape[0]
        return _estimate_loss_gradient(network, parameters, samples) + prior_gradient

    step_count = _ROUND_COUNT * _STEPS_PER_ROUND
    parameters = run_adam(compute_gradient, network.initial_parameters, step_count, _LEARNING_RATE)
    costs, _ = network.compute_costs(parameters)
    return Learned(costs, probability="global")


def _estimate_loss_gradient(
    network: NeuralCost, parameters: Floats, samples: TrajectorySamples
) -> Floats:
    """Return the negative log-likelihood's mean gradient, by importance sampling."""
    visited_items = np.unique(samples.counts.indices)
    counts = samples.counts[:, visited_items]
    costs, pull_back = network.compute_costs(parameters, visited_items)
    trajectory_costs = (counts @ costs).reshape(samples.log_probability.shape)
    # As in the paper, the demonstration (column 0) is among the samples, which bounds the loss.
    residuals = -softmax(-trajectory_costs - samples.log_probability, axis=1)
    residuals[:, 0] += 1
    return pull_back(counts.T @ residuals.ravel()) / len(residuals)
