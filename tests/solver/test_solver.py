from collections import Counter
from typing import NamedTuple

import numba
import numpy as np
import pytest
from scipy import sparse, stats
from scipy.sparse.csgraph import bellman_ford

from irl_core.errors import DivergenceError
from irl_core.solver import (
    Graph,
    ODPairs,
    PathSampler,
    WeightedStates,
    WeightedStateSets,
    analyze_pattern,
    compute_expected_counts,
    compute_log_barrier,
    compute_log_partitions,
    create_walk_queue,
    factorise,
    peek_log_weight,
    pop_walk,
    read_log_weights,
    solve_from_origins,
    solve_to_destinations,
)
from tests.support import oracles
from tests.support.drawing import draw_map

SEEDS = range(25)


class ArcList(NamedTuple):
    """A graph as the oracles take it."""

    state_count: int
    tail: np.ndarray
    head: np.ndarray
    cost: np.ndarray


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def analyze_graph(graph):
    return analyze_pattern(graph.state_count, graph.tail, graph.head)


def build_random_graph(seed, spectral_radius=0.8):
    """Return a graph with self-loops, parallel arcs, negative costs and unreachable states."""
    rng = np.random.default_rng(seed)
    state_count = int(rng.integers(2, 160))
    tail, head = rng.integers(state_count, size=(2, int(state_count * rng.uniform(1.2, 4))))
    # One certain cycle makes the spectral radius positive.
    tail = np.append(tail, [0, 1])
    head = np.append(head, [1, 0])
    order = np.argsort(tail)
    tail = tail[order].astype(np.int32)
    head = head[order].astype(np.int32)
    cost = rng.normal(1, 1.5, len(tail))
    weights = sparse.coo_array((np.exp(-cost), (tail, head)), (state_count, state_count))
    initial_radius = np.abs(np.linalg.eigvals(weights.toarray())).max()
    return ArcList(state_count, tail, head, cost + np.log(initial_radius / spectral_radius))


def build_road_graph():
    """Return the turn graph of a small map with a one-way street and a turn restriction."""
    diagram = """
        a---b---c---d
        |   |   |   |
        e---f---g---h
        |   |   |
        i---j---k---l
    """
    ways = {name: {} for name in ["abcd", "ef", "fg", "gh", "ijkl", "aei", "bf", "fj", "cg", "dh"]}
    ways["gk"] = {"oneway": "yes"}
    network = draw_map(diagram, ways, [("no_right_turn", "ef", ["fg"], "gk")]).network
    turns = network.turns
    cost = 0.8 + network.segments.length[network.turn_segment] / 200 + np.abs(turns.angle) / 180
    return ArcList(network.state_count, turns.tail, turns.head, cost)


def sample_connected_pairs(graph, pair_count, seed=0):
    """Return origin states and destination states, shape (2, pair_count)."""
    pairs = np.argwhere(oracles.compute_dense_inverse(*graph) > 1e-6).astype(np.int32)
    return np.random.default_rng(seed).choice(pairs, pair_count).T.copy()


def build_sampler(graph, destinations, max_product=False):
    symbolic = analyze_graph(graph)
    factors = factorise(symbolic, graph.cost, max_product=max_product)
    first_out = np.searchsorted(graph.tail, np.arange(graph.state_count + 1)).astype(np.int32)
    return PathSampler(Graph(first_out, graph.head, graph.cost), symbolic, factors, destinations)


@pytest.fixture(params=[*SEEDS, "roads"])
def graph(request):
    return build_road_graph() if request.param == "roads" else build_random_graph(request.param)


def test_log_z_and_arc_counts_agree_with_both_oracles(graph):
    symbolic = analyze_graph(graph)
    origins, destinations = sample_connected_pairs(graph, 5)
    trip_counts = np.array([1, 2.5, 0, 1, 7])
    pairs = ODPairs.from_states(origins, destinations)
    result = compute_expected_counts(symbolic, factorise(symbolic, graph.cost), pairs, trip_counts)

    endpoints = list(zip(origins, destinations, strict=True))
    z = oracles.compute_dense_inverse(*graph)
    dense_counts = [oracles.compute_dense_counts(*graph, *pair) for pair in endpoints]
    assert_close(result.log_z, np.log(z[origins, destinations]))
    assert_close(result.arc_counts, trip_counts @ dense_counts)

    iterative_results = [oracles.run_forward_backward(*graph, *pair) for pair in endpoints]
    iterative_log_z, iterative_counts = zip(*iterative_results, strict=True)
    assert_close(result.log_z, iterative_log_z)
    assert_close(result.arc_counts, trip_counts @ iterative_counts)


def test_triangular_solves_agree_with_the_dense_inverse(graph):
    rng = np.random.default_rng(1)

    def sample_weighted_states():
        states = rng.integers(graph.state_count, size=6, dtype=np.int32)
        return WeightedStates(states, rng.normal(size=6))

    origins = sample_weighted_states()
    destinations = sample_weighted_states()
    symbolic = analyze_graph(graph)
    factors = factorise(symbolic, graph.cost)
    z = oracles.compute_dense_inverse(*graph)

    expected_row = np.exp(origins.log_weight) @ z[origins.state]
    row_solution = solve_from_origins(symbolic, factors, origins)
    assert_close(np.exp(read_log_weights(row_solution)), expected_row)

    expected_column = z[:, destinations.state] @ np.exp(destinations.log_weight)
    column_solution = solve_to_destinations(symbolic, factors, destinations)
    assert_close(np.exp(read_log_weights(column_solution)), expected_column)

    sets = [WeightedStateSets(np.array([0, len(e.state)]), e) for e in (origins, destinations)]
    [log_z] = compute_log_partitions(symbolic, factors, ODPairs(*sets, *np.zeros((2, 1), int)))
    assert_close(np.exp(log_z), expected_row[destinations.state] @ np.exp(destinations.log_weight))
    assert_close(compute_log_barrier(factors), np.linalg.slogdet(z).logabsdet)


def test_the_barrier_gradient_is_a_selected_inversion(graph):
    symbolic = analyze_graph(graph)
    pairs = ODPairs.from_states(np.int32([0]), np.int32([0]))
    factors = factorise(symbolic, graph.cost)
    result = compute_expected_counts(symbolic, factors, pairs, np.zeros(1), barrier=1.0)
    z = oracles.compute_dense_inverse(*graph)
    assert_close(result.arc_counts, np.exp(-graph.cost) * z[graph.head, graph.tail])


@pytest.mark.parametrize("seed", range(5))
def test_the_gradient_with_a_barrier_matches_finite_differences(seed, monkeypatch):
    monkeypatch.setattr("irl_core.solver.pair_plan._LABEL_ENTRIES_PER_BLOCK", 5**seed)
    graph = build_random_graph(seed)
    symbolic = analyze_graph(graph)
    pairs = ODPairs.from_states(*sample_connected_pairs(graph, 9))
    trip_counts = np.arange(9.0)
    barrier = 0.3

    def compute_objective(cost):
        factors = factorise(symbolic, cost)
        log_z = compute_log_partitions(symbolic, factors, pairs)
        return trip_counts @ log_z + barrier * compute_log_barrier(factors)

    factors = factorise(symbolic, graph.cost)
    result = compute_expected_counts(
        symbolic, factors, pairs, trip_counts, barrier=barrier, partition_count=3
    )
    for step in np.random.default_rng(seed).normal(size=(4, len(graph.cost))) * 1e-5:
        difference = compute_objective(graph.cost - step) - compute_objective(graph.cost + step)
        assert difference == pytest.approx(2 * result.arc_counts @ step, rel=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_any_partition_of_scattered_endpoint_sets_gives_the_dense_counts(seed, monkeypatch):
    monkeypatch.setattr("irl_core.solver.pair_plan._LABEL_ENTRIES_PER_BLOCK", 4**seed)
    graph = build_random_graph(seed)
    rng = np.random.default_rng(seed)
    offsets = np.array([0, 3, 3, 4, 8, 10])  # the second set is empty
    states = rng.integers(graph.state_count, size=10, dtype=np.int32)
    sets = WeightedStateSets(offsets, WeightedStates(states, rng.normal(size=10)))
    pairs = ODPairs(sets, sets, *rng.integers(5, size=(2, 12)))
    trip_counts = rng.random(12)
    symbolic = analyze_graph(graph)
    result = compute_expected_counts(
        symbolic, factorise(symbolic, graph.cost), pairs, trip_counts, partition_count=1 + seed
    )

    z = oracles.compute_dense_inverse(*graph)
    vectors = np.zeros((5, graph.state_count))
    set_indices = np.arange(5).repeat(np.diff(offsets))
    np.add.at(vectors, (set_indices, states), np.exp(sets.entries.log_weight))
    expected_counts = np.zeros(len(graph.cost))
    for pair in np.flatnonzero(np.isfinite(result.log_z)):
        row = vectors[pairs.origin[pair]] @ z
        column = z @ vectors[pairs.destination[pair]]
        arc_weights = row[graph.tail] * np.exp(-graph.cost) * column[graph.head]
        expected_counts += trip_counts[pair] * arc_weights / np.exp(result.log_z[pair])
    expected_z = (vectors @ z @ vectors.T)[pairs.origin, pairs.destination]
    assert_close(np.exp(result.log_z), expected_z)
    assert_close(result.arc_counts, expected_counts)


@pytest.mark.parametrize("seed", SEEDS)
def test_parallel_subtrees_agree_with_a_single_thread(seed, monkeypatch):
    graph = build_random_graph(seed)
    symbolic = analyze_graph(graph)
    pairs = ODPairs.from_states(*sample_connected_pairs(graph, 9))

    def solve_in_both_semirings():
        max_product_factors = factorise(symbolic, graph.cost, max_product=True)
        max_log_weights = compute_log_partitions(symbolic, max_product_factors, pairs)
        result = compute_expected_counts(
            symbolic, factorise(symbolic, graph.cost), pairs, np.ones(9)
        )
        return np.concatenate([max_log_weights, *result])

    expected = solve_in_both_semirings()
    monkeypatch.setattr("irl_core.solver.frontal._MIN_ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr("irl_core.solver.frontal.get_core_count", lambda: 2 + seed % 7)
    assert_close(solve_in_both_semirings(), expected)


@pytest.mark.parametrize("seed", range(5))
def test_weights_far_outside_the_range_of_float64_stay_accurate(seed):
    """Potential-based shaping shifts log Z by a known amount, and leaves the counts unchanged."""
    graph = build_random_graph(seed)
    potential = np.random.default_rng(seed).uniform(-30_000, 30_000, graph.state_count)
    shaped_cost = graph.cost + potential[graph.head] - potential[graph.tail]
    symbolic = analyze_graph(graph)
    origins, destinations = sample_connected_pairs(graph, 8)
    pairs = ODPairs.from_states(origins, destinations)
    expected = compute_expected_counts(symbolic, factorise(symbolic, graph.cost), pairs, np.ones(8))
    shaped = compute_expected_counts(symbolic, factorise(symbolic, shaped_cost), pairs, np.ones(8))
    assert_close(shaped.log_z + potential[destinations] - potential[origins], expected.log_z)
    assert_close(shaped.arc_counts, expected.arc_counts)


def test_a_long_ladder_graph_agrees_with_the_log_space_oracle():
    rung_count = 400
    left = np.arange(rung_count, dtype=np.int32)
    right = left + rung_count
    edge_starts = np.concatenate([left[:-1], right[:-1], left])
    edge_ends = np.concatenate([left[1:], right[1:], right])
    tail = np.concatenate([edge_starts, edge_ends])
    head = np.concatenate([edge_ends, edge_starts])
    graph = ArcList(2 * rung_count, tail, head, np.random.default_rng(0).uniform(20, 23, len(tail)))
    symbolic = analyze_graph(graph)
    pairs = ODPairs.from_states(left[:1], right[-1:])
    result = compute_expected_counts(symbolic, factorise(symbolic, graph.cost), pairs, np.ones(1))
    expected_log_z, expected_counts = oracles.run_forward_backward(*graph, left[0], right[-1])
    assert expected_log_z < -8000
    assert result.log_z[0] == pytest.approx(expected_log_z, abs=1e-9)
    assert_close(result.arc_counts, expected_counts)


@pytest.mark.parametrize("seed", SEEDS)
def test_divergence_is_detected_at_spectral_radius_one(seed):
    graph = build_random_graph(seed, spectral_radius=1)
    symbolic = analyze_graph(graph)
    assert np.isfinite(compute_log_barrier(factorise(symbolic, graph.cost + 1e-4)))
    with pytest.raises(DivergenceError):
        factorise(symbolic, graph.cost - 1e-4)


def test_closed_arcs_and_disconnected_components_have_no_walk():
    symbolic = analyze_pattern(6, tail=np.int32([0, 1, 3]), head=np.int32([1, 2, 4]))
    factors = factorise(symbolic, np.array([-2, np.inf, 1]))
    pairs = ODPairs.from_states(np.int32([0, 0, 1, 0, 5]), np.int32([1, 2, 0, 4, 5]))
    result = compute_expected_counts(symbolic, factors, pairs, np.ones(5))
    assert_close(result.log_z, [2, -np.inf, -np.inf, -np.inf, 0])
    assert_close(result.arc_counts, [1, 0, 0])
    with pytest.raises(DivergenceError, match="NaN"):
        factorise(symbolic, np.array([1, np.nan, 1]))


def test_shortest_walks_agree_with_bellman_ford(graph):
    cost_matrix = np.full((graph.state_count, graph.state_count), np.inf)
    np.minimum.at(cost_matrix, (graph.tail, graph.head), graph.cost)
    np.fill_diagonal(cost_matrix, np.inf)
    for origin, destination in sample_connected_pairs(graph, 3).T:
        sampler = build_sampler(graph, WeightedStates.from_states(destination), max_product=True)
        _, arcs = sampler.find_shortest_walks(np.array([origin]))
        expected_cost = bellman_ford(cost_matrix, indices=origin)[destination]
        assert graph.cost[arcs].sum() == pytest.approx(expected_cost)
        assert [origin, *graph.head[arcs]] == [*graph.tail[arcs], destination]


@numba.njit
def pop_walks(values, origins, walk_count):
    """Return the log weight, the origin entry and the arcs of the shortest walks."""
    queue = create_walk_queue(values, origins, np.ones(len(origins.state), np.bool_))
    return [(peek_log_weight(queue), pop_walk(values, queue)) for _ in range(walk_count)]


def test_k_shortest_walks_agree_with_enumeration():
    graph = build_road_graph()
    origins = WeightedStates(np.int32([0, 7]), np.array([0.0, -1.3]))
    destinations = WeightedStates(np.int32([12, 20]), np.array([-0.4, 0.0]))
    walk_count = 60
    max_cost = 15
    all_costs = []
    for origin, origin_log_weight in zip(*origins, strict=True):
        for destination, destination_log_weight in zip(*destinations, strict=True):
            walk_costs = oracles.enumerate_walks(
                graph.tail, graph.head, graph.cost, origin, destination, max_cost
            )
            log_weight = origin_log_weight + destination_log_weight
            all_costs += [cost - log_weight for cost in walk_costs.values()]
    expected_costs = sorted(all_costs)[:walk_count]
    assert expected_costs[-1] < max_cost

    sampler = build_sampler(graph, destinations, max_product=True)
    log_weights, walks = zip(*pop_walks(sampler.values, origins, walk_count), strict=True)
    assert len({(origin, *arcs) for origin, arcs in walks}) == walk_count
    assert_close(np.negative(log_weights), expected_costs)
    for log_weight, (origin, arcs) in zip(log_weights, walks, strict=True):
        [end_log_weight] = destinations.log_weight[destinations.state == graph.head[arcs[-1]]]
        expected = origins.log_weight[origin] - graph.cost[arcs].sum() + end_log_weight
        assert log_weight == pytest.approx(expected)


@pytest.mark.parametrize("graph", ["roads", 3], indirect=True)
def test_sample_frequencies_match_the_walk_probabilities(graph):
    sample_count = 6000
    origin_states, destination_states = sample_connected_pairs(graph, 2, seed=4)
    origins = WeightedStates(origin_states, np.array([0, 0.5]))
    destinations = WeightedStates(destination_states, np.array([0.3, 0]))
    z_block = oracles.compute_dense_inverse(*graph)[np.ix_(origin_states, destination_states)]
    z = np.exp(origins.log_weight) @ z_block @ np.exp(destinations.log_weight)
    sampler = build_sampler(graph, destinations)
    rng = np.random.default_rng(0)
    walks = [sampler.sample_walk(origins, rng) for _ in range(sample_count)]

    frequencies = Counter((walk.origin, *walk.arcs) for walk in walks)
    probabilities = {(walk.origin, *walk.arcs): np.exp(walk.log_weight) / z for walk in walks}
    frequent_walks = [key for key in frequencies if sample_count * probabilities[key] >= 10]
    assert len(frequent_walks) >= 5
    observed = [frequencies[key] for key in frequent_walks]
    expected = [sample_count * probabilities[key] for key in frequent_walks]
    # One more category pools all rare walks.
    observed.append(sample_count - sum(observed))
    expected.append(sample_count - sum(expected))
    assert stats.chisquare(observed, expected).pvalue > 0.001
