"""Splitting of ways into directed segments.

A point is one occurrence of a node in a way. An undirected edge is a run of points between two
junctions, way ends or fixed barriers. Edge `i` has the directed edges `2i` (forward) and `2i + 1`
(backward), and those that are open to traffic become the segments.
"""

from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.network.network import Segments, Shapes
from irl_core.network.osm_data import OMITTED_PATHS_WARNING, OsmData, WarningCounts, Way
from irl_core.network.projection import LocalProjection
from irl_core.network.tags.access import DIRECTION_SUFFIXES
from irl_core.network.tags.car import DirectionAttributes, Flag, parse_directions
from irl_core.network.tags.nodes import (
    Barrier,
    NodeControls,
    classify_barrier,
    parse_node_controls,
)
from irl_core.utils.arrays import (
    Array,
    Bools,
    Floats,
    Indices,
    Ints,
    compute_offsets,
    compute_row_indices,
    concatenate_ranges,
    sum_by_group,
)

_CLOSED_DIRECTION = DirectionAttributes(road_class=-1, flags=0, speed=0, lanes=0)
_NAME_KEYS = ("name", "ref")
_MISSING_NODES_WARNING = "ways cut short at missing nodes"
_COORDINATE_DECIMALS = 7  # OSM's precision
_ANY_DIRECTION = 2  # beside 0 for forward and 1 for backward


class _Points(NamedTuple):
    """The points of all ways, concatenated."""

    way: Ints  # an index into the sorted ways
    node: Ints  # an index into the node arrays of `OsmData`
    joins_next: Bools  # whether road leads to the next point


def build_segments(
    osm_data: OsmData, warning_counts: WarningCounts
) -> tuple[Segments, Shapes, LocalProjection, list[str]]:
    """Return the segments, their shapes, the projection they are measured in, and street names.

    Raises InputError if `osm_data` has no drivable road.
    """
    ways = sorted(osm_data.ways, key=lambda way: (way.id, way.nodes))
    points = _concatenate_ways(ways, osm_data, warning_counts)
    if not points.joins_next.any():
        raise _build_no_road_error(warning_counts)
    is_fixed_barrier = _find_fixed_barriers(osm_data)
    edge_start, edge_end = _split_into_edges(points, is_fixed_barrier)
    edge_nodes = points.node[np.concatenate([edge_start, edge_end])]
    node_degree = np.bincount(edge_nodes, minlength=len(osm_data.node_ids))

    # The first and last point, id and attributes of each directed edge
    start = np.column_stack([edge_start, edge_end]).ravel()
    end = np.column_stack([edge_end, edge_start]).ravel()
    way_ids = np.array([way.id for way in ways])[points.way[start]]
    point_ids = osm_data.node_ids[points.node]
    ids = np.stack([way_ids, point_ids[start], point_ids[end]])
    attributes = _parse_way_attributes(ways, warning_counts)[points.way[edge_start]]
    attributes = attributes.reshape(-1, len(DirectionAttributes._fields)).T

    # Equal ids are ordered by their second node's position, on which all map sources agree.
    second_node = points.node[start + np.sign(end - start)]
    second_lon = osm_data.node_lon[second_node].round(_COORDINATE_DECIMALS)
    second_lat = osm_data.node_lat[second_node].round(_COORDINATE_DECIMALS)
    directed_edge = np.lexsort([second_lon, second_lat, *ids[::-1]])
    directed_edge = directed_edge[attributes[0, directed_edge] != _CLOSED_DIRECTION.road_class]
    segment_by_directed_edge = np.full(len(start), -1, np.int32)
    segment_by_directed_edge[directed_edge] = np.arange(len(directed_edge))

    # From here on, arrays have one element per segment.
    start = start[directed_edge]
    end = end[directed_edge]
    ids = ids[:, directed_edge]
    road_class, flags, speed, lanes, *stated_controls = attributes[:, directed_edge]
    segment_ways = [ways[index] for index in points.way[start].tolist()]
    flags = flags.astype(np.int32)
    flags[is_fixed_barrier[points.node[end]]] |= Flag.ENDS_AT_FIXED_BARRIER.value

    point_counts = np.abs(end - start) + 1
    steps = concatenate_ranges(np.zeros_like(point_counts), point_counts)
    steps *= np.sign(end - start).repeat(point_counts)
    shape_nodes = points.node[start.repeat(point_counts) + steps]
    shapes, projection = _build_shapes(osm_data, shape_nodes, compute_offsets(point_counts))
    shapes = _apply_stated_lengths(shapes, segment_ways)

    # A sign's direction means nothing on a junction, which lies on several ways.
    point_direction = (directed_edge % 2).repeat(point_counts)
    point_direction[node_degree[shape_nodes] > 2] = _ANY_DIRECTION
    controls = _count_controls(osm_data, shapes, point_direction) + np.array(stated_controls)
    signals, stops, barriers = controls.astype(np.int32, order="C")
    street_names, street = _index_street_names(segment_ways)
    segments = Segments(
        way=ids[0].copy(),
        from_node=ids[1].copy(),
        to_node=ids[2].copy(),
        occurrence=_number_occurrences(ids),
        reverse_segment=segment_by_directed_edge[directed_edge ^ 1],
        length=shapes.offset_m[shapes.offsets[1:] - 1],
        speed=speed.copy(),
        lanes=lanes.copy(),
        road_class=road_class.astype(np.int32),
        flags=flags,
        street=street,
        signals=signals,
        stops=stops,
        barriers=barriers,
        node_degree=node_degree[points.node[end]].astype(np.int32),
    )
    return segments, shapes, projection, street_names


def _build_no_road_error(warning_counts: WarningCounts) -> InputError:
    message = "holds no road that a car can drive"
    if warning_counts[_MISSING_NODES_WARNING]:
        message += "; its ways' nodes are missing"
    elif warning_counts[OMITTED_PATHS_WARNING]:
        message += f", only {warning_counts[OMITTED_PATHS_WARNING]:,} cycleways, paths or steps"
    return InputError(message)


def _concatenate_ways(ways: list[Way], osm_data: OsmData, warning_counts: WarningCounts) -> _Points:
    """Return the points of `ways`, without consecutive duplicates, missing or isolated nodes."""
    way = compute_row_indices(compute_offsets([len(way.nodes) for way in ways]))
    node_ids = np.fromiter(chain.from_iterable(way.nodes for way in ways), np.int64)
    is_distinct = _find_run_starts(np.stack([way, node_ids]))
    way = way[is_distinct]
    node_ids = node_ids[is_distinct]
    is_known = np.isin(node_ids, osm_data.node_ids)
    warning_counts[_MISSING_NODES_WARNING] += len(np.unique(way[~is_known]))
    joins_next = np.zeros(len(node_ids), bool)
    joins_next[:-1] = (way[:-1] == way[1:]) & is_known[:-1] & is_known[1:]
    is_on_road = joins_next | np.roll(joins_next, 1)
    id_order = np.argsort(osm_data.node_ids, kind="stable")
    node = id_order[np.searchsorted(osm_data.node_ids[id_order], node_ids[is_on_road])]
    return _Points(way[is_on_road], node, joins_next[is_on_road])


def _find_fixed_barriers(osm_data: OsmData) -> Bools:
    barrier_ids = [
        node_id
        for node_id, tags in osm_data.node_tags.items()
        if tags and classify_barrier(tags) is Barrier.FIXED
    ]
    return np.isin(osm_data.node_ids, barrier_ids)


def _split_into_edges(points: _Points, is_fixed_barrier: Bools) -> tuple[Ints, Ints]:
    """Return the first and last point of each undirected edge.

    Splitting at a fixed barrier makes passing it a turn. So a route that starts or ends beside
    the barrier pays for it only if it passes, and a vehicle can turn round in front of it.
    """
    joins_previous = np.roll(points.joins_next, 1)
    is_junction = np.bincount(points.node)[points.node] > 1
    is_way_end = ~points.joins_next | ~joins_previous
    is_split = is_junction | is_way_end | is_fixed_barrier[points.node]
    return np.flatnonzero(is_split & points.joins_next), np.flatnonzero(is_split & joins_previous)


def _parse_way_attributes(ways: list[Way], warning_counts: WarningCounts) -> Floats:
    """Return the `DirectionAttributes` of each way, in shape (way count, 2, field count).

    Most ways differ only in name, so each distinct set of other tags is parsed once.
    """
    index_by_tag_set: dict[tuple[tuple[str, str], ...], int] = {}
    tag_set_indices = []
    for way in ways:
        tag_set = tuple([tag for tag in way.tags.items() if tag[0] not in _NAME_KEYS])
        tag_set_indices.append(index_by_tag_set.setdefault(tag_set, len(index_by_tag_set)))
    way_counts = Counter(tag_set_indices)
    attributes = []
    for tag_set, index in index_by_tag_set.items():
        tag_set_warnings: WarningCounts = Counter()
        directions = parse_directions(dict(tag_set), tag_set_warnings)
        attributes.append([direction or _CLOSED_DIRECTION for direction in directions])
        for message, count in tag_set_warnings.items():
            warning_counts[message] += count * way_counts[index]
    return np.array(attributes, float)[tag_set_indices]


def _find_run_starts(keys: Array) -> Bools:
    """Return whether each column of `keys` differs from the previous one."""
    is_start = np.ones(keys.shape[1], bool)
    is_start[1:] = (keys[:, 1:] != keys[:, :-1]).any(axis=0)
    return is_start


def _number_occurrences(ids: Array) -> Indices:
    """Number the columns of `ids` from 1 within each run of equal columns."""
    index = np.arange(ids.shape[1])
    run_start = np.maximum.accumulate(np.where(_find_run_starts(ids), index, 0))
    return np.asarray(index - run_start + 1, np.int32)


def _build_shapes(osm_data: OsmData, nodes: Ints, offsets: Ints) -> tuple[Shapes, LocalProjection]:
    projection = LocalProjection.around(osm_data.node_lat[nodes], osm_data.node_lon[nodes])
    lat = osm_data.node_lat[nodes].round(_COORDINATE_DECIMALS)
    lon = osm_data.node_lon[nodes].round(_COORDINATE_DECIMALS)
    x, y = projection.project(lat, lon)
    # Whole millimetres add up exactly, so a segment and its reverse are equally long.
    step_mm = np.rint(1000 * np.hypot(np.diff(x, prepend=0), np.diff(y, prepend=0)))
    step_mm[offsets[:-1]] = 0
    cumulative_mm = np.cumsum(step_mm)
    offset_m = (cumulative_mm - cumulative_mm[offsets[compute_row_indices(offsets)]]) / 1000
    return Shapes(offsets, osm_data.node_ids[nodes], lat, lon, offset_m), projection


def _apply_stated_lengths(shapes: Shapes, segment_ways: list[Way]) -> Shapes:
    """Scale `shapes.offset_m` on each segment whose way has a `stated_length_m`."""
    if all(way.stated_length_m is None for way in segment_ways):
        return shapes
    segment = compute_row_indices(shapes.offsets)
    last_point = shapes.offsets[1:] - 1
    stated_length = np.array([way.stated_length_m for way in segment_ways], float)[segment]
    geometric_length = shapes.offset_m[last_point][segment]
    fraction = shapes.offset_m / np.where(geometric_length > 0, geometric_length, 1)
    fraction[last_point] = 1  # also where all of a segment's points coincide
    offset_m = np.where(np.isnan(stated_length), shapes.offset_m, fraction * stated_length)
    return shapes._replace(offset_m=offset_m)


def _index_street_names(ways: list[Way]) -> tuple[list[str], Indices]:
    """Return the sorted distinct names, and each way's index into them, or -1."""
    way_names = [way.tags.get("name") or way.tags.get("ref") or "" for way in ways]
    names = sorted(set(way_names) - {""})
    index_by_name = {name: index for index, name in enumerate(names)}
    return names, np.array([index_by_name.get(name, -1) for name in way_names], np.int32)


def _count_controls(osm_data: OsmData, shapes: Shapes, point_direction: Ints) -> Floats:
    """Return each segment's count of each of the `NodeControls`, in shape (3, segment count)."""
    tagged_ids = [node_id for node_id, tags in osm_data.node_tags.items() if tags]
    is_counted = np.isin(shapes.node, tagged_ids)
    is_counted[shapes.offsets[:-1]] = False  # the previous segment counts this node
    suffixes = (*DIRECTION_SUFFIXES, "")
    controls = [
        parse_node_controls(osm_data.node_tags[node_id], suffixes[direction])
        for node_id, direction in zip(
            shapes.node[is_counted].tolist(), point_direction[is_counted].tolist(), strict=True
        )
    ]
    control_masks = np.array(controls, bool).reshape(-1, len(NodeControls._fields)).T
    segment = compute_row_indices(shapes.offsets)[is_counted]
    segment_count = len(shapes.offsets) - 1
    return np.array([sum_by_group(segment, mask, segment_count) for mask in control_masks])
