"""The minimum vertex cut between two sets of vertices, by maximum flow.

Each vertex `v` is split into the nodes `2v` (in) and `2v + 1` (out), joined by an arc of capacity
1. An edge is two arcs of unlimited capacity, each from one vertex's out node to the other's in
node. These arcs are implicit, and the flow is stored as each vertex's predecessor.
"""

from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Array, Bools, Indices, Ints
from irl_core.utils.compiled import to_int64
from irl_core.utils.jit import compile_internal, compile_kernel

SINK_SIDE = 0
SEPARATOR = 1
SOURCE_SIDE = 2

_NO_FLOW = -1
_FROM_SOURCE = -2
_UNVISITED = -1


class _FlowState(NamedTuple):
    """A flow, and the breadth-first forest of its residual graph.

    Attributes:
        predecessor: (vertices,) The vertex from which each one receives its unit of flow.
        parent: (nodes,) The parent in the forest. A root is its own parent.
        root: (nodes,) The source vertex of each visited node's tree.
        is_augmented: (vertices,) Whether a source's tree has already given a path.
        queue: (nodes,) The visited nodes, in order.
    """

    predecessor: Indices
    parent: Indices
    root: Indices
    is_augmented: Bools
    queue: Indices


def find_min_vertex_cut(
    offsets: Ints, neighbors: Indices, sources: Ints, sinks: Ints, max_size: int
) -> Array | None:
    """Return the side of each vertex, or None if the smallest separator exceeds `max_size`.

    The undirected graph is the ragged array `offsets`, `neighbors`. The separator may include
    `sources` and `sinks`, which must be disjoint. Of several, it is the closest to `sources`.
    """
    vertex_count = len(offsets) - 1
    is_sink = np.zeros(vertex_count, np.bool_)
    is_sink[sinks] = True
    parent, root, queue = np.empty((3, 2 * vertex_count), np.int32)
    predecessor = np.full(vertex_count, _NO_FLOW, np.int32)
    state = _FlowState(predecessor, parent, root, np.empty(vertex_count, np.bool_), queue)
    sources = np.sort(sources)  # for locality of memory access
    flow = 0
    while flow <= max_size:
        parent.fill(_UNVISITED)
        state.is_augmented.fill(False)
        path_count = _augment_flow(offsets, neighbors, sources, is_sink, state)
        if not path_count:  # a vertex's side is the number of its nodes that the sources reach
            is_reached = (parent != _UNVISITED).view(np.int8)
            return np.asarray(is_reached[::2] + is_reached[1::2])
        flow += path_count
    return None


@compile_kernel
def _augment_flow(
    offsets: Ints, neighbors: Indices, sources: Ints, is_sink: Bools, state: _FlowState
) -> int:
    """Breadth-first search from all `sources`. Augment one path for each tree that reaches a sink.

    The trees are disjoint, so the paths are too. Returns their number.
    """
    queue_length = 0
    for source in sources:
        state.root[2 * source] = source
        queue_length = _visit_node(state, 2 * source, 2 * source, queue_length)
    path_count = 0
    queue_index = 0
    while queue_index < queue_length:
        node = to_int64(state.queue[queue_index])
        queue_index += 1
        vertex = node // 2
        predecessor = state.predecessor[vertex]
        if state.is_augmented[state.root[node]]:
            continue
        if node % 2 == 0:
            if predecessor == _NO_FLOW:
                queue_length = _visit_node(state, node + 1, node, queue_length)
            elif predecessor != _FROM_SOURCE:
                queue_length = _visit_node(state, 2 * predecessor + 1, node, queue_length)
        elif is_sink[vertex]:
            _augment_path(state, node)
            path_count += 1
        else:
            for edge in range(offsets[vertex], offsets[vertex + 1]):
                queue_length = _visit_node(state, 2 * neighbors[edge], node, queue_length)
            if predecessor != _NO_FLOW:
                queue_length = _visit_node(state, node - 1, node, queue_length)
    return path_count


@compile_internal
def _visit_node(state: _FlowState, node: int, parent: int, queue_length: int) -> int:
    """Add `node` to the tree of `parent` unless it is visited, and return the queue's length."""
    if state.parent[np.uint64(node)] != _UNVISITED:
        return queue_length
    state.parent[node] = parent
    state.root[node] = state.root[parent]
    state.queue[queue_length] = node
    return queue_length + 1


@compile_internal
def _augment_path(state: _FlowState, node: int) -> None:
    """Send one unit along the tree path from its root to `node`."""
    state.is_augmented[state.root[node]] = True
    while state.parent[node] != node:
        parent = state.parent[node]
        if node % 2 == 0:
            state.predecessor[node // 2] = _NO_FLOW if parent == node + 1 else parent // 2
        node = parent
    state.predecessor[node // 2] = _FROM_SOURCE
