"""The symbolic analysis of a network's turn graph."""

import numpy as np

from irl_core.network.network import Network
from irl_core.solver import SymbolicFactorization, analyze_pattern, order_states
from irl_core.utils.arrays import Indices


def analyze_network(network: Network, positions: Indices | None = None) -> SymbolicFactorization:
    """Return the symbolic factorisation of the turn graph.

    `positions` is the `rank` of an earlier result for `network`. It saves ordering the states.
    """
    turns = network.turns
    if positions is None:
        coordinates = np.array(network.midpoints)[:, turns.state_segment]
        positions = order_states(network.state_count, turns.tail, turns.head, coordinates)
    return analyze_pattern(network.state_count, turns.tail, turns.head, positions)
