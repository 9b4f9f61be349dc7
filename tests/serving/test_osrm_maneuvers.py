import pytest

from routecast.serving.osrm.junctions import JunctionIndex
from routecast.serving.osrm.maneuvers import Maneuver, find_maneuvers
from tests.support.drawing import draw_map

PICTURE = """
    a-------b---------------c-------d
                  e   f
                  |   |
              g---h---i---j-----------k
                  |                   l
                  m
"""
RAMP = {"highway": "motorway_link", "oneway": "yes"}
WAYS = {
    "abcd": {"highway": "motorway", "oneway": "yes", "name": "A1"},
    "be": RAMP,
    "eh": {"oneway": "yes"},
    "if": RAMP,
    "fc": RAMP,
    "ghij": {"name": "High Street"},
    "hm": {"name": "Mill Lane"},
    "jk": {"name": "North Road"},
    "jl": {"name": "South Road"},
}


@pytest.mark.parametrize(
    ("junctions", "expected"),
    [
        ("abcd", {}),
        ("abe", {1: Maneuver("off ramp", "slight right")}),
        ("hifcd", {1: Maneuver("on ramp", "left"), 3: Maneuver("merge", "slight left")}),
        ("ghijk", {3: Maneuver("fork", "slight left")}),
        ("ijl", {1: Maneuver("fork", "slight right")}),
        ("ghm", {1: Maneuver("turn", "right")}),
        ("mhg", {1: Maneuver("end of road", "left")}),
        ("hmh", {1: Maneuver("continue", "uturn")}),
    ],
)
def test_maneuver_types(junctions, expected):
    drawn = draw_map(PICTURE, WAYS)
    assert find_maneuvers(JunctionIndex(drawn.network), drawn.route(junctions).tolist()) == expected


@pytest.mark.parametrize(
    ("ring", "route", "expected_side", "expected_exit"),
    [("abcda", "wabcy", "left", 2), ("adcba", "wadcy", "right", 1)],
)
def test_roundabouts_give_the_driving_side_and_count_public_exits(
    ring, route, expected_side, expected_exit
):
    picture = """
              x
              b
        w---a   c---y
              d
              z
    """
    ways = {ring: {"junction": "roundabout"}, "wa": {}, "bx": {}, "cy": {}}
    drawn = draw_map(picture, ways | {"dz": {"access": "private"}})
    index = JunctionIndex(drawn.network)
    assert index.driving_side == expected_side
    maneuvers = find_maneuvers(index, drawn.route(route).tolist())
    assert [maneuver.exit for maneuver in maneuvers.values()] == [expected_exit, expected_exit]
