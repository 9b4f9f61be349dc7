"""`Model.route_pairs`: the most probable routes of many origin-destination pairs."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl
from pydantic import Field

from irl_core.errors import InputError
from irl_core.models.route_choice.snapping import build_waypoint_table, snap_locations
from irl_core.models.route_choice.top_routes import route_waypoints
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats
from irl_core.utils.threads import map_in_threads
from routecast.api.arguments import Waypoint, convert_waypoints
from routecast.api.results import Table
from routecast.export.tables import build_route_table
from routecast.serving import requests
from routecast.serving.closures import compute_delays
from routecast.serving.queries.routes import RouteCount
from routecast.serving.resolver import RequestResolver

_ROUTES_PER_TASK = 2500
_MAX_LAT_LON = (90, 180)

type Waypoints = Iterable[Waypoint] | Array


class _PairsRequest(requests.ContextRequest):
    origins: list[requests.Waypoint] = Field(default=[])
    destinations: list[requests.Waypoint] = Field(default=[])
    k: RouteCount = 1
    avoid: requests.AvoidedSegments = Field(default=[])


def route_pairs(
    resolver: RequestResolver,
    origins: Waypoints,
    destinations: Waypoints,
    options: Mapping[str, Any],
) -> Table:
    """Return the table of `Model.route_pairs`. `options` holds its other arguments."""
    request = requests.validate_request(_PairsRequest, options)
    summary = dict(resolver.build_common_fields(request))
    origin_table = _parse_waypoints(resolver, origins, "origins")
    destination_table = _parse_waypoints(resolver, destinations, "destinations")
    pair_count = origin_table.shape[1]
    if destination_table.shape[1] != pair_count:
        raise InputError(
            "`origins` and `destinations` must have the same length, "
            f"and they have {pair_count} and {destination_table.shape[1]} waypoints"
        )
    model = resolver.model
    context, route_model = resolver.resolve_conditions(request.context, request.avoid)
    delays_s = compute_delays(model, route_model)

    def route_task(pairs: Array) -> pl.DataFrame:
        ends = origin_table[:, pairs], destination_table[:, pairs]
        routes = route_waypoints(route_model, *ends, request.k)
        measures = model.travel_times.measure_paths(model.network, context, routes.paths, delays_s)
        table = build_route_table(model.network, routes._replace(pair=pairs[routes.pair]), measures)
        statuses = _find_statuses(model.network, *ends, routes.pair)
        pair_table = pl.DataFrame({"pair": pairs, "status": pl.Series(statuses, dtype=pl.String)})
        return pair_table.join(table, on="pair", how="left", maintain_order="left_right")

    task_count = pair_count * request.k // _ROUTES_PER_TASK + 1
    tables = map_in_threads(route_task, np.array_split(np.arange(pair_count), task_count))
    return Table(tables, summary.copy)


def _parse_waypoints(resolver: RequestResolver, waypoints: Any, field_name: str) -> Floats:
    """Return the `build_waypoint_table`. Raises as a request with an invalid waypoint does."""
    if isinstance(waypoints, str | Mapping) or not isinstance(waypoints, Iterable):
        raise InputError(f"`{field_name}` must be a sequence of waypoints, or (lat, lon) rows")
    if hasattr(waypoints, "columns"):  # the order of a frame's columns says nothing
        raise InputError(f"`{field_name}` is a data frame: pass its (lat, lon) rows as an array")
    if not isinstance(waypoints, np.ndarray):
        waypoints = list(waypoints)
    with suppress(TypeError, ValueError):
        points = np.asarray(waypoints, float)
        if points.shape[1:] == (2,) and (np.abs(points) <= _MAX_LAT_LON).all():
            return np.vstack([points.T, np.full(len(points), np.nan), np.full(len(points), -1)])
    request = requests.validate_request(_PairsRequest, {field_name: convert_waypoints(waypoints)})
    return build_waypoint_table(
        [
            resolver.parse_waypoint(waypoint, f"{field_name}.{index}")
            for index, waypoint in enumerate(getattr(request, field_name))
        ]
    )


def _find_statuses(
    network: Network, origins: Floats, destinations: Floats, connected: Array
) -> list[str]:
    """Return the status of each pair, given the indices of those that have a route."""
    statuses = np.full(origins.shape[1], "no_route", object)
    statuses[connected] = "ok"
    unconnected = np.flatnonzero(statuses == "no_route")
    for table in (origins, destinations):
        locations = snap_locations(network, table[:, unconnected], is_end=False)
        statuses[unconnected[np.diff(locations.offsets) == 0]] = "off_map"
    return list(statuses)
