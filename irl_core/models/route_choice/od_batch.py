"""Many origin-destination (OD) pairs at once: logsums, skims and traffic assignment."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.endpoints import (
    EndpointStates,
    build_destination_states,
    build_origin_states,
    build_same_segment_routes,
    count_origin_segments,
)
from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.shortest_paths import find_shortest_paths
from irl_core.models.route_choice.snapping import (
    SnappedLocation,
    SnappedLocations,
    Waypoint,
    select_fallback_pairs,
    snap_locations,
)
from irl_core.network.geometry import Paths
from irl_core.network.network import Network
from irl_core.solver import (
    ODPairs,
    WeightedStateSets,
    choose_partition_count,
    compute_expected_counts,
    compute_log_partitions,
)
from irl_core.utils.arrays import Bools, Floats, Ints, sum_by_group
from irl_core.utils.cancellation import check_cancellation, declare_long_step

_ALL_PAIRS = slice(None)
_MAX_SHORT_PAIR_COUNT = 16  # more pairs may take milliseconds
_PAIRS_PER_LOGSUM_CHUNK = 16_384  # each chunk solves its origins again
_PAIRS_PER_PATH_CHUNK = 1024


class _LocationSet(NamedTuple):
    """The endpoint states of many locations, concatenated, with each location's ranges."""

    states: EndpointStates
    locations: SnappedLocations
    entry_offsets: Ints

    @classmethod
    def from_locations(
        cls, model: RouteModel, locations: SnappedLocations, *, is_end: bool
    ) -> _LocationSet:
        build_states = build_destination_states if is_end else build_origin_states
        states = build_states(model, SnappedLocation(*locations[1:]))
        return cls(states, locations, states.entry_point.searchsorted(locations.offsets))

    def get_state_sets(self, component_index: int) -> WeightedStateSets:
        weighted_states = self.states.get_weighted_states(component_index)
        return WeightedStateSets(self.entry_offsets, weighted_states)


class ODBatch:
    """The route distributions of many pairs, each the same as its `RouteDistribution`.

    Pair `i` goes from `origins[origin_indices[i]]` to `destinations[destination_indices[i]]`.
    """

    def __init__(
        self,
        model: RouteModel,
        origins: SnappedLocations,
        destinations: SnappedLocations,
        origin_indices: Ints,
        destination_indices: Ints,
    ) -> None:
        if len(origin_indices) > _MAX_SHORT_PAIR_COUNT:
            declare_long_step()
        self._model = model
        self._origins = _LocationSet.from_locations(model, origins, is_end=False)
        self._destinations = _LocationSet.from_locations(model, destinations, is_end=True)
        self._origin_indices = origin_indices
        self._destination_indices = destination_indices
        point_ranges = [
            origins.offsets[origin_indices],
            origins.offsets[origin_indices + 1],
            destinations.offsets[destination_indices],
            destinations.offsets[destination_indices + 1],
        ]
        self._same_segment = build_same_segment_routes(
            self._origins.states, self._destinations.states, np.array(point_ranges)
        )
        self._log_z: dict[int, Floats] = {}  # by component

    @classmethod
    def from_waypoints(
        cls,
        model: RouteModel,
        origins: Sequence[Waypoint | SnappedLocation],
        destinations: Sequence[Waypoint | SnappedLocation],
        origin_indices: Ints,
        destination_indices: Ints,
    ) -> ODBatch:
        """Return the batch with each pair snapped as by `route_waypoints`."""
        snapped_origins = _WaypointSnapper(model.network, origins, origin_indices, is_end=False)
        snapped_destinations = _WaypointSnapper(
            model.network, destinations, destination_indices, is_end=True
        )

        def connect(route_model: RouteModel, fallback_pairs: Ints) -> ODBatch:
            starts, start_indices = snapped_origins.snap_pairs(fallback_pairs)
            ends, end_indices = snapped_destinations.snap_pairs(fallback_pairs)
            return cls(route_model, starts, ends, start_indices, end_indices)

        def find_unconnected(route_model: RouteModel, pairs: Ints) -> Ints:
            log_z = connect(route_model, pairs[:0])._compute_log_z(0)
            return np.extract(log_z[pairs] == -np.inf, pairs)

        batch = connect(model, np.empty(0, np.int64))
        is_origin_on_map, is_destination_on_map = batch.find_on_map_ends()
        is_on_map = is_origin_on_map & is_destination_on_map
        unconnected = np.flatnonzero(is_on_map & (batch._compute_log_z(0) == -np.inf))
        fallback_pairs = select_fallback_pairs(model, unconnected, find_unconnected)
        return connect(model, fallback_pairs) if len(fallback_pairs) else batch

    @property
    def pair_count(self) -> int:
        return len(self._origin_indices)

    def find_on_map_ends(self) -> tuple[Bools, Bools]:
        """Return for each pair whether its origin, and whether its destination, is near a road."""
        return (
            np.diff(self._origins.locations.offsets)[self._origin_indices] > 0,
            np.diff(self._destinations.locations.offsets)[self._destination_indices] > 0,
        )

    def compute_logsums(self) -> Floats:
        """Return each pair's log Z, averaged with the mixture weights; −inf if it has no route."""
        logsums = np.zeros(self.pair_count)
        for index, weight in enumerate(self._model.mixture_weights):
            logsums += weight * self._compute_log_z(index)
        return logsums

    def assign_trips(self, trip_counts: Floats) -> tuple[Floats, Floats]:
        """Return the expected flow on each segment, and the logsums, for each pair's demand.

        `trip_counts` has shape (pair_count,). A pair without a route adds no flow.
        """
        flows = np.zeros(self._model.network.segment_count)
        logsums = np.zeros(self.pair_count)
        for index, weight in enumerate(self._model.mixture_weights):
            component_flows, log_z = self._assign_component(index, trip_counts)
            flows += weight * component_flows
            logsums += weight * log_z
        return flows, logsums

    def iterate_shortest_paths(self) -> Iterator[tuple[Ints, Paths]]:
        """Yield, in chunks, the connected pairs and their main component's least-cost routes."""
        model = get_kernel_model(self._model)
        for pairs in self._iterate_chunks(_PAIRS_PER_PATH_CHUNK):
            connected, paths = find_shortest_paths(
                model,
                self._origins.locations,
                self._destinations.locations,
                self._origin_indices[pairs],
                self._destination_indices[pairs],
            )
            yield pairs[connected], paths

    def _iterate_chunks(self, chunk_size: int) -> Iterator[Ints]:
        """Yield pair indices by destination, and check for cancellation in between."""
        order = np.argsort(self._destination_indices, kind="stable")
        for start in range(0, len(order), chunk_size):
            check_cancellation()
            yield order[start : start + chunk_size]

    def _compute_log_z(self, component_index: int) -> Floats:
        """Return one component's log Z for each pair, and cache it."""
        if component_index not in self._log_z:
            walk_log_z = np.empty(self.pair_count)
            for pairs in self._iterate_chunks(_PAIRS_PER_LOGSUM_CHUNK):
                walk_log_z[pairs] = self._compute_walk_log_partitions(component_index, pairs)
            log_z = self._same_segment.add_to_log_partitions(component_index, walk_log_z)
            self._log_z[component_index] = log_z
        return self._log_z[component_index]

    def _assign_component(self, component_index: int, trip_counts: Floats) -> tuple[Floats, Floats]:
        """Return one component's flow on each segment, and each pair's log Z."""
        model, network = self._model, self._model.network
        origins = self._origins.states
        routes = self._same_segment
        # Only a pair with same-segment routes needs log Z in advance, to split its demand.
        split_pairs = np.unique(routes.pair)
        walk_log_z = np.zeros(self.pair_count)
        walk_log_z[split_pairs] = self._compute_walk_log_partitions(component_index, split_pairs)
        log_z = routes.add_to_log_partitions(component_index, walk_log_z)
        route_counts = trip_counts[routes.pair] * routes.compute_probabilities(
            component_index, log_z
        )
        result = compute_expected_counts(
            model.symbolic,
            model.components[component_index].factors,
            self._build_od_pairs(component_index, _ALL_PAIRS),
            trip_counts * np.exp(walk_log_z - log_z),
            partition_count=choose_partition_count(model.symbolic, self.pair_count),
        )
        second_segments = network.turns.state_segment[origins.entry_state]
        flows = sum_by_group(network.turn_segment, result.arc_counts, network.segment_count)
        flows += sum_by_group(second_segments, result.origin_counts, network.segment_count)
        flows += count_origin_segments(network, origins, result.origin_counts, routes, route_counts)
        return flows, routes.add_to_log_partitions(component_index, result.log_z)

    def _build_od_pairs(self, component_index: int, pairs: Ints | slice) -> ODPairs:
        return ODPairs(
            self._origins.get_state_sets(component_index),
            self._destinations.get_state_sets(component_index),
            self._origin_indices[pairs],
            self._destination_indices[pairs],
        )

    def _compute_walk_log_partitions(self, component_index: int, pairs: Ints | slice) -> Floats:
        """Return log Z of `pairs`, without their same-segment routes."""
        return compute_log_partitions(
            self._model.symbolic,
            self._model.components[component_index].factors,
            self._build_od_pairs(component_index, pairs),
        )


class _WaypointSnapper:
    """The origins, or the destinations, of some pairs, each snapped once to its closest roads."""

    def __init__(
        self,
        network: Network,
        waypoints: Sequence[Waypoint | SnappedLocation],
        indices: Ints,
        *,
        is_end: bool,
    ) -> None:
        self._network = network
        self._waypoints = waypoints
        self._indices = indices
        self._is_end = is_end
        self._locations = self._snap_waypoints(waypoints, use_fallback_radius=False)

    def snap_pairs(self, fallback_pairs: Ints) -> tuple[SnappedLocations, Ints]:
        """Return locations and each pair's index. `fallback_pairs` get the fallback radius."""
        if not len(fallback_pairs):
            return self._locations, self._indices
        waypoint_indices, inverse = np.unique(self._indices[fallback_pairs], return_inverse=True)
        waypoints = [self._waypoints[index] for index in waypoint_indices]
        fallbacks = self._snap_waypoints(waypoints, use_fallback_radius=True)
        indices = self._indices.copy()
        indices[fallback_pairs] = self._locations.location_count + inverse
        return self._locations.append(fallbacks), indices

    def _snap_waypoints(
        self, waypoints: Sequence[Waypoint | SnappedLocation], *, use_fallback_radius: bool
    ) -> SnappedLocations:
        unsnapped = [item for item in waypoints if not isinstance(item, SnappedLocation)]
        snapped = snap_locations(
            self._network, unsnapped, is_end=self._is_end, use_fallback_radius=use_fallback_radius
        )
        if len(unsnapped) == len(waypoints):
            return snapped
        locations = map(snapped.get_location, range(len(unsnapped)))
        return SnappedLocations.from_locations(
            [item if isinstance(item, SnappedLocation) else next(locations) for item in waypoints]
        )
