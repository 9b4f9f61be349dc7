"""`/v1/likelihood`: the probability and the detour score of a trip."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NotRequired

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from irl_core.matching.driven_route import Bridge, DrivenRoute
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.detours import (
    DetourStatistics,
    DrivenTrip,
    compute_detour_score,
    is_round_trip,
    score_detour,
    score_trips,
)
from irl_core.models.route_choice.snapping import Waypoint
from irl_core.network.network import Network
from irl_core.utils.arrays import Floats
from routecast.serving import requests, serializers
from routecast.serving.queries.detour import (
    Detour,
    describe_detour,
    find_street_name,
    predict_remaining_times,
)
from routecast.serving.requests import Stops, TripRequest
from routecast.serving.resolver import Conditions, RequestResolver
from routecast.serving.responses import ContextResponse, LineString

DetourStatus = Literal["scored", "round_trip", "unscorable"]


class LikelihoodRequest(TripRequest):
    destination: requests.Waypoint | None = Field(
        default=None, description="The known destination of a trip in progress"
    )
    via: Stops = Field(default=[])
    geometry: bool = Field(
        default=False, description="Add each segment's line, and the driven and expected route"
    )


Turn = TypedDict("Turn", {"from": str, "to": str, "surprise": float})


class BridgedStretch(TypedDict):
    reason: Literal["wrong_way", "banned_turn", "no_route"]
    street: str | None
    segments: list[str]
    length_m: float
    geometry: LineString


class RouteLikelihood(TypedDict):
    log_probability: float
    segments: list[str]
    turns: list[Turn]
    stop_surprise: float
    pieces: int
    bridges: list[BridgedStretch]
    detour_score: float | None
    detour_status: DetourStatus
    detour: Detour | None
    remaining_s: NotRequired[float]
    remaining_interval_s: NotRequired[list[float]]
    lines: NotRequired[list[LineString]]
    driven_lines: NotRequired[list[LineString]]


class LikelihoodResponse(RouteLikelihood, ContextResponse):
    pass


def build_likelihood_response(
    model: FleetModel,
    conditions: Conditions,
    route: DrivenRoute,
    via: Sequence[Waypoint] = (),
    known_destination: Waypoint | None = None,
    *,
    with_geometry: bool = False,
) -> RouteLikelihood:
    """Return the likelihood of a trip, summed over pieces and legs, and its detour score."""
    statistics = score_detour(conditions.route_model, route, via, known_destination)
    waypoints = [] if known_destination is None else [*via, known_destination]
    unvisited_waypoints = waypoints[statistics.visited_stop_count :]
    return _describe_trip(
        model, conditions, route, statistics, unvisited_waypoints, with_geometry=with_geometry
    )


def build_likelihood_responses(
    model: FleetModel, conditions: Sequence[Conditions], routes: Sequence[DrivenRoute]
) -> list[RouteLikelihood]:
    """Return `build_likelihood_response` for each of some complete trips without stops."""
    indices_by_model = defaultdict(list)
    for index, (_, route_model) in enumerate(conditions):
        indices_by_model[id(route_model)].append(index)
    results = {}
    for indices in indices_by_model.values():
        trips = [DrivenTrip(routes[index]) for index in indices]
        scores = score_trips(conditions[indices[0]].route_model, trips)
        for index, statistics in zip(indices, scores, strict=True):
            results[index] = _describe_trip(model, conditions[index], routes[index], statistics)
    return [results[index] for index in range(len(routes))]


def _describe_trip(
    model: FleetModel,
    conditions: Conditions,
    route: DrivenRoute,
    statistics: DetourStatistics,
    unvisited_waypoints: Sequence[Waypoint] = (),
    *,
    with_geometry: bool = False,
) -> RouteLikelihood:
    """`unvisited_waypoints` are the stops and the destination ahead of a trip in progress."""
    network = model.network
    has_stops = statistics.visited_stop_count > 0 or len(unvisited_waypoints) > 1
    status: DetourStatus = "scored"
    if not route.is_connected:
        status = "unscorable"
    elif not has_stops and is_round_trip(network, route, statistics):
        status = "round_trip"
    response = _serialize_likelihood(network, route, statistics, status)

    target_s = 0.0
    if statistics.target is not None:
        leg_times_s = predict_remaining_times(
            model, conditions, route, statistics.target, unvisited_waypoints
        )
        target_s = float(leg_times_s[0, 1])
        lower_s, median_s, upper_s = leg_times_s.sum(axis=0).round(1).tolist()
        response["remaining_s"] = median_s
        response["remaining_interval_s"] = [lower_s, upper_s]
    if status == "scored":
        response["detour_score"] = compute_detour_score(model.detour_calibrator, statistics)
        response["detour"] = describe_detour(
            model,
            conditions,
            route,
            response["segments"],
            statistics,
            target_s,
            with_geometry=with_geometry,
        )
    if with_geometry:
        response["lines"] = serializers.serialize_segment_lines(network, route.pieces.segment)
        response["driven_lines"] = list(map(_serialize_line, route.build_lines(network)))
    return response


def _serialize_likelihood(
    network: Network, route: DrivenRoute, statistics: DetourStatistics, status: DetourStatus
) -> RouteLikelihood:
    segment_ids = network.format_segment_ids(route.pieces.segment)
    steps = zip(
        segment_ids,
        segment_ids[1:],
        route.pieces.turn[1:].tolist(),
        statistics.surprisals[1:].tolist(),
        strict=False,
    )
    return {
        "log_probability": statistics.log_probability,
        "segments": segment_ids,
        "turns": [
            {"from": from_id, "to": to_id, "surprise": surprisal}
            for from_id, to_id, turn, surprisal in steps
            if turn >= 0
        ],
        "stop_surprise": statistics.stop_surprisal,
        "pieces": route.pieces.route_count,
        "bridges": [_serialize_bridge(network, bridge) for bridge in route.bridges],
        "detour_score": None,
        "detour_status": status,
        "detour": None,
    }


def _serialize_bridge(network: Network, bridge: Bridge) -> BridgedStretch:
    violation = bridge.violation
    segments = np.array(violation.segments if violation else [], np.int32)
    return {
        "reason": violation.kind if violation else "no_route",
        "street": find_street_name(network, segments),
        "segments": network.format_segment_ids(segments),
        "length_m": round(bridge.length_m, 1),
        "geometry": _serialize_line(bridge.line),
    }


def _serialize_line(points: Floats) -> LineString:
    return {"type": "LineString", "coordinates": points.tolist()}


def handle_likelihood(resolver: RequestResolver, request: LikelihoodRequest) -> LikelihoodResponse:
    """Return the likelihood and the detour score of a complete or partial trip."""
    common_fields = resolver.build_common_fields(request)
    route, conditions = resolver.resolve_driven_route(request)
    destination = None
    if request.destination is not None:
        destination = resolver.parse_waypoint(request.destination, "destination")
    via = [resolver.parse_waypoint(stop, f"via.{index}") for index, stop in enumerate(request.via)]
    likelihood = build_likelihood_response(
        resolver.model, conditions, route, via, destination, with_geometry=request.geometry
    )
    return {**common_fields, **likelihood}
