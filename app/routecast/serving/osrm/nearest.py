"""OSRM's `nearest` service."""

from irl_core.errors import TooBigError
from routecast.serving.osrm import waypoints
from routecast.serving.osrm.requests import Coordinate, Options
from routecast.serving.osrm.route_serializer import JsonObject
from routecast.serving.predictor import Predictor

_MAX_NEAREST_COUNT = 100  # the default of osrm-routed


def handle_nearest(
    predictor: Predictor, coordinates: list[Coordinate], options: Options
) -> JsonObject:
    """Return `waypoints`, closest first. Raises NoSegmentError or TooBigError."""
    if options.number > _MAX_NEAREST_COUNT:
        raise TooBigError(f"number may be at most {_MAX_NEAREST_COUNT}")
    [coordinate] = coordinates
    candidates = waypoints.find_candidates(predictor.model.network, coordinate, 0, options.number)
    nearest_waypoints = [
        waypoints.serialize_waypoint(coordinate, candidate.location, candidate.name, options)
        | {"nodes": candidate.nodes}
        for candidate in candidates
    ]
    return {"waypoints": sorted(nearest_waypoints, key=lambda waypoint: waypoint["distance"])}
