"""Helpers that inspect and compare built networks."""

import tempfile
from pathlib import Path

import numpy as np

from irl_core.network.schema import save_network

TOWN = Path(__file__).resolve().parents[2] / "data" / "town.osm"


def serialize_network(network):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "network.npz"
        save_network(network, path)
        return path.read_bytes()


def assert_networks_equal(network, expected):
    """Compare segments, shapes, turns and street names, up to rounding."""
    for part in ("segments", "shapes", "turns"):
        for field, expected_values in getattr(expected, part)._asdict().items():
            values = getattr(getattr(network, part), field)
            np.testing.assert_allclose(values, expected_values, rtol=1e-9, err_msg=field)
    assert network.street_names == expected.street_names


def list_segment_ids(network):
    return network.format_segment_ids(list(range(network.segment_count)))


def list_turn_nodes(network):
    """Return each turn as the ids of its three nodes."""
    segments = network.segments
    columns = (
        segments.from_node[network.turn_from_segment],
        segments.from_node[network.turn_segment],
        segments.to_node[network.turn_segment],
    )
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def count_warnings(network, text):
    """Return the total count of the summary's notes that contain `text`."""
    return sum(count for note, count in network.summary["notes"].items() if text in note)


def get_ignored_restrictions(network):
    """Return the number of restrictions that were left out, by reason."""
    prefix = "restrictions left out: "
    return {
        note.removeprefix(prefix): count
        for note, count in network.summary["notes"].items()
        if note.startswith(prefix)
    }
