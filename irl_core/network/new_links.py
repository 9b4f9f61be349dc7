"""Addition of links to a built network, which keeps the indices of its segments."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from irl_core.network.builder.turns import compute_turn_angles
from irl_core.network.network import CustomFeature, Network, Segments, Shapes, Turns
from irl_core.network.tags.car import Flag
from irl_core.utils.arrays import Array, Floats, Ints, compute_offsets, concatenate_ranges


class NewLink(NamedTuple):
    """A straight road between two junctions, which are given by their node ids."""

    from_node: int
    to_node: int
    is_two_way: bool
    length_m: float
    speed: float  # m/s
    lanes: float  # in each direction
    road_class: int


class ExtendedNetwork(NamedTuple):
    """A network whose first segments are those of an original one."""

    network: Network
    original_turns: Ints  # for each turn of the original network, its index in `network`
    segment_link: Ints  # for each added segment, the index of its link


def find_junction_positions(network: Network, nodes: Array) -> tuple[Floats, Floats]:
    """Return the latitude and longitude of `nodes`, each of which starts or ends a segment."""
    shapes = network.shapes
    end_points = np.concatenate([shapes.offsets[:-1], shapes.offsets[1:] - 1])
    junctions, first_indices = np.unique(shapes.node[end_points], return_index=True)
    points = end_points[first_indices[junctions.searchsorted(nodes)]]
    return shapes.lat[points], shapes.lon[points]


def add_links(network: Network, links: Sequence[NewLink]) -> ExtendedNetwork:
    """Return `network` with `links`, whose way ids follow the largest one.

    Every turn into and out of a new link is legal, except through a zone centroid. The links are
    0 in all custom features. They are not in the spatial index, so no point snaps to them.
    """
    segments, segment_link = _append_segments(network, links)
    shapes = _append_shapes(network, segments)
    turns, original_turns = _append_turns(network, segments, shapes)

    def extend_feature(feature: CustomFeature) -> CustomFeature:
        if not feature.on_turns:
            return feature._replace(values=np.pad(feature.values, (0, len(segment_link))))
        values = np.zeros(len(turns.head))
        values[original_turns] = feature.values
        return feature._replace(values=values)

    extended = replace(
        network,
        segments=segments,
        shapes=shapes,
        turns=turns,
        custom_features=tuple(map(extend_feature, network.custom_features)),
    )
    return ExtendedNetwork(extended, original_turns, segment_link)


def _append_segments(network: Network, links: Sequence[NewLink]) -> tuple[Segments, Ints]:
    """Return all segments, still sorted by id, and the link of each added one."""
    original = network.segments
    link_from, link_to, is_two_way, length_m, speed, lanes, road_class = map(
        np.array, zip(*links, strict=True)
    )
    link = np.concatenate([np.arange(len(links)), np.flatnonzero(is_two_way)])
    from_node = np.concatenate([link_from, link_to[is_two_way]])
    to_node = np.concatenate([link_to, link_from[is_two_way]])
    order = np.lexsort([from_node, link])
    link = link[order]
    from_node = from_node[order]
    to_node = to_node[order]

    # Where a link table lists each direction as a link, so do the new ones: `one_way` and the
    # node degrees then mean the same on old and new links.
    pairs_directions = bool((original.reverse_segment >= 0).any())
    edge = link if pairs_directions else np.arange(len(link))
    reverse_segment = np.full(len(link), -1)
    first_of_pair = np.flatnonzero(edge[:-1] == edge[1:])
    reverse_segment[first_of_pair] = network.segment_count + first_of_pair + 1
    reverse_segment[first_of_pair + 1] = network.segment_count + first_of_pair

    barrier_nodes = original.to_node[(original.flags & Flag.ENDS_AT_FIXED_BARRIER) > 0]
    zeros = np.zeros(len(link), np.int32)
    added = Segments(
        way=original.way.max() + 1 + link,
        from_node=from_node,
        to_node=to_node,
        occurrence=zeros + 1,
        reverse_segment=reverse_segment,
        length=length_m[link],
        speed=speed[link],
        lanes=lanes[link],
        road_class=road_class[link],
        flags=np.where(np.isin(to_node, barrier_nodes), Flag.ENDS_AT_FIXED_BARRIER.value, 0),
        street=zeros - 1,
        signals=zeros,
        stops=zeros,
        barriers=zeros,
        node_degree=zeros,
    )
    column_pairs: Iterable[tuple[Any, Any]] = zip(original, added, strict=True)
    segments = Segments._make(np.concatenate(pair, dtype=pair[0].dtype) for pair in column_pairs)
    # The original degrees may count roads that are closed in both directions, so they are kept.
    degrees = _count_edges(segments, segments.to_node)
    degrees[: network.segment_count] += original.node_degree
    degrees[: network.segment_count] -= _count_edges(original, original.to_node)
    return segments._replace(node_degree=degrees), link


def _count_edges(segments: Segments, nodes: Ints) -> Array:
    """Return the number of undirected edges at each of `nodes`, which must be junctions."""
    is_edge = segments.reverse_segment < np.arange(len(segments.way))  # one direction of each
    edge_nodes = np.concatenate([segments.from_node[is_edge], segments.to_node[is_edge]])
    junctions, degrees = np.unique(edge_nodes, return_counts=True)
    return np.asarray(degrees[junctions.searchsorted(nodes)], np.int32)


def _append_shapes(network: Network, segments: Segments) -> Shapes:
    original = network.shapes
    added = slice(network.segment_count, None)
    nodes = np.column_stack([segments.from_node[added], segments.to_node[added]]).ravel()
    lat, lon = find_junction_positions(network, nodes)
    offsets_m = np.outer(segments.length[added], [0, 1]).ravel()
    point_offsets = original.offsets[-1] + np.arange(2, len(nodes) + 1, 2)
    added_columns = Shapes(point_offsets, nodes, lat, lon, offsets_m)
    return Shapes._make(map(np.concatenate, zip(original, added_columns, strict=True)))


def _append_turns(network: Network, segments: Segments, shapes: Shapes) -> tuple[Turns, Ints]:
    """Return all turns, and the new index of each original one."""
    original = network.turns
    original_count = network.segment_count
    added_segments = np.arange(original_count, len(segments.way), dtype=np.int32)
    state_segment = np.insert(original.state_segment, original_count, added_segments)

    def renumber_states(states: Array) -> Array:
        """The added segments come before the via-way states."""
        return np.where(states < original_count, states, states + len(added_segments))

    # Join each state to the segments that start where it ends, and keep the pairs that are new.
    by_from_node = np.argsort(segments.from_node, kind="stable")
    from_nodes = segments.from_node[by_from_node]
    state_nodes = segments.to_node[state_segment]
    starts = from_nodes.searchsorted(state_nodes)
    counts = from_nodes.searchsorted(state_nodes, "right") - starts
    new_tail = np.arange(len(state_segment)).repeat(counts)
    new_head = by_from_node[concatenate_ranges(starts, counts)]
    is_new = (state_segment[new_tail] >= original_count) | (new_head >= original_count)
    is_new &= ~np.isin(state_nodes[new_tail], _find_centroids(network))
    new_tail = new_tail[is_new]
    new_head = new_head[is_new]

    x, y = network.projection.project(shapes.lat, shapes.lon)
    new_angle = compute_turn_angles(segments, shapes, x + 1j * y, state_segment[new_tail], new_head)
    tail = np.concatenate([renumber_states(original.tail), new_tail]).astype(np.int32)
    head = np.concatenate([renumber_states(original.head), new_head]).astype(np.int32)
    angle = np.concatenate([original.angle, new_angle])
    order = np.argsort(tail, kind="stable")
    first_out = compute_offsets(np.bincount(tail, minlength=len(state_segment))).astype(np.int32)
    turns = Turns(first_out, tail[order], head[order], angle[order], state_segment)
    return turns, np.flatnonzero(order < len(original.head))


def _find_centroids(network: Network) -> Ints:
    """Return the nodes that segments enter and leave, but that no turn passes."""
    segments = network.segments
    passed_nodes = segments.from_node[network.turn_segment]
    return np.setdiff1d(np.intersect1d(segments.from_node, segments.to_node), passed_nodes)
