"""Hub labels, against back substitution."""

import numba
import numpy as np
import pytest

from irl_core.solver import (
    WeightedStates,
    allocate_buffers,
    allocate_destination_labels,
    allocate_origin_labels,
    analyze_pattern,
    build_label_layout,
    build_solution,
    factorise,
    fill_destination_labels,
    query_labels,
    read_log_weights,
    solve_from_origins,
    solve_origin_labels,
)
from tests.solver.test_solver import analyze_graph, build_random_graph

ROUNDING_ERROR = 4.9e-4  # of a compact weight, relative


@numba.njit
def query_origins(solution, layout, origins, labels, rows):
    origin_labels = allocate_origin_labels(layout, len(origins.state))
    solve_origin_labels(solution, layout, origins, origin_labels)
    log_weights = np.empty(len(rows))
    query_labels(layout, origin_labels, labels, rows, log_weights)
    return log_weights


def query_states(symbolic, factors, origins, rows):
    """Return the weights from `origins` to the states `rows`, by labels."""
    layout = build_label_layout(symbolic)
    all_states = np.arange(len(symbolic.rank))
    labels = allocate_destination_labels(layout, all_states.astype(np.int32))
    fill_destination_labels(symbolic, factors, layout, labels, all_states)
    solution = build_solution(symbolic, factors, allocate_buffers(symbolic), True)
    return query_origins(solution, layout, origins, labels, rows.astype(np.int32))


@pytest.mark.parametrize("seed", range(15))
def test_label_products_equal_back_substitution(seed):
    graph = build_random_graph(seed)
    symbolic = analyze_graph(graph)
    factors = factorise(symbolic, graph.cost)
    rng = np.random.default_rng(seed)
    # In the order of the tree, consecutive destinations share their common prefix with an origin.
    rows = np.concatenate([symbolic.rank.argsort(), rng.permutation(len(symbolic.rank))])
    for origin_count in (1, 2, 3):
        states = rng.integers(len(symbolic.rank), size=origin_count, dtype=np.int32)
        origins = WeightedStates(states, rng.normal(0, 5, origin_count))
        expected = read_log_weights(solve_from_origins(symbolic, factors, origins))[rows]
        padded = origins._replace(state=np.append(states, np.int32(-1)))
        actual = query_states(symbolic, factors, padded, np.append(rows, -1))
        np.testing.assert_allclose(actual, [*expected, -np.inf], rtol=0, atol=ROUNDING_ERROR)


def test_labels_do_not_underflow_on_a_long_one_way_path():
    states = np.arange(300, dtype=np.int32)
    symbolic = analyze_pattern(len(states), states[:-1], states[1:])
    factors = factorise(symbolic, np.full(len(states) - 1, 40.0))
    actual = query_states(symbolic, factors, WeightedStates.from_states(100), states)
    assert (actual[:100] == -np.inf).all()
    np.testing.assert_allclose(actual[100:], -40.0 * np.arange(200), rtol=0, atol=ROUNDING_ERROR)
