"""Construction of the turn graph: legal turns, via-way states and turn angles."""

import numpy as np

from irl_core.network.builder.restrictions import (
    SegmentPath,
    SuccessorFunction,
    find_forbidden_paths,
    remove_redundant_paths,
)
from irl_core.network.network import Segments, Shapes, Turns
from irl_core.network.osm_data import OsmData, WarningCounts
from irl_core.utils.arrays import (
    Array,
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    concatenate_ranges,
)

# A bearing is measured over this much road, to smooth out the kinks at a junction.
_BEARING_LENGTH_M = 15.0


def build_turns(
    segments: Segments,
    shapes: Shapes,
    positions: Array,
    osm_data: OsmData,
    warning_counts: WarningCounts,
) -> tuple[Turns, int]:
    """Return the turn graph, and the number of restrictions that it enforces.

    `positions` are the projected points of `shapes`, as complex numbers `x + iy`.
    """
    segment_count = len(segments.way)
    offsets, successors = find_successors(segments)

    def get_successors(segment: int) -> list[int]:
        return list(successors[offsets[segment] : offsets[segment + 1]].tolist())

    forbidden, restriction_count = find_forbidden_paths(
        osm_data, segments, get_successors, warning_counts
    )
    via_way_segments, restricted_states, restricted_turns = _build_restriction_automaton(
        remove_redundant_paths(forbidden), segment_count, get_successors
    )
    turns = np.column_stack([compute_row_indices(offsets), successors])
    turns = np.concatenate([turns[~np.isin(turns[:, 0], restricted_states)], restricted_turns])
    tail, head = turns[np.argsort(turns[:, 0], kind="stable")].T.astype(np.int32, order="C")
    state_segment = np.concatenate([np.arange(segment_count), via_way_segments]).astype(np.int32)
    first_out = compute_offsets(np.bincount(tail, minlength=len(state_segment))).astype(np.int32)
    angle = compute_turn_angles(
        segments, shapes, positions, state_segment[tail], state_segment[head]
    )
    return Turns(first_out, tail, head, angle, state_segment), restriction_count


def find_successors(segments: Segments) -> tuple[Ints, Ints]:
    """Return offsets and elements of the ragged lists of segments that start where each ends."""
    order = np.argsort(segments.from_node, kind="stable")
    from_nodes = segments.from_node[order]
    starts = from_nodes.searchsorted(segments.to_node)
    counts = from_nodes.searchsorted(segments.to_node, "right") - starts
    return compute_offsets(counts), order[concatenate_ranges(starts, counts)]


def _build_restriction_automaton(
    forbidden: set[SegmentPath], segment_count: int, get_successors: SuccessorFunction
) -> tuple[Ints, Ints, Ints]:
    """Build the Aho–Corasick automaton of the forbidden paths.

    A state is the longest suffix of the route so far that is a prefix of a forbidden path. So each
    legal route is exactly one walk, however the restrictions overlap.

    Returns:
        The segment of each via-way state; all states that are a prefix of a forbidden path; and
        the legal turns out of those states, as (tail, head) rows.
    """
    prefixes = {path[:length] for path in forbidden for length in range(1, len(path))}
    via_way_prefixes = sorted(
        (prefix for prefix in prefixes if len(prefix) > 1), key=lambda prefix: prefix[::-1]
    )
    states: dict[SegmentPath, int] = {
        prefix: prefix[0] for prefix in sorted(prefixes) if len(prefix) == 1
    }
    states |= {prefix: state for state, prefix in enumerate(via_way_prefixes, segment_count)}
    turns = []
    for prefix, tail in states.items():
        for successor in get_successors(prefix[-1]):
            suffixes = [(*prefix[start:], successor) for start in range(len(prefix))]
            if forbidden.isdisjoint(suffixes):
                head = next((states[suffix] for suffix in suffixes if suffix in states), successor)
                turns.append((tail, head))
    return (
        np.array([prefix[-1] for prefix in via_way_prefixes], np.int64),
        np.array(list(states.values()), np.int64),
        np.array(turns, np.int64).reshape(-1, 2),
    )


def compute_turn_angles(
    segments: Segments, shapes: Shapes, positions: Array, from_segment: Array, to_segment: Array
) -> Floats:
    """Return each turn's angle in degrees: positive to the right, and 0 without a bearing."""
    # With all segments laid end to end, a metre apart, one interpolation serves all of them.
    start = np.cumsum(segments.length + 1) - (segments.length + 1)
    end = start + segments.length
    point_offsets = shapes.offset_m + start[compute_row_indices(shapes.offsets)]
    bearing_length = np.minimum(segments.length, _BEARING_LENGTH_M)
    first_position = positions[shapes.offsets[:-1]]
    last_position = positions[shapes.offsets[1:] - 1]
    departure = np.interp(start + bearing_length, point_offsets, positions) - first_position
    arrival = last_position - np.interp(end - bearing_length, point_offsets, positions)

    rotation = arrival[from_segment] * departure[to_segment].conj()
    angle = np.angle(rotation, deg=True)
    has_zero_length = (bearing_length[from_segment] == 0) | (bearing_length[to_segment] == 0)
    angle[has_zero_length | (rotation == 0)] = 0
    angle[segments.reverse_segment[from_segment] == to_segment] = 180
    # In a link table without coordinates, only the node ids show a U-turn.
    returns_to_start = segments.from_node[from_segment] == segments.to_node[to_segment]
    angle[(rotation == 0) & returns_to_start] = 180
    angle = angle.round(3)
    return np.where(angle == -180, 180, angle)
