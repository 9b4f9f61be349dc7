"""The fill-reducing ordering: nested dissection by Inertial Flow and by METIS.

Every query reads the top separators, and its time grows with the square of their size. On a road
map, minimum cuts find rivers and railways that METIS's balanced cuts miss. So the large cells are
cut by Inertial Flow (Schild and Sommer, 2015), and METIS orders the small cells that remain.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.solver.vertex_cut import SEPARATOR, SINK_SIDE, SOURCE_SIDE, find_min_vertex_cut
from irl_core.utils.arrays import (
    Array,
    Bools,
    Floats,
    Indices,
    Ints,
    compute_offsets,
    compute_row_indices,
)
from irl_core.utils.threads import map_in_threads

_MIN_FLOW_CELL_SIZE = 4000  # in smaller cells, minimum cuts are no better than METIS's
_MIN_FLOW_CELL_FRACTION = 1 / 32  # of all states; deeper separators add little to a query
_TERMINAL_FRACTION = 0.17  # of a cell's states are sources, and as many are sinks
_DIRECTIONS = np.array([[1, 0], [1, 1], [0, 1], [-1, 1]])
# A square grid of n states has a separator of √n. One far larger means uninformative coordinates.
_MAX_RELATIVE_SEPARATOR_SIZE = 2


class _Cell(NamedTuple):
    """An undirected subgraph. Vertex `i` is `states[i]`, and has a row of `neighbors`."""

    states: Ints
    offsets: Ints
    neighbors: Indices

    def select_vertices(self, is_selected: Bools) -> _Cell:
        """Return the induced subgraph."""
        vertices = compute_row_indices(self.offsets)
        is_kept = is_selected[vertices] & is_selected[self.neighbors]
        new_indices = np.cumsum(is_selected, dtype=np.int32) - 1
        degrees = np.bincount(vertices[is_kept], minlength=len(self.states))[is_selected]
        return _Cell(
            self.states[is_selected], compute_offsets(degrees), new_indices[self.neighbors[is_kept]]
        )


def order_states(
    state_count: int, tail: Array, head: Array, coordinates: Floats | None = None
) -> Indices:
    """Return each state's position in the reversed elimination order: the top separator is first.

    Args:
        tail: (arcs,) The state that each arc leaves.
        head: (arcs,) The state that each arc enters.
        coordinates: (2, states) The x and y of each state. Without them, METIS orders all states.
    """
    graph = _build_undirected_graph(state_count, tail, head)
    separators = [] if coordinates is None else _find_separators(graph, coordinates)
    is_remaining = np.ones(state_count, np.bool_)
    for separator in separators:
        is_remaining[separator] = False
    order = np.concatenate([*separators, _order_by_metis(graph.select_vertices(is_remaining))])
    positions = np.empty(state_count, np.int32)
    positions[order] = np.arange(state_count)
    return positions


def _build_undirected_graph(state_count: int, tail: Array, head: Array) -> _Cell:
    """Return the pattern of `M + Mᵀ`, without its diagonal."""
    is_off_diagonal = tail != head
    rows = np.concatenate([tail[is_off_diagonal], head[is_off_diagonal]])
    columns = np.concatenate([head[is_off_diagonal], tail[is_off_diagonal]])
    edge_keys = np.sort(rows.astype(np.int64) * state_count + columns)
    edge_keys = edge_keys[np.diff(edge_keys, prepend=-1) > 0]
    offsets = compute_offsets(np.bincount(edge_keys // state_count, minlength=state_count))
    return _Cell(np.arange(state_count), offsets, (edge_keys % state_count).astype(np.int32))


def _find_separators(graph: _Cell, coordinates: Floats) -> list[Ints]:
    """Bisect the large cells recursively. Return the separators' states, parents first."""
    separators = []
    cells = [graph]
    min_size = max(_MIN_FLOW_CELL_SIZE, _MIN_FLOW_CELL_FRACTION * len(graph.states))
    while cells := [cell for cell in cells if len(cell.states) >= min_size]:
        bisections = map_in_threads(lambda cell: _bisect_cell(cell, coordinates), cells)
        separators += [separator for separator, _ in bisections]
        cells = [half for _, halves in bisections for half in halves]
    return separators


def _bisect_cell(cell: _Cell, coordinates: Floats) -> tuple[Ints, list[_Cell]]:
    """Return the separator with the least expansion, and both halves; nothing if all are large.

    The expansion is the size of the separator divided by that of the smaller half.
    """
    terminal_count = int(len(cell.states) * _TERMINAL_FRACTION)
    max_size = int(_MAX_RELATIVE_SEPARATOR_SIZE * math.sqrt(len(cell.states)))
    x, y = coordinates[:, cell.states]
    best_sides = None
    min_expansion = math.inf
    for x_weight, y_weight in _DIRECTIONS:
        order = np.argsort(x_weight * x + y_weight * y, kind="stable")
        sides = find_min_vertex_cut(
            cell.offsets, cell.neighbors, order[:terminal_count], order[-terminal_count:], max_size
        )
        if sides is None:
            continue
        sizes = np.bincount(sides, minlength=3)
        expansion = sizes[SEPARATOR] / min(sizes[SOURCE_SIDE], sizes[SINK_SIDE])
        if expansion < min_expansion:
            best_sides = sides
            min_expansion = expansion
            # A half has at most half of the states, so a larger separator can't be better.
            max_size = min(max_size, int(expansion * len(cell.states) / 2))
    if best_sides is None:
        return cell.states[:0], []
    halves = [cell.select_vertices(best_sides == side) for side in (SOURCE_SIDE, SINK_SIDE)]
    return cell.states[best_sides == SEPARATOR], halves


def _order_by_metis(cell: _Cell) -> Ints:
    """Return the states of `cell` in METIS's nested dissection order, reversed."""
    import pymetis

    if not len(cell.neighbors):
        return cell.states
    adjacency = pymetis.CSRAdjacency(cell.offsets, cell.neighbors.astype(np.int64))
    permutation, _ = pymetis.nested_dissection(adjacency)
    return cell.states[np.asarray(permutation)[::-1]]
