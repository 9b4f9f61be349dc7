"""The calibration of Bayesian IRL's 90% credible intervals."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from irl_core.finite.planning import value_iteration
from irl_core.finite.problem import FiniteProblem
from tests.support.mdps import build_random_mdp, get_dense_transitions, run_method

PRIOR_STD = 3.0
GRID_SIZE = 81


def simulate_problem(seed, feature_count):
    """Return demonstrations of a Boltzmann policy, and its weights, which follow the prior."""
    rng = np.random.default_rng(seed)
    features = np.random.default_rng(seed + 999).random((8, feature_count))
    mdp = build_random_mdp(rng, state_count=8, action_count=3, features=features)
    weights = rng.normal(0, PRIOR_STD, feature_count)
    values, _ = value_iteration(mdp, -(features @ weights))
    policy = softmax(mdp.discount * mdp.compute_next_values(values), axis=1)
    return FiniteProblem.from_policy(mdp, policy, count=20, horizon=10, rng=rng), weights


def has_converged(statistics):
    return statistics["converged"] and min(statistics["effective_draws"]) > 20


def compute_grid_posterior(problem, axes):
    """Return the posterior of two weights on a grid, by dense value iteration at each point."""
    weights = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(2, -1)
    rewards = -(problem.features.toarray() @ weights)
    transitions = get_dense_transitions(problem.mdp)
    values = np.zeros_like(rewards)
    for _ in range(60):
        q_values = problem.mdp.discount * (transitions @ values)
        values = rewards + q_values.max(axis=1)
    log_policy = log_softmax(q_values, axis=1)
    log_likelihood = log_policy[problem.states, problem.actions].sum(axis=(0, 1))
    log_prior = -((weights / PRIOR_STD) ** 2).sum(axis=0) / 2
    return softmax(log_likelihood + log_prior).reshape(GRID_SIZE, GRID_SIZE)


def test_intervals_leave_five_percent_of_the_exact_posterior_in_each_tail():
    """Intervals that are too wide, too narrow or shifted all fail."""
    tail_masses = []
    for seed in range(4):
        problem, _ = simulate_problem(seed, feature_count=2)
        statistics = run_method("bayesian", problem, seed).notes
        assert has_converged(statistics)
        intervals = statistics["interval"]
        axes = [np.linspace(3 * a - 2 * b, 3 * b - 2 * a, GRID_SIZE) for a, b in intervals]
        posterior = compute_grid_posterior(problem, axes)
        marginals = [posterior.sum(axis=1), posterior.sum(axis=0)]
        for interval, axis, marginal in zip(intervals, axes, marginals, strict=True):
            assert max(marginal[0], marginal[-1]) < 1e-5  # the grid spans the posterior
            lower_cdf, upper_cdf = np.interp(interval, axis, np.cumsum(marginal) - marginal / 2)
            tail_masses.append((lower_cdf, 1 - upper_cdf))
    np.testing.assert_allclose(np.mean(tail_masses, axis=0), 0.05, atol=0.015)
    np.testing.assert_allclose(tail_masses, 0.05, atol=0.04)


def test_intervals_cover_ninety_percent_of_the_true_weights(full):
    if not full:
        pytest.skip("400 intervals take over a minute; use --full")
    is_covered = []
    is_converged = []
    for seed in range(100):
        problem, true_weights = simulate_problem(seed, feature_count=4)
        statistics = run_method("bayesian", problem, seed).notes
        lower, upper = np.transpose(statistics["interval"])
        is_covered.append((lower < true_weights) & (true_weights < upper))
        is_converged.append(has_converged(statistics))
    print("Coverage of the 90% intervals:", np.mean(is_covered))
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.05)
    assert np.mean(is_converged) >= 0.8
