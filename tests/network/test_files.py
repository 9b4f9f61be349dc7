"""Reading of OSM files and saved networks."""

import bz2
import gzip
import random
import re
import subprocess
import sys

import numpy as np
import osmium
import pytest

from irl_core.errors import InputError
from irl_core.network.readers import osm
from irl_core.network.readers.load import load_network
from irl_core.network.schema import save_network
from tests.support.drawing import build_osm_xml, compute_way_id
from tests.support.network_comparison import (
    TOWN,
    count_warnings,
    get_ignored_restrictions,
    list_segment_ids,
    serialize_network,
)
from tests.support.shared_data import DATA, needs_shared

SMALL_XML = build_osm_xml("a-b-c\n  d", ["ab", "bc", "bd"], [("no_right_turn", "ab", "b", "bd")])


@pytest.fixture(scope="module")
def town_bytes():
    return serialize_network(load_network(TOWN))


@pytest.fixture
def town_pbf(tmp_path):
    path = tmp_path / "town.osm.pbf"
    with osmium.SimpleWriter(path) as writer:
        osmium.apply(TOWN, writer)
    return path


def load_bytes(path, content):
    path.write_bytes(content)
    return load_network(path)


@pytest.mark.parametrize(
    ("name", "compress"),
    [("a.osm", bytes), ("a.xml", bytes), ("a.osm.gz", gzip.compress), ("a.osm.bz2", bz2.compress)],
)
def test_xml_plain_or_compressed_gives_the_same_bytes(tmp_path, town_bytes, name, compress):
    assert serialize_network(load_bytes(tmp_path / name, compress(TOWN.read_bytes()))) == town_bytes


def test_pbf_gives_the_same_bytes(town_pbf, town_bytes):
    assert serialize_network(load_network(town_pbf)) == town_bytes


@pytest.mark.parametrize("copy_count", [1, 2])
def test_shuffled_and_merged_files_give_the_same_bytes(tmp_path, town_bytes, copy_count):
    declaration, start_tag, *elements, end_tag = TOWN.read_bytes().splitlines()
    elements *= copy_count
    random.Random(0).shuffle(elements)
    content = b"\n".join([declaration, start_tag, *elements, end_tag])
    assert serialize_network(load_bytes(tmp_path / "shuffled.osm", content)) == town_bytes


def test_a_saved_network_round_trips(tmp_path, town_bytes):
    save_network(load_network(TOWN), tmp_path / "town")
    assert serialize_network(load_network(str(tmp_path / "town"))) == town_bytes


@pytest.mark.parametrize("id_pattern", [r"\d+", "98"])
def test_negative_ids_are_read(tmp_path, id_pattern):
    content = re.sub(rf'(id|ref)="({id_pattern})"', r'\1="-\2"', SMALL_XML)
    network = load_bytes(tmp_path / "edited.osm", content.encode())
    assert network.summary["restrictions_obeyed"] == 1
    assert all(":-98" in segment for segment in list_segment_ids(network))
    assert network.find_segments(list_segment_ids(network)).tolist() == list(range(6))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.osm", b"", "the file is empty"),
        ("a.osm", b"lat,lon\n1,2\n", "not a readable OSM file.*line 1"),
        ("a.osm", SMALL_XML.encode()[:300], "not a readable OSM file.*line"),
        ("a.osm", SMALL_XML.replace('lat="45', 'lat="north').encode(), "not a readable OSM file"),
        ("a.osm", SMALL_XML.replace('id="97', 'id="x').encode(), "not a readable OSM file"),
        ("a.osm", b"<gpx/>", "not a readable OSM file.*gpx"),
        ("a.osm.gz", gzip.compress(SMALL_XML.encode(), mtime=0)[:80], "not a readable OSM file"),
        ("a.osm.pbf", SMALL_XML.encode(), "not a readable OSM file"),
        ("a.txt", SMALL_XML.encode(), "not a readable OSM file.*format"),
        ("a.osm", b'<osm version="0.6"/>', "holds no road"),
        ("a.osm", SMALL_XML.replace("residential", "steps").encode(), "holds no road"),
        ("a.osm", re.sub("<node.*", "", SMALL_XML).encode(), "holds no road.*nodes are missing"),
        ("a.graphml", b"<graphml", "not a readable GraphML file"),
        ("a.graphml", SMALL_XML.encode(), "not a readable GraphML file"),
        ("a.graphml.gz", b"not gzip", "can't be read"),
        ("a.zip", b"PK\5\6" + bytes(18), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, name, content, reason):
    with pytest.raises(InputError, match=f"^{re.escape(str(tmp_path / name))}: {reason}"):
        load_bytes(tmp_path / name, content)


def test_a_truncated_pbf_is_refused(town_pbf):
    with pytest.raises(InputError, match="not a readable OSM file"):
        load_bytes(town_pbf, town_pbf.read_bytes()[:-50])


def test_a_directory_without_a_link_table_is_refused(tmp_path):
    with pytest.raises(InputError, match="a directory"):
        load_network(tmp_path)


def test_files_are_read_without_osmnx_or_networkx():
    script = (
        "import sys; from irl_core.network import export;"
        "from irl_core.network.readers import load;"
        f"load.load_network({str(TOWN)!r}); print({{'osmnx', 'networkx'}} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=TOWN.parents[1])
    assert output.strip() == b"set()"


@needs_shared
@pytest.mark.parametrize("name", ["moscow.osm.gz", "newport.osm.pbf", "singapore-bayfront.osm.pbf"])
def test_real_maps_obey_every_restriction_whose_turn_exists(name):
    network = load_network(DATA / "maps" / name)
    assert network.summary["restrictions_obeyed"] > 30
    harmless_reasons = {"a member is no road on this map", "its turn goes against a one-way"}
    assert get_ignored_restrictions(network).keys() <= harmless_reasons
    via_nodes = network.segments.to_node[network.turn_from_segment]
    assert np.array_equal(via_nodes, network.segments.from_node[network.turn_segment])


def format_way(attributes, tags='<tag k="highway" v="residential"/>'):
    """Return a version of way 5, from node b to node c."""
    return f'<way id="5" {attributes}><nd ref="98"/><nd ref="99"/>{tags}</way>'


def build_xml_with(*elements):
    """Return the street from a to b, a loose node c, and `elements`."""
    return build_osm_xml("a-b-c", ["ab"]).replace("</osm>", "".join(elements) + "</osm>").encode()


ONE_WAY_TAGS = '<tag k="highway" v="residential"/><tag k="oneway" v="yes"/>'
VERSION_1 = format_way('version="1"')


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("versions", "expected_ids"),
    [
        ([VERSION_1, format_way('version="2"', ONE_WAY_TAGS)], ["5:98:99"]),
        ([VERSION_1, format_way('version="2"', '<tag k="highway" v="construction"/>')], []),
        ([VERSION_1, '<way id="5" version="2" visible="false"/>'], []),
        ([format_way('version="2" visible="false"')], []),
        ([format_way("action='delete'")], []),
        ([format_way('action="modify"')], ["5:98:99", "5:99:98"]),
        ([VERSION_1, '<node id="99" version="2" visible="false"/>'], []),
    ],
)
def test_only_the_newest_undeleted_version_counts(tmp_path, versions, order, expected_ids):
    network = load_bytes(tmp_path / "a.osm", build_xml_with(*versions[::order]))
    assert network.format_segment_ids((network.segments.way == 5).nonzero()[0]) == expected_ids


def test_the_newest_version_of_a_node_gives_its_position_and_tags(tmp_path):
    content = build_xml_with(
        VERSION_1,
        '<node id="98" version="3" lat="45.001" lon="7"/>',
        '<node id="98" version="2" lat="45.002" lon="7"><tag k="barrier" v="gate"/></node>',
    )
    network = load_bytes(tmp_path / "a.osm", content)
    assert set(network.shapes.lat[network.shapes.node == 98]) == {45.001}
    assert not network.segments.barriers.any()


@pytest.mark.parametrize(("name", "compress"), [("a.osm", bytes), ("a.osm.gz", gzip.compress)])
def test_a_restriction_deleted_in_josm_is_ignored(tmp_path, name, compress):
    content = SMALL_XML.replace('<relation id="1"', '<relation id="1" action="delete"')
    network = load_bytes(tmp_path / name, compress(content.encode()))
    assert network.summary["restrictions_obeyed"] == 0


def test_a_large_pbf_is_streamed_unless_it_repeats_an_object(
    tmp_path, town_pbf, town_bytes, monkeypatch
):
    monkeypatch.setattr(osm, "_MAX_SORTED_PBF_BYTES", 0)
    assert serialize_network(load_network(town_pbf)) == town_bytes
    xml_path = tmp_path / "merged.osm"
    xml_path.write_bytes(build_xml_with(format_way('version="2"', ONE_WAY_TAGS), VERSION_1))
    with osmium.SimpleWriter(tmp_path / "merged.osm.pbf") as writer:
        osmium.apply(xml_path, writer)
    way_ids = load_network(tmp_path / "merged.osm.pbf").segments.way.tolist()
    assert way_ids == [5, compute_way_id("ab"), compute_way_id("ab")]


def test_an_incomplete_overpass_response_is_refused(tmp_path):
    content = build_xml_with("<remark> runtime error: Query timed out </remark>")
    with pytest.raises(InputError, match=r"a\.osm: .*incomplete.*timed out.*smaller area"):
        load_bytes(tmp_path / "a.osm", content)
    content = build_xml_with("<remark> runtime remark: Timeout is 180 </remark>")
    assert load_bytes(tmp_path / "a.osm", content).segment_count == 2


def test_omitted_paths_are_counted(tmp_path):
    ways = {"ab": {}, "bc": {"highway": "cycleway"}, "cd": {"highway": "steps"}}
    network = load_bytes(tmp_path / "a.osm", build_osm_xml("a-b-c-d", ways).encode())
    assert count_warnings(network, "cycleways, paths and steps left out") == 2
