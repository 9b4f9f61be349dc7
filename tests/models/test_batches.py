"""Batched queries, against single ones and against independent formulas."""

import gc
from itertools import product

import numpy as np
import pytest

from irl_core.errors import NoRouteError
from irl_core.matching.driven_route import DrivenRoute
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.detours import (
    DetourCalibrator,
    DrivenTrip,
    compute_detour_score,
    score_detour,
    score_trips,
)
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.progress import measure_to_go, score_progress
from irl_core.models.route_choice.shortest_paths import find_shortest_paths
from irl_core.models.route_choice.snapping import Point, SnappedLocations, snap_locations
from irl_core.models.route_choice.top_routes import route_waypoints
from irl_core.utils.cancellation import CancellationToken, OperationCancelled, use_token
from irl_core.utils.object_cache import cache_by_identity
from irl_core.utils.threads import map_in_threads
from tests.support.drawing import draw_map
from tests.support.models import build_point, build_route, build_route_model


@pytest.fixture(scope="module")
def grid_map():
    picture = """
        p-q

        a-------b-------c-------d
        |       |       |       |
        |       |       |       |
        e-------f-------g-------h                              y--z
        |       |       |       |
        |       |       |       |
        i-------j-------k-------l
    """
    ways = ["abcd", "ef", "fg", "gh", "ijkl", "aei", "bfj", "cg", "gk", "dhl", "pq", "yz"]
    return draw_map(picture, ways, [("no_right_turn", "ef", ["fg"], "gk")], scale=0.5)


@pytest.fixture(scope="module")
def model(grid_map):
    return build_route_model(grid_map.network, 60, turn=0.3, outlier_weight=0.3)


@pytest.fixture(scope="module")
def pairs(grid_map):
    """Junctions, two points of one road, a stub, an island and a segment: all ordered pairs."""
    waypoints = [build_point(grid_map, name) for name in ("f", "l", "ef", "gk", "pq", "yz")]
    waypoints += [build_point(grid_map, "ef", 0.8, heading=90), grid_map.segment("fg")]
    return list(product(waypoints, waypoints))


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("closed_names", [(), ("gk", "kg")])
def test_batch_has_the_routes_of_each_single_pair(grid_map, model, pairs, k, closed_names):
    closed_segments = np.array(list(map(grid_map.segment, closed_names)), np.int32)
    [model] = apply_closures([model], Closures.from_segments(closed_segments))
    expected = []
    for index, pair in enumerate(pairs):
        try:
            routes = RouteDistribution.from_waypoints(model, *pair).find_top_routes(k)
        except NoRouteError:
            continue
        expected += [(index, route) for route in routes]
    assert 0 < len({index for index, _ in expected}) < len(pairs)

    batch = route_waypoints(model, *zip(*pairs, strict=True), k)
    assert batch.pair.tolist() == [index for index, _ in expected]
    for route, (_, expected_route) in zip(batch.list_routes(), expected, strict=True):
        assert route.segments.tolist() == expected_route.segments.tolist()
        assert route[1:4] == pytest.approx(expected_route[1:4])


def test_off_map_points_and_empty_batches_have_no_routes(grid_map, model):
    point = build_point(grid_map, "ef")
    off_map = Point(0.0, 0.0)
    assert route_waypoints(model, [off_map, point] * 20, [point, point] * 20).pair.tolist() == [
        *range(1, 40, 2)
    ]
    assert not len(route_waypoints(model, [point], [off_map]).pair)
    assert not len(route_waypoints(model, [], []).pair)


def test_threads_do_not_share_buffers(model, pairs):
    def compute_log_probabilities(_):
        return route_waypoints(model, *zip(*pairs, strict=True), 2).log_probability

    expected = compute_log_probabilities(0)
    for actual in map_in_threads(compute_log_probabilities, range(8), max_workers=4):
        np.testing.assert_array_equal(actual, expected)


def test_batch_is_cancelled_between_chunks(model, pairs):
    class LimitedToken(CancellationToken):
        check_count = 0

        def check(self):
            self.check_count += 1
            if self.check_count == 3:
                raise OperationCancelled

        def check_before_long_step(self):
            pass

    with use_token(LimitedToken()), pytest.raises(OperationCancelled):
        route_waypoints(model, *zip(*pairs * 3, strict=True))


def test_batch_has_the_scores_of_each_single_trip(grid_map, model):
    network = grid_map.network
    routes = [
        DrivenRoute.from_routes(network, build_route(network, grid_map.route(name)))
        for name in ("ab", "aefghl", "eabcgfjkl", "abcdhgcb") * 5
    ]
    batch = score_trips(model, list(map(DrivenTrip, routes)))
    for route, actual in zip(routes, batch, strict=True):
        expected = score_detour(model, route)
        assert actual[:5] == expected[:5]
        assert actual.surprisals.tolist() == expected.surprisals.tolist()
        assert actual.expected_segments.tolist() == expected.expected_segments.tolist()
        [log_probability] = model.compute_log_probabilities(route.pieces)
        assert actual.log_probability == pytest.approx(log_probability)


@pytest.mark.parametrize("name", ["ae", "aefg", "aeijfbc", "abcgfj"])
def test_running_totals_give_the_score_of_the_whole_prefix(grid_map, model, name):
    network = grid_map.network
    rng = np.random.default_rng(0)
    calibrator = DetourCalibrator.fit(rng.exponential(20, 600), rng.uniform(100, 900, 600))
    destination = build_point(grid_map, "hl")
    route = build_route(network, grid_map.route(name))
    statistics = score_detour(model, DrivenRoute.from_routes(network, route), (), destination)

    targets = snap_locations(network, [destination], is_end=True, use_fallback_radius=True)
    states = route.compute_states(network)
    [score] = score_progress(
        calibrator,
        *measure_to_go(model, states[:1], states[-1:], targets),
        route.compute_costs(model.costs.turn),
        network.segments.length[route.segment[1:]].sum(keepdims=True),
    )
    assert score == pytest.approx(compute_detour_score(calibrator, statistics))


def test_calibrator_interpolates_between_bins():
    rng = np.random.default_rng(0)
    calibrator = DetourCalibrator.fit(rng.exponential(5, 900), rng.uniform(0, 9000, 900))
    scores = rng.uniform(0, 12, 50)
    lengths_m = rng.uniform(0, 10_000, 50)
    expected = []
    for score, length_m in zip(scores, lengths_m, strict=True):
        quantiles = [
            np.interp(np.log(length_m + 500), calibrator.log_length_m, level_quantiles)
            for level_quantiles in calibrator.quantiles.T
        ]
        expected.append(np.interp(score, quantiles, np.linspace(0, 0.99, 100)))
    np.testing.assert_allclose(calibrator.compute_scores(scores, lengths_m), expected)


def test_cached_value_lives_as_long_as_its_owner():
    class Owner:
        instance_count = 0

        def __init__(self):
            Owner.instance_count += 1

        def __del__(self):
            Owner.instance_count -= 1

    get_value = cache_by_identity(lambda _: Owner())
    owner = Owner()
    assert get_value(owner) is get_value(owner)
    assert Owner.instance_count == 2
    del owner
    gc.collect()
    assert Owner.instance_count == 0


def test_paths_that_share_a_destination_equal_those_traced_alone(town_model):
    model = get_kernel_model(town_model.route_choice.base_model)
    network = town_model.network
    rng = np.random.default_rng(0)
    segments = rng.integers(network.segment_count, size=20).repeat(2)  # two points on each
    offsets_m = rng.random(40) * network.segments.length[segments]
    locations = SnappedLocations.on_states(segments, offsets_m)
    destinations, origins = np.indices((10, 40)).reshape(2, -1)
    connected, paths = find_shortest_paths(model, locations, locations, origins, destinations)
    assert len(connected) > 300
    for index, pair in enumerate(connected):
        ends = origins[[pair]], destinations[[pair]]
        _, expected = find_shortest_paths(model, locations, locations, *ends)
        np.testing.assert_equal(paths.get_extent(index), expected.get_extent(0))
