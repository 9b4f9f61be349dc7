"""Generate `town.osm`, the map of the demo's fictional town, Averby.

Coordinates are metres from the town's centre, as (x, y) pairs or complex numbers. The output
depends on the order of the random draws.
"""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import networkx as nx
import numpy as np
import shapely
from shapely import LineString, Point, Polygon

from irl_core.network.projection import LocalProjection

SEED = 4
PROJECTION = LocalProjection(40.0, -40.0)  # the open Atlantic
NOTE = "Averby is a made-up town in the open Atlantic. None of this is OpenStreetMap data."
OLD_TOWN_CENTRE = 60 + 330j
ARTERIALS = {  # by name: the direction in degrees from east, and the `highway` tag
    "Harbour Road": (14, "primary"),
    "Quarry Road": (58, "secondary"),
    "Northgate": (104, "primary"),
    "Abbey Road": (158, "primary"),
    "Ferry Road": (238, "secondary"),
    "Kingsway": (296, "primary"),
}
TOLL_ROAD_NAME = "Kingsway"
NAME_STEMS = "Alder Amber Ash Barley Birch Bram Cinder Clover Elder Fenn Heron Lark Marl Otter Rook"
NAME_ENDINGS = "by combe croft den field ford holt hurst ley mere stead wick worth"
# A street extends this far past the road that it ends on, so that they cross despite rounding.
OVERSHOOT_M = 2.0
# The probability that an edge of a side street is removed: by default, and where it joins a road
DEFAULT_REMOVAL_PROBABILITY = 0.17
REMOVAL_PROBABILITY_BY_HIGHWAY = {"trunk": 1.0, "primary": 0.3}

type Tags = dict[str, str]
type Position = tuple[float, ...]
type Polyline = tuple[Position, ...]


class Street(NamedTuple):
    line: LineString
    tags: Tags


class Edge(NamedTuple):
    """The part of a street between two junctions."""

    street_index: int
    positions: Polyline

    @property
    def endpoints(self) -> tuple[Position, Position]:
        return self.positions[0], self.positions[-1]

    @property
    def length(self) -> float:
        return LineString(self.positions).length


class Restriction(NamedTuple):
    value: str  # of the tag `restriction`
    edges: tuple[Edge, ...]  # from, via (unless there is a `via_node`), to
    via_node: Position | None


def build_line(points: Any) -> LineString:
    """Return the line through an array of complex numbers."""
    return LineString(np.column_stack([points.real, points.imag]))


def build_ring(
    centre: complex, radius: float, distortion: float = 0, vertex_count: int = 90
) -> LineString:
    """Return a closed line that runs anticlockwise, as roundabouts do here."""
    angle = np.arange(vertex_count + 1) % vertex_count * 2 * np.pi / vertex_count
    radius_factor = 1 + distortion * (np.sin(3 * angle + radius) + np.sin(2 * angle + 1))
    return build_line(centre + radius * radius_factor * np.exp(1j * angle))


def build_tags(highway: str, maxspeed: int, name: str, **other_tags: str) -> Tags:
    return {"highway": highway, "maxspeed": str(maxspeed), "name": name} | other_tags


def clip_line(line: Any, area: Any, tags: Tags, min_length: float = 60) -> list[Street]:
    """Return a street for each part of `line` within `area` that is longer than `min_length`."""
    parts = shapely.get_parts(shapely.line_merge(line.intersection(area), directed=True))
    return [Street(part, tags) for part in parts if part.length > min_length]


def draw_main_roads(river: LineString) -> list[Street]:
    """Return the rings, arterials and quays, with a roundabout on each arterial."""
    outer_ring = build_ring(0, 1900, 0.04)
    middle_ring = build_ring(60j, 1180, 0.05)
    inner_ring = build_ring(OLD_TOWN_CENTRE, 400, 0.05, 40)
    town = Polygon(outer_ring).buffer(OVERSHOOT_M)
    valley = river.buffer(90).buffer(-OVERSHOOT_M)
    streets = [
        Street(outer_ring, build_tags("trunk", 80, "Ring Road", lanes="4", ref="R1")),
        Street(inner_ring, build_tags("secondary", 40, "Town Wall", lanes="2")),
        *clip_line(middle_ring, town - valley, build_tags("tertiary", 40, "Park Avenue")),
        *clip_line(river.offset_curve(90), town, build_tags("tertiary", 40, "North Quay")),
        *clip_line(river.offset_curve(-90), town, build_tags("tertiary", 50, "South Quay")),
    ]

    arterial_area = build_ring(0, 2150).convex_hull - Polygon(inner_ring).buffer(-OVERSHOOT_M)
    distance = np.arange(0, 2700, 90)
    roundabouts = []
    for name, (degrees, highway) in ARTERIALS.items():
        heading = np.radians(degrees) + 0.09 * np.sin(distance / 420 + degrees)
        line = build_line(OLD_TOWN_CENTRE + distance * np.exp(1j * heading))
        is_primary = highway == "primary"
        tags = build_tags(highway, 60 if is_primary else 50, name, lanes="4" if is_primary else "2")
        streets += clip_line(line, arterial_area, tags)
        centre = line.intersection(outer_ring if is_primary else middle_ring)
        circle = build_ring(complex(*centre.coords[0]), 34 if is_primary else 22, vertex_count=12)
        tags = build_tags(highway, 30, f"{name.split()[0]} Circus", junction="roundabout")
        roundabouts.append(Street(circle, tags))

    islands = shapely.union_all([Polygon(line).buffer(-OVERSHOOT_M) for line, _ in roundabouts])
    outside_islands = shapely.box(-3000, -3000, 3000, 3000) - islands
    clipped = [part for line, tags in streets for part in clip_line(line, outside_islands, tags)]
    return clipped + roundabouts


def draw_side_streets(
    main_roads: list[Street], river: LineString, rng: random.Random
) -> Iterator[Street]:
    """Fill each district between the main roads with a rotated and bent grid."""
    name_parts = product(NAME_STEMS.split(), NAME_ENDINGS.split(), ("Street", "Lane"))
    names = [f"{stem}{ending} {street_type}" for stem, ending, street_type in name_parts]
    rng.shuffle(names)
    districts = shapely.polygonize([shapely.union_all([line for line, _ in main_roads])]).geoms
    distance = np.arange(-1300, 1300, 65)
    for district in sorted(districts, key=lambda district: district.area):
        if district.area < 40_000 or district.intersects(river):
            continue
        is_old_town = district.contains(Point(OLD_TOWN_CENTRE.real, OLD_TOWN_CENTRE.imag))
        centre = complex(*district.centroid.coords[0])
        block_size = 88 if is_old_town else rng.uniform(98, 118) + abs(centre) / 40
        rotation = np.exp(1j * rng.uniform(0, np.pi))
        phase = rng.uniform(0, 6)
        amplitude = 12 if is_old_town else rng.uniform(8, 42)
        for is_vertical, row in product((False, True), range(-9, 10)):
            offset = (row + rng.uniform(-0.14, 0.14)) * block_size
            points = offset * 1.25 + 1j * distance if is_vertical else distance + 1j * offset
            wave = np.sin(points.imag / 150 + phase) + 1j * np.sin(points.real / 170)
            points = centre + rotation * (points + amplitude * wave)
            # Neighbouring one-way streets run in opposite directions.
            line = build_line(points if row % 2 else points[::-1])
            for street in clip_line(line, district.buffer(OVERSHOOT_M), {}, min_length=130):
                tags = choose_side_street_tags(names.pop(), is_old_town, row, rng)
                yield Street(street.line, tags)


def choose_side_street_tags(name: str, is_old_town: bool, row: int, rng: random.Random) -> Tags:
    """Row 0 is a district's through road."""
    if is_old_town:
        tags = build_tags("residential", 30, name, surface="sett")
        return tags if row == 0 else tags | {"oneway": "yes"}
    if row == 0:
        return build_tags("unclassified", 40, name)
    if rng.random() < 0.07:
        return build_tags("living_street", 10, name)
    return build_tags("residential", 30, name)


def split_streets(streets: list[Street]) -> list[Edge]:
    """Split the streets where they cross, and drop the overshoots."""
    lines = [line for line, _ in streets]
    line_index = shapely.STRtree(lines)
    noded_lines = shapely.line_merge(shapely.union_all(lines, grid_size=0.125))
    edges = []
    for part in shapely.get_parts(noded_lines):
        street_index = int(line_index.nearest(part.interpolate(0.5, normalized=True)))
        start_offset, end_offset = (
            lines[street_index].project(part.interpolate(fraction, normalized=True))
            for fraction in (0.49, 0.51)
        )
        positions = tuple(part.coords)
        is_forward = start_offset < end_offset
        edges.append(Edge(street_index, positions if is_forward else positions[::-1]))
    degree = count_degrees(edges)
    return sorted(
        edge for edge in edges if edge.length > 50 or all(degree[end] > 1 for end in edge.endpoints)
    )


def count_degrees(edges: list[Edge]) -> Counter[Position]:
    return Counter(end for edge in edges for end in edge.endpoints)


def prune_side_streets(
    edges: list[Edge], streets: list[Street], main_road_count: int, rng: random.Random
) -> list[Edge]:
    """Remove side-street edges at random, at the ring road, and close to a main road's junctions.

    Some removed edges leave a dead end, whose street is appended to `streets`.
    """
    main_edges = [edge for edge in edges if edge.street_index < main_road_count]
    main_lines = shapely.MultiLineString([edge.positions for edge in main_edges])
    junctions = [complex(*end) for end, degree in count_degrees(main_edges).items() if degree > 2]
    main_highway = {
        end: streets[edge.street_index].tags["highway"]
        for edge in main_edges
        for end in edge.endpoints
    }
    result = list(main_edges)
    for edge in edges[len(main_edges) :]:
        main_road_ends = [complex(*end) for end in edge.endpoints if end in main_highway]
        inner_ends = [Point(end) for end in edge.endpoints if end not in main_highway]
        is_near_junction = any(
            abs(end - junction) < 28 for end in main_road_ends for junction in junctions
        )
        centroid = LineString(edge.positions).centroid
        is_near_main_road = any(main_lines.dwithin([centroid, *inner_ends], 12))

        tags = streets[edge.street_index].tags
        is_protected = "surface" in tags or tags["highway"] == "unclassified"
        removal_probability = 0.0 if is_protected else DEFAULT_REMOVAL_PROBABILITY
        for end in edge.endpoints:
            end_probability = REMOVAL_PROBABILITY_BY_HIGHWAY.get(main_highway.get(end, ""), 0)
            removal_probability = max(removal_probability, end_probability)

        if not (is_near_junction or is_near_main_road) and rng.random() >= removal_probability:
            result.append(edge)
            junctions += main_road_ends
        elif edge.length > 110 and inner_ends and "oneway" not in tags and rng.random() < 0.6:
            starts_on_main_road = edge.positions[0] in main_highway
            positions = edge.positions[::-1] if starts_on_main_road else edge.positions
            if not main_lines.dwithin(Point(positions[0]), 60):
                result.append(add_dead_end(positions, streets, tags["name"], rng))
    return result


def add_dead_end(positions: Polyline, streets: list[Street], name: str, rng: random.Random) -> Edge:
    """Return the start of a removed edge as a cul-de-sac, a parking aisle or a private drive."""
    tag_choices = [
        build_tags("residential", 20, f"{name.split()[0]} Close"),
        {"highway": "service", "service": "parking_aisle"},
        {"highway": "service", "access": "private"},
    ]
    line = LineString(positions)
    [tags] = rng.choices(tag_choices, weights=(3, 1, 1))
    streets.append(Street(line, tags))
    first_half = [point for point in positions if line.project(Point(point)) < 0.5 * line.length]
    end = line.interpolate(0.6, normalized=True).coords[0]
    return Edge(len(streets) - 1, (*first_half, end))


def is_one_way(street: Street) -> bool:
    return "oneway" in street.tags or "junction" in street.tags


def select_main_component(edges: list[Edge], streets: list[Street]) -> list[Edge]:
    """Return the edges of the largest strongly connected component."""
    graph = nx.DiGraph(edge.endpoints for edge in edges)
    graph.add_edges_from(
        edge.endpoints[::-1] for edge in edges if not is_one_way(streets[edge.street_index])
    )
    component = max(nx.strongly_connected_components(graph), key=len)
    return [edge for edge in edges if component.issuperset(edge.endpoints)]


def compute_outward_direction(edge: Edge, endpoint: Position) -> complex:
    neighbour = edge.positions[1] if edge.positions[0] == endpoint else edge.positions[-2]
    return complex(*neighbour) - complex(*endpoint)


def classify_turn(from_edge: Edge, exit_node: Position, to_edge: Edge, entry_node: Position) -> str:
    """Return OSM's name for leaving `from_edge` at `exit_node` and then entering `to_edge`."""
    arrival = -compute_outward_direction(from_edge, exit_node)
    departure = compute_outward_direction(to_edge, entry_node)
    angle = np.angle(departure / arrival, deg=True)
    if abs(angle) > 150:
        return "u_turn"
    if abs(angle) < 40:
        return "straight_on"
    return "left_turn" if angle > 0 else "right_turn"


def choose_restrictions(
    edges: list[Edge], streets: list[Street], rng: random.Random
) -> list[Restriction]:
    """Restrict turns from side streets onto major roads, and staggered crossings over them."""
    two_way_edges = [edge for edge in edges if not is_one_way(streets[edge.street_index])]
    side_edges = {
        end: edge
        for edge in two_way_edges
        for end in edge.endpoints
        if streets[edge.street_index].tags["highway"] == "residential"
    }
    restrictions = []
    restricted_nodes: set[Position] = set()
    for edge in two_way_edges:
        start, end = edge.endpoints
        is_major = streets[edge.street_index].tags["highway"] in ("primary", "secondary")
        if not is_major or start not in side_edges or restricted_nodes & {start, end}:
            continue
        from_edge = side_edges[start]
        if end in side_edges and edge.length < 110:
            turn = classify_turn(from_edge, start, side_edges[end], end)
            restrictions.append(Restriction(f"no_{turn}", (from_edge, edge, side_edges[end]), None))
            restricted_nodes |= {start, end}
        elif rng.random() < 0.5:
            turn = classify_turn(from_edge, start, edge, start)
            value = f"only_{turn}" if turn == "right_turn" else f"no_{turn}"
            restrictions.append(Restriction(value, (from_edge, edge), start))
            restricted_nodes.add(start)
    return restrictions


def find_signals(edges: list[Edge], streets: list[Street], main_road_count: int) -> set[Position]:
    """Return the junctions of through roads with major roads, except on roundabouts."""
    through_edges = []
    major_road_nodes: set[Position] = set()
    roundabout_nodes: set[Position] = set()
    for edge in edges:
        tags = streets[edge.street_index].tags
        if edge.street_index < main_road_count or tags["highway"] == "unclassified":
            through_edges.append(edge)
        if tags["highway"] in ("trunk", "primary", "secondary"):
            major_road_nodes.update(edge.endpoints)
        if "junction" in tags:
            roundabout_nodes.update(edge.endpoints)
    junctions = {node for node, degree in count_degrees(through_edges).items() if degree > 2}
    return (junctions & major_road_nodes) - roundabout_nodes


def merge_into_ways(
    edges: list[Edge], streets: list[Street], river: LineString, separate_edges: set[Edge]
) -> Iterator[tuple[Polyline, Tags]]:
    """Merge each street's edges into ways. Bridges and `separate_edges` are not merged."""
    for street_index, street_edges in groupby(sorted(edges), key=lambda edge: edge.street_index):
        tags = streets[street_index].tags
        mergeable_lines = []
        for edge in street_edges:
            line = LineString(edge.positions)
            if line.intersects(river):
                toll_tags = {"toll": "yes"} if tags["name"] == TOLL_ROAD_NAME else {}
                yield edge.positions, tags | {"bridge": "yes", "layer": "1"} | toll_tags
            elif edge in separate_edges:
                yield edge.positions, tags
            else:
                mergeable_lines.append(line)
        merged = shapely.line_merge(shapely.MultiLineString(mergeable_lines), directed=True)
        for positions in sorted(tuple(part.coords) for part in shapely.get_parts(merged)):
            yield positions, tags


def format_osm_xml(
    ways: dict[Polyline, Tags], signals: set[Position], restrictions: list[Restriction]
) -> str:
    """Return OSM XML with one object per line."""
    root = Element("osm", version="0.6", generator="draw_town.py", upload="never")
    SubElement(root, "note").text = NOTE

    def add_object(
        object_type: str, object_id: int, tags: Tags, children: list[Element], **attributes: str
    ) -> None:
        element = SubElement(root, object_type, {"id": str(object_id)} | attributes)
        element.extend(children)
        element.extend([Element("tag", k=key, v=value) for key, value in tags.items()])

    positions = list(dict.fromkeys(position for way in ways for position in way))
    node_ids = {position: node_id for node_id, position in enumerate(positions, 1)}
    way_ids = {way: way_id for way_id, way in enumerate(ways, 1)}
    latitudes, longitudes = PROJECTION.unproject(*np.array(positions).T)
    for position, lat, lon in zip(positions, latitudes, longitudes, strict=True):
        tags = {"highway": "traffic_signals"} if position in signals else {}
        add_object("node", node_ids[position], tags, [], lat=f"{lat:.6f}", lon=f"{lon:.6f}")
    for way, tags in ways.items():
        references = [Element("nd", ref=str(node_ids[position])) for position in way]
        add_object("way", way_ids[way], tags, references)
    for relation_id, (value, edges, via_node) in enumerate(restrictions, 1):
        targets = [("way", way_ids[edge.positions]) for edge in edges]
        if via_node:
            targets.insert(1, ("node", node_ids[via_node]))
        members = [
            Element("member", type=member_type, ref=str(member_id), role=role)
            for (member_type, member_id), role in zip(targets, ("from", "via", "to"), strict=True)
        ]
        add_object("relation", relation_id, {"type": "restriction", "restriction": value}, members)
    root.text = "\n"
    for element in root:
        element.tail = "\n"
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


def draw_town() -> str:
    """Return the text of `town.osm`."""
    rng = random.Random(SEED)
    x = np.arange(-2300, 2301, 100)
    river = build_line(x + 1j * (130 * np.sin(x / 520 + 4.2) - 0.08 * x - 300))
    main_roads = draw_main_roads(river)
    streets = [*main_roads, *draw_side_streets(main_roads, river, rng)]
    edges = prune_side_streets(split_streets(streets), streets, len(main_roads), rng)
    edges = select_main_component(edges, streets)
    restrictions = choose_restrictions(edges, streets, rng)
    member_edges = {edge for restriction in restrictions for edge in restriction.edges}
    ways = dict(merge_into_ways(edges, streets, river, member_edges))
    ways[tuple(river.coords)] = {"waterway": "river", "name": "River Aver"}
    return format_osm_xml(ways, find_signals(edges, streets, len(main_roads)), restrictions)


if __name__ == "__main__":
    Path(__file__).with_name("town.osm").write_bytes(draw_town().encode())
