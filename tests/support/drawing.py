"""Small maps drawn in ASCII.

    drawn = draw_map('''
        a---b---c
            |
            d
    ''', {"abc": {}, "bd": {"oneway": "yes"}}, [("no_right_turn", "abc", "b", "bd")])

A letter or digit is a node, and other characters are ignored. A column is 25 m and a row 50 m. A
way is named by its nodes, and is residential unless its tags say otherwise. A segment is named by
its two end nodes.
"""

import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from textwrap import dedent
from xml.sax.saxutils import quoteattr

import numpy as np

from irl_core.network.network import Network
from irl_core.network.projection import LocalProjection
from irl_core.network.readers.load import load_network

PROJECTION = LocalProjection(45.0, 7.0)
COLUMN_WIDTH_M = 25.0
ROW_HEIGHT_M = 50.0


def parse_positions(picture, scale=1.0):
    """Return each node's position, in metres east and north."""
    lines = dedent(picture).strip("\n").splitlines()
    return {
        node: np.array([column * COLUMN_WIDTH_M, -row * ROW_HEIGHT_M]) * scale
        for row, line in enumerate(lines)
        for column, node in enumerate(line)
        if node.isalnum()
    }


def to_lat_lon(position):
    lat, lon = PROJECTION.unproject(np.array([position[0]]), np.array([position[1]]))
    return float(lat[0]), float(lon[0])


def compute_way_id(name):
    return int.from_bytes(name.encode()) % 10**12


def format_tags(tags):
    return "".join(f"<tag k={quoteattr(key)} v={quoteattr(value)}/>" for key, value in tags.items())


def format_restriction(relation_id, restriction, from_way, via, to_way):
    members = [("way", compute_way_id(from_way), "from"), ("way", compute_way_id(to_way), "to")]
    if isinstance(via, str):
        members.append(("node", ord(via), "via"))
    else:
        members += [("way", compute_way_id(way), "via") for way in via]
    member_elements = "".join(
        f'<member type="{member_type}" ref="{member_id}" role="{role}"/>'
        for member_type, member_id, role in members
    )
    tags = {"restriction": restriction} if isinstance(restriction, str) else restriction
    tag_elements = format_tags({"type": "restriction"} | tags)
    return f'<relation id="{relation_id}">{member_elements}{tag_elements}</relation>'


def build_osm_xml(picture, ways, restrictions=(), nodes=None, scale=1.0):
    """Return a drawn map as OSM XML, with one object per line.

    `ways` is a list of names, or a dict of their tags, and `nodes` a dict of node tags. A
    restriction is (value or tags, from way, via node or list of via ways, to way).
    """
    lines = []
    for node, position in parse_positions(picture, scale).items():
        lat, lon = to_lat_lon(position)
        tags = format_tags((nodes or {}).get(node, {}))
        lines.append(f'<node id="{ord(node)}" lat="{lat:.7f}" lon="{lon:.7f}">{tags}</node>')
    for name in ways:
        way_tags = ways[name] if isinstance(ways, dict) else {}
        tags = format_tags({"highway": "residential"} | way_tags)
        references = "".join(f'<nd ref="{ord(node)}"/>' for node in name)
        lines.append(f'<way id="{compute_way_id(name)}">{references}{tags}</way>')
    for relation_id, restriction in enumerate(restrictions, 1):
        lines.append(format_restriction(relation_id, *restriction))
    return '<osm version="0.6">\n' + "\n".join(lines) + "\n</osm>\n"


@dataclass
class DrawnMap:
    """A network whose segments and routes can be addressed by node letters."""

    network: Network
    positions: dict

    def segment(self, name):
        """Return the only segment from one node to another, such as "ab"."""
        segments = self.network.segments
        is_match = (segments.from_node == ord(name[0])) & (segments.to_node == ord(name[1]))
        [segment] = np.flatnonzero(is_match)
        return int(segment)

    def route(self, junctions):
        """Return the segments through `junctions`, such as "abd"."""
        return np.array([self.segment(pair) for pair in pairwise(junctions)], np.int32)

    def format_route(self, route):
        """Return the junctions of `route`: the inverse of the method `route`."""
        segments = self.network.segments
        return "".join(map(chr, [segments.from_node[route[0]], *segments.to_node[route]]))

    def is_legal(self, junctions):
        """Return whether the turn graph has a walk through `junctions`."""
        turns = self.network.turns
        state, *later_segments = self.route(junctions)
        for segment in later_segments:
            heads = turns.head[turns.first_out[state] : turns.first_out[state + 1]]
            if segment not in turns.state_segment[heads]:
                return False
            [state] = heads[turns.state_segment[heads] == segment]
        return True

    def position(self, name, fraction=0.5):
        """Return x and y of a node, or of the point at `fraction` between two nodes."""
        return self.positions[name[0]] * (1 - fraction) + self.positions[name[-1]] * fraction

    def point(self, name, fraction=0.5):
        """Return `position` as a dict of `lat` and `lon`."""
        lat, lon = to_lat_lon(self.position(name, fraction))
        return {"lat": lat, "lon": lon}


def draw_map(picture, ways, restrictions=(), nodes=None, scale=1.0):
    """Return the `DrawnMap` built from an OSM file. The arguments are those of `build_osm_xml`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "drawn.osm"
        path.write_text(build_osm_xml(picture, ways, restrictions, nodes, scale), encoding="utf-8")
        return DrawnMap(load_network(path), parse_positions(picture, scale))
