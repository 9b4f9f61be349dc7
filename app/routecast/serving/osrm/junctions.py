"""The roads that meet at each junction, for OSRM's Intersection objects."""

from typing import Any

import numpy as np

from irl_core.network.bearings import compute_bearings
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network
from irl_core.network.tags.car import Flag
from irl_core.utils.arrays import Array, Floats

_BEARING_LENGTH_M = 15.0  # smooths out the kinks at a junction


class JunctionIndex:
    """The segments that start and end at each node, and their directions there.

    Attributes:
        start_bearings: Each segment's direction of travel at its start, in whole degrees.
        end_bearings: The same at its end.
        driving_side: "left" if the map's roundabouts run clockwise, else "right".
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        segments = network.segments
        indices = np.arange(network.segment_count)
        bearing_lengths_m = np.minimum(segments.length, _BEARING_LENGTH_M)

        def compute_whole_bearings(start_m: Floats, end_m: Floats) -> Array:
            start_points = interpolate_points(network, indices, start_m)
            end_points = interpolate_points(network, indices, end_m)
            return compute_bearings(start_points, end_points).round().astype(np.int16) % 360

        self.start_bearings = compute_whole_bearings(np.zeros(len(indices)), bearing_lengths_m)
        self.end_bearings = compute_whole_bearings(
            segments.length - bearing_lengths_m, segments.length
        )

        # A road at a junction is a segment that starts there, or a one-way that ends there.
        one_ways = np.flatnonzero(segments.reverse_segment < 0)
        nodes = np.concatenate([segments.from_node, segments.to_node[one_ways]])
        bearings = np.concatenate([self.start_bearings, (self.end_bearings[one_ways] + 180) % 360])
        order = np.lexsort([bearings, nodes])
        self._road_nodes = nodes[order]
        self._road_bearings = bearings[order]
        self._road_segments = np.concatenate([indices, ~one_ways])[order]  # ~s: `s` ends here

        is_roundabout = (segments.flags & Flag.ROUNDABOUT) > 0
        is_circling = is_roundabout[network.turn_from_segment] & is_roundabout[network.turn_segment]
        self.driving_side = "left" if network.turns.angle[is_circling].sum() > 0 else "right"

    def get_exit_angles(self, segment: int) -> dict[int, float]:
        """Return the angle of the legal turn into each segment that may follow `segment`."""
        turns = slice(*self.network.turns.first_out[segment : segment + 2])
        exits = self.network.turn_segment[turns].tolist()
        return dict(zip(exits, self.network.turns.angle[turns].tolist(), strict=True))

    def serialize_intersection(
        self, from_segment: int, to_segment: int, location: list[float]
    ) -> dict[str, Any]:
        """Return the Intersection object of the turn between two consecutive segments."""
        segments = self.network.segments
        node = segments.to_node[from_segment]
        roads = slice(*self._road_nodes.searchsorted((node, node + 1)))
        road_segments = self._road_segments[roads].tolist()
        reverse_segment = int(segments.reverse_segment[from_segment])
        exits = self.get_exit_angles(from_segment).keys() - {reverse_segment} | {to_segment}
        return {
            "location": location,
            "bearings": self._road_bearings[roads].tolist(),
            "entry": [segment in exits for segment in road_segments],
            "in": road_segments.index(reverse_segment if reverse_segment >= 0 else ~from_segment),
            "out": road_segments.index(to_segment),
        }
