"""Maximum causal entropy IRL (Ziebart, Bagnell and Dey, 2010), by minimising its dual."""

from collections.abc import Callable

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.optimization.lbfgs import (
    MinimizationResult,
    get_infeasible_loss,
    run_preconditioned_lbfgs,
)
from irl_core.optimization.preconditioner import compute_diagonal_scale
from irl_core.problem import Learned, Problem, StepCallback, sum_counts
from irl_core.utils.arrays import Floats

# A vector-Jacobian product: maps a gradient with respect to the costs to one in the parameters.
Pullback = Callable[[Floats], Floats]
# Maps parameters to the costs, shape (items,), and their pullback.
CostFunction = Callable[[Floats], tuple[Floats, Pullback]]

_MAX_STEPS = 150
_TOLERANCE = 3e-4  # nats per demonstration


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the linear costs with the maximum posterior."""
    features = problem.features
    prior_std = problem.prior_std

    # The parameters are the standardised weights, whose prior is N(0, I).
    def compute_weights(parameters: Floats) -> Floats:
        return problem.prior_mean + prior_std * parameters

    def pull_back(cost_gradient: Floats) -> Floats:
        return np.asarray(prior_std * (features.T @ cost_gradient))

    def compute_costs(parameters: Floats) -> tuple[Floats, Pullback]:
        return features @ compute_weights(parameters), pull_back

    squared_feature_totals: Floats = features.power(2).T @ sum_counts(problem.demonstrations)
    scale = compute_diagonal_scale(squared_feature_totals * prior_std**2, 1.0)
    result = fit_cost_function(problem, compute_costs, np.zeros(len(prior_std)), scale, progress)
    weights = compute_weights(result.parameters)
    return Learned(features @ weights, weights, "global", {"converged": result.converged})


def fit_cost_function(
    problem: Problem,
    compute_costs: CostFunction,
    initial_parameters: Floats,
    scale: Floats,
    progress: StepCallback,
) -> MinimizationResult:
    """Return the L-BFGS minimum of `demonstrations' cost + log Z + |parameters|² / 2`.

    Args:
        problem: Supplies the demonstrations, log Z and its gradient.
        compute_costs: The differentiable cost function.
        initial_parameters: (parameters,) The starting point, at which Z must be finite.
        scale: (parameters,) The diagonal preconditioner: a typical step in each parameter.
        progress: Called after each step.
    """
    expert_counts = sum_counts(problem.demonstrations)

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        costs, pull_back = compute_costs(parameters)
        try:
            log_z, expected_counts = problem.compute_expected_counts(costs)
        except DivergenceError:
            return get_infeasible_loss(parameters)
        loss = (expert_counts * costs).sum() + log_z + (parameters**2).sum() / 2
        return loss, pull_back(expert_counts - expected_counts) + parameters

    return run_preconditioned_lbfgs(
        compute_loss,
        initial_parameters,
        scale,
        tolerance=_TOLERANCE * problem.demonstrations.shape[0],
        max_steps=_MAX_STEPS,
        on_step=lambda step, _: progress(step, _MAX_STEPS),
    )
