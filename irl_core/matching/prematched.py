"""Conversion of trips that were matched elsewhere to `Matches`."""

from itertools import chain

import numpy as np

from irl_core.matching.results import (
    FIX_DTYPE,
    MAX_CURRENT_POSITIONS,
    PIECE_DTYPE,
    POSITION_DTYPE,
    TRIP_DTYPE,
    BreakReason,
    Matches,
)
from irl_core.network.network import Network
from irl_core.network.osm_ids import parse_osm_id
from irl_core.trips.routes import Routes
from irl_core.trips.traces import PrematchedTrips
from irl_core.utils.arrays import Array, Indices, Ints, compute_offsets, compute_row_indices

_INVALID_NODE_ID = np.iinfo(np.int64).min


def convert_prematched_trips(network: Network, trips: PrematchedTrips) -> Matches:
    """Return matches with no fixes. A trip is split at unknown ids and at illegal turns."""
    step_trips, segments = _resolve_steps(network, trips)
    is_start = np.diff(step_trips, prepend=-1) > 0
    is_start[1:] |= segments[:-1] < 0
    is_known = segments >= 0
    step_trips = step_trips[is_known]
    routes = Routes.from_segments_unchecked(
        network, np.flatnonzero(np.append(is_start[is_known], True)), segments[is_known]
    )
    state_offsets = np.flatnonzero(np.append(routes.turn < 0, True))
    piece_trips = step_trips[state_offsets[:-1]]

    pieces = np.zeros(len(piece_trips), PIECE_DTYPE)
    pieces["steps"] = np.diff(state_offsets)
    pieces["confidence"] = 1
    pieces["end"] = network.segments.length[routes.segment[state_offsets[1:] - 1]]
    is_first_piece = np.diff(piece_trips, prepend=-1) > 0
    pieces["break_reason"] = np.where(is_first_piece, BreakReason.START, BreakReason.NO_ROUTE)
    trip_records = np.zeros(len(trips.steps), TRIP_DTYPE)
    trip_records["pieces"] = np.bincount(piece_trips, minlength=len(trip_records))
    states = routes.compute_states(network)
    current = _build_final_positions(trip_records, pieces, states[state_offsets[1:] - 1])
    return Matches(trip_records, np.empty(0, FIX_DTYPE), pieces, states, current)


def _build_final_positions(trip_records: Array, pieces: Array, last_states: Indices) -> Array:
    """Return `Matches.current`: the end of each trip's last piece, with probability 1."""
    has_pieces = trip_records["pieces"] > 0
    last_pieces = np.cumsum(trip_records["pieces"])[has_pieces] - 1
    positions = np.zeros((len(trip_records), MAX_CURRENT_POSITIONS), POSITION_DTYPE)
    positions["state"] = -1
    positions["state"][has_pieces, 0] = last_states[last_pieces]
    positions["offset_m"][has_pieces, 0] = pieces["end"][last_pieces]
    positions["probability"][has_pieces, 0] = 1
    return positions


def _resolve_steps(network: Network, trips: PrematchedTrips) -> tuple[Ints, Ints]:
    """Return the trip index and the segment of each step. An unknown segment is -1."""
    step_trips = compute_row_indices(compute_offsets([len(steps) for steps in trips.steps]))
    ids, id_indices = np.unique(list(chain.from_iterable(trips.steps)), return_inverse=True)
    if trips.by_node:
        parsed_ids = map(parse_osm_id, ids.tolist())
        nodes = np.array([_INVALID_NODE_ID if node is None else node for node in parsed_ids], int)
        return _find_connecting_segments(network, step_trips, nodes[id_indices])
    indices = map(network.segments.find_index, ids.tolist())
    segments = np.array([-1 if index is None else index for index in indices], np.int64)
    return step_trips, segments[id_indices]


def _find_connecting_segments(network: Network, node_trips: Ints, nodes: Ints) -> tuple[Ints, Ints]:
    """Return the trip index and segment (or -1) that join consecutive `nodes`, without repeats.

    A trip may list all its nodes, or only junctions.
    """
    edges = _list_edges(network)
    is_relevant = np.isin(edges[0], nodes)
    edge_tails, edge_heads, edge_segments = (column[is_relevant] for column in edges)
    is_move = (node_trips[:-1] == node_trips[1:]) & (nodes[:-1] != nodes[1:])
    # A sort-merge join on (tail, head). Edges precede moves, so a key's first row is an edge if
    # it has one.
    all_nodes = np.concatenate([edge_tails, nodes[:-1][is_move], edge_heads, nodes[1:][is_move]])
    tail_ranks, head_ranks = np.unique(all_nodes, return_inverse=True)[1].reshape(2, -1)
    _, first_rows, key_indices = np.unique(
        tail_ranks * len(all_nodes) + head_ranks, return_index=True, return_inverse=True
    )
    edge_count = len(edge_segments)
    move_edges = np.minimum(first_rows[key_indices[edge_count:]], edge_count)
    segments = np.append(edge_segments, -1)[move_edges]
    move_trips = node_trips[1:][is_move]
    is_new = (np.diff(segments, prepend=-2) != 0) | (np.diff(move_trips, prepend=-1) != 0)
    return move_trips[is_new], segments[is_new]


def _list_edges(network: Network) -> tuple[Ints, Ints, Ints]:
    """Return tail nodes, head nodes and segments, in order of preference.

    Adjacent nodes of a shape come first, and then the ends of each segment, the shortest first.
    """
    shapes, segments = network.shapes, network.segments
    point_segments = compute_row_indices(shapes.offsets)
    points = np.flatnonzero(point_segments[:-1] == point_segments[1:])
    by_length = np.argsort(segments.length, kind="stable")
    return (
        np.concatenate([shapes.node[points], segments.from_node[by_length]]),
        np.concatenate([shapes.node[points + 1], segments.to_node[by_length]]),
        np.concatenate([point_segments[points], by_length]),
    )
