"""Defects of real traces. Those that the readers handle are tested in tests/ingest."""

import numpy as np
import pytest

from irl_core.matching.results import BreakReason, Status
from irl_core.network.tags.car import Flag
from tests.support.drawing import draw_map
from tests.support.driving import (
    BLOCKS_PICTURE,
    BLOCKS_WAYS,
    build_fixes,
    build_training_set,
    format_pieces,
    get_unmatched_fixes,
    match_trace,
    simulate_drive,
)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("interval_s", [1, 15])
def test_drift_of_parked_vehicle_creates_no_loop(blocks_map, seed, interval_s):
    rng = np.random.default_rng(seed)
    points = simulate_drive(blocks_map, "abcde", every=8 * interval_s)
    stop_index = len(points) // 2 + seed % 2
    drift = np.zeros((60, 2))
    for index in range(1, 60):
        drift[index] = 0.85 * drift[index - 1] + rng.normal(0, 3.5, 2)
    trace = np.vstack([points[:stop_index], points[stop_index] + drift, points[stop_index + 1 :]])
    matches = match_trace(blocks_map, build_fixes(trace, interval_s))
    assert format_pieces(blocks_map, matches) == ["abcde"]


def test_backward_noise_at_low_speed_creates_no_u_turn(blocks_map):
    x = np.linspace(20, 380, 120) + np.random.default_rng(0).normal(0, 6, 120)
    matches = match_trace(blocks_map, build_fixes(np.column_stack([x, np.zeros(120)])))
    assert format_pieces(blocks_map, matches) == ["abc"]


def test_repeated_fixes_create_no_gap(blocks_map):
    points = simulate_drive(blocks_map, "abchij")
    repeat_counts = np.where(np.arange(len(points)) == 6, 200, 1)
    matches = match_trace(blocks_map, build_fixes(points.repeat(repeat_counts, axis=0)))
    assert format_pieces(blocks_map, matches) == ["abchij"]
    assert get_unmatched_fixes(matches) == {}


@pytest.fixture(scope="module")
def map_with_distant_road():
    return draw_map(BLOCKS_PICTURE + "\n" * 80 + "    y-------z", [*BLOCKS_WAYS, "yz", "fy"])


@pytest.mark.parametrize("interval_s", [5, 60, np.nan])
@pytest.mark.parametrize("outlier_index", [0, 7, 15])
@pytest.mark.parametrize("location", ["null island", "off road", "distant road"])
def test_single_outlier_is_unmatched_and_other_fixes_match(
    map_with_distant_road, interval_s, outlier_index, location
):
    if np.isnan(interval_s) and location == "distant road" and outlier_index != 7:
        pytest.skip("without times, a long first or last step may be that of a simplified line")
    drawn = map_with_distant_road
    points = simulate_drive(drawn, "abcde")
    points[outlier_index] = drawn.position("yz") if location == "distant road" else (400, 500)
    fixes = build_fixes(points, interval_s)
    if location == "null island":
        fixes.lat[outlier_index] = fixes.lon[outlier_index] = 0
    matches = match_trace(drawn, fixes)
    assert format_pieces(drawn, matches) == ["abcde"]
    assert list(get_unmatched_fixes(matches)) == [outlier_index]


def test_status_distinguishes_outliers_from_fixes_without_road(blocks_map):
    points = simulate_drive(blocks_map, "abcde")
    points[3] = (5000, 0)
    points[8] += (60, 90)
    points[13] = (700, -200)
    statuses = get_unmatched_fixes(match_trace(blocks_map, build_fixes(points)))
    assert statuses == {3: Status.WILD, 8: Status.NO_ROAD, 13: Status.WILD}


def test_fix_on_disconnected_road_is_off_route():
    drawn = draw_map("a-------b-------c\n\n      y---z", ["abc", "yz"])
    points = simulate_drive(drawn, "abc")
    points[4] = drawn.position("yz")
    assert get_unmatched_fixes(match_trace(drawn, build_fixes(points))) == {4: Status.OFF_ROUTE}


def test_signal_loss_at_driving_speed_is_bridged():
    drawn = draw_map(BLOCKS_PICTURE, BLOCKS_WAYS, scale=5)
    points = simulate_drive(drawn, "abcde", every=100)
    has_signal = np.abs(points[:, 0] - 2000) > 1400
    fixes = build_fixes(points[has_signal], time=10.0 * np.flatnonzero(has_signal))
    assert format_pieces(drawn, match_trace(drawn, fixes)) == ["abcde"]


def test_long_interval_splits_trip_at_gap(blocks_map):
    points = np.vstack([simulate_drive(blocks_map, "abc"), simulate_drive(blocks_map, "jih")])
    times = 5.0 * np.arange(16) + np.repeat([0, 3600], 8)
    matches = match_trace(blocks_map, build_fixes(points, time=times))
    assert format_pieces(blocks_map, matches) == ["abc", "jih"]
    assert matches.pieces["break_reason"].tolist() == [BreakReason.START, BreakReason.GAP]


@pytest.mark.parametrize("nodes", ["abcdcb", "bchgbc", "gbchgbc"])
def test_real_u_turns_and_round_trips_are_preserved(blocks_map, nodes):
    matches = match_trace(blocks_map, build_fixes(simulate_drive(blocks_map, nodes)))
    assert format_pieces(blocks_map, matches) == [nodes]
    assert (np.diff(matches.fixes["step"]) >= 0).all()


@pytest.mark.parametrize("interval_s", [2, 5, 15])
def test_driving_against_one_way_creates_no_detour(interval_s):
    ways = {name: {} for name in ("abc", "de", *BLOCKS_WAYS[1:])} | {"dc": {"oneway": "yes"}}
    drawn = draw_map(BLOCKS_PICTURE, ways)
    fixes = build_fixes(simulate_drive(drawn, "fabcdej", every=7 * interval_s), interval_s)
    matches = match_trace(drawn, fixes)
    assert matches.pieces["break_reason"].tolist() == [BreakReason.START, BreakReason.NO_ROUTE]
    assert set(get_unmatched_fixes(matches).values()) <= {Status.OFF_ROUTE}
    segments = build_training_set(drawn, fixes).routes.segment
    visited_nodes = set("".join(drawn.format_route(np.array([segment])) for segment in segments))
    assert not {"h", "i"} & visited_nodes


def test_stop_within_trip_is_neither_destination_nor_detour(blocks_map):
    points = simulate_drive(blocks_map, "abchij")
    stationary_points = points[5] + np.random.default_rng(0).normal(0, 4, (240, 2))
    fixes = build_fixes(np.vstack([points[:5], stationary_points, points[5:]]))
    routes = build_training_set(blocks_map, fixes).routes
    assert routes.route_count == 1
    assert blocks_map.format_route(routes.segment) == "abchij"


def test_unmatched_end_is_not_a_destination(blocks_map):
    points = simulate_drive(blocks_map, "abcde")
    off_map_points = points[-1] + np.arange(2, 8)[:, None] * [50, 50]
    leaving_fixes = build_fixes(np.vstack([points, off_map_points]))
    assert list(get_unmatched_fixes(match_trace(blocks_map, leaving_fixes))) == list(range(16, 22))
    trips = build_training_set(blocks_map, build_fixes(points), leaving_fixes)
    assert trips.end_observed.tolist() == [True, False]


@pytest.fixture(scope="module")
def tunnel_map():
    """A fast tunnel of 1,500 m from b to c, and a slower surface road 4 m beside it."""
    west = " " * 200
    picture = f"a{west}b{' ' * 749}c{west}d\n{west}{' ' * 30}e{' ' * 690}f"
    ways = {
        "ab": {"highway": "primary"},
        "bc": {"highway": "trunk", "tunnel": "yes", "maxspeed": "70"},
        "befc": {"highway": "secondary", "maxspeed": "50"},
        "cd": {"highway": "primary"},
    }
    return draw_map(picture, ways, scale=0.08)


def count_tunnel_trips(drawn, traces):
    is_tunnel = (drawn.network.segments.flags & Flag.TUNNEL) != 0
    return sum(is_tunnel[match_trace(drawn, fixes).states].any() for fixes in traces)


@pytest.mark.parametrize("interval_s", [1, 10, 30])
def test_steady_fixes_above_tunnel_match_surface_road(tunnel_map, interval_s):
    rng = np.random.default_rng(0)
    points = simulate_drive(tunnel_map, "abefcd", every=9 * interval_s)
    traces = [build_fixes(points + rng.normal(0, 6, points.shape), interval_s) for _ in range(20)]
    assert count_tunnel_trips(tunnel_map, traces) == 0


def test_signal_loss_between_portals_matches_tunnel(tunnel_map):
    points = simulate_drive(tunnel_map, "abcd", every=75)
    x = points[:, 0]
    has_signal = (x < tunnel_map.positions["b"][0] + 20) | (x > tunnel_map.positions["c"][0])
    fixes = build_fixes(points[has_signal], time=4.0 * np.flatnonzero(has_signal))
    assert count_tunnel_trips(tunnel_map, [fixes]) == 1


def test_dead_reckoned_fixes_match_tunnel_with_no_road_above():
    ways = {"ab": {}, "bc": {"tunnel": "yes"}, "cd": {}}
    drawn = draw_map("a---b---------------c---d", ways, scale=4)
    matches = match_trace(drawn, build_fixes(simulate_drive(drawn, "abcd")))
    assert format_pieces(drawn, matches) == ["abcd"]
    assert get_unmatched_fixes(matches) == {}
