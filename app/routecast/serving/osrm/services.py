"""Dispatch of a request to one of OSRM's services."""

from irl_core.errors import InputError
from routecast.serving.osrm.match import handle_match
from routecast.serving.osrm.nearest import handle_nearest
from routecast.serving.osrm.requests import OsrmRequest
from routecast.serving.osrm.route import handle_route
from routecast.serving.osrm.route_serializer import JsonObject
from routecast.serving.osrm.table import handle_table
from routecast.serving.predictor import Predictor

_WAYPOINT_FIELDS = ("waypoints", "tracepoints", "sources", "destinations")


def handle_request(predictor: Predictor, request: OsrmRequest) -> JsonObject:
    """Return OSRM's response. Raises a RoutecastError if `request` does not fit the map."""
    if not predictor.model.network.has_coordinates:
        raise InputError("this model's map has no coordinates")
    handlers = {
        "route": handle_route,
        "table": handle_table,
        "match": handle_match,
        "nearest": handle_nearest,
    }
    response = handlers[request.service](predictor, request.coordinates, request.options)
    if request.options.skip_waypoints:
        response = {name: value for name, value in response.items() if name not in _WAYPOINT_FIELDS}
    return {"code": "Ok", **response}
