"""The demo map, and the script that draws it."""

import runpy

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from irl_core.network.readers.load import load_network
from irl_core.network.tags.car import Flag
from tests.support.network_comparison import TOWN


def test_the_script_reproduces_the_file():
    script = runpy.run_path(TOWN.with_name("draw_town.py"))
    assert script["draw_town"]().splitlines() == TOWN.read_text().splitlines()


def test_the_turn_graph_is_strongly_connected():
    turns = load_network(TOWN).turns
    graph = coo_array((np.ones(len(turns.head)), (turns.tail, turns.head)))
    assert connected_components(graph, connection="strong")[0] == 1


def test_the_town_exercises_the_map_features():
    network = load_network(TOWN)
    segments = network.segments
    assert 1500 < network.segment_count < 3000
    assert network.summary["restrictions_obeyed"] == TOWN.read_text().count("<relation ")
    assert network.state_count > network.segment_count  # there are via-way states
    for flag in (Flag.TOLL, Flag.ROUNDABOUT, Flag.PRIVATE, Flag.PARKING):
        assert (segments.flags & flag).any()
    assert segments.signals.any()
    assert (segments.reverse_segment < 0).any()
    assert (segments.node_degree == 1).any()
