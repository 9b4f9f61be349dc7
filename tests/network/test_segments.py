"""Splitting of ways into segments, segment ids and turn angles."""

import numpy as np
import pytest

from irl_core.errors import NoSegmentError
from irl_core.network.spatial_index import query_nearby
from tests.support.drawing import compute_way_id, draw_map, to_lat_lon
from tests.support.network_comparison import list_segment_ids

CROSS = """
    n
w   x   e
    s
"""
SQUARE = """
a   b   c
    e   d
"""


def get_angle(drawn, junctions):
    turns = drawn.network.turns
    tail, head = drawn.route(junctions)
    [angle] = turns.angle[(turns.tail == tail) & (turns.head == head)]
    return angle


def test_ways_are_cut_at_junctions_only():
    drawn = draw_map(SQUARE, ["abcd", "be"])
    segments = drawn.network.segments
    assert drawn.network.segment_count == 6
    assert segments.length[drawn.route("abd")] == pytest.approx([100, 150], abs=0.05)
    assert segments.node_degree[drawn.route("abd")].tolist() == [3, 1]
    assert segments.reverse_segment[drawn.segment("bd")] == drawn.segment("db")


def test_left_and_right_mirror_each_other():
    drawn = draw_map(CROSS, ["wxe", "nxs"])
    angles = [get_angle(drawn, turn) for turn in ("wxn", "wxe", "wxs", "wxw")]
    assert angles == pytest.approx([-90, 0, 90, 180], abs=0.1)


@pytest.mark.parametrize("ring", ["bcdeb", "bedcb"])
def test_a_roundabout_turns_the_way_that_it_is_drawn(ring):
    drawn = draw_map(SQUARE, {"ab": {}, ring: {"junction": "roundabout"}})
    shapes = drawn.network.shapes
    segment = drawn.segment("bb")
    nodes = shapes.node[shapes.offsets[segment] : shapes.offsets[segment + 1]]
    assert "".join(map(chr, nodes)) == ring
    assert drawn.is_legal("abbba")


def test_a_dead_end_is_left_by_a_u_turn():
    drawn = draw_map("a---b", ["ab"])
    assert drawn.is_legal("abab")
    assert get_angle(drawn, "aba") == 180


def test_parallel_ways_are_not_reverse_segments():
    segments = draw_map(SQUARE, ["bcd", "bed"]).network.segments
    assert len(segments.way) == 4
    assert np.array_equal(segments.way[segments.reverse_segment], segments.way)


def test_a_way_that_loops_has_an_id_for_each_direction():
    network = draw_map(SQUARE, ["abcdeb"]).network
    way = compute_way_id("abcdeb")
    ids = [f"{way}:97:98", f"{way}:98:97", f"{way}:98:98", f"{way}:98:98:2"]
    assert list_segment_ids(network) == ids
    assert network.find_segments(ids).tolist() == [0, 1, 2, 3]
    assert network.segments.reverse_segment.tolist() == [1, 0, 3, 2]


@pytest.mark.parametrize(
    "text", ["", "1:2", "1:97:98", "{}:97:98:2", "{}:97:99", "9" * 30 + ":1:2"]
)
def test_unknown_ids_are_refused(text):
    with pytest.raises(NoSegmentError):
        draw_map("a-b", ["ab"]).network.find_segments([text.format(compute_way_id("ab"))])


def test_zero_length_segments_and_repeated_nodes_build():
    drawn = draw_map("a---b---c", ["aab", "bc", "cc"], scale=np.array([0, 1]))
    assert drawn.network.segments.length.tolist() == [0] * 4
    assert drawn.is_legal("abcba")
    assert get_angle(drawn, "abc") == 0


def test_a_cut_extract_keeps_the_parts_with_nodes():
    drawn = draw_map("a-b   c-d", {"abXcd": {"name": "Kept"}, "dY": {}, "YZ": {"name": "Lost"}})
    assert drawn.network.street_names == ["Kept"]
    names = {drawn.format_route([segment]) for segment in range(drawn.network.segment_count)}
    assert names == {"ab", "ba", "cd", "dc"}
    assert drawn.network.summary["notes"]["ways cut short at missing nodes"] == 3


def test_a_ramp_outside_the_main_component_can_be_found():
    drawn = draw_map(SQUARE, {"abc": {}, "ed": {"highway": "motorway_link"}})
    x, y = drawn.network.projection.project_point(*to_lat_lon(drawn.position("ed")))
    nearby = query_nearby(drawn.network.spatial_index, x, y, 10.0)
    assert nearby.segment.tolist() == [drawn.segment("ed")]


def test_unchanged_roads_keep_their_ids_on_a_newer_map():
    old_ids = set(list_segment_ids(draw_map(SQUARE, ["ab", "bcd"]).network))
    new_ids = set(list_segment_ids(draw_map(SQUARE, ["ab", "bcd", "ce"]).network))
    assert old_ids & new_ids == {f"{compute_way_id('ab')}:97:98", f"{compute_way_id('ab')}:98:97"}
