"""Stops, trips in progress, closures and OD batches, against enumerated routes."""

from collections import Counter
from itertools import product

import numpy as np
import pytest

from irl_core.errors import InputError, NoRouteError
from irl_core.matching.driven_route import DrivenRoute
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.detours import score_detour
from irl_core.models.route_choice.distribution import RouteDistribution, snap_and_connect
from irl_core.models.route_choice.multi_leg import MultiLegDistribution
from irl_core.models.route_choice.od_batch import ODBatch
from irl_core.models.route_choice.snapping import snap_waypoint
from tests.support.drawing import draw_map
from tests.support.enumeration import (
    enumerate_routes,
    enumerate_two_leg_routes,
    sum_expected_counts,
)
from tests.support.models import build_point, build_route, build_route_model


@pytest.fixture(scope="module")
def grid_map():
    picture = """
        a---b---c---d---x
        |   |   |   |
        e---f---g---h       y---z
        |   |   |   |
        i---j---k---l
    """
    ways = ["abcd", "dx", "ef", "fg", "gh", "ijkl", "aei", "bfj", "cg", "gk", "dhl", "yz"]
    return draw_map(picture, ways, [("no_right_turn", "ef", ["fg"], "gk")])


@pytest.fixture(scope="module")
def model(grid_map):
    return build_route_model(grid_map.network, 50, turn=0.3, outlier_weight=0.3)


def snap_to_tuples(drawn, waypoint, is_end=True):
    """Return the snapped location in the form that `enumerate_routes` takes."""
    location = snap_waypoint(drawn.network, waypoint, is_end=is_end)
    return list(zip(*(column.tolist() for column in location), strict=True))


def penalise_segments(model, drawn, *names, penalty=np.inf):
    segments = np.array(list(map(drawn.segment, names)))
    return apply_closures([model], Closures(segments, np.full(len(names), penalty)))[0]


def score_trip(model, segments, via=(), known_destination=None):
    route = build_route(model.network, segments)
    driven_route = DrivenRoute.from_routes(model.network, route)
    return score_detour(model, driven_route, via, known_destination)


def build_all_pairs(model, waypoints):
    indices = np.indices((len(waypoints), len(waypoints))).reshape(2, -1)
    return ODBatch.from_waypoints(model, waypoints, waypoints, *indices)


@pytest.mark.parametrize("stop", ["fg", "dx"])
def test_multi_leg_probability_is_product_of_legs(grid_map, model, stop):
    waypoints = [
        build_point(grid_map, "ef", 0.3),
        build_point(grid_map, stop, 0.6),
        build_point(grid_map, "kl", 0.5),
    ]
    locations = [snap_to_tuples(grid_map, waypoint) for waypoint in waypoints]
    leg_probabilities = enumerate_two_leg_routes(model, *locations)
    route_probabilities = Counter()
    for (first_leg, second_leg), probability in leg_probabilities.items():
        route_probabilities[first_leg + second_leg[1:]] += probability
    expected = route_probabilities.most_common()
    top_segments, top_probability = expected[0]

    distribution = snap_and_connect(model, waypoints, MultiLegDistribution)
    routes = distribution.find_top_routes(8)
    np.testing.assert_allclose(
        np.exp([route.log_probability for route in routes]),
        [probability for _, probability in expected[:8]],
        rtol=1e-3,
    )
    assert tuple(routes[0].segments) == top_segments
    assert not any("efgk" in grid_map.format_route(route.segments) for route in routes)
    expected_counts = sum_expected_counts(grid_map.network, expected)
    np.testing.assert_allclose(distribution.compute_expected_counts(), expected_counts, atol=3e-3)
    samples = distribution.sample_routes(1500, np.random.default_rng(0))
    frequencies = Counter(tuple(route.segments) for route in samples)
    assert frequencies[top_segments] / 1500 == pytest.approx(top_probability, abs=0.04)


def test_planned_stop_is_not_a_detour(grid_map, model):
    waypoints = [grid_map.segment(name) for name in ("ei", "cd", "ji")]
    [route] = snap_and_connect(model, waypoints, MultiLegDistribution).find_top_routes(1)
    without_stop = score_trip(model, route.segments)
    with_segment = score_trip(model, route.segments, [grid_map.segment("cd")])
    with_point = score_trip(model, route.segments, [build_point(grid_map, "cd")])

    log_probability = with_segment.log_probability
    assert log_probability == pytest.approx(route.log_probability)
    assert with_segment.anomaly_score == pytest.approx(with_point.anomaly_score)
    assert with_segment.anomaly_score < 4
    assert without_stop.anomaly_score > 20
    assert with_segment.extra_length_m == pytest.approx(0, abs=1)
    with pytest.raises(InputError, match=r"via\.0: the route doesn't pass"):
        score_trip(model, route.segments, [grid_map.segment("yz")])


@pytest.mark.parametrize("prefix_nodes", ["ae", "aef", "aefg", "aefbcg", "aeijkl"])
def test_prefix_probability_is_sum_over_its_completions(grid_map, model, prefix_nodes):
    destination = grid_map.segment("kl")
    prefix = tuple(grid_map.route(prefix_nodes).tolist())
    start = snap_to_tuples(grid_map, prefix[0], is_end=False)
    routes = enumerate_routes(model, start, snap_to_tuples(grid_map, destination), max_cost=34)[0]
    expected = sum(
        probability
        for (segments, *_), probability in routes.items()
        if segments[: len(prefix)] == prefix
    )
    trip = score_trip(model, prefix, known_destination=destination)
    assert trip.log_probability == pytest.approx(np.log(expected), abs=2e-3)
    assert trip.surprisals.sum() == pytest.approx(-trip.log_probability)


def test_trip_in_progress_is_scored_against_its_next_stop(grid_map, model):
    prefix = grid_map.route("eabc")
    stop = grid_map.segment("dx")
    via_stop = score_trip(model, prefix, [stop], grid_map.segment("ij"))
    to_stop = score_trip(model, prefix, known_destination=stop)
    assert via_stop.anomaly_score == to_stop.anomaly_score < 2


def test_closures_renormalise_exactly(grid_map, model):
    waypoints = [build_point(grid_map, "ef", 0.3), build_point(grid_map, "hl", 0.5)]
    closed_names = ("fg", "fe", "kl")
    locations = [snap_to_tuples(grid_map, waypoint) for waypoint in waypoints]
    expected = enumerate_routes(model, *locations, set(map(grid_map.segment, closed_names)))[0]

    closed_model = penalise_segments(model, grid_map, *closed_names)
    distribution = RouteDistribution.from_waypoints(closed_model, *waypoints)
    actual = np.exp([route.log_probability for route in distribution.find_top_routes(5)])
    np.testing.assert_allclose(actual, sorted(expected.values(), reverse=True)[:5], rtol=1e-3)
    weighted_routes = [(segments, value) for (segments, *_), value in expected.items()]
    expected_counts = sum_expected_counts(grid_map.network, weighted_routes)
    np.testing.assert_allclose(distribution.compute_expected_counts(), expected_counts, atol=1e-3)


def test_penalty_lowers_log_odds_of_routes_through_segment(grid_map):
    model = build_route_model(grid_map.network, 50)
    penalised_model = penalise_segments(model, grid_map, "fj", penalty=1.5)
    routes = [build_route(grid_map.network, grid_map.route(name)) for name in ("aefjkl", "aeijkl")]
    waypoints = [grid_map.segment("ae"), grid_map.segment("kl")]

    def compute_log_odds(route_model):
        return np.subtract(*map(route_model.compute_log_probabilities, routes))

    def compute_log_z(route_model):
        return RouteDistribution.from_waypoints(route_model, *waypoints).log_z

    assert compute_log_odds(penalised_model) == pytest.approx(compute_log_odds(model) - 1.5)
    assert compute_log_z(penalised_model) < compute_log_z(model)


@pytest.mark.parametrize("fraction", [0.2, 0.9])
def test_closure_that_disconnects_destination_gives_no_route(grid_map, model, fraction):
    """At 0.2, another road is within the fallback radius, and must not be used."""
    closed_model = penalise_segments(model, grid_map, "dx")
    waypoints = [build_point(grid_map, "ef"), build_point(grid_map, "dx", fraction)]
    with pytest.raises(NoRouteError, match="closure"):
        RouteDistribution.from_waypoints(closed_model, *waypoints)
    assert build_all_pairs(closed_model, waypoints).compute_logsums()[1] == -np.inf


@pytest.fixture(scope="module")
def waypoints(grid_map):
    """Two on one segment, two elsewhere, and a last one that is disconnected."""
    return [
        build_point(grid_map, "ef", 0.3),
        build_point(grid_map, "ef", 0.8),
        build_point(grid_map, "gk", 0.5),
        grid_map.segment("fg"),
        build_point(grid_map, "yz"),
    ]


def test_batch_logsums_and_lengths_agree_with_single_pairs(grid_map, model, waypoints):
    segment_lengths_m = grid_map.network.segments.length
    batch = build_all_pairs(model, waypoints)
    route_lengths_m = np.full(batch.pair_count, np.nan)
    for pairs, paths in batch.iterate_shortest_paths():
        step_lengths_m = (
            paths.compute_fractions(grid_map.network) * segment_lengths_m[paths.segments]
        )
        route_lengths_m[pairs] = np.add.reduceat(step_lengths_m, paths.offsets[:-1])
    logsums = batch.compute_logsums()
    for pair_index, (origin, destination) in enumerate(product(waypoints, waypoints)):
        if (origin is waypoints[-1]) != (destination is waypoints[-1]):
            assert np.isnan(route_lengths_m[pair_index])
            assert logsums[pair_index] == -np.inf
            continue
        start = snap_to_tuples(grid_map, origin, is_end=False)
        end = snap_to_tuples(grid_map, destination)
        log_z = enumerate_routes(model, start, end, max_cost=22)[1]
        assert logsums[pair_index] == pytest.approx(log_z @ model.mixture_weights, abs=1e-3)
        route = RouteDistribution.from_waypoints(model, origin, destination).find_shortest_route()
        expected_m = segment_lengths_m[route.segments[:-1]].sum() - route.start + route.end
        assert route_lengths_m[pair_index] == pytest.approx(expected_m, abs=1e-6)


@pytest.mark.parametrize("closed_names", [(), ("fg", "bc")])
def test_assigned_flow_is_sum_over_single_pairs(grid_map, model, waypoints, closed_names):
    if closed_names:
        model = penalise_segments(model, grid_map, *closed_names)
    trip_counts = np.random.default_rng(0).integers(0, 9, 25) * 1.5
    batch = build_all_pairs(model, waypoints)
    flows, logsums = batch.assign_trips(trip_counts)

    expected = np.zeros(grid_map.network.segment_count)
    pairs = product(waypoints, waypoints)
    for trip_count, logsum, pair in zip(trip_counts, logsums, pairs, strict=True):
        if logsum > -np.inf:
            distribution = RouteDistribution.from_waypoints(model, *pair)
            expected += trip_count * distribution.compute_expected_counts()
    np.testing.assert_allclose(flows, expected, atol=1e-9)
    np.testing.assert_allclose(logsums, batch.compute_logsums())


def test_assigned_flow_is_conserved_at_every_junction(town_model):
    segments = town_model.network.segments
    rng = np.random.default_rng(0)
    origins, destinations = rng.integers(town_model.network.segment_count, size=(2, 30))
    origin_indices, destination_indices = rng.integers(30, size=(2, 1200))
    trip_counts = rng.random(1200)
    batch = ODBatch.from_waypoints(
        town_model.route_choice.base_model,
        origins.tolist(),
        destinations.tolist(),
        origin_indices,
        destination_indices,
    )
    flows, logsums = batch.assign_trips(trip_counts)

    trip_counts[np.isinf(logsums)] = 0
    net_inflows = Counter()
    for nodes, inflows in (
        (segments.to_node, flows),
        (segments.from_node, -flows),
        (segments.from_node[origins[origin_indices]], trip_counts),
        (segments.to_node[destinations[destination_indices]], -trip_counts),
    ):
        for node, inflow in zip(nodes, inflows, strict=True):
            net_inflows[node] += inflow
    assert max(map(abs, net_inflows.values())) < 1e-8
    assert flows.max() > 10
