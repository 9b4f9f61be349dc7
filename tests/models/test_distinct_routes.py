"""Merged snap variants and alternatives, against enumerated walks."""

from collections import Counter, defaultdict
from itertools import combinations

import numpy as np
import pytest

from irl_core.models.route_choice.alternatives import find_alternatives
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.distribution import RouteDistribution, snap_and_connect
from irl_core.models.route_choice.multi_leg import MultiLegDistribution
from irl_core.models.route_choice.snapping import Point, snap_waypoints
from tests.support.drawing import draw_map, to_lat_lon
from tests.support.enumeration import enumerate_routes, enumerate_two_leg_routes
from tests.support.models import build_point, build_route_model


def build_model(drawn, outlier_weight=0.3, closed_names=()):
    model = build_route_model(drawn.network, 60, turn=0.3, outlier_weight=outlier_weight)
    closed_segments = np.array(list(map(drawn.segment, closed_names)), np.int32)
    return apply_closures([model], Closures.from_segments(closed_segments))[0]


def build_distribution(drawn, model, names):
    """`names` are waypoints: a junction such as "f", or the middle of a road such as "fg"."""
    waypoints = [build_point(drawn, name) for name in names]
    factory = RouteDistribution if len(names) == 2 else MultiLegDistribution
    return snap_and_connect(model, waypoints, factory)


def get_driven_pieces(network, segments, start_m, end_m):
    """Return (segment, whole metres) for each step that drives a metre or more."""
    lengths_m = network.segments.length[list(segments)]
    lengths_m[-1] = end_m
    lengths_m[0] -= start_m
    return tuple(
        (int(segment), round(length_m))
        for segment, length_m in zip(segments, lengths_m, strict=True)
        if length_m >= 1
    )


def get_route_pieces(network, route):
    return get_driven_pieces(network, route.segments, route.start, route.end)


def enumerate_geometries(drawn, model, names):
    """Return the probability of each line on the ground, summed over the walks that drive it."""
    network = drawn.network
    waypoints = [build_point(drawn, name) for name in names]
    locations = [
        list(zip(*(column.tolist() for column in location), strict=True))
        for location in snap_waypoints(network, waypoints, use_fallback_radius=False)
    ]
    start_offsets, end_offsets = (
        {segment: offset_m for segment, offset_m, _ in location}
        for location in (locations[0], locations[-1])
    )
    if len(names) == 2:
        closed_segments = () if model.closed is None else np.flatnonzero(model.closed).tolist()
        walks = enumerate_routes(model, *locations, closed_segments, max_cost=24)[0]
        weighted_walks = [(segments, value) for (segments, *_), value in walks.items()]
    else:
        legs = enumerate_two_leg_routes(model, *locations, min_probability=1e-6)
        weighted_walks = [(first + second[1:], value) for (first, second), value in legs.items()]
    probabilities = Counter()
    for segments, probability in weighted_walks:
        extent = segments, start_offsets[segments[0]], end_offsets[segments[-1]]
        probabilities[get_driven_pieces(network, *extent)] += probability
    return probabilities


def compute_overlap(first_pieces, second_pieces):
    first_m, second_m = defaultdict(float), defaultdict(float)
    for driven_m, pieces in ((first_m, first_pieces), (second_m, second_pieces)):
        for segment, length_m in pieces:
            driven_m[segment] += length_m
    shared_m = sum(min(length_m, second_m[segment]) for segment, length_m in first_m.items())
    return shared_m / max(sum(first_m.values()), sum(second_m.values()))


@pytest.mark.parametrize("k", [1, 6])
@pytest.mark.parametrize(
    ("names", "outlier_weight", "closed_names"),
    [
        (("e", "k"), 0.3, ()),
        (("f", "h"), 0.0, ()),
        (("f", "g"), 0.3, ()),
        (("ae", "g"), 0.3, ()),
        (("f", "kl"), 0.3, ("fg", "ef")),
        (("f", "g", "kl"), 0.3, ()),
        (("ae", "fg", "k"), 0.3, ()),
    ],
)
def test_top_routes_are_the_most_probable_geometries(
    grid_map, names, outlier_weight, closed_names, k
):
    model = build_model(grid_map, outlier_weight, closed_names)
    expected = enumerate_geometries(grid_map, model, names)
    routes = build_distribution(grid_map, model, names).find_top_routes(k)
    geometries = [get_route_pieces(grid_map.network, route) for route in routes]
    probabilities = np.exp([route.log_probability for route in routes])

    assert len(set(geometries)) == k
    top_probabilities = [probability for _, probability in expected.most_common(k)]
    np.testing.assert_allclose(probabilities, top_probabilities, rtol=0.01)
    np.testing.assert_allclose(probabilities, [expected[line] for line in geometries], rtol=0.01)


def test_two_roads_between_the_same_junctions_stay_distinct():
    picture = """
            p---q
            |   |
        o---a---b---z
            |
            s
    """
    drawn = draw_map(picture, ["oa", "ab", "apqb", "bz", "as"])
    distribution = build_distribution(drawn, build_model(drawn), ("a", "bz"))
    direct_route, longer_route = distribution.find_top_routes(2)
    lengths_m = [
        sum(length_m for _, length_m in get_route_pieces(drawn.network, route))
        for route in (direct_route, longer_route)
    ]
    assert lengths_m == [150, 350]


def test_approaches_of_a_few_metres_to_one_junction_are_merged(grid_map):
    # Beside a corner, the point snaps 20 m along two roads, and not to the junction.
    lat, lon = to_lat_lon(grid_map.position("f") + np.array([-20, 20]))
    model = build_model(grid_map, outlier_weight=0)
    distribution = RouteDistribution.from_waypoints(model, Point(lat, lon), grid_map.segment("gh"))
    first_route, second_route = distribution.find_top_routes(2)
    walks = distribution.sample_routes(100, np.random.default_rng(0))
    probabilities = {
        grid_map.format_route(walk.segments): np.exp(walk.log_probability) for walk in walks
    }

    assert grid_map.format_route(first_route.segments)[1:] == "fgh"
    assert grid_map.format_route(second_route.segments)[1:] != "fgh"
    expected = probabilities["efgh"] + probabilities["bfgh"]
    assert np.exp(first_route.log_probability) == pytest.approx(expected)


@pytest.mark.parametrize("max_overlap", [0.0, 0.3, 0.7, 1.0])
@pytest.mark.parametrize(
    ("names", "closed_names"),
    [(("e", "h"), ()), (("ae", "kl"), ("jk",)), (("e", "cg", "l"), ())],
)
def test_corridors_agree_with_enumeration(grid_map, names, closed_names, max_overlap):
    network = grid_map.network
    model = build_model(grid_map, closed_names=closed_names)
    distribution = build_distribution(grid_map, model, names)
    alternatives = find_alternatives(network, distribution, 3, max_overlap)
    geometries = [get_route_pieces(network, route) for route, _ in alternatives]
    probabilities = [np.exp(route.log_probability) for route, _ in alternatives]
    corridors = [alternative.corridor_probability for alternative in alternatives]

    assert geometries[0] == get_route_pieces(network, distribution.find_top_routes(1)[0])
    assert probabilities == sorted(probabilities, reverse=True)
    assert all(compute_overlap(*pair) <= max_overlap for pair in combinations(geometries, 2))
    assert sum(corridors) <= 1 + 1e-9
    assert all(np.array(corridors) >= np.array(probabilities) - 1e-12)
    if max_overlap >= 0.7:
        assert len(alternatives) >= 2
    # Equal overlaps are common on a grid, so a tied route only bounds each corridor.
    lower_bounds = np.zeros(len(geometries))
    upper_bounds = np.zeros(len(geometries))
    for line, probability in enumerate_geometries(grid_map, model, names).items():
        if probability > 1e-5:
            overlaps = np.array([compute_overlap(line, geometry) for geometry in geometries])
            is_closest = overlaps >= max(overlaps.max(), max_overlap) - 1e-3
            upper_bounds += probability * is_closest
            if is_closest.sum() == 1 and (
                overlaps.max() > max_overlap + 1e-3 or line in geometries
            ):
                lower_bounds += probability * is_closest
    assert all(lower_bounds - 0.03 <= corridors)
    assert all(corridors <= upper_bounds + 0.03)


def test_each_alternative_is_the_most_probable_admissible_route(grid_map):
    names = ("ae", "kl")
    model = build_model(grid_map)
    expected = {}
    for line, probability in enumerate_geometries(grid_map, model, names).most_common(20):
        if len(expected) < 3 and all(compute_overlap(line, listed) <= 0.55 for listed in expected):
            expected[line] = probability
    distribution = build_distribution(grid_map, model, names)
    alternatives = find_alternatives(grid_map.network, distribution, 3, 0.55)
    assert [get_route_pieces(grid_map.network, route) for route, _ in alternatives] == [*expected]


def test_max_overlap_of_one_gives_the_top_routes(grid_map):
    distribution = build_distribution(grid_map, build_model(grid_map), ("e", "h"))
    alternatives = find_alternatives(grid_map.network, distribution, 5, 1.0)
    expected = [route.log_probability for route in distribution.find_top_routes(5)]
    assert [route.log_probability for route, _ in alternatives] == expected


def test_improbable_alternative_is_listed_and_a_loop_is_not():
    picture = """
            p-------q
            |       |
            |       |
        o---a---b---c---z
                |
                s
    """
    drawn = draw_map(picture, ["oa", "abc", "apqc", "cz", "bs"])
    model = build_route_model(drawn.network, metres_per_nat=15, u_turn=0)
    distribution = build_distribution(drawn, model, ("oa", "cz"))
    alternatives = find_alternatives(drawn.network, distribution, 2, 0.8)
    assert [drawn.format_route(route.segments) for route, _ in alternatives] == ["oabcz", "oacz"]
    assert alternatives[1].corridor_probability < 1e-6


def test_identical_endpoints_give_one_alternative(grid_map):
    distribution = build_distribution(grid_map, build_model(grid_map), ("f", "f"))
    [(route, corridor_probability)] = find_alternatives(grid_map.network, distribution, 1, 0.8)
    assert get_route_pieces(grid_map.network, route) == ()
    assert 0.9 < corridor_probability <= 1
