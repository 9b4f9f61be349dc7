"""The interface between inverse reinforcement learning (IRL) methods and MDPs.

Costs are in nats and belong to *items*: the turns of a road network, or the states of a finite
MDP. A trajectory is represented by its *counts*, the number of times that it visits each item, so
its cost is `counts @ costs`.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from irl_core.utils.arrays import Floats, Ints, compute_row_indices


class TrajectorySamples(NamedTuple):
    """A batch of demonstrations, each followed by samples with the same start and goal.

    Attributes:
        counts: (batch · (1 + samples), items) The counts of each trajectory.
        log_probability: (batch, 1 + samples) Each trajectory's under the sampling policy.
    """

    counts: sparse.csr_array
    log_probability: Floats


class ActionValues(NamedTuple):
    """The actions that were available at the demonstrations' decisions, as a ragged array.

    The methods refer to the Boltzmann policy, `P(action) ∝ exp(Q*)`.

    Attributes:
        offsets: (decisions + 1,) Decision `i` has the actions `offsets[i] : offsets[i + 1]`.
        action_counts: (actions,) The number of times that the demonstrations took each action.
        cost: (actions,) `−Q*`: the cost of taking the action and then acting optimally.
        features: (actions, features) The feature totals behind `cost`, dense or sparse. None
            unless they were requested.
    """

    offsets: Ints
    action_counts: Floats
    cost: Floats
    features: Any

    def compute_log_probabilities(self) -> Floats:
        """Return the log-probability of each action at its decision, shape (actions,)."""
        log_normalizers = np.logaddexp.reduceat(-self.cost, self.offsets[:-1])
        return np.asarray(-self.cost - log_normalizers[compute_row_indices(self.offsets)])

    def compute_log_likelihood(self) -> float:
        """Return the log-likelihood of `action_counts`."""
        return float((self.action_counts * self.compute_log_probabilities()).sum())

    def compute_expected_counts(self) -> Floats:
        """Return the expectation of `action_counts` given each decision's total, (actions,)."""
        visit_counts = np.add.reduceat(self.action_counts, self.offsets[:-1])
        probabilities = np.exp(self.compute_log_probabilities())
        return np.asarray(visit_counts[compute_row_indices(self.offsets)] * probabilities)


class Problem(Protocol):
    """An MDP with demonstrations. In each method, `costs` has the shape (items,).

    Attributes:
        features: (items, features) Linear costs are `features @ weights`.
        prior_mean: (features,) The mean of the weights' Gaussian prior.
        prior_std: (features,) Its standard deviation.
        item_losses: (items,) The structured loss for visiting an item that the demonstration
            does not visit.
        demonstrations: (demonstrations, items) The counts of each demonstration.
        min_cost: The lowest cost of an item that the planner accepts.
    """

    features: sparse.csr_array
    prior_mean: Floats
    prior_std: Floats
    item_losses: Floats
    demonstrations: sparse.csr_array
    min_cost: float

    def compute_optimal_counts(
        self, costs: Floats, indices: Ints, /, margin: float = 0.0
    ) -> sparse.csr_array:
        """Return the optimal plan's counts for the demonstrations at `indices`, (batch, items).

        Planning is loss-augmented: an item off the demonstration costs `margin · item_losses` less.
        """

    def compute_expected_counts(self, costs: Floats, causal: bool = True) -> tuple[float, Floats]:
        """Return log Z and the expected counts, shape (items,), summed over the demonstrations.

        The policy maximises causal entropy, or the entropy of paths if `causal` is false.

        Raises:
            DivergenceError: Z is infinite.
        """

    def sample_trajectories(
        self, costs: Floats, indices: Ints, sample_count: int, rng: np.random.Generator, /
    ) -> TrajectorySamples:
        """Return `sample_count` trajectories for each of the demonstrations at `indices`.

        They follow the maximum-entropy policy of `costs`, or of nearby costs if Z is infinite.
        """

    def compute_action_values(
        self, costs: Floats, indices: Ints, /, with_features: bool = False
    ) -> ActionValues:
        """Return the action values at the decisions of the demonstrations at `indices`."""


class Learned(NamedTuple):
    """The result of an IRL method.

    Attributes:
        costs: (items,) The negative rewards.
        weights: (features,) The feature weights, or None if `costs` is not linear in the features.
        probability: Whether the method's distribution is normalised over whole trajectories
            ("global") or at each decision ("local"). None if it defines no distribution.
        notes: JSON values that describe the run.
    """

    costs: Floats
    weights: Floats | None = None
    probability: Literal["global", "local"] | None = None
    notes: Mapping[str, Any] = {}


# Receives the number of completed steps, and an upper bound on their total.
StepCallback = Callable[[int, int], None]
Method = Callable[[Problem, np.random.Generator, StepCallback], Learned]


def compute_linear_costs(problem: Problem, weights: Floats) -> Floats:
    """Return `features @ weights`, clipped to the planner's `min_cost`, shape (items,)."""
    return np.asarray(np.maximum(problem.features @ weights, problem.min_cost))


def compute_base_costs(problem: Problem) -> Floats:
    """Return positive initial costs, shape (items,): those of the prior mean, or else 1."""
    costs = problem.features @ problem.prior_mean
    return np.where(costs > 0, costs, 1.0)


def sample_minibatch(problem: Problem, max_size: int, rng: np.random.Generator) -> Ints:
    """Return up to `max_size` demonstration indices, drawn without replacement."""
    return rng.permutation(problem.demonstrations.shape[0])[:max_size]


def sum_counts(counts: sparse.csr_array) -> Floats:
    """Return the column sums of `counts`, as a dense vector."""
    return np.asarray(counts.sum(axis=0))
