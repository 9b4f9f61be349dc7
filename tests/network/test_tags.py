"""Interpretation of way and node tags."""

import pytest

from irl_core.errors import InputError
from irl_core.network.tags.car import Flag, RoadClass
from irl_core.network.tags.maxspeed import parse_speed
from tests.support.drawing import draw_map


def draw_street(text):
    """Return a map of one way from a to b, with tags written as "key=value, key=value"."""
    return draw_map("a---b", {"ab": dict(pair.split("=") for pair in text.split(", "))})


def get_both_directions(drawn, field):
    return getattr(drawn.network.segments, field)[drawn.route("aba")].tolist()


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("oneway=yes", ["ab"]),
        ("oneway=-1", ["ba"]),
        ("oneway=no", ["ab", "ba"]),
        ("oneway=reversible", ["ab", "ba"]),
        ("junction=roundabout", ["ab"]),
        ("highway=motorway", ["ab"]),
        ("highway=motorway_link", ["ab"]),
        ("highway=motorway, oneway=no", ["ab", "ba"]),
        ("highway=motorway, oneway=-1", ["ba"]),
        ("oneway=yes, oneway:motorcar=no", ["ab", "ba"]),
        ("oneway=yes, oneway:bicycle=no", ["ab"]),
        ("oneway=yes, oneway:conditional=-1 @ (16:00-19:00)", ["ab", "ba"]),
    ],
)
def test_oneway_tags_set_the_directions(tags, expected):
    drawn = draw_street(tags)
    assert [
        drawn.format_route([segment]) for segment in range(drawn.network.segment_count)
    ] == expected


@pytest.mark.parametrize(
    ("text", "kmh"),
    [
        ("50", 50),
        ("30 mph", 48.28),
        ("50;30", 40),
        ("none", 130),
        ("walk", 7),
        ("RO:urban", 50),
        ("RU:urban", 60),
        ("DE:rural", 100),
        ("DE:zone30", 30),
        ("DE:zone:30", 30),
        ("GB:zone20", 32.19),
        ("GB:motorway", 112.65),
        ("signals", None),
        ("0", None),
        ("-5", None),
        ("50 furlongs", None),
    ],
)
def test_maxspeed_values_are_parsed(text, kmh):
    assert parse_speed(text) == pytest.approx(kmh, abs=0.01)


@pytest.mark.parametrize(
    ("tags", "kmh"),
    [
        ("maxspeed=50, maxspeed:forward=70", [70, 50]),
        ("maxspeed=50, maxspeed:backward=fast", [50, 50]),
        ("maxspeed:type=RU:urban", [60, 60]),
        ("source:maxspeed=survey", [30, 30]),
    ],
)
def test_speed_of_each_direction(tags, kmh):
    assert [
        3.6 * speed for speed in get_both_directions(draw_street(tags), "speed")
    ] == pytest.approx(kmh)


@pytest.mark.parametrize(
    ("tags", "lanes"),
    [
        ("lanes=4", [2, 2]),
        ("lanes=1", [1, 1]),
        ("lanes=2;3", [1.25, 1.25]),
        ("lanes=3, lanes:forward=2", [2, 1]),
        ("lanes=3, oneway=yes, oneway:bus=no", [3, 1]),
    ],
)
def test_lanes_of_each_direction(tags, lanes):
    assert get_both_directions(draw_street(tags), "lanes") == lanes


def test_fallbacks_are_counted_for_each_direction_of_a_way():
    ways = {"ab": {"name": "A"}, "bc": {"name": "B"}, "cd": {"maxspeed": "fast", "lanes": "many"}}
    assert draw_map("a-b-c-d", ways).network.summary["notes"] == {
        "lanes missing: took the road class's": 4,
        "lanes unreadable: took the road class's": 2,
        "maxspeed missing: took the road class's": 4,
        "maxspeed unreadable: took the road class's": 2,
    }


@pytest.mark.parametrize(
    ("tags", "flag"),
    [
        ("access=private", Flag.PRIVATE),
        ("access=no", Flag.PRIVATE),
        ("access=no, motorcar=yes", 0),
        ("access=no, taxi=yes", Flag.BUS_OR_TAXI),
        ("motor_vehicle=no, psv=designated", Flag.BUS_OR_TAXI),
        ("highway=busway", Flag.BUS_OR_TAXI),
        ("highway=pedestrian, taxi=yes", Flag.BUS_OR_TAXI),
        ("motor_vehicle=destination", Flag.LOCAL_ACCESS),
        ("highway=service, service=driveway", Flag.PARKING),
        ("highway=primary_link, toll=yes", Flag.RAMP | Flag.TOLL),
        ("surface=gravel", Flag.UNPAVED),
        ("highway=service, service=emergency_access", Flag.PRIVATE),
        ("highway=service, service=emergency_access, access=yes", 0),
        ("highway=primary, smoothness=impassable", Flag.PRIVATE),
        ("highway=ice_road", 0),
        ("highway=pedestrian, vehicle=destination", Flag.LOCAL_ACCESS),
        ("tunnel=yes", Flag.TUNNEL),
        ("tunnel=no", 0),
        ("tunnel=building_passage", 0),
    ],
)
def test_tags_set_flags(tags, flag):
    assert get_both_directions(draw_street(tags), "flags") == [flag, flag]


def test_a_contraflow_lane_is_for_buses_and_taxis():
    assert get_both_directions(draw_street("oneway=yes, oneway:psv=no"), "flags") == [
        0,
        Flag.BUS_OR_TAXI,
    ]


def test_a_pedestrian_street_can_be_open_to_vehicles_in_one_direction():
    drawn = draw_street("highway=pedestrian, vehicle:forward=yes")
    assert get_both_directions(drawn, "flags") == [0, Flag.PRIVATE]


def test_a_ramp_has_the_class_of_its_road():
    assert (
        get_both_directions(draw_street("highway=trunk_link"), "road_class")
        == [RoadClass.TRUNK] * 2
    )


@pytest.mark.parametrize(
    "tags",
    [
        "highway=footway",
        "highway=footway, access=yes",
        "highway=cycleway, vehicle=yes, motor_vehicle=no",
        "highway=construction",
        "area=yes",
    ],
)
def test_other_ways_are_no_roads(tags):
    with pytest.raises(InputError, match="no road"):
        draw_street(tags)


@pytest.mark.parametrize(
    ("tags", "field", "counts"),
    [
        ({"highway": "traffic_signals"}, "signals", [1, 1]),
        ({"highway": "traffic_signals", "traffic_signals:direction": "forward"}, "signals", [1, 0]),
        ({"highway": "stop", "direction": "backward"}, "stops", [0, 1]),
        ({"highway": "give_way", "direction": "both"}, "stops", [1, 1]),
        ({"barrier": "gate", "direction": "forward"}, "barriers", [1, 1]),
        ({"barrier": "gate", "access": "yes"}, "barriers", [0, 0]),
        ({"barrier": "cattle_grid"}, "barriers", [0, 0]),
    ],
)
def test_node_controls_are_counted_by_direction(tags, field, counts):
    assert get_both_directions(draw_map("a--x--b", ["axb"], nodes={"x": tags}), field) == counts


def test_signals_on_a_junction_count_for_every_approach():
    signals = {"highway": "traffic_signals", "direction": "forward"}
    drawn = draw_map("a-b-c\n  d", ["abc", "bd"], nodes={"b": signals})
    signalled_segments = drawn.network.segments.signals.nonzero()[0]
    assert {drawn.format_route([segment]) for segment in signalled_segments} == {"ab", "cb", "db"}
