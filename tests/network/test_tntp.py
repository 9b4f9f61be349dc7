"""Reading of TNTP networks and demand."""

import numpy as np
import pytest

from irl_core.errors import InputError
from irl_core.network.export import segment_graph
from irl_core.network.readers.load import load_network
from irl_core.network.readers.tntp_format import read_tntp_demand
from tests.support.network_comparison import (
    assert_networks_equal,
    count_warnings,
    list_segment_ids,
    list_turn_nodes,
)

METADATA = "<NUMBER OF LINKS> 4\n<FIRST THRU NODE> 1\t\t\n<END OF METADATA>\n\n"
HEADER = "~\tinit_node\tterm_node\tcapacity\tlength\tfree_flow_time\t;\n"
LINKS = (
    "\t1\t2\t900\t300\t0.6\t;\n\t2\t1\t900\t300\t0.6\t;\n"
    "\t2\t3\t800\t400\t0.8\t;\n\t3\t1\t900\t500\t1.5;\n"
)
NETWORK = METADATA + HEADER + LINKS


@pytest.fixture
def load_tntp(tmp_path):
    def load_files(network_text=NETWORK, other_files=None):
        for name, text in ({"Toy_Net.tntp": network_text} | (other_files or {})).items():
            (tmp_path / name).write_text(text)
        return load_network(tmp_path / "Toy_Net.tntp")

    return load_files


@pytest.mark.parametrize(
    "node_files",
    [
        {"Toy_node.tntp": "Node\tX\tY\t;\n1\t0.1\t0.1\t;\n2\t0.4\t0.1\t;\n3\t0.4\t0.5\t;\n"},
        {"Toy_node.tntp": "1 30000 74000\n2 30300 74000\n3 30300 74400\n"},
        {"toy_Nodes.tntp": "Node X Y\n1 30000 74000\n2 30300 74000\n3 30300 74400\n"},
    ],
)
def test_a_schematic_is_scaled_to_the_stated_lengths(load_tntp, node_files):
    network = load_tntp(other_files=node_files)
    assert network.segments.length.tolist() == [300, 300, 400, 500]
    assert network.travel_time == pytest.approx([36, 36, 48, 90])
    assert not network.has_coordinates
    assert abs(network.complex_midpoints[0] - network.complex_midpoints[2]) == pytest.approx(
        250, 1e-3
    )
    assert network.turns.angle[:2] == pytest.approx([180, -90], abs=0.01)


def test_a_network_without_a_node_file_has_no_coordinates(load_tntp, tmp_path):
    network = load_tntp()
    assert list_segment_ids(network) == ["1:1:2", "2:2:1", "3:2:3", "4:3:1"]
    assert network.segments.length.tolist() == [300, 300, 400, 500]
    assert network.turns.angle.tolist() == [180, 0, 180, 0, 0]
    assert count_warnings(network, "no position on Earth") == 4
    features = {feature.name: feature.values.tolist() for feature in network.custom_features}
    assert features == {"capacity": [900, 900, 800, 900], "link_length": [300, 300, 400, 500]}
    assert_networks_equal(load_network(tmp_path), network)
    exported = load_network(segment_graph(network))
    assert_networks_equal(exported, network)
    assert not exported.has_coordinates


def test_degrees_are_kept_and_decide_the_length_unit(load_tntp):
    nodes = "1 10 0\n2 10.0008 0\n3 10.0008 0.0011\n"
    network = load_tntp(other_files={"Toy_node.tntp": nodes})
    assert network.has_coordinates
    assert network.shapes.lon[0] == 10
    assert network.segments.length[0] == pytest.approx(300 * 0.3048)


@pytest.mark.parametrize(
    "text",
    [
        METADATA + LINKS,
        METADATA + HEADER.removeprefix("~") + LINKS,
        METADATA
        + "~ \tInit node \tTerm node \tCapacity \tLength \tFree Flow Time \tB\t;\n"
        + LINKS,
        METADATA + "~ from to capacity length fftt ;\n~ checked in 2019\n" + LINKS,
        "\ufeff" + NETWORK.replace("\t", "  ").replace("\n", "\r\n") + "\x1a",
    ],
)
def test_header_styles_give_the_same_network(load_tntp, text):
    assert_networks_equal(load_tntp(text), load_tntp())


@pytest.mark.parametrize(
    ("text", "readme", "length_m", "travel_time_s"),
    [
        (NETWORK.replace("length", "Length (ft)").replace("time", "time (s)"), "", 91.44, 0.6),
        (NETWORK, "## Units\nTime: hours  \nDistance: miles  \n", 482_803.2, 2160),
        (HEADER + "1 2 900 5280 1.1 ;", "", 1609.344, 66),
        (HEADER + "1 2 900 6 6 ;", "", 6000, 360),
    ],
)
def test_units_are_declared_or_inferred(load_tntp, text, readme, length_m, travel_time_s):
    network = load_tntp(text, {"README.md": readme})
    assert network.segments.length[0] == pytest.approx(length_m)
    assert network.travel_time[0] == pytest.approx(travel_time_s)


def test_zero_empty_and_infinite_cells_give_finite_times(load_tntp):
    links = "1 2 9 0 0 ;\n2 3 9 400 inf ;\n\t3\t4\t\t500\t1\t;\n4 1 9 0 2 ;\n"
    network = load_tntp(HEADER + links)
    assert network.segments.length == pytest.approx([0, 400, 500, 0], abs=0.01)
    assert network.travel_time == pytest.approx([0, 400 / (35 / 3.6), 60, 120], abs=0.01)
    assert np.isfinite(network.segments.speed).all()


def test_no_route_passes_through_a_zone(load_tntp):
    network = load_tntp(NETWORK.replace("NODE> 1", "NODE> 2"))
    assert list_turn_nodes(network) == [(1, 2, 1), (1, 2, 3), (2, 3, 1)]


def test_missing_links_and_nodes_are_reported(load_tntp):
    network = load_tntp(NETWORK.replace("LINKS> 4", "LINKS> 6"), {"Toy_node.tntp": "1 0 0\n"})
    assert count_warnings(network, "is the file cut off") == 2
    assert count_warnings(network, "not in Toy_node.tntp") == 2


@pytest.mark.parametrize(
    ("text", "nodes", "reason"),
    [
        (METADATA + HEADER, "", "holds no link"),
        (NETWORK + "1 3 900\n", "", "line 10: has more or fewer cells"),
        (NETWORK.replace("0.8", "0,8"), "", "line 8: `free_flow_time` is not a number"),
        (NETWORK.replace("400", "-400"), "", "line 8: a length or time is negative"),
        (NETWORK.replace("length", "length (yd)"), "", "unknown unit"),
        ("Origin 1\n2 : 5;\n", "", "line 1: expected a link's"),
        (NETWORK, "1 0 0\n2 east 0\n", "Toy_node.tntp line 2: expected a node number"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(load_tntp, text, nodes, reason):
    with pytest.raises(InputError, match=reason):
        load_tntp(text, {"Toy_node.tntp": nodes})


def test_demand_entries_keep_their_line_numbers(tmp_path):
    path = tmp_path / "Toy_trips.tntp"
    path.write_text(
        "<TOTAL OD FLOW> 9\n~ 7 : 7;\nOrigin \t1\n 2 : 5.0;  3 :3;\n\nOrigin 2 1 : 1;\n"
    )
    expected = [("1", "2", "5.0", 4), ("1", "3", "3", 4), ("2", "1", "1", 6)]
    assert read_tntp_demand(path).rows() == expected
    path.write_text("Origin 1\n 2 : 1 200;\n")
    with pytest.raises(InputError, match="line 2: expected `Origin N`"):
        read_tntp_demand(path)
