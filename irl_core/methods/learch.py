"""LEARCH (Ratliff, Silver and Bagnell, 2009): exponentiated functional gradient descent."""

import numpy as np

from irl_core.methods.max_margin import compute_count_difference
from irl_core.problem import Learned, Problem, StepCallback, compute_base_costs, sum_counts
from irl_core.utils.optional_imports import import_optional

_MAX_ROUNDS = 60
_LEARNING_RATE = 0.6
_MAX_LEAVES = 24


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return non-linear costs, by boosting regression trees on the maximum margin objective.

    Each tree separates the items that the loss-augmented plans visit more than the expert from
    those that they visit less, and is added to the logarithm of the costs.

    Raises:
        InputError: scikit-learn is not installed.
    """
    sklearn_tree = import_optional("sklearn.tree")
    features = problem.features.astype(np.float32).toarray()
    expert_counts = sum_counts(problem.demonstrations)
    base_costs = compute_base_costs(problem)
    costs = base_costs
    for round_index in range(_MAX_ROUNDS):
        progress(round_index, _MAX_ROUNDS)
        residuals = compute_count_difference(problem, costs, rng) * base_costs
        items = np.flatnonzero(residuals)
        if not len(items):
            break
        regressor = sklearn_tree.DecisionTreeRegressor(
            max_leaf_nodes=_MAX_LEAVES, random_state=round_index
        )
        regressor.fit(
            features[items], np.sign(residuals[items]), sample_weight=np.abs(residuals[items])
        )
        step_size = _LEARNING_RATE / np.sqrt(round_index + 1)
        multipliers = np.exp(step_size * regressor.predict(features, check_input=False))
        # Plans depend only on cost ratios. A constant expert cost keeps the margin's scale.
        multipliers *= (expert_counts * costs).sum() / (expert_counts * costs * multipliers).sum()
        costs = np.maximum(costs * multipliers, problem.min_cost)
    return Learned(costs)
