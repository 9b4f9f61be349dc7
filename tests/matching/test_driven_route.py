"""U-turns in mid-block, and the bridges across wrong-way driving and banned turns."""

import numpy as np
import pytest

from irl_core.matching.driven_route import DrivenRoute
from irl_core.matching.relaxed_paths import RelaxedGraph
from irl_core.matching.results import BreakReason
from tests.support.drawing import draw_map
from tests.support.driving import (
    BLOCKS_PICTURE,
    build_fixes,
    build_training_set,
    build_trips,
    format_pieces,
    get_unmatched_fixes,
    match_batch,
    match_trace,
    simulate_drive,
)

SPLIT_WAYS = ["abc", "cd", "de", "fghij", "af", "bg", "ch", "di", "ej"]


def simulate_fixes(drawn, nodes, interval_s, seed=0):
    points = simulate_drive(drawn, nodes, every=8 * interval_s)
    noise = np.random.default_rng(seed).normal(0, 3, points.shape)
    return build_fixes(points + noise, interval_s)


def build_driven_route(drawn, fixes):
    return DrivenRoute.from_matches(RelaxedGraph(drawn.network), match_trace(drawn, fixes), fixes)


def spell_training_routes(drawn, fixes):
    routes = build_training_set(drawn, fixes).routes
    return [drawn.format_route(routes.get_segments(index)) for index in range(routes.route_count)]


@pytest.fixture(scope="module")
def rural_map():
    """The point x is 200 m into the 1,000 m from b to c, and is not a node of the road."""
    picture = """
               d



        a------b-x-------c
    """
    return draw_map(picture, ["abc", "bd"], scale=4)


@pytest.fixture(scope="module")
def banned_turn_map():
    return draw_map(BLOCKS_PICTURE, SPLIT_WAYS, [("no_right_turn", "abc", "c", "ch")])


@pytest.mark.parametrize("interval_s", [1, 5, 15])
def test_mid_block_u_turn_gives_one_piece_of_the_driven_length(rural_map, interval_s):
    fixes = simulate_fixes(rural_map, "abxbd", interval_s)
    batch = match_batch(rural_map.network, build_trips(fixes))
    assert format_pieces(rural_map, batch.matches) == ["abcbd"]
    assert get_unmatched_fixes(batch.matches) == {}
    assert batch.lengths[0] == pytest.approx(700 + 2 * 200 + 800 - 40, abs=20 + 8 * interval_s)

    [line] = build_driven_route(rural_map, fixes).build_lines(rural_map.network)
    x, y = rural_map.network.projection.project(line[:, 1], line[:, 0])
    assert np.hypot(np.diff(x), np.diff(y)).sum() == pytest.approx(batch.lengths[0], rel=0.003)


def test_training_route_is_split_at_a_mid_block_u_turn(rural_map):
    fixes = simulate_fixes(rural_map, "abxbd", 5)
    assert spell_training_routes(rural_map, fixes) == ["abc", "cbd"]


def test_u_turn_at_a_junction_keeps_whole_segments(blocks_map):
    fixes = simulate_fixes(blocks_map, "abcdcb", 1)
    assert build_driven_route(blocks_map, fixes).length_m == pytest.approx(960, abs=15)


@pytest.mark.parametrize("interval_s", [1, 5, 15])
def test_wrong_way_stretch_is_bridged(interval_s):
    ways = {name: {} for name in SPLIT_WAYS} | {"cd": {"oneway": "-1"}}
    drawn = draw_map(BLOCKS_PICTURE, ways)
    route = build_driven_route(drawn, simulate_fixes(drawn, "fabcdej", interval_s))
    [bridge] = route.bridges
    assert bridge.violation == ("wrong_way", [drawn.segment("dc")])
    assert route.length_m == pytest.approx(1160, abs=15)


@pytest.mark.parametrize("interval_s", [1, 5, 15])
def test_banned_turn_is_bridged_and_invents_no_detour(banned_turn_map, interval_s):
    fixes = simulate_fixes(banned_turn_map, "abchij", interval_s)
    matches = match_trace(banned_turn_map, fixes)
    assert matches.pieces["break_reason"].tolist() == [BreakReason.START, BreakReason.NO_ROUTE]
    assert matches.pieces["last_fix"][0] + 1 == matches.pieces["first_fix"][1]
    route = build_driven_route(banned_turn_map, fixes)
    [bridge] = route.bridges
    assert bridge.violation == ("banned_turn", banned_turn_map.route("bch").tolist())
    assert route.length_m == pytest.approx(960, abs=15)
    assert spell_training_routes(banned_turn_map, fixes) == ["abc", "chij"]


def test_legal_way_round_is_preferred_if_there_was_time_for_it(banned_turn_map):
    points = [banned_turn_map.position(name) for name in ("ab", "bc", "ch", "hi")]
    matches = match_trace(banned_turn_map, build_fixes(points, time=[0, 25, 115, 140]))
    [piece] = format_pieces(banned_turn_map, matches)
    assert banned_turn_map.is_legal(piece)


@pytest.mark.parametrize(("scale", "is_bridged"), [(1, True), (8, False)])
def test_only_a_short_stretch_off_the_roads_is_bridged(scale, is_bridged):
    drawn = draw_map("a-------b-----------c-------d", ["ab", "cd"], scale=scale)
    route = build_driven_route(drawn, simulate_fixes(drawn, "abcd", 5))
    assert route.pieces.route_count == 2
    assert route.is_connected == is_bridged
    assert [bridge.violation for bridge in route.bridges] == ([None] if is_bridged else [])


def test_trip_that_leaves_the_map_keeps_its_route(blocks_map):
    points = simulate_drive(blocks_map, "abcde")
    off_map_points = points[-1] + np.arange(2, 60)[:, None] * [50, 0]
    trips = build_trips(build_fixes(np.vstack([points, off_map_points])))
    assert match_batch(blocks_map.network, trips).has_route.all()
