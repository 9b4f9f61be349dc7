"""Conversion of tracked trips and their forecasts to the JSON values of `/v1/track`."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from irl_core.errors import RoutecastError
from irl_core.models.destination.batch import Forecasts
from irl_core.network.bearings import compute_bearings
from irl_core.network.geometry import interpolate_points
from irl_core.network.network import Network
from irl_core.utils.arrays import Array
from routecast.serving.error_codes import get_error_code
from routecast.serving.responses import LatLon
from routecast.serving.serializers import serialize_segment_lines
from routecast.serving.tracking.schemas import FailedVehicle, HorizonSegment, Position, is_valid_id

_HEADING_BASE_M = 2.0  # a heading is that of the road from this far behind to this far ahead


def serialize_failure(item: Any, error: RoutecastError) -> FailedVehicle:
    """Return the reply for `item` of `vehicles`. An `id` or `state` of a wrong type is null."""
    fields = item if isinstance(item, Mapping) else {}
    vehicle_id = fields.get("id")
    state = fields.get("state")
    return {
        "id": vehicle_id if is_valid_id(vehicle_id) else None,
        "error": {"code": get_error_code(error), "message": str(error)},
        "state": state if isinstance(state, str) else None,
    }


def serialize_points(network: Network, x: Array, y: Array) -> list[LatLon]:
    """Return the projected points `x`, `y` in degrees."""
    coordinates = np.round(network.projection.unproject(x.copy(), y.copy()), 6)
    return [{"lat": lat, "lon": lon} for lat, lon in coordinates.T.tolist()]


def serialize_positions(network: Network, prefixes: Array, last_fixes: Array) -> list[Position]:
    """Return each vehicle's point on its road or, if it is off the map, its last fix."""
    segments = prefixes["current_segment"].copy()
    offsets_m = prefixes["offset_m"] + _HEADING_BASE_M * np.array([[-1], [0], [1]])
    all_points = interpolate_points(network, np.tile(segments, 3), offsets_m.ravel())
    behind, points, ahead = all_points.reshape(3, -1, 2)
    headings = compute_bearings(behind, ahead).round() % 360
    rows = zip(
        points.tolist(), network.format_segment_ids(segments), headings.tolist(), strict=True
    )
    positions: list[Position] = [
        {"lat": lat, "lon": lon, "segment": segment_id, "heading": heading}
        for (lon, lat), segment_id, heading in rows
    ]
    off_map_rows = np.flatnonzero(prefixes["is_off_map"])
    if len(off_map_rows):
        fixes = last_fixes[off_map_rows]
        off_map_points = serialize_points(network, fixes["x"], fixes["y"])
        for row, point in zip(off_map_rows, off_map_points, strict=True):
            positions[row] = {**point, "segment": None, "heading": None}
    return positions


def serialize_horizons(
    network: Network, forecasts: Forecasts, *, with_geometry: bool
) -> list[list[HorizonSegment]]:
    """Return each vehicle's tree of segments, parents first."""
    nodes = forecasts.horizon
    segments = nodes["segment"].copy()
    rows = zip(
        network.format_segment_ids(segments),
        nodes["parent"].tolist(),
        nodes["distance_m"].round(1).tolist(),
        nodes["probability"].round(4).tolist(),
        strict=True,
    )
    items: list[HorizonSegment] = [
        {
            "segment": segment_id,
            "parent": None if parent < 0 else parent,
            "distance_m": distance_m,
            "probability": probability,
        }
        for segment_id, parent, distance_m, probability in rows
    ]
    if with_geometry:
        for item, line in zip(items, serialize_segment_lines(network, segments), strict=True):
            item["geometry"] = line
    return [items[start:stop] for start, stop in pairwise(forecasts.horizon_offsets.tolist())]
