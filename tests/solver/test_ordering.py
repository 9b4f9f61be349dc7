import networkx as nx
import numpy as np
import pytest

from irl_core.solver import analyze_pattern, order_states
from irl_core.solver.vertex_cut import SEPARATOR, SINK_SIDE, SOURCE_SIDE, find_min_vertex_cut


@pytest.mark.parametrize("seed", range(30))
def test_the_vertex_cut_separates_and_is_as_small_as_networkx_finds(seed):
    graph = nx.random_geometric_graph(80, 0.13 + seed / 300, seed=seed)
    adjacency = nx.to_scipy_sparse_array(graph)
    order = np.argsort([position[0] for _, position in graph.nodes(data="pos")])
    sources, sinks = order[:20], order[-20:]
    arguments = (
        adjacency.indptr.astype(np.int64),
        adjacency.indices.astype(np.int32),
        sources,
        sinks,
    )
    sides = find_min_vertex_cut(*arguments, 80)

    assert all({sides[a], sides[b]} != {SOURCE_SIDE, SINK_SIDE} for a, b in graph.edges)
    assert SINK_SIDE not in sides[sources]
    assert SOURCE_SIDE not in sides[sinks]
    graph.add_edges_from([("source", int(v)) for v in sources] + [(int(v), "sink") for v in sinks])
    expected_size = nx.node_connectivity(graph, "source", "sink")
    assert (sides == SEPARATOR).sum() == expected_size
    assert find_min_vertex_cut(*arguments, expected_size - 1) is None


@pytest.fixture(scope="module")
def river_city():
    """A grid of 80 by 80 states. Only two bridges join column 29 to column 30."""
    states = np.arange(6400).reshape(80, 80)
    tail = np.concatenate([states[:, :-1].ravel(), states[:-1].ravel()])
    head = np.concatenate([states[:, 1:].ravel(), states[1:].ravel()])
    is_kept = (tail % 80 != 29) | (head % 80 != 30) | np.isin(tail // 80, [5, 60])
    return tail[is_kept], head[is_kept], np.array(np.divmod(states.ravel(), 80), float)


def test_the_top_separator_is_the_bridges(river_city):
    tail, head, coordinates = river_city
    positions = order_states(6400, tail, head, coordinates)
    assert sorted(positions) == list(range(6400))
    assert np.flatnonzero(positions < 2).tolist() == [5 * 80 + 29, 60 * 80 + 29]


def test_uninformative_coordinates_leave_the_ordering_to_metis(river_city):
    tail, head, _ = river_city
    coordinates = np.random.default_rng(0).random((2, 6400))
    expected = order_states(6400, tail, head)
    np.testing.assert_array_equal(order_states(6400, tail, head, coordinates), expected)


def test_the_ranks_of_an_analysis_reproduce_it(river_city):
    tail, head, coordinates = river_city
    expected = analyze_pattern(6400, tail, head, order_states(6400, tail, head, coordinates))
    np.testing.assert_equal(analyze_pattern(6400, tail, head, expected.rank), expected)
