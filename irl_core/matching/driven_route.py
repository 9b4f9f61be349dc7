"""The whole of one driven trip: its pieces, and the bridges that join them."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.matching.matcher import project_fixes
from irl_core.matching.relaxed_paths import Position, RelaxedGraph, Traversal, Violation
from irl_core.matching.results import BreakReason, Matches, Status
from irl_core.matching.u_turns import StepExtents, build_matched_routes, build_piece_lines
from irl_core.network.geometry import build_route_line, interpolate_points
from irl_core.network.network import Network
from irl_core.trips.routes import Routes
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Floats
from irl_core.utils.cancellation import declare_long_step

MAX_BRIDGE_M = 1500.0
_MAX_BRIDGE_COUNT = 50  # bounds the work for one trip
# A path on the roads explains the fixes between two pieces if their lengths agree this well.
_MAX_LENGTH_RATIO = 1.4
_LENGTH_TOLERANCE_M = 50.0
_MIN_MOVE_M = 25.0  # a fix closer than this to the previous point is the drift of a parked vehicle


class Bridge(NamedTuple):
    """The stretch from the end of one piece to the start of the next."""

    violation: Violation | None  # None if it is off the roads, or breaks no known rule
    length_m: float
    line: Floats  # rows of lon, lat


class DrivenRoute(NamedTuple):
    """One trip, with at least one piece."""

    pieces: Routes
    extents: StepExtents
    bridges: list[Bridge]  # one before each later piece, or none if any gap cannot be bridged
    elapsed_s: float = math.nan

    @classmethod
    def from_routes(cls, network: Network, pieces: Routes) -> DrivenRoute:
        """Return the trip that drives the whole of each segment of `pieces`, without bridges."""
        lengths_m = network.segments.length[pieces.segment]
        return cls(pieces, StepExtents(np.zeros(len(lengths_m)), lengths_m), [])

    @classmethod
    def from_matches(
        cls, graph: RelaxedGraph, matches: Matches, fixes: Fixes | None
    ) -> DrivenRoute:
        """Return the trip of one match. `fixes` is None if the trip was given as a list of ids."""
        pieces, extents = build_matched_routes(graph.network, matches)
        elapsed_s = math.nan if fixes is None else fixes.time.item(-1) - fixes.time.item(0)
        return cls(pieces, extents, _build_bridges(graph, matches, fixes), elapsed_s)

    @property
    def is_connected(self) -> bool:
        """Whether a bridge joins each two consecutive pieces."""
        return len(self.bridges) == self.pieces.route_count - 1

    @property
    def length_m(self) -> float:
        """The driven length of the pieces and the bridges."""
        piece_length_m = math.fsum((self.extents.end_m - self.extents.start_m).tolist())
        return piece_length_m + sum(bridge.length_m for bridge in self.bridges)

    def build_lines(self, network: Network) -> list[Floats]:
        """Return the rows of lon, lat of each piece."""
        point_offsets, points = build_piece_lines(
            network, self.pieces.offsets, self.pieces.segment, self.extents
        )
        return np.split(points, point_offsets[1:-1])


def _build_bridges(graph: RelaxedGraph, matches: Matches, fixes: Fixes | None) -> list[Bridge]:
    """Return the bridge before each later piece, or an empty list if one is missing."""
    if len(matches.pieces) > _MAX_BRIDGE_COUNT + 1:
        return []
    if len(matches.pieces) > 1:
        declare_long_step()
    bridges = []
    for piece_index in range(1, len(matches.pieces)):
        bridge = _build_bridge(graph, matches, fixes, piece_index)
        if bridge is None:
            return []
        bridges.append(bridge)
    return bridges


def _build_bridge(
    graph: RelaxedGraph, matches: Matches, fixes: Fixes | None, piece_index: int
) -> Bridge | None:
    """Return the bridge before piece `piece_index`: on the roads, or else through the fixes."""
    network = graph.network
    previous, piece = matches.pieces[piece_index - 1 : piece_index + 1]
    if piece["break_reason"] == BreakReason.GAP:
        return None
    step = matches.state_offsets[piece_index]
    segments = network.turns.state_segment[matches.states[step - 1 : step + 1]]
    origin = Position(int(segments[0]), float(previous["end"]))
    destination = Position(int(segments[1]), float(piece["start"]))
    if fixes is None:
        path = graph.find_path(origin, destination, MAX_BRIDGE_M)
        return None if path is None else _convert_path(graph, path)

    indices = np.arange(previous["last_fix"] + 1, piece["first_fix"])
    indices = indices[matches.fixes["status"][indices] != Status.WILD]
    ends = interpolate_points(network, segments, np.array([previous["end"], piece["start"]]))
    inner_points = np.column_stack([fixes.lon[indices], fixes.lat[indices]])
    trace_bridge = _build_trace_bridge(network, np.vstack([ends[0], inner_points, ends[1]]))
    if trace_bridge.length_m > MAX_BRIDGE_M:
        return None
    max_length_m = _MAX_LENGTH_RATIO * trace_bridge.length_m + _LENGTH_TOLERANCE_M
    path = graph.find_path(origin, destination, max_length_m)
    if path is None:
        return trace_bridge
    road_bridge = _convert_path(graph, path)
    if trace_bridge.length_m > _MAX_LENGTH_RATIO * road_bridge.length_m + _LENGTH_TOLERANCE_M:
        return trace_bridge
    return road_bridge


def _build_trace_bridge(network: Network, points: Floats) -> Bridge:
    """Return the polyline through `points`, rows of lon, lat, without stationary drift."""
    x, y = project_fixes(network, points[:, 1], points[:, 0])
    vertices = [0]
    length_m = 0.0
    for index in range(1, len(points)):
        distance_m = math.hypot(x[index] - x[vertices[-1]], y[index] - y[vertices[-1]])
        if distance_m >= _MIN_MOVE_M or index == len(points) - 1:
            vertices.append(index)
            length_m += distance_m
    return Bridge(None, length_m, points[vertices])


def _convert_path(graph: RelaxedGraph, path: list[Traversal]) -> Bridge:
    lines = []
    for segment, start_m, end_m in path:
        line = build_route_line(graph.network, np.array([segment]), *sorted((start_m, end_m)))
        lines.append(line if start_m <= end_m else line[::-1])
    points = np.vstack([lines[0][0], *(line[1:] for line in lines)])
    return Bridge(graph.find_violation(path), sum(part.length_m for part in path), points)
