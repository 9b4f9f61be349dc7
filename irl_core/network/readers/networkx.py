"""The reader of networkx graphs in osmnx's conventions, and of their GraphML files."""

import ast
import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import shapely

from irl_core.errors import InputError
from irl_core.network.osm_data import OMITTED_PATHS_WARNING, OsmData, Tags, WarningCounts, Way
from irl_core.network.osm_ids import assign_node_ids, parse_osm_id
from irl_core.network.readers.crs import transform_to_degrees
from irl_core.network.tags.access import DIRECTION_SUFFIXES
from irl_core.network.tags.car import PATH_HIGHWAYS, WAY_KEYS, get_road_class, is_road
from irl_core.network.tags.nodes import NODE_KEYS, NodeControls

if TYPE_CHECKING:
    import networkx as nx

type _Position = tuple[float, ...]
type _Attributes = dict[str, Any]

# The edges' directions replace the `oneway` tags.
_WAY_KEYS = {key for key in WAY_KEYS if not key.startswith("oneway")}
_MULTI_VALUE_KEY_PREFIXES = ("maxspeed", "lanes", "access")
# The attributes that describe only an edge's direction, and the tag keys that they become
_DIRECTIONAL_KEYS = {"speed_kph": "maxspeed", "own_lanes": "lanes", "access": "access"}
_DIRECTIONAL_KEYS |= {name: name for name in NodeControls._fields}
_MIXED_EDGE_WARNING = (
    "edges that merge a road with a path were cut open; "
    'simplify with edge_attrs_differ=["highway"] to keep the whole road'
)


class _Polyline(NamedTuple):
    """The course of an edge. The opposite edge of a two-way road has the reversed polyline."""

    way_id: int  # 0 if the graph has no `osmid`
    start: int
    end: int
    bends: tuple[_Position, ...]  # the points between `start` and `end`

    def reverse(self) -> _Polyline:
        return _Polyline(self.way_id, self.end, self.start, self.bends[::-1])


class _Edge(NamedTuple):
    is_reversed: bool  # against the order of its way's nodes
    polyline: _Polyline
    is_one_way: bool
    is_mixed: bool  # simplification merged a road with a way that is not drivable
    tags: Tags
    directional_tags: Tags
    bend_ids: list[int]
    stated_length_m: float | None


def read_graphml(path: Path) -> OsmData:
    """Return the roads in a file such as `osmnx.save_graphml` writes. Raises InputError."""
    import networkx as nx

    try:
        graph = nx.read_graphml(path, force_multigraph=True)
    except (nx.NetworkXError, SyntaxError, ValueError, LookupError, EOFError, zlib.error) as error:
        raise InputError(f"not a readable GraphML file ({error})") from error
    return read_graph(graph)


def read_graph(graph: nx.Graph[Any]) -> OsmData:
    """Return the roads in `graph`. Any attribute may be a string, as it is in GraphML.

    Raises InputError if a node lacks `x` or `y`, or if an attribute is malformed.
    """
    import networkx as nx

    if not isinstance(graph, nx.Graph):
        raise InputError(f"a networkx graph is needed, not a {type(graph).__name__}")
    node_ids = assign_node_ids(graph)
    positions = {}
    node_tags = {}
    for node, attributes in graph.nodes(data=True):
        positions[node_ids[node]] = _parse_position(node, attributes)
        node_tags[node_ids[node]] = _parse_tags(attributes, NODE_KEYS)

    edges = sorted(
        _iterate_edges(graph, node_ids, positions),
        key=lambda edge: (edge.is_reversed, edge.polyline),
    )
    warning_counts: WarningCounts = Counter()
    ways = list(_iterate_ways(_pair_opposite_edges(edges), positions, warning_counts))
    if str(graph.graph.get("simplified")) != "True":
        ways = list(_rejoin_ways(ways))

    x, y = np.array(list(positions.values())).reshape(-1, 2).T
    crs = graph.graph.get("crs", "epsg:4326")
    lon, lat = transform_to_degrees(x, y, crs, remedy="set the graph's `crs`")
    return OsmData(
        ways=ways,
        node_ids=np.array(list(positions), np.int64),
        node_lat=lat,
        node_lon=lon,
        node_tags=node_tags,
        forbidden_paths=_parse_forbidden_paths(graph.graph.get("forbidden", "[]")),
        warning_counts=warning_counts,
        has_coordinates=str(graph.graph.get("has_coordinates")) != "False",
    )


def _parse_position(node: Any, attributes: _Attributes) -> _Position:
    try:
        return float(attributes["x"]), float(attributes["y"])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"node {node} has no numbers `x` and `y`") from error


def _parse_forbidden_paths(text: Any) -> list[list[str]]:
    try:
        return [[str(segment_id) for segment_id in path] for path in json.loads(text)]
    except (TypeError, ValueError) as error:
        raise InputError(f"`forbidden` is no JSON list of lists of ids ({error})") from error


def _parse_values(value: Any) -> list[str]:
    """Return an attribute's values. Simplification makes a list of those that differ."""
    if isinstance(value, str) and value.startswith("["):
        with suppress(SyntaxError, ValueError, TypeError):
            value = ast.literal_eval(value)
    texts = map(str, value if isinstance(value, list | tuple | set) else [value])
    return [text for text in texts if text not in ("", "nan", "None")]


def _parse_ids(value: Any) -> list[int]:
    return [osm_id for osm_id in map(parse_osm_id, _parse_values(value)) if osm_id is not None]


def _parse_tags(attributes: _Attributes, keys: Iterable[str]) -> Tags:
    """Return the attributes `keys` as tags. Of several `highway` values, the most major counts."""
    tags = {}
    for key in sorted(attributes.keys() & keys):
        values = sorted(_parse_values(attributes[key]))
        if key == "highway":
            values.sort(key=lambda value: (not is_road({"highway": value}), get_road_class(value)))
        if values:
            tags[key] = ";".join(values) if key.startswith(_MULTI_VALUE_KEY_PREFIXES) else values[0]
    return tags


def _iterate_edges(
    graph: nx.Graph[Any], node_ids: dict[Any, int], positions: dict[int, _Position]
) -> Iterator[_Edge]:
    """Yield directed edges: two for an undirected edge that is not one-way."""
    for start, end, attributes in graph.edges(data=True):
        # osmnx records the direction of an undirected edge in `from` and `to`.
        if not graph.is_directed() and str(attributes.get("from")) == str(end):
            start, end = end, start
        try:
            edge = _parse_edge(node_ids[start], node_ids[end], attributes, positions)
        except (TypeError, ValueError, OverflowError, shapely.errors.ShapelyError) as error:
            raise InputError(f"edge {start} -> {end} can't be read ({error})") from error
        yield edge
        if not graph.is_directed() and not edge.is_one_way:
            yield edge._replace(is_reversed=True, polyline=edge.polyline.reverse(), bend_ids=[])


def _parse_edge(
    start: int, end: int, attributes: _Attributes, positions: dict[int, _Position]
) -> _Edge:
    points = _parse_geometry(attributes.get("geometry"))
    if points and math.dist(points[-1], positions[start]) < math.dist(points[0], positions[start]):
        points.reverse()
    way_ids = _parse_ids(attributes.get("osmid"))

    tags = {"highway": "road"} | _parse_tags(attributes, _WAY_KEYS)
    if len(way_ids) > 1:
        tags.pop("tunnel", None)  # a merged edge has this tag if any part of it has
    highways = _parse_values(attributes.get("highway"))
    is_mixed = len(highways) > 1 and not all(
        is_road(tags | {"highway": highway}) for highway in highways
    )

    directional_tags = {}
    for key, value in _parse_tags(attributes, _DIRECTIONAL_KEYS).items():
        is_count = key in NodeControls._fields
        directional_tags[_DIRECTIONAL_KEYS[key]] = str(int(float(value))) if is_count else value

    stated_length_m = None
    if "stated_length" in attributes:
        stated_length_m = float(attributes["stated_length"])
        if not 0 <= stated_length_m < math.inf:
            raise ValueError(f"`stated_length` is {stated_length_m}")
    return _Edge(
        is_reversed=str(attributes.get("reversed")) == "True",
        polyline=_Polyline(min(way_ids, default=0), start, end, tuple(points[1:-1])),
        is_one_way=str(attributes.get("oneway")) in ("True", "yes"),
        is_mixed=is_mixed,
        tags=tags,
        directional_tags=directional_tags,
        bend_ids=_parse_ids(attributes.get("bend_ids")),
        stated_length_m=stated_length_m,
    )


def _parse_geometry(geometry: Any) -> list[_Position]:
    if isinstance(geometry, str):
        geometry = shapely.from_wkt(geometry)
    if not isinstance(geometry, shapely.Geometry):
        return []
    return list(map(tuple, shapely.get_coordinates(geometry).tolist()))


def _pair_opposite_edges(edges: list[_Edge]) -> list[list[_Edge]]:
    """Group `edges` into undirected edges, each a list of its one or two directions."""
    groups: list[list[_Edge]] = []
    unpaired: dict[tuple[_Polyline, bool], list[list[_Edge]]] = defaultdict(list)
    for edge in edges:
        is_drivable = is_road(edge.tags)
        candidates = unpaired.get((edge.polyline.reverse(), is_drivable))
        if candidates and not edge.is_one_way:
            candidates.pop().append(edge)
            continue
        groups.append([edge])
        if not edge.is_one_way:
            unpaired[edge.polyline, is_drivable].append(groups[-1])
    return groups


def _iterate_ways(
    groups: list[list[_Edge]], positions: dict[int, _Position], warning_counts: WarningCounts
) -> Iterator[Way]:
    """Yield a way for each drivable undirected edge, and add its bends to `positions` as nodes."""
    used_ids = [0, *positions]
    degree: Counter[int] = Counter()
    road_nodes: set[int] = set()
    for edge, *_ in groups:
        endpoints = edge.polyline.start, edge.polyline.end
        used_ids += edge.bend_ids
        degree.update(endpoints)
        if is_road(edge.tags) and not edge.is_mixed:
            road_nodes.update(endpoints)
    new_ids = count(min(used_ids) - 1, -1)

    for directions in groups:
        edge = directions[0]
        if not is_road(edge.tags):
            warning_counts[OMITTED_PATHS_WARNING] += edge.tags["highway"] in PATH_HIGHWAYS
            continue
        way_id, start, end, bends = edge.polyline
        bend_ids = edge.bend_ids
        if len(bend_ids) != len(bends):
            bend_ids = [next(new_ids) for _ in bends]
        positions.update(zip(bend_ids, bends, strict=True))
        tags = {"oneway": "yes" if len(directions) == 1 else "no"}
        for direction, suffix in zip(directions, DIRECTION_SUFFIXES, strict=False):
            tags |= {key + suffix: value for key, value in direction.directional_tags.items()}
        way = Way(way_id, [start, *bend_ids, end], tags | edge.tags, edge.stated_length_m)
        if edge.is_mixed:
            warning_counts[_MIXED_EDGE_WARNING] += 1
            yield from _cut_mixed_way(way, road_nodes, degree)
        else:
            yield way


def _cut_mixed_way(way: Way, road_nodes: set[int], degree: Counter[int]) -> list[Way]:
    """Return the dead ends to keep of a way that is partly a path.

    osmnx does not record which part is the road, so no route may pass through. The straight line
    at an end is kept if that end joins a road, or if neither end joins anything.
    """
    start = way.nodes[0]
    end = way.nodes[-1]
    is_isolated = degree[start] == degree[end] == 1
    stubs = [
        Way(way.id, nodes, way.tags)
        for node, nodes in ((start, way.nodes[:2]), (end, way.nodes[-2:]))
        if is_isolated or node in road_nodes
    ]
    line_count = len(way.nodes) - 1
    return stubs if len(stubs) < line_count else []


def _rejoin_ways(ways: list[Way]) -> Iterator[Way]:
    """Join consecutive parts of one OSM way wherever nothing else meets them."""
    degree = Counter(way.nodes[end] for way in ways for end in (0, -1))
    index_by_start = {
        way.nodes[0]: index for index, way in enumerate(ways) if degree[way.nodes[0]] == 2
    }
    successors = {}
    for index, way in enumerate(ways):
        successor = index_by_start.get(way.nodes[-1])
        if successor is None or not way.id or way.stated_length_m is not None:
            continue
        if way.id == ways[successor].id and way.tags == ways[successor].tags:
            successors[index] = successor
    has_predecessor = set(successors.values())
    visited = set()
    # Chains are walked from their first part. The parts that then remain form rings.
    for first_index in sorted(range(len(ways)), key=lambda index: index in has_predecessor):
        nodes = ways[first_index].nodes[:1]
        index = first_index
        while index not in visited:
            visited.add(index)
            nodes += ways[index].nodes[1:]
            index = successors.get(index, index)
        if len(nodes) > 1:
            yield ways[first_index]._replace(nodes=nodes)
