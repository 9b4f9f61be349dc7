"""Resolution of the parts that requests share: contexts, waypoints and traces."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from irl_core.errors import InputError, NoMatchError, NoRouteError, NoSegmentError, TooBigError
from irl_core.ingest.polyline import decode_polyline
from irl_core.matching.driven_route import DrivenRoute
from irl_core.matching.matcher import Matcher
from irl_core.matching.noise import OFF_ROAD_NOISE_M
from irl_core.matching.prematched import convert_prematched_trips
from irl_core.matching.relaxed_paths import RelaxedGraph
from irl_core.matching.results import Matches
from irl_core.models.destination.prefix_posterior import PartialTrip
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.snapping import Point, Waypoint
from irl_core.trips.context import TripContext, build_trip_context, compute_driver_key
from irl_core.trips.routes import Routes
from irl_core.trips.traces import Fixes, PrematchedTrips, TripLabels
from routecast.serving import requests, responses
from routecast.serving.closures import ClosureCache
from routecast.serving.context_keys import find_ignored_keys

_EMPTY_CONTEXT = requests.Context()


class Conditions(NamedTuple):
    """What a request's context and the closures select."""

    context: TripContext
    route_model: RouteModel


class MatchedTrip(NamedTuple):
    """The trip of a request."""

    partial_trip: PartialTrip
    conditions: Conditions
    matches: Matches | None  # None for a list of segments
    fixes: Fixes | None  # None unless it is a trace


class RequestResolver:
    """Turns request fields into the inputs of one model version. Thread-safe.

    Attributes:
        closure_cache: The operator's closures. Replace the object to change them.
    """

    def __init__(self, model: FleetModel, version: str, *, allow_driver_ids: bool = True) -> None:
        """Without `allow_driver_ids`, a request's `driver` is ignored."""
        self.model = model
        self.version = version
        self.matcher = Matcher(
            model.network, model.route_choice.base_model.costs, graph=model.search_graph
        )
        self.relaxed_graph = RelaxedGraph(model.network)
        self.closure_cache = ClosureCache(model)
        self._allow_driver_ids = allow_driver_ids

    def get_departure(self, context: requests.Context | None, default: float = math.nan) -> float:
        """Return the departure of `context` in Unix seconds, or `default` if it has none."""
        if context is None or context.departure is None:
            return default
        return self._convert_to_unix_seconds(context.departure)

    def build_trip_context(
        self, context: requests.Context | None, default_departure: float = math.nan
    ) -> TripContext:
        """Return the model's form of `context`. Raises InputError for a misspelt key."""
        find_ignored_keys(self.model, context, allow_driver_ids=self._allow_driver_ids)
        return self._convert_context(context, self.get_departure(context, default_departure))

    def _convert_context(self, context: requests.Context | None, departure: float) -> TripContext:
        context = context or _EMPTY_CONTEXT
        driver_key = compute_driver_key(context.driver if self._allow_driver_ids else None)
        values = context.model_extra or {}
        return build_trip_context(departure, self.model.time_zone, values, driver_key)

    def build_common_fields(self, request: requests.ContextRequest) -> responses.ContextResponse:
        """Return the model version, and any context keys that the model does not use."""
        fields: responses.ContextResponse = {"model_version": self.version}
        ignored_keys = find_ignored_keys(
            self.model, request.context, allow_driver_ids=self._allow_driver_ids
        )
        if ignored_keys:
            fields["ignored_context"] = ignored_keys
        return fields

    def resolve_conditions(
        self, request_context: requests.Context | None, avoid: Sequence[str]
    ) -> Conditions:
        """Closures are evaluated at the request's departure, or now if it has none."""
        departure = self.get_departure(request_context)
        context = self._convert_context(request_context, departure)
        route_model = self.closure_cache.get_request_model(context, avoid, departure)
        return Conditions(context, route_model)

    def resolve_trip(
        self, request: requests.TripRequest, *, allow_off_road: bool = False
    ) -> tuple[PartialTrip, Conditions]:
        """Return the trip in progress and the conditions of `resolve_matched_trip`."""
        trip = self.resolve_matched_trip(request, allow_off_road=allow_off_road)
        return trip.partial_trip, trip.conditions

    def resolve_matched_trip(
        self, request: requests.TripRequest, *, allow_off_road: bool = False
    ) -> MatchedTrip:
        """The departure defaults to the first fix's time. Closures are evaluated at the last's."""
        network = self.model.network
        fixes = matches = None
        if request.trace is not None:
            fixes = self.parse_trace(request.trace)
            matches = self.match_fixes(fixes, allow_off_road=allow_off_road)
            trip = PartialTrip.from_trace(network, fixes, matches)
        elif request.nodes is not None:
            matches = self._match_nodes(request.nodes)
            trip = PartialTrip.from_matches(network, matches, math.nan)
        else:
            route = self._parse_segments(request.segments or [])
            trip = PartialTrip.from_routes(self.model.route_choice.base_model, route)
        conditions = self._resolve_trip_conditions(request.context, trip.pieces, fixes)
        return MatchedTrip(trip, conditions, matches, fixes)

    def resolve_driven_route(self, request: requests.TripRequest) -> tuple[DrivenRoute, Conditions]:
        """Return the whole driven route, and the conditions of `resolve_matched_trip`."""
        fixes = None
        if request.trace is not None:
            fixes = self.parse_trace(request.trace)
            route = DrivenRoute.from_matches(self.relaxed_graph, self.match_fixes(fixes), fixes)
        elif request.nodes is not None:
            matches = self._match_nodes(request.nodes)
            route = DrivenRoute.from_matches(self.relaxed_graph, matches, None)
        else:
            pieces = self._parse_segments(request.segments or [])
            route = DrivenRoute.from_routes(self.model.network, pieces)
        return route, self._resolve_trip_conditions(request.context, route.pieces, fixes)

    def _parse_segments(self, segment_ids: list[str]) -> Routes:
        segments = self.model.network.find_segments(segment_ids)
        return Routes.from_segments(self.model.network, np.array([0, len(segments)]), segments)

    def _resolve_trip_conditions(
        self, request_context: requests.Context | None, pieces: Routes, fixes: Fixes | None
    ) -> Conditions:
        first_time = math.nan if fixes is None else fixes.time.item(0)
        elapsed_s = math.nan if fixes is None else fixes.time.item(-1) - first_time
        departure = self.get_departure(request_context, default=first_time)
        context = self._convert_context(request_context, departure)
        last_fix_time = departure if math.isnan(elapsed_s) else departure + elapsed_s
        return Conditions(
            context, self.closure_cache.get_trip_model(context, pieces, last_fix_time)
        )

    def _match_nodes(self, nodes: list[int]) -> Matches:
        """Raises NoSegmentError for an unknown node, and NoRouteError if no two are adjacent."""
        network = self.model.network
        map_nodes = network.shapes.node
        is_known = np.isin(nodes, map_nodes[np.isin(map_nodes, nodes)])
        if not is_known.all():
            raise NoSegmentError(f"nodes.{is_known.argmin()}: not on a road of this map")
        labels = TripLabels([""], [""], np.full(1, np.nan))
        trips = PrematchedTrips(labels, [list(map(str, nodes))], by_node=True)
        matches = convert_prematched_trips(network, trips)
        if not len(matches.pieces):
            raise NoRouteError("nodes: no road leads from any node to the next; list each junction")
        return matches

    def parse_waypoint(self, waypoint: requests.Waypoint, field_name: str = "segment") -> Waypoint:
        """Return a point, or a segment's index. An unknown id's NoSegmentError has `field_name`."""
        if waypoint.lat is None or waypoint.lon is None:
            segment = self.model.network.segments.find_index(waypoint.segment or "")
            if segment is None:
                raise NoSegmentError(f"{field_name}: the segment id is not on this map")
            return segment
        return Point(waypoint.lat, waypoint.lon, waypoint.heading)

    def _convert_to_unix_seconds(self, timestamp: float | datetime | None) -> float:
        """A naive datetime is in the map's time zone. None gives NaN."""
        if isinstance(timestamp, datetime):
            time_zone = timestamp.tzinfo or ZoneInfo(self.model.time_zone)
            return timestamp.replace(tzinfo=time_zone).timestamp()
        return math.nan if timestamp is None else timestamp

    def convert_points(self, points: Sequence[requests.Fix]) -> Fixes:
        """Return `points` as arrays, with NaN for a missing value."""
        times = [fix.time for fix in points]
        if not set(map(type, times)) <= {float}:
            times = list(map(self._convert_to_unix_seconds, times))
        columns = [
            [fix.lat for fix in points],
            [fix.lon for fix in points],
            times,
            [math.nan if fix.accuracy is None else fix.accuracy for fix in points],
            [math.nan if fix.heading is None else fix.heading for fix in points],
        ]
        return Fixes._make(np.array(columns, float))

    def parse_trace(self, trace: requests.Trace) -> Fixes:
        """Return the fixes of `trace`. Raises InputError if they are out of order or too many."""
        if trace.points is None:
            lat, lon = decode_polyline(trace.polyline or "", trace.precision)
            if len(lat) > requests.MAX_FIXES:
                raise TooBigError(f"a trace may have at most {requests.MAX_FIXES:,} fixes")
            return Fixes(lat, lon, *np.full((3, len(lat)), np.nan))
        fixes = self.convert_points(trace.points)
        [unordered_indices] = (fixes.time < np.fmax.accumulate(fixes.time)).nonzero()
        if len(unordered_indices):
            raise InputError(
                f"trace.points.{unordered_indices[0]}: earlier than a point before it; "
                "send them in order"
            )
        return fixes

    def match_fixes(self, fixes: Fixes, *, allow_off_road: bool = False) -> Matches:
        """With `allow_off_road`, a trace that matches nothing is retried with a wider GPS error."""
        fix_offsets = np.array([0, len(fixes.lat)])
        matches = self.matcher.match(fixes, fix_offsets, self.model.gps_noise_m)
        if allow_off_road and not len(matches.pieces):
            matches = self.matcher.match(fixes, fix_offsets, OFF_ROAD_NOISE_M)
        if not len(matches.pieces):
            raise NoMatchError(
                "no fix lies near a road of the map; check that lat and lon are not swapped, "
                "and a polyline's precision"
            )
        return matches
