import numpy as np
import pytest

from irl_core.errors import DivergenceError
from irl_core.solver import Factors, analyze_pattern, factorise, find_stale_fronts, refactorise
from irl_core.solver.frontal import allocate_aligned_zeros
from irl_core.utils.archive import read_archive, write_archive
from tests.solver.test_solver import ArcList, analyze_graph, build_random_graph


@pytest.fixture(scope="module")
def grid():
    """A graph whose tree has stored and unstored update matrices below its top separators."""
    states = np.arange(100 * 100, dtype=np.int32).reshape(100, 100)
    first = np.concatenate([states[:-1].ravel(), states[:, :-1].ravel()])
    second = np.concatenate([states[1:].ravel(), states[:, 1:].ravel()])
    tail = np.concatenate([first, second])
    head = np.concatenate([second, first])
    graph = ArcList(states.size, tail, head, np.random.default_rng(0).uniform(1.4, 2, len(tail)))
    return graph, analyze_graph(graph)


def assert_identical(actual, expected):
    for name in Factors._fields:
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


def check_successive_changes(graph, symbolic, factors, seed):
    """Close, penalise and restore arcs. Compare all results at the end, to detect aliasing."""
    rng = np.random.default_rng(seed)
    history = [(graph.cost, factors)]
    for arc_count in (1, 3, 40, 0):
        costs, factors = history[-1]
        arcs = rng.integers(len(costs), size=arc_count)
        costs = costs.copy()
        costs[arcs] = graph.cost[arcs] + rng.choice([np.inf, np.inf, 0.5, 0], arc_count)
        stale_fronts = find_stale_fronts(symbolic, graph.tail[arcs], graph.head[arcs])
        history.append((costs, refactorise(symbolic, factors, costs, stale_fronts)))
    for costs, factors in history:
        assert_identical(factors, factorise(symbolic, costs, max_product=factors.max_product))


@pytest.mark.parametrize("max_product", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_refactorisation_equals_factorisation(seed, max_product):
    graph = build_random_graph(seed)
    symbolic = analyze_graph(graph)
    factors = factorise(symbolic, graph.cost, max_product=max_product)
    check_successive_changes(graph, symbolic, factors, seed)


@pytest.mark.parametrize("max_product", [False, True])
def test_refactorisation_of_mapped_factors_equals_factorisation(grid, tmp_path, max_product):
    graph, symbolic = grid
    factors = factorise(symbolic, graph.cost, max_product=max_product)
    write_archive(tmp_path / "factors", "factors", factors._asdict(), compress=False)
    factors = read_archive(tmp_path / "factors", "factors", lambda document: Factors(**document))
    check_successive_changes(graph, symbolic, factors, seed=0)


def test_one_arc_makes_few_fronts_stale(grid):
    graph, symbolic = grid
    for arc in range(0, len(graph.cost), 997):
        stale_fronts = find_stale_fronts(symbolic, graph.tail[[arc]], graph.head[[arc]])
        assert 0 < stale_fronts.mean() < 1 / 15


def test_factors_do_not_depend_on_the_thread_count(grid, monkeypatch):
    graph, symbolic = grid
    expected = factorise(symbolic, graph.cost)
    for thread_count in (1, 5):
        stacks = allocate_aligned_zeros(thread_count * symbolic.stack_size)
        stacks = stacks.reshape(thread_count, -1)
        monkeypatch.setattr("irl_core.solver.numeric.allocate_stacks", lambda _, s=stacks: s)
        assert_identical(factorise(symbolic, graph.cost), expected)


@pytest.mark.parametrize("cost", [-2.0, np.nan])
def test_divergent_or_invalid_cost_is_refused(cost):
    tail = np.int32([0, 1])
    head = np.int32([1, 0])
    symbolic = analyze_pattern(2, tail, head)
    factors = factorise(symbolic, np.ones(2))
    stale_fronts = find_stale_fronts(symbolic, tail[:1], head[:1])
    with pytest.raises(DivergenceError):
        refactorise(symbolic, factors, np.array([cost, 1.0]), stale_fronts)
