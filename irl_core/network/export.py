"""Export of a network to networkx graphs, and of learned costs to a user's graph."""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from irl_core.network.builder.restrictions import SegmentPath, remove_redundant_paths
from irl_core.network.builder.turns import find_successors
from irl_core.network.features import Costs
from irl_core.network.network import Network, get_street_names
from irl_core.network.tags.car import Flag, build_way_tags
from irl_core.network.tags.nodes import FIXED_BARRIER_TAGS, NodeControls
from irl_core.utils.arrays import Array, Bools, Floats, compute_row_indices

if TYPE_CHECKING:
    import networkx as nx

_MIN_COST = 1e-9  # learned costs may be negative, and Dijkstra's algorithm needs positive ones
_MIN_LENGTH_M = 1e-9

# By node id and way id: the next shape nodes on that way, each with the cost of reaching it
type _ShapeGraph = dict[tuple[int, int], list[tuple[int, float]]]


def segment_graph(network: Network) -> nx.MultiDiGraph[int]:
    """Return junctions and segments in osmnx's conventions. `load_network` reads it back."""
    import networkx as nx

    segments = network.segments
    shapes = network.shapes
    ids = network.format_segment_ids(np.arange(network.segment_count))
    forbidden_paths = sorted(_recover_forbidden_paths(network))
    forbidden_ids = [[ids[segment] for segment in path] for path in forbidden_paths]
    graph: nx.MultiDiGraph[int] = nx.MultiDiGraph(
        crs="epsg:4326", simplified=True, forbidden=json.dumps(forbidden_ids)
    )
    if not network.has_coordinates:
        graph.graph["has_coordinates"] = False

    endpoints = np.concatenate([shapes.offsets[:-1], shapes.offsets[1:] - 1])
    positions = _iterate_rows(x=shapes.lon[endpoints], y=shapes.lat[endpoints])
    graph.add_nodes_from(zip(shapes.node[endpoints].tolist(), positions, strict=True))
    undirected_endpoints = endpoints[np.tile(~_is_reversed(network), 2)]
    for node, street_count in Counter(shapes.node[undirected_endpoints].tolist()).items():
        graph.nodes[node]["street_count"] = street_count
    for node in segments.to_node[(segments.flags & Flag.ENDS_AT_FIXED_BARRIER) > 0].tolist():
        graph.nodes[node].update(FIXED_BARRIER_TAGS)

    attributes = _iterate_edge_attributes(network, ids)
    graph.add_edges_from(
        zip(segments.from_node.tolist(), segments.to_node.tolist(), attributes, strict=True)
    )
    return graph


def turn_graph(network: Network, costs: Floats | None = None) -> nx.DiGraph[int]:
    """Return states and legal turns. With `costs`, one per turn, edges get a positive `cost`."""
    import networkx as nx

    turns = network.turns
    graph: nx.DiGraph[int] = nx.DiGraph()
    states = _iterate_rows(
        segment=np.array(network.format_segment_ids(turns.state_segment)),
        length=network.segments.length[turns.state_segment],
        travel_time=network.travel_time[turns.state_segment],
    )
    graph.add_nodes_from(enumerate(states))
    columns = {"angle": turns.angle}
    if costs is not None:
        columns["cost"] = np.maximum(costs, _MIN_COST)
    attributes = _iterate_rows(**columns)
    graph.add_edges_from(zip(turns.tail.tolist(), turns.head.tolist(), attributes, strict=True))
    return graph


def add_turn_costs(
    graph: nx.MultiDiGraph[Any], network: Network, costs: Costs, attribute: str
) -> None:
    """Set `attribute` on each edge of an osmnx `graph` to its positive cost in nats.

    A graph has no turns, so each segment costs what the cheapest turn into it does. An edge costs
    what the cheapest path between its nodes on its ways does. An edge that `network` lacks gets
    the median cost per metre.
    """
    segment_costs = _compute_entry_costs(network, costs)
    cost_per_metre = segment_costs / np.maximum(network.segments.length, _MIN_LENGTH_M)
    median_cost_per_metre = float(np.median(cost_per_metre))
    shape_graph = _build_shape_graph(network, cost_per_metre)
    ids = network.format_segment_ids(np.arange(network.segment_count))
    cost_by_id = dict(zip(ids, segment_costs.tolist(), strict=True))
    for start, end, edge in graph.edges(data=True):
        cost = cost_by_id.get(edge.get("segment", ""))
        if cost is None:
            way_ids = np.ravel(edge.get("osmid", 0)).tolist()
            cost = _find_path_cost(shape_graph, graph, start, end, way_ids)
        if cost is None:
            cost = median_cost_per_metre * float(edge.get("length", 0))
        edge[attribute] = max(cost, _MIN_COST)


def _iterate_rows(**columns: Array) -> Iterator[dict[str, Any]]:
    for row in zip(*(column.tolist() for column in columns.values()), strict=True):
        yield dict(zip(columns, row, strict=True))


def _is_reversed(network: Network) -> Bools:
    """Return whether each segment is the later one of a two-way pair."""
    reverse_segment = network.segments.reverse_segment
    return (reverse_segment >= 0) & (reverse_segment < np.arange(network.segment_count))


def _iterate_edge_attributes(network: Network, ids: list[str]) -> Iterator[dict[str, Any]]:
    segments = network.segments
    shapes = network.shapes
    is_one_way = segments.reverse_segment < 0
    opposite_lanes = np.where(is_one_way, 0, segments.lanes[segments.reverse_segment])
    point_segment = compute_row_indices(shapes.offsets)
    columns = {
        "segment": np.array(ids),
        "osmid": segments.way,
        "oneway": is_one_way,
        "reversed": _is_reversed(network),
        "geometry": np.asarray(shapely.linestrings(shapes.lon, shapes.lat, indices=point_segment)),
        "length": segments.length,
        "speed_kph": (segments.speed * 3.6).round(9),
        "travel_time": network.travel_time,
        "lanes": segments.lanes + opposite_lanes,
        "own_lanes": segments.lanes,
    }
    columns |= {name: getattr(segments, name) for name in NodeControls._fields}
    if network.summary.get("has_stated_lengths"):
        columns["stated_length"] = segments.length
    names = get_street_names(network, np.arange(network.segment_count))
    for segment, edge in enumerate(_iterate_rows(**columns)):
        inner_points = slice(shapes.offsets[segment] + 1, shapes.offsets[segment + 1] - 1)
        edge["bend_ids"] = shapes.node[inner_points].tolist()
        if names[segment] is not None:
            edge["name"] = names[segment]
        yield edge | build_way_tags(int(segments.road_class[segment]), int(segments.flags[segment]))


def _recover_forbidden_paths(network: Network) -> set[SegmentPath]:
    """Invert the turn graph: return each state's prefix, followed by each turn that it lacks."""
    turns = network.turns
    prefixes = _recover_via_way_prefixes(network)
    offsets, successors = find_successors(network.segments)
    lacks_turns = np.diff(turns.first_out) < np.diff(offsets)[turns.state_segment]
    paths = set()
    for state in np.flatnonzero(lacks_turns).tolist():
        segment = turns.state_segment[state]
        legal = network.turn_segment[turns.first_out[state] : turns.first_out[state + 1]]
        illegal = np.setdiff1d(successors[offsets[segment] : offsets[segment + 1]], legal)
        prefix = prefixes.get(state, (state,))
        paths |= {(*prefix, successor) for successor in illegal.tolist()}
    return remove_redundant_paths(paths)


def _recover_via_way_prefixes(network: Network) -> dict[int, SegmentPath]:
    """Return the path that each via-way state stands for, which is the shortest walk into it."""
    turns = network.turns
    segment_count = network.segment_count
    prefixes: dict[int, SegmentPath] = {}
    from_states = np.unique(
        turns.tail[(turns.tail < segment_count) & (turns.head >= segment_count)]
    )
    queue: list[tuple[int, SegmentPath]] = [(state, (state,)) for state in from_states.tolist()]
    for state, path in queue:  # breadth-first search: the loop appends to `queue`
        for head in turns.head[turns.first_out[state] : turns.first_out[state + 1]].tolist():
            if head >= segment_count and head not in prefixes:
                prefixes[head] = (*path, int(turns.state_segment[head]))
                queue.append((head, prefixes[head]))
    return prefixes


def _compute_entry_costs(network: Network, costs: Costs) -> Floats:
    """Return the cost of the cheapest turn into each segment."""
    segments = network.segments
    from_segment = network.turn_from_segment
    # Turning round at a fixed barrier must not make the segment beyond it look cheap.
    is_u_turn_at_barrier = (segments.reverse_segment[from_segment] == network.turn_segment) & (
        (segments.flags[from_segment] & Flag.ENDS_AT_FIXED_BARRIER) > 0
    )
    entry_costs = np.full(network.segment_count, np.inf)
    np.minimum.at(
        entry_costs, network.turn_segment[~is_u_turn_at_barrier], costs.turn[~is_u_turn_at_barrier]
    )
    return np.maximum(np.where(np.isfinite(entry_costs), entry_costs, costs.segment), _MIN_COST)


def _build_shape_graph(network: Network, cost_per_metre: Floats) -> _ShapeGraph:
    shapes = network.shapes
    point_segment = compute_row_indices(shapes.offsets)
    point = np.flatnonzero(np.diff(point_segment) == 0)
    segment = point_segment[point]
    step_costs = np.diff(shapes.offset_m)[point] * cost_per_metre[segment]
    columns = shapes.node[point], network.segments.way[segment], shapes.node[point + 1], step_costs
    shape_graph: _ShapeGraph = defaultdict(list)
    for node, way_id, next_node, cost in zip(*(array.tolist() for array in columns), strict=True):
        shape_graph[node, way_id].append((next_node, cost))
    return shape_graph


def _find_path_cost(
    shape_graph: _ShapeGraph, graph: nx.MultiDiGraph[Any], start: int, end: int, way_ids: list[int]
) -> float | None:
    """Run Dijkstra's algorithm on `way_ids`, with no U-turn and through no node of `graph`."""
    queue = [(0.0, start, start)]
    settled: set[int] = set()
    while queue:
        path_cost, node, previous_node = heapq.heappop(queue)
        if settled and node == end:
            return path_cost
        if settled and (node in settled or node in graph):
            continue
        settled.add(node)
        for way_id in way_ids:
            for next_node, cost in shape_graph.get((node, way_id), ()):
                if next_node != previous_node:
                    heapq.heappush(queue, (path_cost + cost, next_node, node))
    return None
