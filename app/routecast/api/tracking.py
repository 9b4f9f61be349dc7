"""The arguments and the table of `Model.track`."""

from collections.abc import Iterable, Mapping
from typing import Any

import shapely

from irl_core.errors import InputError, RoutecastError
from routecast.api.arguments import convert_trace, convert_waypoint
from routecast.api.reply_rows import Row
from routecast.api.results import Reply
from routecast.serving.predictor import Predictor
from routecast.serving.requests import validate_request
from routecast.serving.tracking.schemas import TrackRequest
from routecast.serving.tracking.serializers import serialize_failure

_SCALAR_FIELDS = "position_status", "radius_m", "remaining_s", "detour_score", "detour_status"


def track_vehicles(
    predictor: Predictor, vehicles: Iterable[Any], horizon_m: float | None, geometry: bool
) -> Reply:
    """Return the reply of `/v1/track`. Raises a RoutecastError only if the call is invalid."""
    if isinstance(vehicles, Mapping | str) or not isinstance(vehicles, Iterable):
        raise InputError("`vehicles` must be a list with a dict for each vehicle")
    items = []
    failures = {}
    for index, vehicle in enumerate(vehicles):
        try:
            items.append(_convert_vehicle(vehicle, predictor.model.time_zone))
        except RoutecastError as error:
            items.append(None)
            failures[index] = serialize_failure(vehicle, error)
    body = {"vehicles": items, "horizon_m": horizon_m, "geometry": geometry}
    response = predictor.track(validate_request(TrackRequest, body))
    for index, failure in failures.items():
        response["vehicles"][index] = failure
    return Reply(response, build_vehicle_rows, network=predictor.model.network)


def _convert_vehicle(vehicle: Any, time_zone: str) -> Any:
    """Return the HTTP form of a vehicle. Any other invalid value is left to the validation."""
    if not isinstance(vehicle, Mapping):
        return vehicle
    fields = dict(vehicle)
    points: Any = fields.get("points")
    if hasattr(points, "columns") and not len(points):
        fields["points"] = []
    elif points is not None and not isinstance(points, Mapping | str):
        fields["points"] = convert_trace(points, time_zone)["points"]
    fields["destination"] = convert_waypoint(fields.get("destination"))
    if hasattr(fields.get("id"), "item"):  # a NumPy scalar, as from a data frame
        fields["id"] = fields["id"].item()
    return fields


def build_vehicle_rows(reply: Mapping[str, Any]) -> list[Row]:
    """Return a row for each vehicle, at its position. That of a failed one has only its `error`."""
    rows = []
    for vehicle in reply["vehicles"]:
        position = vehicle.get("position", {})
        estimate = vehicle.get("estimate", {})
        row = {"id": vehicle["id"], "error": vehicle.get("error", {}).get("message")}
        row |= {name: position.get(name) for name in ("lat", "lon", "segment", "heading")}
        row |= {f"estimate_{name}": estimate.get(name) for name in ("lat", "lon")}
        row |= {name: vehicle.get(name) for name in _SCALAR_FIELDS}
        row["geometry"] = shapely.Point(position["lon"], position["lat"]).wkb if position else None
        rows.append(row)
    return rows
