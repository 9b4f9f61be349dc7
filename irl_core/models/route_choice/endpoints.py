"""The ends of routes, as the weighted sets of states that the solver's flows and labels take.

A route between two points is either a same-segment route, for which the destination must lie ahead
of the origin, or a walk from a successor of the origin's state. So no route runs backwards.
Costs are in nats, and have one row for each mixture component.
"""

from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.pair_ends import compute_point_costs, is_ahead
from irl_core.models.route_choice.snapping import SnappedLocation
from irl_core.network.network import Network
from irl_core.solver import WeightedStates
from irl_core.utils.arrays import Floats, Indices, Ints, concatenate_ranges, sum_by_group
from irl_core.utils.compiled import create_int_list
from irl_core.utils.jit import compile_kernel


class EndpointStates(NamedTuple):
    """Snapped points, and their entries: the states at which walks start or end.

    The solver charges whole segments, so a destination's cost subtracts the part beyond the point.
    """

    point_segment: Indices
    point_offset_m: Floats
    point_costs: Floats  # shape (component_count, point_count)
    entry_point: Ints  # sorted
    entry_state: Indices
    entry_costs: Floats  # shape (component_count, entry_count)

    def get_weighted_states(self, component_index: int) -> WeightedStates:
        """Return the entries with one component's log weights."""
        return WeightedStates(self.entry_state, -self.entry_costs[component_index])


class SameSegmentRoutes(NamedTuple):
    """Routes with no turn, each of which belongs to an origin-destination pair."""

    pair: Ints
    origin_point: Ints
    destination_point: Ints
    costs: Floats  # shape (component_count, route_count)

    def add_to_log_partitions(self, component_index: int, walk_log_z: Floats) -> Floats:
        """Return each pair's log Z over all routes, given `walk_log_z` over its walks."""
        log_z = walk_log_z.copy()
        np.logaddexp.at(log_z, self.pair, -self.costs[component_index])
        return log_z

    def compute_probabilities(self, component_index: int, log_z: Floats) -> Floats:
        """Return each route's probability, given each pair's `log_z`."""
        return np.asarray(np.exp(-self.costs[component_index] - log_z[self.pair]))


def build_origin_states(model: RouteModel, location: SnappedLocation) -> EndpointStates:
    """Return one entry for each turn out of `location`.

    `location.segment` may hold via-way states, as the position of a trip in progress does.
    """
    turns = model.network.turns
    states = location.segment
    segments = turns.state_segment[states]
    point_costs = compute_point_costs(get_kernel_model(model), location, is_end=False)
    turn_counts = turns.first_out[states + 1] - turns.first_out[states]
    first_turns = concatenate_ranges(turns.first_out[states], turn_counts)
    entry_point = np.arange(len(states)).repeat(turn_counts)
    entry_costs = point_costs[:, entry_point] + model.get_turn_costs(first_turns)
    return EndpointStates(
        segments, location.offset_m, point_costs, entry_point, turns.head[first_turns], entry_costs
    )


def build_destination_states(model: RouteModel, location: SnappedLocation) -> EndpointStates:
    """Return one entry for each state of the segments of `location`."""
    point_costs = compute_point_costs(get_kernel_model(model), location, is_end=True)
    states, entry_point = model.network.get_states(location.segment)
    entry_costs = point_costs[:, entry_point]
    return EndpointStates(
        location.segment, location.offset_m, point_costs, entry_point, states, entry_costs
    )


def get_segment_states(network: Network, segment: int) -> WeightedStates:
    """Return all states of `segment`, each with weight 1."""
    states = network.get_states(np.array([segment], np.int32))[0]
    return WeightedStates(states, np.zeros(len(states)))


def build_same_segment_routes(
    origins: EndpointStates, destinations: EndpointStates, point_ranges: Ints
) -> SameSegmentRoutes:
    """Return the legal routes with no turn.

    `point_ranges` has shape (4, pair_count): the start and the stop of each pair's points in
    `origins`, and then in `destinations`.
    """
    rows = _join_on_segment(
        (origins.point_segment, origins.point_offset_m),
        (destinations.point_segment, destinations.point_offset_m),
        point_ranges,
    ).reshape(-1, 3)
    is_open = origins.point_costs[0, rows[:, 1]] < np.inf
    pair, origin_point, destination_point = rows[is_open].T
    costs = origins.point_costs[:, origin_point] + destinations.point_costs[:, destination_point]
    return SameSegmentRoutes(pair, origin_point, destination_point, costs)


def count_origin_segments(
    network: Network,
    origins: EndpointStates,
    entry_counts: Floats,
    routes: SameSegmentRoutes,
    route_counts: Floats,
) -> Floats:
    """Return the expected counts of routes' first segments, which the solver's walks omit.

    `entry_counts` is the flow through each entry of `origins`, and `route_counts` that on each of
    `routes`. The result has shape (segment_count,).
    """
    points = np.concatenate([origins.entry_point, routes.origin_point])
    counts = np.concatenate([entry_counts, route_counts])
    return sum_by_group(origins.point_segment[points], counts, network.segment_count)


@compile_kernel
def _join_on_segment(
    origins: tuple[Indices, Floats], destinations: tuple[Indices, Floats], point_ranges: Ints
) -> Ints:
    """Nested-loop join of segments and offsets. Return flattened rows of a pair and two points."""
    origin_segments, start_m = origins
    destination_segments, end_m = destinations
    rows = create_int_list()
    for pair in range(point_ranges.shape[1]):
        for origin in range(point_ranges[0, pair], point_ranges[1, pair]):
            for destination in range(point_ranges[2, pair], point_ranges[3, pair]):
                is_shared = origin_segments[origin] == destination_segments[destination]
                if is_shared and is_ahead(start_m[origin], end_m[destination]):
                    rows.append(pair)
                    rows.append(origin)
                    rows.append(destination)
    return np.array(rows)
