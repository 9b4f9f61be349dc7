"""Reading and export of networkx graphs and GraphML files."""

import re

import networkx as nx
import numpy as np
import osmnx
import pytest

from irl_core.errors import InputError
from irl_core.network.export import add_turn_costs, segment_graph, turn_graph
from irl_core.network.features import compute_prior_costs
from irl_core.network.readers.load import load_network
from irl_core.network.tags.car import Flag, RoadClass
from tests.support.drawing import build_osm_xml, compute_way_id, draw_map
from tests.support.network_comparison import (
    TOWN,
    assert_networks_equal,
    count_warnings,
    get_ignored_restrictions,
    list_segment_ids,
)
from tests.support.shared_data import DATA, needs_shared

PICTURE = """
a   b   c   d   i
    e   f       j
    g   h
"""
WAYS = {
    "abc": {"highway": "primary", "maxspeed": "50", "lanes": "4", "name": "High Street"},
    "cd": {"highway": "tertiary", "maxspeed": "30", "lanes": "2", "name": "Low Street"},
    "eb": {"oneway": "-1", "access": "private"},
    "efhge": {},
    "di": {},
    "dji": {"highway": "service"},
}
NODES = {"b": {"highway": "traffic_signals"}}


def load_osmnx_graph(directory, picture, ways, nodes=None, *, simplify):
    path = directory / "map.osm"
    path.write_text(build_osm_xml(picture, ways, nodes=nodes))
    return osmnx.graph_from_xml(path, simplify=simplify, retain_all=True)


@pytest.fixture
def unsimplified_graph(tmp_path):
    return load_osmnx_graph(tmp_path, PICTURE, WAYS, NODES, simplify=False)


def load_through_graphml(graph, path):
    osmnx.save_graphml(graph, path)
    return load_network(path)


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize("file_name", [None, "map.graphml", "map.graphml.gz"])
def test_an_unsimplified_graph_is_the_same_as_its_file(
    unsimplified_graph, tmp_path, is_projected, file_name
):
    graph = osmnx.project_graph(unsimplified_graph) if is_projected else unsimplified_graph
    network = (
        load_through_graphml(graph, tmp_path / file_name) if file_name else load_network(graph)
    )
    assert_networks_equal(network, draw_map(PICTURE, WAYS, nodes=NODES).network)


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize("form", ["directed", "undirected", "saved"])
def test_a_simplified_graph_averages_merged_edges(unsimplified_graph, tmp_path, is_projected, form):
    graph = osmnx.simplify_graph(unsimplified_graph)
    graph = osmnx.project_graph(graph) if is_projected else graph
    graph = osmnx.convert.to_undirected(graph) if form == "undirected" else graph
    is_saved = form == "saved"
    network = (
        load_through_graphml(graph, tmp_path / "a.graphml") if is_saved else load_network(graph)
    )
    segments = network.segments
    [merged_segment] = network.find_segments([f"{compute_way_id('cd')}:{ord('b')}:{ord('d')}"])
    assert segments.speed[merged_segment] * 3.6 == pytest.approx(40)
    assert segments.lanes[merged_segment] == 1.5
    assert segments.road_class[merged_segment] == RoadClass.PRIMARY
    assert network.format_segment_ids((segments.reverse_segment < 0).nonzero()[0]) == [
        f"{compute_way_id('eb')}:{ord('b')}:{ord('e')}"
    ]
    total_length = draw_map(PICTURE, WAYS).network.segments.length.sum()
    assert segments.length.sum() == pytest.approx(total_length, abs=0.1)


def test_paths_for_walking_are_left_out(unsimplified_graph):
    nx.set_edge_attributes(
        unsimplified_graph, {(97, 98, 0): "steps", (98, 97, 0): "steps"}, "highway"
    )
    assert ord("a") not in load_network(unsimplified_graph).segments.from_node


def build_minimal_graph(graph_type=nx.Graph):
    graph = graph_type([("west", "mid"), ("mid", "east")])
    for index, node in enumerate(graph):
        graph.add_node(node, x=7 + index / 1000, y=45)
    return graph


@pytest.mark.parametrize(
    ("graph_type", "expected_ids"),
    [(nx.Graph, ["0:1:2", "0:2:1", "0:2:3", "0:3:2"]), (nx.DiGraph, ["0:2:1", "0:3:2"])],
)
def test_a_graph_with_nothing_but_coordinates(graph_type, expected_ids):
    assert list_segment_ids(load_network(build_minimal_graph(graph_type))) == expected_ids


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda graph: graph.clear(), "holds no road"),
        (lambda graph: graph.add_node("lost"), "node lost has no numbers `x` and `y`"),
        (lambda graph: graph.add_node("mid", x=530_000), "set the graph's `crs`"),
        (lambda graph: graph.add_node("mid", x=np.nan), "no place on Earth"),
        (lambda graph: graph.graph.update(crs="flat"), "unknown `crs`"),
        (lambda graph: graph.graph.update(forbidden="[1]"), "`forbidden` is no JSON list"),
        (lambda graph: graph.add_edge("west", "mid", geometry="bent"), "edge west -> mid"),
        (lambda graph: graph.add_edge("west", "mid", signals="inf"), "edge west -> mid"),
    ],
)
def test_bad_graphs_name_the_location_and_the_cause(corrupt, reason):
    graph = build_minimal_graph()
    corrupt(graph)
    with pytest.raises(InputError, match=f"^the graph: .*{re.escape(reason)}"):
        load_network(graph)


@pytest.mark.parametrize(
    "path",
    [
        TOWN,
        pytest.param(DATA / "maps" / "heidelberg.osm.pbf", marks=needs_shared),
        pytest.param(DATA / "maps" / "singapore-bayfront.osm.pbf", marks=needs_shared),
    ],
    ids=lambda path: path.name,
)
def test_an_export_round_trips(path):
    network = load_network(path)
    assert_networks_equal(load_network(segment_graph(network)), network)


def test_an_export_round_trips_through_osmnx(tmp_path):
    restrictions = [("no_straight_on", "cd", ["abc"], "eb")]
    network = draw_map(PICTURE, WAYS, restrictions, NODES | {"j": {"barrier": "wall"}}).network
    assert network.state_count > network.segment_count
    graph = segment_graph(network)
    assert dict(graph.nodes(data="street_count"))[ord("b")] == 3
    edges = osmnx.graph_to_gdfs(graph, nodes=False)
    assert sorted(edges["segment"]) == sorted(list_segment_ids(network))
    osmnx.save_graphml(osmnx.project_graph(graph), tmp_path / "export.graphml")
    assert_networks_equal(load_network(tmp_path / "export.graphml"), network)
    assert_networks_equal(load_network(osmnx.load_graphml(tmp_path / "export.graphml")), network)


def test_a_part_of_an_export_counts_the_restrictions_that_it_cuts():
    graph = segment_graph(draw_map(PICTURE, WAYS, [("no_left_turn", "cd", "d", "di")]).network)
    graph.remove_node(ord("i"))
    assert get_ignored_restrictions(load_network(graph)) == {"a member is no road on this map": 1}


def test_the_turn_graph_routes_round_a_restriction():
    drawn = draw_map("a-b-c\n  d", ["ab", "bc", "bd"], [("no_right_turn", "ab", "b", "bd")])
    graph = turn_graph(drawn.network, -np.ones(len(drawn.network.turns.head)))
    route = nx.dijkstra_path(graph, *drawn.route("abd").tolist(), weight="cost")
    assert drawn.format_route(route) == "abcbd"
    assert graph.nodes[route[0]]["segment"] == f"{compute_way_id('ab')}:97:98"
    assert graph.edges[route[1], route[2]]["angle"] == 180


def test_steps_in_a_merged_edge_separate_its_streets(tmp_path):
    ways = {"ab": {}, "bc": {"highway": "steps"}, "cd": {}}
    network = load_network(load_osmnx_graph(tmp_path, "a---b-c-----d", ways, simplify=True))
    assert sorted(network.segments.length) == pytest.approx([100, 100, 150, 150], abs=0.05)
    assert np.array_equal(
        network.segments.reverse_segment[network.turn_from_segment], network.turn_segment
    )
    assert count_warnings(network, "merge a road with a path") == 1


def test_a_merged_edge_keeps_only_the_end_that_joins_a_road(tmp_path):
    ways = {"ab": {}, "bx": {}, "bc": {}, "cde": {"highway": "footway"}}
    network = load_network(load_osmnx_graph(tmp_path, "a-b-c-d-e\n  x", ways, simplify=True))
    assert network.segments.length == pytest.approx([50] * 6, abs=0.05)


def test_a_merged_edge_that_is_partly_a_tunnel_is_no_tunnel(tmp_path):
    ways = {"ab": {"tunnel": "yes"}, "bc": {}, "de": {"tunnel": "yes"}}
    segments = load_network(load_osmnx_graph(tmp_path, "a-b-c d-e", ways, simplify=True)).segments
    assert set(segments.way[(segments.flags & Flag.TUNNEL) > 0]) == {compute_way_id("de")}


def test_edge_costs_include_a_fixed_barrier(tmp_path):
    ways = ["axb", "cyd"]
    network = draw_map("a-x-b c-y-d", ways, nodes={"x": {"barrier": "bollard"}}).network
    graph = load_osmnx_graph(tmp_path, "a-x-b c-y-d", ways, simplify=True)
    add_turn_costs(graph, network, compute_prior_costs(network), "cost")
    blocked_cost = graph.edges[ord("a"), ord("b"), 0]["cost"]
    open_cost = graph.edges[ord("c"), ord("d"), 0]["cost"]
    assert blocked_cost - open_cost == pytest.approx(8, abs=0.1)
