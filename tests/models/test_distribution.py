from collections import Counter

import numpy as np
import pytest
from scipy import stats

from irl_core.errors import NoRouteError, NoSegmentError
from irl_core.models.route_choice.distribution import RouteDistribution
from irl_core.models.route_choice.od_batch import ODBatch
from irl_core.models.route_choice.snapping import Point
from tests.support import oracles
from tests.support.drawing import draw_map
from tests.support.models import (
    build_point,
    build_route,
    build_route_model,
    compute_route_likelihood,
)

ONE_WAY = {"oneway": "yes"}
LADDER_ROUTES = ("oabcfz", "oabefz", "oadefz")


def draw_ladder_map(scale=1.0):
    """Return a map whose only routes from o to z are `LADDER_ROUTES`, of equal length."""
    picture = """
        o---a---b---c
            |   |   |
            d---e---f---z
    """
    ways = dict.fromkeys(["oabc", "defz", "ad", "be", "cf"], ONE_WAY)
    return draw_map(picture, ways, scale=scale)


def format_routes(drawn, routes):
    return [drawn.format_route(route.segments) for route in routes]


def test_three_routes_of_equal_cost_have_equal_probability():
    drawn = draw_ladder_map()
    model = build_route_model(drawn.network, 1e6)
    distribution = RouteDistribution.from_waypoints(model, drawn.segment("oa"), drawn.segment("fz"))
    routes = distribution.find_top_routes(10)
    assert set(format_routes(drawn, routes)) == set(LADDER_ROUTES)
    np.testing.assert_allclose(
        np.exp([route.log_probability for route in routes]), 1 / 3, rtol=1e-6
    )


def test_destination_behind_origin_is_reached_round_the_block():
    picture = """
        a-------b
        |       |
        d-------c
    """
    drawn = draw_map(picture, dict.fromkeys(["ab", "bc", "cd", "da"], ONE_WAY))
    model = build_route_model(drawn.network)
    upstream = build_point(drawn, "ab", 0.4)
    downstream = build_point(drawn, "ab", 0.6)
    backward = RouteDistribution.from_waypoints(model, downstream, upstream)
    forward = RouteDistribution.from_waypoints(model, upstream, downstream)

    assert format_routes(drawn, backward.find_top_routes(2)) == ["abcdab", "abcdabcdab"]
    assert format_routes(drawn, forward.find_top_routes(2)) == ["ab", "abcdab"]
    no_extra_lap = 1 - np.exp(-6)  # a lap costs 6 nats, so the number of laps is geometric
    for distribution in (backward, forward):
        [route] = distribution.find_top_routes(1)
        assert np.exp(route.log_probability) == pytest.approx(no_extra_lap, rel=1e-5)
    samples = backward.sample_routes(50, np.random.default_rng(0))
    assert all(len(route.segments) > 1 for route in samples)
    expected_count = backward.compute_expected_counts()[drawn.segment("cd")]
    assert expected_count == pytest.approx(1 / no_extra_lap, rel=1e-5)


def enumerate_walk_probabilities(model, origin, destination):
    """Return the probabilities of the walks between two segments, in descending order."""
    network = model.network
    tails, heads = network.turns.tail, network.turns.head
    end_states = network.get_states(np.array([destination]))[0]
    outlier_costs = model.components[1].costs.turn
    walks = [
        list(walk)
        for end_state in end_states
        for walk in oracles.enumerate_walks(tails, heads, outlier_costs, origin, end_state, 30)
    ]
    probabilities = np.zeros(len(walks))
    for component, weight in zip(model.components, model.mixture_weights, strict=True):
        turn_costs = component.costs.turn
        inverse = oracles.compute_dense_inverse(network.state_count, tails, heads, turn_costs)
        z = inverse[origin, end_states].sum()
        probabilities += [weight * np.exp(-turn_costs[walk].sum()) / z for walk in walks]
    return np.sort(probabilities)[::-1]


@pytest.mark.parametrize("segment_names", [("ae", "kl"), ("ef", "fg"), ("bc", "bc")])
def test_top_routes_and_likelihood_agree_with_enumeration(grid_map, segment_names):
    model = build_route_model(grid_map.network, 50, turn=0.3, outlier_weight=0.3)
    origin, destination = map(grid_map.segment, segment_names)
    expected = np.log(enumerate_walk_probabilities(model, origin, destination)[:12])

    routes = RouteDistribution.from_waypoints(model, origin, destination).find_top_routes(12)
    np.testing.assert_allclose([route.log_probability for route in routes], expected, atol=1e-9)
    for route in routes:
        walk = build_route(grid_map.network, route.segments)
        likelihood = compute_route_likelihood(model, walk)
        total_surprisal = likelihood.surprisals.sum() + likelihood.stop_surprisal
        [batch_log_probability] = model.compute_log_probabilities(walk)
        assert likelihood.log_probability == pytest.approx(route.log_probability, abs=1e-9)
        assert batch_log_probability == pytest.approx(route.log_probability, abs=1e-9)
        assert total_surprisal == pytest.approx(-likelihood.log_probability, abs=1e-9)
        assert "efgk" not in grid_map.format_route(route.segments)


@pytest.mark.parametrize("endpoints", [(("ef", 0.3), ("kl", 0.5)), (("fg", 0.2), ("fg", 0.9))])
def test_samples_agree_with_top_routes_and_expected_counts(grid_map, endpoints):
    model = build_route_model(grid_map.network, 150, turn=0.5, u_turn=2, outlier_weight=0.3)
    waypoints = [build_point(grid_map, name, fraction) for name, fraction in endpoints]
    distribution = RouteDistribution.from_waypoints(model, *waypoints)
    sample_count = 4000
    samples = distribution.sample_routes(sample_count, np.random.default_rng(0))

    frequencies = Counter(format_routes(grid_map, samples))
    top_routes = [
        route
        for route in distribution.find_top_routes(30)
        if route.log_probability > np.log(10 / sample_count)
    ]
    expected = sample_count * np.exp([route.log_probability for route in top_routes])
    observed = np.array([frequencies[name] for name in format_routes(grid_map, top_routes)])
    result = stats.chisquare(
        [*observed, sample_count - observed.sum()], [*expected, sample_count - expected.sum()]
    )
    assert result.pvalue > 0.001
    segments = np.concatenate([route.segments for route in samples])
    mean_counts = np.bincount(segments, minlength=grid_map.network.segment_count) / sample_count
    np.testing.assert_allclose(distribution.compute_expected_counts(), mean_counts, atol=0.035)


@pytest.mark.parametrize(("heading", "expected"), [(None, "fg"), (90, "fg"), (270, "gf")])
def test_heading_selects_direction(grid_map, heading, expected):
    model = build_route_model(grid_map.network)
    origin = build_point(grid_map, "fg", heading=heading)
    destination = build_point(grid_map, "gh")
    [route] = RouteDistribution.from_waypoints(model, origin, destination).find_top_routes(1)
    assert grid_map.format_route(route.segments)[:2] == expected
    assert route.start == pytest.approx(50, abs=0.1)


def test_disconnected_road_falls_back_to_nearby_road_but_not_to_distant_one():
    picture = """
        p-q

        a---------b---------c                                        x--y
    """
    drawn = draw_map(picture, ["pq", "ab", "bc", "xy"], scale=0.3)
    model = build_route_model(drawn.network)
    near_island, ab, bc, far_island = (
        build_point(drawn, name) for name in ("pq", "ab", "bc", "xy")
    )
    distribution = RouteDistribution.from_waypoints(model, near_island, bc)
    assert format_routes(drawn, distribution.find_top_routes(1)) == ["abc"]
    with pytest.raises(NoRouteError):
        RouteDistribution.from_waypoints(model, ab, far_island)
    with pytest.raises(NoSegmentError):
        RouteDistribution.from_waypoints(model, Point(45.1, 7.0), ab)

    indices = np.arange(2)
    batch = ODBatch.from_waypoints(model, [near_island, ab], [bc, far_island], indices, indices)
    assert batch.compute_logsums() == pytest.approx([distribution.log_z[0], -np.inf])


def test_100_km_route_has_exact_log_probability():
    drawn = draw_ladder_map(scale=200)
    model = build_route_model(drawn.network, metres_per_nat=20)
    routes = [build_route(drawn.network, drawn.route(name)) for name in LADDER_ROUTES]
    costs = np.array([route.compute_costs(model.costs.turn)[0] for route in routes])
    assert costs.min() > 3000
    actual = [compute_route_likelihood(model, route).log_probability for route in routes]
    np.testing.assert_allclose(actual, -costs - np.logaddexp.reduce(-costs), atol=1e-9)


def test_ramp_outside_main_component_has_routes():
    drawn = draw_map("a---b---c---d", {"ab": ONE_WAY, "bcd": {}})
    model = build_route_model(drawn.network)
    ramp, road = drawn.segment("ab"), drawn.segment("bd")
    assert RouteDistribution.from_waypoints(model, ramp, road).find_top_routes(1)
    with pytest.raises(NoRouteError):
        RouteDistribution.from_waypoints(model, road, ramp)
