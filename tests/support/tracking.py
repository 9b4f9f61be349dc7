"""A caller of `/v1/track`, and the comparison of its replies with the whole-trace paths."""

import math

from routecast.serving.requests import validate_request
from routecast.serving.tracking.schemas import TrackRequest


def track_vehicles(predictor, vehicles, **options):
    """Return the replies to one request."""
    request = validate_request(TrackRequest, {"vehicles": vehicles, **options})
    return predictor.track(request)["vehicles"]


def track_points(predictor, points, state=None, horizon_m=None, **fields):
    """Return the reply to one vehicle's `points`."""
    vehicle = {"id": "cab", "points": points, "state": state, **fields}
    [reply] = track_vehicles(predictor, [vehicle], horizon_m=horizon_m)
    return reply


def measure_distance(first, second):
    """Return the metres between two nearby dicts of `lat` and `lon`."""
    east = (first["lon"] - second["lon"]) * math.cos(math.radians(first["lat"]))
    return 111_200 * math.hypot(east, first["lat"] - second["lat"])
