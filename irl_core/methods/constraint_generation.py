"""The constraint generation loop that apprenticeship learning and the linear program share.

Each round proposes weights under which the expert beats all plans so far, and then adds the plan
that is optimal for those weights as a new constraint.
"""

from collections.abc import Callable

import numpy as np

from irl_core.problem import (
    Learned,
    Problem,
    StepCallback,
    compute_base_costs,
    compute_linear_costs,
    sample_minibatch,
    sum_counts,
)
from irl_core.utils.arrays import Floats

_MAX_ROUNDS = 50
_MAX_DEMONSTRATIONS = 500

# Returns weights, shape (features,). Its arguments are each plan's normalised feature expectations
# minus the expert's, shape (plans, features), and whether the weights must be non-negative.
WeightProposal = Callable[[Floats, bool], Floats]


def run_constraint_generation(
    problem: Problem,
    rng: np.random.Generator,
    progress: StepCallback,
    propose_weights: WeightProposal,
) -> Learned:
    """Return the linear costs of the round whose plans have the lowest structured loss.

    The papers leave the choice among the rounds open.
    """
    indices = sample_minibatch(problem, _MAX_DEMONSTRATIONS, rng)
    expert_counts = problem.demonstrations[indices]
    total_expert_counts = sum_counts(expert_counts)
    base_costs = compute_base_costs(problem)
    expert_base_cost = total_expert_counts @ base_costs
    nonnegative = problem.min_cost > 0
    feature_rms = np.sqrt(sum_counts((expert_counts @ problem.features).power(2)) / len(indices))
    is_observed = feature_rms > 0
    feature_scale = 1 / np.where(is_observed, feature_rms, np.inf)

    def evaluate_plans(costs: Floats) -> tuple[Floats, float]:
        """Return the optimal plans' normalised feature difference, and their structured loss."""
        count_differences = problem.compute_optimal_counts(costs, indices) - expert_counts
        feature_difference = problem.features.T @ sum_counts(count_differences)
        loss = float(sum_counts(abs(count_differences)) @ problem.item_losses)
        return feature_scale * feature_difference / len(indices), loss

    initial_difference, _ = evaluate_plans(base_costs * rng.lognormal(size=len(base_costs)))
    feature_differences = [initial_difference]
    best_weights = problem.prior_mean
    best_loss = np.inf
    for round_index in range(_MAX_ROUNDS):
        progress(round_index, _MAX_ROUNDS)
        weights = feature_scale * propose_weights(np.array(feature_differences), nonnegative)
        expert_cost = total_expert_counts @ np.abs(problem.features @ weights)
        if expert_cost < 1e-9:
            break  # a mixture of the plans is as good as the expert
        # A proposal is only a direction, so it is rescaled to the magnitude of the base costs.
        weights = np.where(
            is_observed, weights * expert_base_cost / expert_cost, problem.prior_mean
        )
        feature_difference, loss = evaluate_plans(compute_linear_costs(problem, weights))
        feature_differences.append(feature_difference)
        if loss < best_loss:
            best_weights = weights
            best_loss = loss
    statistics = {"rounds": len(feature_differences) - 1}
    return Learned(compute_linear_costs(problem, best_weights), best_weights, None, statistics)
