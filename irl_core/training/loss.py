"""The negative log-likelihood of routes under maximum-entropy IRL (Ziebart et al., 2008).

For a route from o to d, it is `cost(route) + log Z[o, d]`, which is also that of recursive logit.
Its gradient in the turn costs is the observed minus the expected turn counts. `RouteLikelihood`
computes both, and `NegativeLogPosterior` adds the map from parameters to costs, and their prior.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from irl_core.errors import DivergenceError
from irl_core.models.route_choice.linear_costs import LinearCosts
from irl_core.network.network import Network
from irl_core.optimization.lbfgs import (
    MinimizationResult,
    get_infeasible_loss,
    run_lbfgs,
)
from irl_core.solver import (
    ODPairs,
    PairPlan,
    SymbolicFactorization,
    choose_partition_count,
    compute_log_barrier,
    compute_planned_counts,
    factorise,
    partition_pairs,
    plan_pair_query,
)
from irl_core.training.flow_preconditioner import FlowPreconditioner
from irl_core.training.reproducible_sums import round_counts, round_loss
from irl_core.trips.routes import Routes, build_segment_pairs
from irl_core.utils.arrays import Floats, Ints, compute_row_indices, sum_by_group
from irl_core.utils.executor import Partitioned

# The likelihood gives no warning when a small loop far from any trip nears divergence. The barrier
# `-log det(I - M)` does. This is its default weight.
BARRIER_WEIGHT = 0.1
_MIN_FREE_FLOW = 1e-3  # in routes; an offset with less flow is left at its prior mean
_MAX_ROUNDING_ERROR = 1e-9  # in nats; a stored model's offsets are derived from its costs


class PartitionTerms(NamedTuple):
    """The part of the loss that depends on the routes only through their ends."""

    value: float  # the weighted sum of log Z, plus the barrier term
    expected_counts: Floats  # minus its gradient in the turn costs


def plan_weighted_pairs(
    weighted_pairs: tuple[ODPairs, Floats], symbolic: SymbolicFactorization
) -> tuple[PairPlan, Floats]:
    """Return the pairs as `compute_partition_terms` takes them, planned for the local cores."""
    pairs, weights = weighted_pairs
    partition_count = choose_partition_count(symbolic, pairs.pair_count)
    return plan_pair_query(symbolic, pairs, partition_count), weights


def compute_partition_terms(
    symbolic: SymbolicFactorization,
    weighted_pairs: tuple[PairPlan, Floats],
    arguments: tuple[Floats, float],
) -> PartitionTerms:
    """Evaluate one worker's OD pairs. `arguments` are the turn costs and the barrier's weight.

    Raises:
        DivergenceError: The costs define no distribution.
    """
    plan, weights = weighted_pairs
    turn_costs, barrier_weight = arguments
    factors = factorise(symbolic, turn_costs)
    counts = compute_planned_counts(symbolic, factors, plan, weights, barrier=barrier_weight)
    value = float((weights * counts.log_z).sum()) + barrier_weight * compute_log_barrier(factors)
    return PartitionTerms(value, counts.arc_counts)


def count_turns(network: Network, routes: Routes, weights: Floats) -> Floats:
    """Return how often `routes` take each turn, given a weight for each route."""
    step_weights = np.repeat(weights, np.diff(routes.offsets))
    is_turn = routes.turn >= 0
    return sum_by_group(routes.turn[is_turn], step_weights[is_turn], len(network.turn_segment))


def sum_turn_counts(
    network: Network, routes: Partitioned[Routes], weights: Partitioned[Floats]
) -> Floats:
    """Return the sum of `count_turns` over the partitions."""
    counts = routes.map(lambda routes, weights: count_turns(network, routes, weights), weights)
    return counts.compute_sum()


def build_turn_count_matrix(network: Network, routes: Routes) -> sparse.csr_array:
    """Return how often each route takes each turn, shape (routes, turns)."""
    steps = np.flatnonzero(routes.turn >= 0)
    coordinates = compute_row_indices(routes.offsets)[steps], routes.turn[steps]
    shape = routes.route_count, len(network.turn_segment)
    return sparse.csr_array((np.ones(len(steps)), coordinates), shape)


class RouteLoss(NamedTuple):
    """A negative log-likelihood in nats, with the barrier term."""

    value: float
    gradient: Floats


class RouteLikelihood:
    """The negative log-likelihood of weighted routes, as a function of the turn costs.

    Routes with equal ends share one OD pair. The pairs stay on the workers of the routes'
    executor: an evaluation sends costs, and receives expected counts. With `is_reproducible`,
    results are rounded so that they do not depend on the number of workers.
    """

    def __init__(
        self,
        network: Network,
        symbolic: SymbolicFactorization,
        routes: Routes | Partitioned[Routes],
        weights: Floats | Partitioned[Floats],
        *,
        is_reproducible: bool = False,
    ) -> None:
        if not isinstance(routes, Partitioned):
            routes = Partitioned.from_value(routes)
        if not isinstance(weights, Partitioned):
            weights = Partitioned.from_value(weights)
        self._symbolic = symbolic
        self._is_reproducible = is_reproducible
        self.total_weight = weights.map(lambda weights: float(weights.sum())).compute_sum()
        self.observed_counts = sum_turn_counts(network, routes, weights)
        self._driven_turns = np.flatnonzero(self.observed_counts)
        self._driven_counts = self.observed_counts[self._driven_turns]
        worker_count = routes.executor.get_worker_count()
        demands = routes.map(_sum_demand, weights, network.segment_count)
        pair_sets = demands.reduce(_partition_demand, network, symbolic, worker_count)
        weighted_pairs = pair_sets.scatter_items(pair_sets.compute(len))
        self._weighted_pairs = weighted_pairs.map(plan_weighted_pairs, symbolic)

    def compute_partition_terms(self, turn_costs: Floats, barrier_weight: float) -> PartitionTerms:
        """Return the terms of all routes. Raises DivergenceError as `compute_loss` does."""
        arguments = turn_costs, barrier_weight / self._weighted_pairs.partition_count
        results = []
        for result in self._weighted_pairs.map(_try_partition, self._symbolic, arguments).fetch():
            if isinstance(result, str):
                raise DivergenceError(result)
            results.append(result)
        value = sum(result.value for result in results)
        expected_counts = np.asarray(sum(result.expected_counts for result in results))
        if self._is_reproducible and np.isfinite(value):
            return PartitionTerms(round_loss(value), round_counts(expected_counts))
        return PartitionTerms(value, expected_counts)

    def compute_loss(self, turn_costs: Floats, barrier_weight: float) -> RouteLoss:
        """Return the loss and its gradient in `turn_costs`.

        Raises:
            DivergenceError: The costs define no distribution.
        """
        terms = self.compute_partition_terms(turn_costs, barrier_weight)
        observed_cost = float((self._driven_counts * turn_costs[self._driven_turns]).sum())
        gradient = -terms.expected_counts
        gradient[self._driven_turns] += self._driven_counts
        return RouteLoss(observed_cost + terms.value, gradient)


def _try_partition(
    weighted_pairs: tuple[PairPlan, Floats],
    symbolic: SymbolicFactorization,
    arguments: tuple[Floats, float],
) -> PartitionTerms | str:
    """Return the message of a divergence, which is routine, so that no worker logs an error."""
    try:
        return compute_partition_terms(symbolic, weighted_pairs, arguments)
    except DivergenceError as error:
        return str(error)


def _sum_demand(routes: Routes, weights: Floats, segment_count: int) -> tuple[Ints, Floats]:
    """Return a key for each pair of end segments with a weight, and that weight."""
    first_segments = routes.segment[routes.offsets[:-1]].astype(np.int64)
    keys = first_segments * segment_count + routes.segment[routes.offsets[1:] - 1]
    return _sum_by_key(keys[weights != 0], weights[weights != 0])


def _partition_demand(
    demands: list[tuple[Ints, Floats]],
    network: Network,
    symbolic: SymbolicFactorization,
    worker_count: int,
) -> list[tuple[ODPairs, Floats]]:
    """Merge the results of `_sum_demand`, and return weighted pairs for each of some workers."""
    keys, weights = _sum_by_key(*map(np.concatenate, zip(*demands, strict=True)))
    pairs = build_segment_pairs(network, *np.divmod(keys, network.segment_count))
    if min(worker_count, len(keys)) <= 1:
        return [(pairs, weights)]
    partitions = partition_pairs(symbolic, pairs, min(worker_count, len(keys)))
    return [(pairs.take(indices), weights[indices]) for indices in partitions]


def _sum_by_key(keys: Ints, values: Floats) -> tuple[Ints, Floats]:
    distinct_keys, key_indices = np.unique(keys, return_inverse=True)
    return distinct_keys, sum_by_group(key_indices, values, len(distinct_keys))


class NegativeLogPosterior(NamedTuple):
    """The training objective: a `RouteLikelihood` of linear costs, with their Gaussian prior."""

    linear_costs: LinearCosts
    likelihood: RouteLikelihood
    barrier_weight: float = BARRIER_WEIGHT

    def compute_loss(self, vector: Floats) -> tuple[float, Floats]:
        """Return the loss and its gradient. The loss is infinite where the costs diverge."""
        linear_costs = self.linear_costs
        turn_costs = linear_costs.compute_costs(vector).turn
        try:
            loss = self.likelihood.compute_loss(turn_costs, self.barrier_weight)
        except DivergenceError:
            return get_infeasible_loss(vector)
        return self.add_prior(vector, loss)

    def add_prior(self, vector: Floats, loss: RouteLoss) -> tuple[float, Floats]:
        """Return what `compute_loss` does, given the likelihood's `loss` at `vector`."""
        linear_costs = self.linear_costs
        deviation = vector - linear_costs.prior_mean
        prior_gradient = linear_costs.prior_precision * deviation
        value = loss.value + float((prior_gradient * deviation).sum()) / 2
        if not np.isfinite(value):
            return get_infeasible_loss(vector)
        return value, linear_costs.compute_feature_totals(loss.gradient) + prior_gradient


def fit_parameters(
    objective: NegativeLogPosterior,
    start: Floats,
    on_step: Callable[[int, float], None] | None = None,
    *,
    tolerance: float = 3e-4,
    max_steps: int = 400,
) -> MinimizationResult:
    """Minimise `objective` by preconditioned L-BFGS, from a `start` at which the costs converge.

    `tolerance`, the losses in the result and those passed to `on_step` are in nats per route.
    """
    linear_costs = objective.linear_costs
    likelihood = objective.likelihood
    total_weight = max(likelihood.total_weight, 1.0)
    start_costs = linear_costs.compute_costs(start).turn
    start_loss = likelihood.compute_loss(start_costs, objective.barrier_weight)
    start_value, start_gradient = objective.add_prior(start, start_loss)
    # This is the mean of the observed and the expected counts.
    turn_flows = likelihood.observed_counts - start_loss.gradient / 2
    preconditioner = FlowPreconditioner(linear_costs, turn_flows)
    free_indices = _find_free_parameters(linear_costs, start, turn_flows)

    def expand_vector(free_values: Floats, fixed_values: Floats) -> Floats:
        vector = fixed_values.copy()
        vector[free_indices] = free_values
        return vector

    def compute_loss(free_values: Floats) -> tuple[float, Floats]:
        value, gradient = objective.compute_loss(expand_vector(free_values, start))
        return value, gradient[free_indices]

    def precondition_gradient(gradient: Floats) -> Floats:
        return preconditioner.solve(expand_vector(gradient, np.zeros(len(start))))[free_indices]

    def report_step(step: int, value: float) -> None:
        if on_step:
            on_step(step, value / total_weight)

    result = run_lbfgs(
        compute_loss,
        start[free_indices],
        tolerance=tolerance * total_weight,
        max_steps=max_steps,
        on_step=report_step,
        preconditioner=precondition_gradient,
        # Without offsets, the preconditioner is too inaccurate to predict the decrease.
        min_predicted_decrease=tolerance * total_weight if linear_costs.has_offsets else 0.0,
        initial_loss=(start_value, start_gradient[free_indices]),
    )
    return result._replace(
        parameters=expand_vector(result.parameters, start),
        losses=[value / total_weight for value in result.losses],
    )


def _find_free_parameters(linear_costs: LinearCosts, start: Floats, turn_flows: Floats) -> Ints:
    """Return the indices of all feature weights, and of the offsets that the fit may move.

    The other offsets are at their prior mean and carry almost no flow, so their gradient is 0.
    """
    is_free = linear_costs.compute_feature_totals(turn_flows) > _MIN_FREE_FLOW
    is_free |= np.abs(start - linear_costs.prior_mean) > _MAX_ROUNDING_ERROR
    is_free[: len(linear_costs.unpack_parameters(start).feature_weights)] = True
    return np.flatnonzero(is_free)
