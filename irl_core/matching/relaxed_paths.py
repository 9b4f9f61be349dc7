"""Shortest paths that may break one-way streets and turn restrictions."""

import heapq
import math
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from irl_core.network.network import Network
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Ints

_WRONG_WAY_FACTOR = 1.2  # on the length, so that a legal path of similar length is preferred
_MIN_TRAVERSAL_M = 15.0  # less of a path's first or last segment is within the GPS error


class Position(NamedTuple):
    """A point on a directed segment."""

    segment: int
    offset_m: float


class Traversal(NamedTuple):
    """A part of a segment. It runs against the segment if `end_m` is below `start_m`."""

    segment: int
    start_m: float
    end_m: float

    @property
    def length_m(self) -> float:
        return abs(self.end_m - self.start_m)


class Violation(NamedTuple):
    """The one-way segments that a path drives against, or the two of its banned turn."""

    kind: Literal["wrong_way", "banned_turn"]
    segments: list[int]


class RelaxedGraph:
    """The undirected graph of a network's junctions. Its index is built on first use."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @cached_property
    def _incidence(self) -> tuple[Ints, Ints]:
        """Sorted nodes, and a segment that leaves each; `~segment` for one driven backwards."""
        segments = self.network.segments
        one_ways = np.flatnonzero(segments.reverse_segment < 0)
        nodes = np.concatenate([segments.from_node, segments.to_node[one_ways]])
        arcs = np.concatenate([np.arange(self.network.segment_count), ~one_ways])
        order = np.argsort(nodes, kind="stable")
        return nodes[order], arcs[order]

    def find_path(
        self, origin: Position, destination: Position, max_length_m: float
    ) -> list[Traversal] | None:
        """Return the shortest path by Dijkstra's algorithm, or None if it exceeds `max_length_m`.

        Its first traversal is on the segment of `origin`, and its last on that of `destination`.
        """
        segments = self.network.segments
        if segments.reverse_segment[origin.segment] == destination.segment:
            offset_m = segments.length.item(origin.segment) - destination.offset_m
            destination = Position(origin.segment, offset_m)
        if origin.segment == destination.segment:
            direct = Traversal(origin.segment, origin.offset_m, destination.offset_m)
            return [direct] if direct.length_m <= max_length_m else None

        final_traversals: dict[int, Traversal] = {}
        for node, offset_m in self._list_ends(destination.segment):
            final_traversals[node] = Traversal(destination.segment, offset_m, destination.offset_m)
        queue: list[tuple[float, int, Traversal, int]] = []
        for node, offset_m in self._list_ends(origin.segment):
            traversal = Traversal(origin.segment, origin.offset_m, offset_m)
            heapq.heappush(queue, (traversal.length_m, node, traversal, node))
        predecessors: dict[int, tuple[int, Traversal]] = {}  # a root is its own predecessor
        best_cost = _WRONG_WAY_FACTOR * max_length_m
        best_node = None
        while queue and queue[0][0] < best_cost:
            cost, node, traversal, predecessor = heapq.heappop(queue)
            if node in predecessors:
                continue
            predecessors[node] = predecessor, traversal
            if node in final_traversals and cost + final_traversals[node].length_m < best_cost:
                best_cost = cost + final_traversals[node].length_m
                best_node = node
            for head, arc_cost, arc in self._list_arcs(node):
                if head not in predecessors:
                    heapq.heappush(queue, (cost + arc_cost, head, arc, node))
        if best_node is None:
            return None

        path = [final_traversals[best_node]]
        while True:
            predecessor, traversal = predecessors[best_node]
            path.append(traversal)
            if predecessor == best_node:
                break
            best_node = predecessor
        return path[::-1] if math.fsum(part.length_m for part in path) <= max_length_m else None

    def find_violation(self, path: list[Traversal]) -> Violation | None:
        """Return the first kind of rule that `path`, a result of `find_path`, breaks."""
        reverse_segment = self.network.segments.reverse_segment
        route = []
        wrong_way_segments = []
        for index, traversal in enumerate(path):
            is_end = index in (0, len(path) - 1)
            if traversal.end_m >= traversal.start_m:
                route.append(traversal.segment)
            elif is_end and traversal.length_m < _MIN_TRAVERSAL_M:
                continue
            elif reverse_segment[traversal.segment] >= 0:
                route.append(reverse_segment.item(traversal.segment))
            else:
                wrong_way_segments.append(traversal.segment)
        if wrong_way_segments:
            return Violation("wrong_way", wrong_way_segments)
        if len(route) < 2:
            return None
        offsets = np.array([0, len(route)])
        turns = Routes.from_segments_unchecked(self.network, offsets, np.array(route)).turn
        for turn, segment_pair in zip(turns[1:], pairwise(route), strict=True):
            if turn < 0:
                return Violation("banned_turn", list(segment_pair))
        return None

    def _list_ends(self, segment: int) -> list[tuple[int, float]]:
        """Return the node and the offset of each end of `segment`. A loop has only its last."""
        segments = self.network.segments
        ends = {
            segments.from_node.item(segment): 0.0,
            segments.to_node.item(segment): segments.length.item(segment),
        }
        return list(ends.items())

    def _list_arcs(self, node: int) -> list[tuple[int, float, Traversal]]:
        """Return the head node, the cost and the traversal of each arc out of `node`."""
        segments = self.network.segments
        nodes, arcs = self._incidence
        start, stop = nodes.searchsorted((node, node + 1))
        result = []
        for arc in arcs[start:stop].tolist():
            segment = max(arc, ~arc)
            length_m = segments.length.item(segment)
            if arc >= 0:
                head = segments.to_node.item(segment)
                result.append((head, length_m, Traversal(segment, 0.0, length_m)))
            else:
                head = segments.from_node.item(segment)
                cost = _WRONG_WAY_FACTOR * length_m
                result.append((head, cost, Traversal(segment, length_m, 0.0)))
        return result
