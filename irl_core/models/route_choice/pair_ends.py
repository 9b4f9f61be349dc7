"""The two ends of one origin-destination pair, and the routes between them, in compiled form.

A route is a walk from the state of an origin point to a state of a destination point. It may have
no turn only if the destination lies ahead of the origin on one segment. Costs are in nats.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import EndStates, KernelModel, build_end_states
from irl_core.models.route_choice.snapping import SnappedLocation, SnappedLocations
from irl_core.network.network import Turns
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints
from irl_core.utils.compiled import add_logs, find_index
from irl_core.utils.jit import compile_allocating, compile_internal, compile_kernel

_SAME_POINT_TOLERANCE_M = 0.05
_MIN_LENGTH_M = 1e-9


class Route(NamedTuple):
    """A route between two points, with its probability given those points."""

    segments: Indices
    start: float  # the offset in the first segment, in metres
    end: float  # the offset in the last segment, in metres
    log_probability: float
    log_joints: Floats  # log P(component, route), shape (component_count,)
    last_state: int


class PairEnds(NamedTuple):
    """Two snapped locations. The costs have shape (component_count, point_count)."""

    origin: SnappedLocation
    destination: SnappedLocation
    origin_costs: Floats
    destination_costs: Floats
    may_stop: Bools  # for each origin point, whether a destination point lies ahead on its segment


@compile_allocating
def get_location(locations: SnappedLocations, index: int) -> SnappedLocation:
    """The compiled form of `SnappedLocations.get_location`."""
    offsets, segments, offsets_m, snap_costs = locations
    start = offsets[index]
    stop = offsets[index + 1]
    return SnappedLocation(segments[start:stop], offsets_m[start:stop], snap_costs[start:stop])


@compile_internal
def is_ahead(origin_offset_m: float, destination_offset_m: float) -> bool:
    """Return whether a route between two points of one segment needs no turn."""
    return origin_offset_m <= destination_offset_m + _SAME_POINT_TOLERANCE_M


@compile_kernel
def compute_point_costs(model: KernelModel, location: SnappedLocation, is_end: bool) -> Floats:
    """Return the cost of starting or ending at each point, shape (component_count, point_count).

    A turn's cost includes the whole segment that it enters. So an origin adds the part of its
    segment beyond the point, and a destination subtracts it. No route starts on a closed segment.
    """
    roads = model.roads
    mixture = model.mixture
    costs = np.empty((len(mixture.log_weights), len(location.segment)))
    for point, state in enumerate(location.segment):
        segment = roads.turns.state_segment[state]
        fraction = 1 - location.offset_m[point] / max(roads.length_m[segment], _MIN_LENGTH_M)
        snap_cost = location.snap_cost[point]
        if is_end:
            fraction = -fraction
        elif len(mixture.closed) and mixture.closed[segment]:
            snap_cost = math.inf
        for component in range(len(costs)):
            costs[component, point] = (
                snap_cost + mixture.costs[component].segment[segment] * fraction
            )
    return costs


@compile_kernel
def build_pair_ends(
    model: KernelModel, origin: SnappedLocation, destination: SnappedLocation
) -> PairEnds:
    """Return the ends of the routes from `origin`, which may hold via-way states."""
    state_segment = model.roads.turns.state_segment
    may_stop = np.zeros(len(origin.segment), np.bool_)
    for point, state in enumerate(origin.segment):
        end_point = find_index(destination.segment, state_segment[state])
        if end_point >= 0:
            may_stop[point] = is_ahead(origin.offset_m[point], destination.offset_m[end_point])
    costs = [
        compute_point_costs(model, location, index == 1)
        for index, location in enumerate((origin, destination))
    ]
    return PairEnds(origin, destination, costs[0], costs[1], may_stop)


@compile_allocating
def list_end_states(model: KernelModel, pair: PairEnds, last_state: int) -> EndStates:
    """Return the states of the destination: all of them or, unless it is -1, only `last_state`."""
    ends = build_end_states(model, pair.destination.segment, pair.destination_costs)
    for entry, state in enumerate(ends.state):
        if last_state >= 0 and state != last_state:
            for component in range(len(ends.log_weights)):
                ends.log_weights[component, entry] = -math.inf
    return ends


@compile_allocating
def build_segments(turns: Turns, first_state: int, walk_turns: Ints) -> Indices:
    """Return the segments of the walk that takes `walk_turns` from `first_state`."""
    segments = np.empty(len(walk_turns) + 1, np.int32)
    segments[0] = turns.state_segment[first_state]
    for step, turn in enumerate(walk_turns):
        segments[step + 1] = turns.state_segment[turns.head[turn]]
    return segments


@compile_kernel
def compute_walk_log_joints(
    model: KernelModel, pair: PairEnds, log_z: Floats, walks: Routes
) -> Floats:
    """Return log P(component, walk), shape (component_count, walk_count); −inf if illegal.

    Each walk must start with a state of the origin, and end on a segment of the destination.
    """
    mixture = model.mixture
    turns = model.roads.turns
    log_joints = np.empty((len(log_z), len(walks.offsets) - 1))
    for walk in range(len(walks.offsets) - 1):
        first = walks.offsets[walk]
        last = walks.offsets[walk + 1] - 1
        origin_point = find_index(pair.origin.segment, walks.segment[first])
        end_point = find_index(pair.destination.segment, turns.state_segment[walks.segment[last]])
        for component in range(len(log_z)):
            turn_costs = mixture.costs[component].turn
            cost = 0.0 if last > first or pair.may_stop[origin_point] else math.inf
            for turn in walks.turn[first + 1 : last + 1]:
                cost += turn_costs[turn] if turn >= 0 else math.inf
            cost += pair.origin_costs[component, origin_point]
            cost += pair.destination_costs[component, end_point]
            log_joints[component, walk] = mixture.log_weights[component] - log_z[component] - cost
    return log_joints


@compile_kernel
def merge_walks(
    turns: Turns,
    origin: SnappedLocation,
    destination: SnappedLocation,
    walks: Routes,
    log_joints: Floats,
) -> Route:
    """Return the most probable of `walks`, with the sum of their probabilities.

    `walks` and `log_joints` are as in `compute_walk_log_joints`.
    """
    merged_joints = np.full(len(log_joints), -math.inf)
    log_total = max_log_probability = -math.inf
    best_walk = 0
    for walk in range(len(walks.offsets) - 1):
        log_probability = -math.inf
        for component in range(len(log_joints)):
            log_probability = add_logs(log_probability, log_joints[component, walk])
            merged_joints[component] = add_logs(
                merged_joints[component], log_joints[component, walk]
            )
        log_total = add_logs(log_total, log_probability)
        if log_probability > max_log_probability:
            best_walk = walk
            max_log_probability = log_probability

    first = walks.offsets[best_walk]
    last = walks.offsets[best_walk + 1] - 1
    first_state = walks.segment[first]
    segments = walks.segment[first : last + 1].copy()
    segments[0] = turns.state_segment[first_state]
    start_m = origin.offset_m[find_index(origin.segment, first_state)]
    end_m = destination.offset_m[find_index(destination.segment, segments[-1])]
    last_state = turns.head[walks.turn[last]] if last > first else first_state
    if last == first:
        end_m = max(end_m, start_m)
    return Route(segments, start_m, end_m, min(log_total, 0.0), merged_joints, last_state)


@compile_allocating
def flatten_routes(routes: list[Route], component_count: int) -> tuple[Array, ...]:
    """Return the offsets of the routes' segments, and an array for each field of `Route`."""
    offsets = np.zeros(len(routes) + 1, np.int64)
    for index, route in enumerate(routes):
        offsets[index + 1] = offsets[index] + len(route.segments)
    segments = np.empty(offsets[-1], np.int32)
    start_m = np.empty(len(routes))
    end_m = np.empty(len(routes))
    log_probabilities = np.empty(len(routes))
    log_joints = np.empty((len(routes), component_count))
    last_states = np.empty(len(routes), np.int32)
    for index, route in enumerate(routes):
        for step, segment in enumerate(route.segments):
            segments[offsets[index] + step] = segment
        start_m[index] = route.start
        end_m[index] = route.end
        log_probabilities[index] = route.log_probability
        for component in range(component_count):
            log_joints[index, component] = route.log_joints[component]
        last_states[index] = route.last_state
    return offsets, segments, start_m, end_m, log_probabilities, log_joints, last_states
