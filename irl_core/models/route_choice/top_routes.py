"""The most probable routes of many origin-destination pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.pair_ends import Route
from irl_core.models.route_choice.route_ranking import PairQueries, rank_routes
from irl_core.models.route_choice.snapping import (
    SnappedLocations,
    Waypoint,
    build_waypoint_table,
    select_fallback_pairs,
    snap_locations,
)
from irl_core.network.geometry import Paths
from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.cancellation import check_cancellation, declare_long_step

_ROUTES_PER_CHUNK = 32  # a few milliseconds of work
_MAX_SHORT_K = 10  # more routes of one pair may take milliseconds


class RouteBatch(NamedTuple):
    """Routes as columns, sorted by pair, and within a pair by descending probability."""

    pair: Ints  # the index of each route's pair; a pair without a route does not occur
    paths: Paths
    log_probability: Floats
    log_joints: Floats  # log P(component, route), shape (route_count, component_count)
    last_state: Indices

    @classmethod
    def from_columns(cls, pair: Ints, columns: Sequence[Array]) -> RouteBatch:
        """Return the batch with the `columns` of `flatten_routes`."""
        return cls(pair, Paths(*columns[:4]), *columns[4:])

    @classmethod
    def concatenate(cls, batches: Sequence[RouteBatch]) -> RouteBatch:
        """Return the routes of all `batches`, which must not share a pair, sorted by pair."""
        pairs, paths, *columns = zip(*batches, strict=True)
        batch = cls(np.concatenate(pairs), Paths.concatenate(paths), *map(np.concatenate, columns))
        order = np.argsort(batch.pair, kind="stable")
        sorted_columns: list[Array] = [values[order] for values in batch[2:]]
        return cls(batch.pair[order], batch.paths.take(order), *sorted_columns)

    def get_route(self, index: int) -> Route:
        """Return one route, as views."""
        return Route(
            *self.paths.get_extent(index),
            self.log_probability.item(index),
            self.log_joints[index],
            self.last_state.item(index),
        )

    def list_routes(self) -> list[Route]:
        """Return all routes, as views."""
        return list(map(self.get_route, range(len(self.pair))))


def find_top_routes(
    model: RouteModel, origins: SnappedLocations, destinations: SnappedLocations, k: int = 1
) -> RouteBatch:
    """Return up to `k` routes from each origin to the destination with the same index.

    Each route is merged with its snap variants.
    """
    pair_count = origins.location_count
    chunk_size = max(_ROUTES_PER_CHUNK // k, 1)
    if pair_count <= chunk_size:
        return query_routes(model, build_queries(model, origins, destinations), k)

    # Nearby destinations have close ranks, and their solves read the same rows of the factors.
    first_segments = np.append(destinations.segment, 0)[destinations.offsets[:-1]]
    order = np.argsort(model.symbolic.rank[first_segments], kind="stable")
    origins = origins.take(order)
    destinations = destinations.take(order)
    batches = []
    for start in range(0, pair_count, chunk_size):
        check_cancellation()
        stop = start + chunk_size
        queries = build_queries(
            model, origins.get_range(start, stop), destinations.get_range(start, stop)
        )
        batch = query_routes(model, queries, k)
        batches.append(batch._replace(pair=order[start + batch.pair]))
    return RouteBatch.concatenate(batches)


def route_waypoints(
    model: RouteModel,
    origins: Sequence[Waypoint] | Floats,
    destinations: Sequence[Waypoint] | Floats,
    k: int = 1,
) -> RouteBatch:
    """Snap waypoints, or the `build_waypoint_table` of both, and return `find_top_routes`.

    A pair is snapped to its closest roads or, if those have no route, with the fallback radius.
    A pair with a point off the map has no route.
    """
    if isinstance(origins, np.ndarray) and isinstance(destinations, np.ndarray):
        table = np.hstack([origins, destinations])
    else:
        table = build_waypoint_table([*origins, *destinations])
    pair_count = table.shape[1] // 2

    def route_pairs(route_model: RouteModel, pairs: Ints, use_fallback_radius: bool) -> RouteBatch:
        waypoints = table[:, np.append(pairs, pairs + pair_count)]
        batch = _snap_and_route(route_model, waypoints, k, use_fallback_radius)
        return batch._replace(pair=pairs[batch.pair])

    def find_unconnected(route_model: RouteModel, pairs: Ints) -> Ints:
        return np.setdiff1d(pairs, route_pairs(route_model, pairs, False).pair)

    routes = _snap_and_route(model, table, k, False)
    if len(set(routes.pair.tolist())) == pair_count:
        return routes
    unconnected = np.setdiff1d(np.arange(pair_count), routes.pair)
    fallback_pairs = select_fallback_pairs(model, unconnected, find_unconnected)
    return RouteBatch.concatenate([routes, route_pairs(model, fallback_pairs, True)])


def build_queries(
    model: RouteModel, origins: SnappedLocations, destinations: SnappedLocations
) -> PairQueries:
    """Return queries for any last state, whose log partition functions are yet to be computed."""
    last_states = np.empty(origins.location_count, np.int64)
    last_states.fill(-1)
    log_z = np.empty((len(last_states), len(model.components)))
    log_z.fill(np.nan)
    return PairQueries(origins, destinations, last_states, log_z)


def query_routes(model: RouteModel, queries: PairQueries, k: int) -> RouteBatch:
    """Run `rank_routes`. With a `k` of 0, it only computes `queries.log_z`."""
    if k * len(queries.last_state) > _MAX_SHORT_K:
        declare_long_step()
    pair, *columns = rank_routes(get_kernel_model(model), queries, k)
    return RouteBatch.from_columns(pair, columns)


def _snap_and_route(
    model: RouteModel, table: Floats, k: int, use_fallback_radius: bool
) -> RouteBatch:
    """`table` holds all origins, and then all destinations."""
    pair_count = table.shape[1] // 2
    is_end = np.zeros(2 * pair_count, bool)
    is_end[pair_count:] = True
    locations = snap_locations(
        model.network, table, is_end=is_end, use_fallback_radius=use_fallback_radius
    )
    origins = locations.get_range(0, pair_count)
    return find_top_routes(model, origins, locations.get_range(pair_count, 2 * pair_count), k)
