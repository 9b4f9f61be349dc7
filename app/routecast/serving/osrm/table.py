"""OSRM's `table` service, as a translation of /v1/matrix."""

from typing import Any

import numpy as np

from irl_core.utils.arrays import Floats
from routecast.serving import requests
from routecast.serving.osrm import waypoints
from routecast.serving.osrm.requests import Coordinate, Options
from routecast.serving.osrm.route_serializer import JsonObject
from routecast.serving.predictor import Predictor
from routecast.serving.queries.matrix import MatrixRequest


def handle_table(
    predictor: Predictor, coordinates: list[Coordinate], options: Options
) -> JsonObject:
    """Return the matrices and their waypoints. Raises NoSegmentError or TooBigError."""
    sources = options.sources or list(range(len(coordinates)))
    destinations = options.destinations or list(range(len(coordinates)))
    candidates = waypoints.snap_coordinates(predictor.model.network, coordinates)
    query_waypoints = list(
        map(waypoints.build_query_waypoint, coordinates, candidates, strict=True)
    )
    body = {
        "origins": [query_waypoints[index] for index in sources],
        "destinations": [query_waypoints[index] for index in destinations],
        "context": {"departure": options.departure},
    }
    matrix = predictor.matrix(requests.validate_request(MatrixRequest, body))
    durations_s = np.array(matrix["duration_s"], float)
    distances_m = np.array(matrix["length_m"], float)

    table_waypoints = [
        waypoints.serialize_waypoint(coordinate, candidate.location, candidate.name, options)
        for coordinate, candidate in zip(coordinates, candidates, strict=True)
    ]
    response: JsonObject = {
        "sources": [table_waypoints[index] for index in sources],
        "destinations": [table_waypoints[index] for index in destinations],
    }
    if options.fallback_speed is not None:
        points = np.array([(coordinate.lon, coordinate.lat) for coordinate in coordinates])
        if options.fallback_coordinate == "snapped":
            points = np.array([candidate.location for candidate in candidates])
        rows, columns = np.nonzero(np.isnan(distances_m))
        start_lon, start_lat = points[sources][rows].T
        end_lon, end_lat = points[destinations][columns].T
        _, _, geodesic_distances_m = waypoints.WGS84.inv(start_lon, start_lat, end_lon, end_lat)
        distances_m[rows, columns] = geodesic_distances_m
        durations_s[rows, columns] = geodesic_distances_m / options.fallback_speed
        response["fallback_speed_cells"] = np.column_stack([rows, columns]).tolist()
    annotations = options.annotations or ["duration"]
    if "duration" in annotations:
        response["durations"] = _serialize_matrix(options.scale_factor * durations_s)
    if "distance" in annotations:
        response["distances"] = _serialize_matrix(distances_m)
    return response


def _serialize_matrix(values: Floats) -> Any:
    """Return lists of rounded values, with None for NaN."""
    cells = values.round(1).astype(object)
    cells[np.isnan(values)] = None
    return cells.tolist()
