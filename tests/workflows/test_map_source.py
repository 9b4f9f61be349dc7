"""The digest that identifies a map and its feature tables."""

import hashlib

import pytest

from irl_core.errors import InputError
from irl_core.utils.hashing import compute_digest
from routecast.workflows.map_source import compute_map_digest
from tests.support.drawing import draw_map


def test_the_digest_of_one_file_is_the_one_that_stored_models_have(tmp_path):
    contents = {"map.osm": b"map", "features.csv": b"features"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    expected = compute_digest(*(hashlib.sha256(value).hexdigest() for value in contents.values()))
    assert compute_map_digest(tmp_path / "map.osm", [tmp_path / "features.csv"]) == expected


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (".", ["link.csv", "node.csv", "movement.csv", "Geometry.csv", "config.csv"]),
        ("link.csv", ["link.csv", "node.csv"]),
        ("A_net.tntp", ["A_net.tntp", "A_Nodes.tntp", "README.md"]),
    ],
)
def test_the_digest_of_a_link_table_covers_exactly_its_files(tmp_path, source, names):
    digests = set()
    for name in names:
        for content in ("old", "new"):
            (tmp_path / name).write_text(name + content)
            digests.add(compute_map_digest(tmp_path / source))
    assert len(digests) == 2 * len(names)
    (tmp_path / "flows.csv").write_text("an output")
    assert compute_map_digest(tmp_path / source) in digests


def test_downloads_and_networks_have_digests():
    sources = [
        "place:Averby",
        "bbox:1,2,3,4",
        draw_map("a-b", ["ab"]).network,
        draw_map("a--b", ["ab"]).network,
    ]
    assert len(set(map(compute_map_digest, sources))) == len(sources)
    assert compute_map_digest(draw_map("a-b", ["ab"]).network) == compute_map_digest(sources[2])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.osm: can't be read"):
        compute_map_digest(tmp_path / "absent.osm")
