"""OSRM's Route, RouteLeg, RouteStep and Annotation objects. A weight is the duration."""

import math
from collections import Counter
from itertools import pairwise
from typing import Any

import numpy as np
import polyline
import shapely

from irl_core.utils.arrays import Array, Floats
from irl_core.utils.cancellation import check_cancellation
from routecast.serving.osrm.junctions import JunctionIndex
from routecast.serving.osrm.maneuvers import find_maneuvers
from routecast.serving.osrm.requests import ANNOTATIONS, Options
from routecast.serving.osrm.route_line import RouteLine, Section, round_points

type JsonObject = dict[str, Any]

_VIEWPORT_PIXELS = 2048  # a simplified overview is exact to a pixel when it fills this width
_SUMMARY_NAME_COUNT = 2


class RouteSerializer:
    """Formats one route as `options` ask."""

    def __init__(
        self, line: RouteLine, elapsed_s: Floats, junctions: JunctionIndex, options: Options
    ) -> None:
        """`elapsed_s` is the time at each of `line.segment_offsets_m`, from any origin."""
        self._line = line
        self._elapsed_s = elapsed_s
        self._junctions = junctions
        self._options = options

    def serialize_route(self, waypoint_offsets_m: Floats) -> JsonObject:
        """Return the Route object with a leg between each two consecutive offsets."""
        sections = [self._line.cut_section(*bounds) for bounds in pairwise(waypoint_offsets_m)]
        route = self._serialize_totals(waypoint_offsets_m)
        route["weight_name"] = "duration"
        route["legs"] = [self._serialize_leg(section) for section in sections]
        if self._options.overview in ("full", "simplified"):
            later_points = (section.points[1:] for section in sections)
            points = np.concatenate([sections[0].points[:1], *later_points])
            if self._options.overview == "simplified":
                points = _simplify_points(points)
            route["geometry"] = self._serialize_geometry(points)
        return route

    def _serialize_leg(self, section: Section) -> JsonObject:
        check_cancellation()
        leg = self._serialize_totals(section.offsets_m)
        leg["steps"] = self._serialize_steps(section) if self._options.steps else []
        leg["summary"] = _summarize_steps(leg["steps"])
        if self._options.annotations:
            leg["annotation"] = self._serialize_annotation(section)
        if self._options.overview == "by_legs":
            leg["geometry"] = self._serialize_geometry(section.points)
        return leg

    def _serialize_totals(self, offsets_m: Array) -> JsonObject:
        """Return the totals between the first and the last of `offsets_m`."""
        start_s, end_s = self._interpolate_times(offsets_m[[0, -1]]).tolist()
        duration_s = round(end_s - start_s, 1)
        distance_m = round(float(offsets_m[-1] - offsets_m[0]), 1)
        return {"distance": distance_m, "duration": duration_s, "weight": duration_s}

    def _serialize_annotation(self, section: Section) -> JsonObject:
        distances_m = np.diff(section.offsets_m)
        times_s = self._interpolate_times(section.offsets_m)
        durations_s = np.diff(times_s)
        speeds = np.divide(
            distances_m, durations_s, out=np.zeros_like(distances_m), where=durations_s > 0
        )
        rounded_durations_s = np.diff(times_s.round(1)).round(1)  # so that errors don't add up
        columns = {
            "duration": rounded_durations_s,
            "distance": distances_m.round(3),
            "speed": speeds.round(1),
            "weight": rounded_durations_s,
            "nodes": self._line.nodes[section.edges.start : section.edges.stop + 1],
            "datasources": np.zeros(len(distances_m), int),
        }
        annotation = {
            name: columns[name].tolist()
            for name in ANNOTATIONS
            if name in self._options.annotations
        }
        if "datasources" in annotation:
            annotation["metadata"] = {"datasource_names": ["routecast"]}
        return annotation

    def _serialize_steps(self, leg: Section) -> list[JsonObject]:
        line = self._line
        positions = line.get_positions(leg.edges)
        route = line.segments[positions].tolist()
        offsets_m = np.append(line.segment_offsets_m[positions], leg.offsets_m[-1])
        offsets_m[0] = leg.offsets_m[0]
        locations = line.interpolate_points(offsets_m).tolist()
        maneuvers = find_maneuvers(self._junctions, route)

        steps = []
        for start, stop in pairwise([0, *maneuvers, len(route)]):
            intersections = [
                self._junctions.serialize_intersection(
                    route[index - 1], route[index], locations[index]
                )
                for index in range(max(start, 1), stop)
                if index == start or line.network.segments.node_degree[route[index - 1]] > 2
            ]
            name_index = start
            if start == 0:
                bearing = round(line.edge_bearings[leg.edges.start]) % 360
                maneuver = {"type": "depart", "bearing_before": 0, "bearing_after": bearing}
                intersections.insert(0, _serialize_endpoint(locations[0], bearing, "out"))
            else:
                fields = maneuvers[start]._asdict()
                maneuver = {name: value for name, value in fields.items() if value is not None}
                maneuver["bearing_before"] = int(self._junctions.end_bearings[route[start - 1]])
                maneuver["bearing_after"] = int(self._junctions.start_bearings[route[start]])
                if maneuver["type"] == "roundabout" and stop < len(route):
                    name_index = stop  # the instruction names the road of the exit
            name = line.get_street_name(positions[name_index])
            steps.append(
                self._serialize_step(offsets_m[[start, stop]], name, maneuver, intersections)
            )

        bearing = round(line.edge_bearings[leg.edges.stop - 1]) % 360
        maneuver = {"type": "arrive", "bearing_before": bearing, "bearing_after": 0}
        intersections = [_serialize_endpoint(locations[-1], (bearing + 180) % 360, "in")]
        name = line.get_street_name(positions[-1])
        return [*steps, self._serialize_step(offsets_m[[-1, -1]], name, maneuver, intersections)]

    def _serialize_step(
        self, bounds_m: Floats, name: str, maneuver: JsonObject, intersections: list[JsonObject]
    ) -> JsonObject:
        return {
            **self._serialize_totals(bounds_m),
            "geometry": self._serialize_geometry(self._line.cut_section(*bounds_m).points),
            "name": name,
            "mode": "driving",
            "driving_side": self._junctions.driving_side,
            "maneuver": maneuver | {"location": intersections[0]["location"]},
            "intersections": intersections,
        }

    def _serialize_geometry(self, points: Floats) -> JsonObject | str:
        if self._options.geometries == "geojson":
            return {"type": "LineString", "coordinates": points.tolist()}
        precision = 6 if self._options.geometries == "polyline6" else 5
        return polyline.encode(points.tolist(), precision, geojson=True)

    def _interpolate_times(self, offsets_m: Array) -> Floats:
        return np.asarray(np.interp(offsets_m, self._line.segment_offsets_m, self._elapsed_s))


def _serialize_endpoint(location: list[float], bearing: int, direction: str) -> JsonObject:
    """Return the Intersection object of a departure ("out") or an arrival ("in")."""
    return {"location": location, "bearings": [bearing], "entry": [True], direction: 0}


def _summarize_steps(steps: list[JsonObject]) -> str:
    """Return the names of the two roads with the most distance, in driving order."""
    distances_m: Counter[str] = Counter()
    for step in steps[:-1]:
        if step["name"]:
            distances_m[step["name"]] += step["distance"]
    major_names = dict(distances_m.most_common(_SUMMARY_NAME_COUNT))
    return ", ".join(name for name in distances_m if name in major_names)


def _simplify_points(points: Floats) -> Floats:
    """Return a subset of the (lon, lat) rows, by the Douglas-Peucker algorithm."""
    scale = np.array([math.cos(math.radians(points[0, 1])), 1])
    planar_points = np.unwrap(points, period=360, axis=0) * scale
    tolerance = np.ptp(planar_points, axis=0).max() / _VIEWPORT_PIXELS
    if tolerance == 0:
        return points[[0, -1]]
    simplified = shapely.LineString(planar_points).simplify(tolerance, preserve_topology=False)
    return round_points(shapely.get_coordinates(simplified) / scale)
