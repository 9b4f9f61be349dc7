"""The baseline for gradients and assignment: SciPy's `splu` with default options, on one core.

It factorises I - M once, then solves twice for each distinct destination. It is timed on a sample
of the destinations and extrapolated, and must agree with routecast on that sample.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from common import time_call
from scipy import sparse
from scipy.sparse.linalg import splu
from threadpoolctl import threadpool_limits

from irl_core.models.route_choice.mixture import RouteModel
from irl_core.solver import ODPairs
from irl_core.training.loss import compute_partition_terms, plan_weighted_pairs
from irl_core.utils.arrays import Array, Floats


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    """Restrict the CPU affinity and the BLAS thread pools to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def build_turn_counter(model: RouteModel, pairs: ODPairs) -> Callable[[], Floats]:
    """Return a function that computes routecast's expected count of each turn.

    As in training, the pairs are divided among the cores once, and each call factorises anew.
    """
    weighted_pairs = plan_weighted_pairs((pairs, np.ones(pairs.pair_count)), model.symbolic)
    barrier_weight = 0.0
    arguments = model.costs.turn, barrier_weight
    return lambda: (
        compute_partition_terms(model.symbolic, weighted_pairs, arguments).expected_counts
    )


def estimate_splu_seconds(
    model: RouteModel, origins: Array, destinations: Array, sample_size: int
) -> float:
    """Return the seconds that `splu` needs for the expected turn counts of all OD pairs.

    Args:
        model: Its main component gives the turn costs.
        origins: The origin state of each pair.
        destinations: The destination state of each pair.
        sample_size: How many distinct destinations are solved.

    Raises:
        AssertionError: The counts differ from routecast's.
    """
    turns = model.network.turns
    state_count = model.network.state_count
    turn_weights = np.exp(-model.costs.turn)
    weight_matrix = sparse.coo_array(
        (turn_weights, (turns.tail, turns.head)), (state_count, state_count)
    )
    system_matrix = sparse.csc_array(sparse.eye_array(state_count) - weight_matrix)
    factors, factorisation_seconds = time_call(splu, system_matrix)
    distinct_destinations = np.random.default_rng(0).permutation(np.unique(destinations))
    sample = distinct_destinations[:sample_size]

    def solve_sample() -> Floats:
        products = np.zeros(len(turn_weights))
        for destination in sample:
            pair_origins = origins[destinations == destination]
            backward = factors.solve((np.arange(state_count) == destination).astype(float))
            origin_weights = np.bincount(pair_origins, 1 / backward[pair_origins], state_count)
            forward = factors.solve(origin_weights, "T")
            products += forward[turns.tail] * backward[turns.head]
        return np.asarray(turn_weights * products)

    splu_counts, solve_seconds = time_call(solve_sample)
    is_sampled = np.isin(destinations, sample)
    sampled_pairs = ODPairs.from_states(origins[is_sampled], destinations[is_sampled])
    np.testing.assert_allclose(build_turn_counter(model, sampled_pairs)(), splu_counts, atol=1e-7)
    return factorisation_seconds + solve_seconds * len(distinct_destinations) / len(sample)
