"""The distribution of routes between two locations: top routes, samples and expected counts."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.models.route_choice.disconnection import explain_disconnection
from irl_core.models.route_choice.endpoints import (
    build_destination_states,
    build_origin_states,
    build_same_segment_routes,
    count_origin_segments,
)
from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.pair_ends import (
    PairEnds,
    Route,
    build_pair_ends,
    compute_walk_log_joints,
    merge_walks,
)
from irl_core.models.route_choice.sampling import sample_component_routes
from irl_core.models.route_choice.shortest_paths import find_shortest_paths
from irl_core.models.route_choice.snap_variants import SnapVariants, build_variants, list_variants
from irl_core.models.route_choice.snapping import (
    SnappedLocation,
    SnappedLocations,
    Waypoint,
    select_fallback_pairs,
    snap_waypoints,
)
from irl_core.models.route_choice.top_routes import RouteBatch, build_queries, query_routes
from irl_core.solver import (
    WeightedStates,
    find_corridor,
    read_log_weights,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.cancellation import check_cancellation, declare_long_step

__all__ = ["Route", "RouteDistribution", "select_top_routes", "snap_and_connect"]

_MAX_SHORT_SAMPLE_COUNT = 200  # more samples may take milliseconds
_MIN_VISITS = 1e-11  # the search for flow skips states with fewer expected visits
_MAX_EXPONENT = 600.0  # of `exp`, within the range of float64


def snap_and_connect[Distribution](
    model: RouteModel, waypoints: Sequence[Waypoint], factory: Callable[..., Distribution]
) -> Distribution:
    """Return `factory(model, *locations)`, with `waypoints` snapped as by `route_waypoints`.

    An error's message starts with the waypoint at fault: `origin`, `via.0` or `destination`.

    Raises:
        NoSegmentError: If a waypoint is far from every road.
        NoRouteError: If no route connects the waypoints.
    """

    def build_distribution(
        route_model: RouteModel, locations: Sequence[SnappedLocation]
    ) -> Distribution | None:
        try:
            return factory(route_model, *locations)
        except NoRouteError:
            return None

    def find_unconnected(route_model: RouteModel, pairs: Ints) -> Ints:
        return pairs if build_distribution(route_model, locations) is None else pairs[:0]

    locations = snap_waypoints(model.network, waypoints, use_fallback_radius=False)
    distribution = build_distribution(model, locations)
    if distribution is None and len(select_fallback_pairs(model, np.arange(1), find_unconnected)):
        locations = snap_waypoints(model.network, waypoints, use_fallback_radius=True)
        distribution = build_distribution(model, locations)
    if distribution is None:
        raise NoRouteError(explain_disconnection(model, locations, build_distribution))
    return distribution


class RouteDistribution:
    """The distribution over all routes from one location to another.

    Attributes:
        log_z: Each component's log partition function, shape (component_count,).
    """

    def __init__(
        self,
        model: RouteModel,
        origin: SnappedLocation,
        destination: SnappedLocation,
        log_z: Floats | None = None,
    ) -> None:
        """Compute `log_z` unless it is given. Raises NoRouteError if there is no legal route."""
        self._model = model
        self._origin = origin
        self._destination = destination
        self._queries = build_queries(
            model,
            SnappedLocations.from_locations([origin]),
            SnappedLocations.from_locations([destination]),
        )
        self.log_z: Floats = self._queries.log_z[0]
        if log_z is None:
            query_routes(self._model, self._queries, 0)
        else:
            self.log_z[:] = log_z
        if self.log_z[0] == -np.inf:
            raise NoRouteError("no legal route leads from the origin to the destination")

    @classmethod
    def from_waypoints(
        cls, model: RouteModel, origin: Waypoint, destination: Waypoint
    ) -> RouteDistribution:
        """Return the distribution between two waypoints. Raises as `snap_and_connect` does."""
        return snap_and_connect(model, (origin, destination), cls)

    @cached_property
    def variants(self) -> SnapVariants:
        """The partition of this distribution's walks into snap variants."""
        return build_variants(get_kernel_model(self._model), self._origin, self._destination)

    def find_top_routes(self, k: int) -> list[Route]:
        """Return up to `k` routes, the most probable first, each merged with its snap variants."""
        return query_routes(self._model, self._queries, k).list_routes()

    def merge_variants(self, route: Route) -> Route:
        """Return the most probable snap variant of a walk, with the probability of them all."""
        walks = list_variants(get_kernel_model(self._model), self.variants, route.segments)
        return self._merge_walks(walks)

    def compute_log_joints(self, walks: Routes) -> Floats:
        """Return log P(component, walk), shape (component_count, walk_count); −inf if illegal.

        Each walk must start with a state of the origin, and end on a segment of the destination.
        """
        return compute_walk_log_joints(get_kernel_model(self._model), self._pair, self.log_z, walks)

    def find_shortest_route(self) -> Route:
        """Return the route with the minimum cost in the main component."""
        network = self._model.network
        indices = np.zeros(1, np.int64)
        origins, destinations, *_ = self._queries
        _, paths = find_shortest_paths(
            get_kernel_model(self._model), origins, destinations, indices, indices
        )
        states = self._origin.segment
        steps = paths.segments
        [steps[0]] = states[network.turns.state_segment[states] == steps[0]]
        return self._merge_walks(Routes.from_segments_unchecked(network, paths.offsets, steps))

    def sample_routes(self, route_count: int, rng: np.random.Generator) -> list[Route]:
        """Return `route_count` independent exact samples."""
        if route_count > _MAX_SHORT_SAMPLE_COUNT:
            declare_long_step()
        model = self._model
        sample_components = rng.choice(len(model.components), route_count, p=model.mixture_weights)
        routes: dict[int, Route] = {}
        for component in np.unique(sample_components).tolist():
            indices = np.flatnonzero(sample_components == component)
            columns = sample_component_routes(
                get_kernel_model(self._model), self._pair, self.log_z, component, len(indices), rng
            )
            samples = RouteBatch.from_columns(indices, columns).list_routes()
            routes.update(zip(indices.tolist(), samples, strict=True))
        return [routes[index] for index in range(route_count)]

    def compute_expected_counts(self) -> Floats:
        """Return the expected number of traversals of each segment, shape (segment_count,).

        It is the forward-backward algorithm: count = forward weight × backward weight / Z. Outside
        the corridor of `_MIN_VISITS`, a count is 0.
        """
        model = self._model
        declare_long_step()
        starts = build_origin_states(model, self._origin)
        ends = build_destination_states(model, self._destination)
        point_ranges = np.array([[0], [len(starts.point_segment)], [0], [len(ends.point_segment)]])
        same_segment = build_same_segment_routes(starts, ends, point_ranges)
        counts = np.zeros(model.network.segment_count)
        for index in range(len(model.components)):
            check_cancellation()
            origins = starts.get_weighted_states(index)
            destinations = ends.get_weighted_states(index)
            state_counts, entry_counts = self._count_visits(index, origins, destinations)
            origin_counts = count_origin_segments(
                model.network,
                starts,
                entry_counts,
                same_segment,
                same_segment.compute_probabilities(index, self.log_z[index : index + 1]),
            )
            counts += model.mixture_weights[index] * model.network.sum_by_segment(state_counts)
            counts += model.mixture_weights[index] * origin_counts
        return counts

    def _count_visits(
        self, component_index: int, origins: WeightedStates, destinations: WeightedStates
    ) -> tuple[Floats, Floats]:
        """Return one component's expected visits to each state, and starts at each of `origins`."""
        model = self._model
        graph = model.get_graph(component_index)
        factors = model.components[component_index].factors
        log_z = self.log_z[component_index]
        forward = solve_from_origins(model.symbolic, factors, origins)
        backward = solve_to_destinations(model.symbolic, factors, destinations)
        log_backward = read_log_weights(backward, origins.state) - log_z
        entry_counts = np.exp(origins.log_weight + log_backward)
        # `find_corridor` divides by its origin's backward weight, and not by Z.
        min_visits = _MIN_VISITS * np.exp(-log_backward.clip(-_MAX_EXPONENT, _MAX_EXPONENT))
        state_counts = np.zeros(model.network.state_count)
        for entry in np.flatnonzero(entry_counts >= _MIN_VISITS):
            state = int(origins.state[entry])
            if not state_counts[state]:  # otherwise an earlier corridor contains this one
                corridor = find_corridor(graph, state, forward, backward, min_visits[entry])
                log_counts = corridor.log_forward + corridor.log_backward - log_z
                state_counts[corridor.states] = np.exp(log_counts)
        return state_counts, entry_counts

    @cached_property
    def _pair(self) -> PairEnds:
        return build_pair_ends(get_kernel_model(self._model), self._origin, self._destination)

    def _merge_walks(self, walks: Routes) -> Route:
        turns = self._model.network.turns
        log_joints = self.compute_log_joints(walks)
        return merge_walks(turns, self._origin, self._destination, walks, log_joints)


def select_top_routes(routes: list[Route], k: int) -> list[Route]:
    """Return the `k` most probable of `routes`, in order. Ties keep their order."""
    return sorted(routes, key=lambda route: -route.log_probability)[:k]
