"""Turns that the map bans. The matcher may take one, and its match is then split there.

Otherwise a driver who takes a banned turn between two fixes would be matched round the block.
"""

import numpy as np

from irl_core.matching.results import BreakReason, Matches, Status
from irl_core.matching.u_turns import build_matched_routes
from irl_core.network.network import Network
from irl_core.utils.arrays import Ints, compute_row_indices, concatenate_ranges


def list_banned_turns(network: Network) -> tuple[Ints, Ints]:
    """Return the tail state and the head segment of each missing turn, except U-turns."""
    segments = network.segments
    turns = network.turns
    by_from_node = np.argsort(segments.from_node, kind="stable")
    from_nodes = segments.from_node[by_from_node]
    junctions = segments.to_node[turns.state_segment]
    starts = from_nodes.searchsorted(junctions)
    exit_counts = from_nodes.searchsorted(junctions, "right") - starts
    states = np.flatnonzero(exit_counts > np.diff(turns.first_out))

    tails = states.repeat(exit_counts[states])
    heads = by_from_node[concatenate_ranges(starts[states], exit_counts[states])]
    legal_turns = concatenate_ranges(turns.first_out[states], np.diff(turns.first_out)[states])
    legal_keys = turns.tail[legal_turns].astype(np.int64) * network.segment_count
    legal_keys += network.turn_segment[legal_turns]
    is_banned = ~np.isin(tails * network.segment_count + heads, legal_keys)
    is_banned &= heads != segments.reverse_segment[turns.state_segment[tails]]
    return tails[is_banned], heads[is_banned]


def split_at_banned_turns(network: Network, matches: Matches) -> Matches:
    """Return `matches` with a new piece after each banned turn, so that every piece is legal."""
    routes, _ = build_matched_routes(network, matches)
    steps = routes.find_illegal_steps()
    if not len(steps):
        return matches

    result = matches.split_pieces(steps)
    pieces = result.pieces
    later = result.state_offsets.searchsorted(steps)
    pieces["break_reason"][later] = BreakReason.NO_ROUTE
    pieces["start"][later] = 0.0
    pieces["end"][later - 1] = network.segments.length[routes.segment[steps - 1]]

    matched_fixes = np.flatnonzero(matches.fixes["status"] == Status.MATCHED)
    fix_steps = np.maximum.accumulate(matches.compute_fix_steps()[matched_fixes])
    next_indices = fix_steps.searchsorted(steps)
    first_fixes = matches.fix_offsets[compute_row_indices(result.piece_offsets)[later]]
    # Clipping keeps the range of a part that has no fix of its own within that of its piece.
    limits = pieces["first_fix"][later], pieces["last_fix"][later]
    next_fixes = matched_fixes.take(next_indices, mode="clip") - first_fixes
    previous_fixes = matched_fixes.take(next_indices - 1, mode="clip") - first_fixes
    pieces["first_fix"][later] = np.clip(next_fixes, *limits)
    pieces["last_fix"][later - 1] = np.clip(previous_fixes, *limits)
    pieces["last_fix"] = np.maximum(pieces["first_fix"], pieces["last_fix"])
    return result
