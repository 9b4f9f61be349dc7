"""Bayesian IRL (Ramachandran and Amir, 2007): MCMC over weights, with `P(action) ∝ exp(Q*)`.

The paper's random walk on a grid mixes too slowly in forty dimensions. This sampler has the same
target, with preconditioned Crank–Nicolson (pCN) proposals around the Laplace approximation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from irl_core.problem import Learned, Problem, StepCallback, compute_linear_costs, sample_minibatch
from irl_core.utils.arrays import Floats, Ints, compute_row_indices
from irl_core.utils.threads import map_in_threads

_MAX_DEMONSTRATIONS = 500

_CHAIN_COUNT = 2
_WARM_UP_STEPS = 100
_DRAWS_PER_CHAIN = 400
_INITIAL_STEP_SIZE = 0.5
_TARGET_ACCEPTANCE_RATE = 0.35
_ADAPTATION_RATE = 0.15

_MAX_SCORING_STEPS = 15
_LINE_SEARCH_STEP_SIZES = 0.4 ** np.arange(5)
_MIN_IMPROVEMENT = 0.02  # of the log posterior, in nats

_INTERVAL_QUANTILES = (0.05, 0.95)
_MAX_R_HAT = 1.1  # for the chains to count as converged


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the linear costs of the posterior mean, with the statistics of `summarize_draws`."""
    indices = sample_minibatch(problem, _MAX_DEMONSTRATIONS, rng)
    log_posterior = partial(_compute_log_posterior, problem, indices)
    mode, precision = _fit_laplace_approximation(problem, indices)
    covariance_factor = np.linalg.cholesky(np.linalg.inv(precision))
    run_chain = partial(_run_pcn_chain, log_posterior, mode, covariance_factor, progress)
    draws = np.array(map_in_threads(run_chain, rng.spawn(_CHAIN_COUNT)))
    weights = draws.mean(axis=(0, 1))
    statistics = {"demonstrations": len(indices)} | summarize_draws(draws)
    return Learned(compute_linear_costs(problem, weights), weights, "local", statistics)


def summarize_draws(draws: Floats) -> dict[str, Any]:
    """Summarise MCMC `draws` of shape (chains, draws, features).

    Returns:
        For each weight, its 90% credible `interval`, its split `r_hat`, and its effective sample
        size `effective_draws`. `converged` says whether every R-hat is below 1.1.
    """
    half_chains = draws.reshape(2 * len(draws), -1, draws.shape[2])
    length = half_chains.shape[1]
    within_variance = half_chains.var(axis=1, ddof=1).mean(axis=0) + 1e-300
    between_variance = half_chains.mean(axis=1).var(axis=0, ddof=1)
    pooled_variance = (length - 1) / length * within_variance + between_variance
    r_hat = np.sqrt(pooled_variance / within_variance).clip(max=1e6)

    variogram = [
        ((half_chains[:, lag:] - half_chains[:, :-lag]) ** 2).mean(axis=(0, 1))
        for lag in range(1, length)
    ]
    autocorrelation = 1 - np.array(variogram) / (2 * pooled_variance)
    is_initial_positive = np.cumprod(autocorrelation > 0, axis=0)
    autocorrelation_time = 1 + 2 * (autocorrelation * is_initial_positive).sum(axis=0)
    return {
        "interval": np.quantile(draws, _INTERVAL_QUANTILES, axis=(0, 1)).T.round(4).tolist(),
        "r_hat": r_hat.round(3).tolist(),
        "effective_draws": (len(half_chains) * length / autocorrelation_time).round().tolist(),
        "converged": bool(r_hat.max() < _MAX_R_HAT),
    }


def _compute_log_posterior(problem: Problem, indices: Ints, weights: Floats) -> float:
    """Return the unnormalised log posterior, given the demonstrations at `indices`."""
    actions = problem.compute_action_values(compute_linear_costs(problem, weights), indices)
    log_prior = -(((weights - problem.prior_mean) / problem.prior_std) ** 2).sum() / 2
    return float(actions.compute_log_likelihood() + log_prior)


def _run_pcn_chain(
    log_posterior: Callable[[Floats], float],
    mode: Floats,
    covariance_factor: Floats,
    progress: StepCallback,
    rng: np.random.Generator,
) -> Floats:
    """Return one chain's draws after its warm-up, shape (draws, features).

    The state is the whitened `z`, with `weights = mode + covariance_factor @ z`. The proposal
    `√(1 − β²) · z + β · noise` preserves N(0, I), so the Metropolis–Hastings test uses the density
    relative to N(0, I). The warm-up adapts the step size β.
    """

    def compute_log_density_ratio(whitened: Floats) -> float:
        return float(log_posterior(mode + covariance_factor @ whitened) + whitened @ whitened / 2)

    whitened = rng.normal(size=len(mode))
    log_ratio = compute_log_density_ratio(whitened)
    step_size = _INITIAL_STEP_SIZE
    step_count = _WARM_UP_STEPS + _DRAWS_PER_CHAIN
    draws = []
    for step in range(step_count):
        progress(step, step_count)
        proposal = np.sqrt(1 - step_size**2) * whitened + step_size * rng.normal(size=len(mode))
        proposal_log_ratio = compute_log_density_ratio(proposal)
        is_accepted = np.log(rng.random()) < proposal_log_ratio - log_ratio
        if is_accepted:
            whitened = proposal
            log_ratio = proposal_log_ratio
        if step < _WARM_UP_STEPS:
            adjustment = np.exp(_ADAPTATION_RATE * (is_accepted - _TARGET_ACCEPTANCE_RATE))
            step_size = min(step_size * adjustment, 1.0)
        else:
            draws.append(mode + covariance_factor @ whitened)
    return np.array(draws)


def _fit_laplace_approximation(problem: Problem, indices: Ints) -> tuple[Floats, Floats]:
    """Return the posterior's mode and its precision matrix there, by Fisher scoring."""
    weights = problem.prior_mean
    log_posterior = _compute_log_posterior(problem, indices, weights)
    for _ in range(_MAX_SCORING_STEPS):
        gradient, precision = _compute_gradient_and_information(problem, indices, weights)
        direction = np.linalg.solve(precision, -gradient)
        for step_size in _LINE_SEARCH_STEP_SIZES:
            new_weights = weights + direction * step_size
            new_log_posterior = _compute_log_posterior(problem, indices, new_weights)
            if new_log_posterior > log_posterior + _MIN_IMPROVEMENT:
                break
        else:
            return weights, precision
        weights = new_weights
        log_posterior = new_log_posterior
    return weights, precision


def _compute_gradient_and_information(
    problem: Problem, indices: Ints, weights: Floats
) -> tuple[Floats, Floats]:
    """Return the negative log posterior's gradient, and Fisher information plus prior precision."""
    costs = compute_linear_costs(problem, weights)
    actions = problem.compute_action_values(costs, indices, with_features=True)
    features = sparse.csr_array(actions.features).toarray()
    probabilities = np.exp(actions.compute_log_probabilities())
    mean_features = np.add.reduceat(probabilities[:, None] * features, actions.offsets[:-1])
    centred_features = features - mean_features[compute_row_indices(actions.offsets)]
    prior_gradient = (weights - problem.prior_mean) / problem.prior_std**2
    gradient = centred_features.T @ actions.action_counts + prior_gradient
    expected_counts = actions.compute_expected_counts()
    information = centred_features.T @ (expected_counts[:, None] * centred_features)
    return gradient, information + np.diag(problem.prior_std**-2.0)
