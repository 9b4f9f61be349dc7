"""The road network as a deterministic MDP: states are directed segments, and actions are turns.

Units are metres, seconds and degrees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from irl_core.errors import NoSegmentError
from irl_core.network.projection import LocalProjection
from irl_core.network.segment_ids import IdColumns, find_ids, format_ids
from irl_core.network.spatial_index import SpatialIndex
from irl_core.utils.arrays import (
    Array,
    Floats,
    Indices,
    Ints,
    compute_offsets,
    concatenate_ranges,
    sum_by_group,
)
from irl_core.utils.hashing import hash_rows


class Segments(NamedTuple):
    """Directed road segments, one array element each, sorted by the four parts of their ids.

    A segment ends at a junction, at the end of its way, or at a fixed barrier.
    """

    way: Ints
    from_node: Ints
    to_node: Ints
    occurrence: Indices  # 1, or higher where a way joins the same two nodes again
    reverse_segment: Indices  # the same road in the opposite direction, or -1
    length: Floats
    speed: Floats  # the speed limit, in m/s
    lanes: Floats  # in this direction
    road_class: Indices  # a `tags.car.RoadClass`
    flags: Indices  # `tags.car.Flag` bits
    street: Indices  # an index into `Network.street_names`, or -1
    # The next three count nodes of the segment, without its first.
    signals: Indices
    stops: Indices
    barriers: Indices  # gates and other barriers that open
    node_degree: Indices  # the number of undirected edges at `to_node`, this one included

    def get_id_columns(self) -> IdColumns:
        """Return the four parts of the segments' ids, in sort order."""
        return self.way, self.from_node, self.to_node, self.occurrence

    def find_index(self, segment_id: str) -> int | None:
        """Return the index of the segment `segment_id` by binary search, or None if absent."""
        index: int = find_ids(self.get_id_columns(), [segment_id]).item()
        return index if index >= 0 else None


class Shapes(NamedTuple):
    """Polylines: segment `s` runs through the points `offsets[s]:offsets[s + 1]`."""

    offsets: Ints
    node: Ints  # the OSM node id of each point
    lat: Floats
    lon: Floats
    offset_m: Floats  # the distance from the segment's start; `Segments.length` at its end


class Turns(NamedTuple):
    """The turn graph: state `s` has the turns `first_out[s]:first_out[s + 1]`.

    State `s` below the segment count is segment `s`. The others are via-way states, sorted by
    segment: duplicates of a segment that record progress through a via-way restriction.
    """

    first_out: Indices
    tail: Indices  # the state that each turn leaves
    head: Indices  # the state that each turn enters
    angle: Floats  # positive to the right; 180 for a U-turn
    state_segment: Indices


class Adjacency(NamedTuple):
    """Neighbouring segments: those of segment `s` are `segment[offsets[s]:offsets[s + 1]]`."""

    offsets: Indices
    segment: Indices


class CustomFeature(NamedTuple):
    """A feature from a user's table, with a value per turn if `on_turns`, else per segment."""

    name: str
    unit: str
    on_turns: bool
    values: Floats


@dataclass(frozen=True)
class Network:
    """A built map: segments, their geometry, the turn graph and the build summary."""

    segments: Segments
    shapes: Shapes
    turns: Turns
    projection: LocalProjection
    spatial_index: SpatialIndex
    street_names: list[str]
    summary: dict[str, Any]
    custom_features: tuple[CustomFeature, ...] = ()

    @property
    def segment_count(self) -> int:
        """The number of directed segments."""
        return len(self.segments.way)

    @property
    def state_count(self) -> int:
        """The number of MDP states: segments and via-way states."""
        return len(self.turns.state_segment)

    @property
    def has_coordinates(self) -> bool:
        """False if the source gave no positions on Earth, so that `shapes` is a schematic."""
        return bool(self.summary.get("has_coordinates", True))

    @cached_property
    def travel_time(self) -> Floats:
        """The seconds that each segment takes at its speed limit."""
        return self.segments.length / self.segments.speed

    @cached_property
    def turn_segment(self) -> Indices:
        """The segment that each turn enters."""
        return self.turns.state_segment[self.turns.head]

    @cached_property
    def turn_from_segment(self) -> Indices:
        """The segment that each turn leaves."""
        return self.turns.state_segment[self.turns.tail]

    @cached_property
    def predecessors(self) -> Adjacency:
        """For each segment, the segment that each turn into it leaves."""
        offsets = compute_offsets(np.bincount(self.turn_segment, minlength=self.segment_count))
        turns = np.argsort(self.turn_segment, kind="stable")
        return Adjacency(offsets.astype(np.int32), self.turn_from_segment[turns])

    @cached_property
    def segment_keys(self) -> Ints:
        """A 64-bit hash of each segment's id, comparable between maps."""
        return hash_rows(*self.segments.get_id_columns())

    @cached_property
    def midpoints(self) -> tuple[Floats, Floats]:
        """The projected x and y of the point halfway between each segment's endpoints."""
        shapes = self.shapes
        endpoints = np.concatenate([shapes.offsets[:-1], shapes.offsets[1:] - 1])
        x, y = self.projection.project(shapes.lat[endpoints], shapes.lon[endpoints])
        return x.reshape(2, -1).mean(axis=0), y.reshape(2, -1).mean(axis=0)

    @cached_property
    def complex_midpoints(self) -> NDArray[np.complex128]:
        """`midpoints` as `x + iy`, so that `abs(a - b)` is a distance in metres."""
        x, y = self.midpoints
        return np.asarray(x + 1j * y, np.complex128)

    def get_states(self, segments: Array) -> tuple[Indices, Ints]:
        """Return all states of `segments`, and for each state its index into `segments`.

        The result is sorted by that index. It includes via-way states.
        """
        via_way_segments = self.turns.state_segment[self.segment_count :]
        starts = via_way_segments.searchsorted(segments)
        counts = via_way_segments.searchsorted(segments, "right") - starts
        indices = np.arange(len(segments))
        if not counts.any():
            return segments.astype(np.int32), indices
        via_way_states = concatenate_ranges(starts, counts) + self.segment_count
        states = np.concatenate([segments, via_way_states])
        indices = np.concatenate([indices, indices.repeat(counts)])
        order = np.argsort(indices, kind="stable")
        return states[order].astype(np.int32), indices[order]

    def sum_by_segment(self, state_values: Floats) -> Floats:
        """Return, for each segment, the sum of `state_values` over its states."""
        return sum_by_group(self.turns.state_segment, state_values, self.segment_count)

    def format_segment_ids(self, segments: Array) -> list[str]:
        """Return the `way:from_node:to_node` ids of `segments`, which survive a rebuild."""
        return format_ids(self.segments.get_id_columns(), segments)

    def find_segments(self, ids: Sequence[str]) -> Indices:
        """Return the segment index of each id. Raises NoSegmentError if one is not on the map."""
        segments = find_ids(self.segments.get_id_columns(), ids)
        if (segments < 0).any():
            raise NoSegmentError(f"segment id number {segments.argmin() + 1} is not on this map")
        return segments


def get_street_names(network: Network, segments: Array) -> list[str | None]:
    """Return the street name of each of `segments`, or None where it has none."""
    streets = network.segments.street[segments].tolist()
    return [network.street_names[street] if street >= 0 else None for street in streets]
