"""Reading of GMNS directories."""

import numpy as np
import pytest

from irl_core.errors import InputError
from irl_core.network.export import segment_graph
from irl_core.network.geometry import interpolate_points
from irl_core.network.readers.load import load_network
from irl_core.network.spatial_index import query_nearby
from irl_core.network.tags.car import Flag, RoadClass
from tests.support.network_comparison import (
    assert_networks_equal,
    count_warnings,
    list_segment_ids,
    list_turn_nodes,
)

# Nodes 1, 2 and 3 lie on the equator, 111 m apart. Node 4 is north of node 2.
NODES = "node_id,x_coord,y_coord\n1,10,0\n2,10.001,0\n3,10.002,0\n4,10.001,0.001\n"
LINK_HEADER = "link_id,from_node_id,to_node_id,directed"
STAR_LINKS = f"{LINK_HEADER}\n11,1,2,0\n12,2,3,0\n13,2,4,0\n"


@pytest.fixture
def load_gmns(tmp_path):
    def load_tables(**tables):
        for name, text in ({"node": NODES} | tables).items():
            (tmp_path / f"{name}.csv").write_text(text)
        return load_network(tmp_path)

    return load_tables


def format_links(columns, first_cells, second_cells):
    """Return a table of the directed links 1 -> 2 and 2 -> 3."""
    return f"{LINK_HEADER},{columns}\n1,1,2,1,{first_cells}\n2,2,3,1,{second_cells}\n"


def test_link_attributes_are_read(load_gmns, tmp_path):
    network = load_gmns(
        node="node_id,x_coord,y_coord,ctrl_type\n1,10,0,\n2,10.001,0,signal\n3,10.002,0,NaN\n",
        link=f"{LINK_HEADER},facility_type,free_speed,lanes,name,grade\n"
        "7,1,2,FALSE,ARTERIAL,30,2,Main,1\n8,2,3,,freeway,NaN,,,-2\n",
        config="dataset_name,speed,crs\ntoy,mph,4326\n",
    )
    segments = network.segments
    assert list_segment_ids(network) == ["7:1:2", "7:2:1", "8:2:3"]
    assert segments.speed == pytest.approx([13.41, 13.41, 100 / 3.6], abs=0.01)
    assert segments.lanes.tolist() == [2, 2, 2]
    assert segments.road_class.tolist() == [*[RoadClass.PRIMARY] * 2, RoadClass.MOTORWAY]
    assert segments.signals.tolist() == [1, 0, 0]
    assert network.street_names == ["Main"]
    [grade] = network.custom_features
    assert grade.values.tolist() == [1, 1, -2]
    assert_networks_equal(load_network(tmp_path / "link.csv"), network)


@pytest.mark.parametrize("column", ["notes", "surface"])
def test_a_text_column_with_a_number_is_no_feature(load_gmns, column):
    assert load_gmns(link=format_links(column, "resurfaced", "2019")).custom_features == ()


@pytest.mark.parametrize(
    "points", ["10 0,10 0.003,10.001 0.003,10.001 0", "10.001 0,10.001 0.003,10 0.003,10 0"]
)
def test_a_link_follows_its_geometry_in_either_order(load_gmns, points):
    from_table = load_gmns(
        link=format_links("geometry_id", "7", ""),
        geometry=f'geometry_id,geometry\n7,"LINESTRING({points})"\n',
    )
    assert from_table.segments.length == pytest.approx([774.8, 111.3], abs=0.1)
    inline = load_gmns(link=format_links("geometry", f'"LINESTRING({points})"', ""))
    assert_networks_equal(inline, from_table)


@pytest.mark.parametrize(
    ("lengths", "declared_unit", "warning"),
    [
        (("120", "130"), None, "read as m,"),
        (("0.12", "0.13"), None, "read as km,"),
        (("0.074565", "0.080778"), "mile", None),
        (("393.7", "426.5"), "mile", "read as ft, not the declared mile"),
    ],
)
def test_stated_lengths_outrank_the_geometry(load_gmns, lengths, declared_unit, warning):
    config = f"dataset_name,long_length\ntoy,{declared_unit or ''}\n"
    network = load_gmns(link=format_links("length", *lengths), config=config)
    assert network.segments.length == pytest.approx([120, 130], abs=0.01)
    assert network.has_coordinates
    assert count_warnings(network, warning or "lengths") == (2 if warning else 0)


def test_offsets_are_scaled_to_the_stated_length(load_gmns):
    network = load_gmns(link=format_links("length", "150", ""))
    assert network.segments.length == pytest.approx([150, 111.3], abs=0.1)
    [link_length] = network.custom_features
    assert link_length.values == pytest.approx(network.segments.length)
    x, y = network.projection.project_point(0.0001, 10.0005)
    nearby = query_nearby(network.spatial_index, x, y, 20.0)
    assert nearby.offset_m == pytest.approx([75], abs=0.01)
    assert nearby.distance == pytest.approx([11.06], abs=0.01)
    points = interpolate_points(network, nearby.segment, nearby.offset_m)
    np.testing.assert_allclose(points, [[10.0005, 0]], atol=1e-7)
    assert_networks_equal(load_network(segment_graph(network)), network)


def test_projected_coordinates_are_transformed(load_gmns):
    network = load_gmns(
        node="node_id,x_coord,y_coord\na,500000,0\nb,500300,0\n",
        link=f"{LINK_HEADER}\na b,a,b,true\n",
        config="crs\n32632\n",
    )
    assert list_segment_ids(network) == ["1:1:2"]
    assert network.shapes.lon[0] == 9
    assert network.segments.length == pytest.approx([300], abs=0.2)


@pytest.mark.parametrize(
    ("facility_type", "allowed_uses", "expected_flags"),
    [
        ("BIKEWAY", '"WALK, BIKE"', []),
        ("sidewalk", "", []),
        ("arterial", "bike", []),
        ("arterial", "None", []),
        ("arterial", "NA", [0]),
        ("arterial", "active", []),
        ("cycletrack", '"auto, bike"', [0]),
        ("", "auto;horse", [0]),
        ("", "HOV3+", [0]),
        ("", "everyone", [0]),
        ("", '"bus, bike"', [Flag.BUS_OR_TAXI]),
        ("", "truck", [Flag.PRIVATE]),
    ],
)
def test_allowed_uses_decide_access(load_gmns, facility_type, allowed_uses, expected_flags):
    network = load_gmns(
        link=format_links("facility_type,allowed_uses", ",ALL", f"{facility_type},{allowed_uses}"),
        use_group='use_group,uses\nactive,"walk,bike"\neveryone,"active,sov"\n',
    )
    assert network.segments.flags[1:].tolist() == expected_flags
    assert count_warnings(network, "left out: not for cars") == 1 - len(expected_flags)


def test_no_route_passes_through_a_centroid(load_gmns):
    nodes = "node_id,x_coord,y_coord,node_type\n1,10,0,\n2,10.001,0,Centroid\n3,10.002,0,\n"
    network = load_gmns(node=nodes, link=f"{LINK_HEADER}\n1,1,2,0\n2,2,3,0\n3,3,1,0\n")
    assert network.segment_count == 6
    assert {via_node for _, via_node, _ in list_turn_nodes(network)} == {1, 3}


def test_a_link_with_movements_has_only_those_turns(load_gmns):
    network = load_gmns(
        link=STAR_LINKS,
        movement="mvmt_id,node_id,ib_link_id,ob_link_id,penalty,allowed_uses\n"
        "1,2,11,12,30,\n2,2,11,13,,bike\n3,2,12,13,,auto\n4,2,99,13,,\n",
    )
    turns = [turn for turn in list_turn_nodes(network) if turn[1] == 2]
    assert turns == [(1, 2, 3), (3, 2, 4), (4, 2, 1), (4, 2, 3), (4, 2, 4)]
    assert count_warnings(network, "movements left out") == 1
    [penalty] = network.custom_features
    [turn] = np.flatnonzero(penalty.values)
    assert penalty.values[turn] == 0.5
    assert network.format_segment_ids(network.turn_segment[[turn]]) == ["12:2:3"]
    assert_networks_equal(load_network(segment_graph(network)), network)


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"node": ""}, "node.csv is missing"),
        ({"node": NODES + "1,11,0\n"}, "node.csv line 2: a later row gives this node another"),
        ({"link": f"{LINK_HEADER}\n1,1,9,1\n"}, "link.csv line 2: names a node that is not in"),
        ({"link": f"{LINK_HEADER}\n1,1,2,both\n"}, "line 2: `directed` must be true or false"),
        ({"link": f"{LINK_HEADER}\n"}, "holds no link"),
        ({"link": format_links("allowed_uses", "auto", "pkw")}, "line 3: the use 'pkw' is unknown"),
        ({"link": format_links("geometry", "", "bent")}, "line 3: `geometry` is not WKT"),
        ({"link": format_links("length", "1", "-1")}, "line 3: `length` is negative"),
        ({"link": format_links("capacity", "900", "high")}, "line 3: `capacity` is not a number"),
        ({"link": format_links("free_speed", "1", "2"), "config": "speed\nknots\n"}, "'knots'"),
        ({"config": "crs\nflat\n"}, "unknown `crs`"),
    ],
)
def test_a_malformed_table_is_refused_with_its_location(load_gmns, tables, reason):
    with pytest.raises(InputError, match=reason):
        load_gmns(**{"link": STAR_LINKS} | tables)
