"""Division of a route's predicted duration among its parts."""

from weakref import WeakKeyDictionary

import numpy as np

from irl_core.utils.arrays import Floats
from routecast.serving.closures import compute_delays
from routecast.serving.osrm.junctions import JunctionIndex
from routecast.serving.osrm.requests import Options
from routecast.serving.osrm.route_line import RouteLine
from routecast.serving.osrm.route_serializer import JsonObject, RouteSerializer
from routecast.serving.predictor import Predictor
from routecast.serving.resolver import Conditions

_junction_indexes: WeakKeyDictionary[Predictor, JunctionIndex] = WeakKeyDictionary()


def serialize_timed_route(
    predictor: Predictor,
    conditions: Conditions,
    line: RouteLine,
    waypoint_offsets_m: Floats,
    duration_s: float,
    options: Options,
) -> JsonObject:
    """Return the Route object. `duration_s` is divided in proportion to the segments' times."""
    seconds = predictor.model.travel_times.compute_segment_seconds(
        conditions.context, line.segments
    )
    delays_s = compute_delays(predictor.model, conditions.route_model)
    if delays_s is not None:
        seconds += delays_s[line.segments]
    elapsed_s = np.append(0, np.cumsum(seconds))
    start_s, end_s = np.interp(waypoint_offsets_m[[0, -1]], line.segment_offsets_m, elapsed_s)
    if end_s > start_s:
        elapsed_s = (elapsed_s - start_s) * duration_s / (end_s - start_s)

    if predictor not in _junction_indexes:
        _junction_indexes[predictor] = JunctionIndex(predictor.model.network)
    serializer = RouteSerializer(line, elapsed_s, _junction_indexes[predictor], options)
    return serializer.serialize_route(waypoint_offsets_m)
