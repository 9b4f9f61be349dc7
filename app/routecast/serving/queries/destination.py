"""`/v1/destination`: where and when a partial trip will end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, Literal, NotRequired, Self

import numpy as np
from pydantic import (
    Field,
    model_validator,
)
from typing_extensions import TypedDict

from irl_core.models.destination.distribution import Candidate, DestinationDistribution
from irl_core.models.destination.forecast import (
    DestinationForecast,
    forecast_destination,
    forecast_destinations,
)
from irl_core.models.destination.prefix_posterior import Continuation, PartialTrip
from irl_core.models.destination.summaries import find_credible_cells
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.network.network import Network
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Floats
from routecast.serving import requests, responses, serializers
from routecast.serving.closures import compute_delays
from routecast.serving.requests import MAX_CANDIDATES, TripRequest
from routecast.serving.resolver import Conditions, RequestResolver
from routecast.serving.responses import ContextResponse, FlowCollection, LatLon, Route
from routecast.serving.serializers import serialize_flow


class DestinationRequest(TripRequest):
    candidates: list[requests.Candidate] | None = Field(
        default=None, min_length=1, max_length=MAX_CANDIDATES
    )
    flow: bool = Field(
        default=False, description="Add each segment's expected use in the rest of the trip"
    )
    region: bool = Field(
        default=False, description="Add the region that holds 80% of the probability"
    )

    @model_validator(mode="after")
    def _check_priors(self) -> Self:
        priors = [candidate.prior for candidate in self.candidates or ()]
        if 0 < priors.count(None) < len(priors):
            raise ValueError("give a prior to every candidate, or to none")
        if priors and priors.count(0) == len(priors):
            raise ValueError("at least one candidate needs a prior above 0")
        return self


class Destination(LatLon):
    probability: float
    off_map: NotRequired[Literal[True]]


class NextTurn(TypedDict):
    segment: str
    angle: float
    probability: float


class Forecast(TypedDict):
    estimate: LatLon
    radius_m: float
    destinations: list[Destination]
    leaves_map_probability: float
    position_status: Literal["on_map", "off_map"]
    segment: str | None
    next_turns: list[NextTurn]
    stop_probability: float
    route: Route | None
    remaining_s: float
    remaining_interval_s: list[float]
    flow: NotRequired[FlowCollection]
    region: NotRequired[dict[str, Any]]


class DestinationResponse(Forecast, ContextResponse):
    pass


def _locate_forecasts(
    network: Network, forecasts: Sequence[DestinationForecast]
) -> Iterator[responses.LatLon]:
    """Yield the coordinates of each forecast's estimate and then of its modes."""
    positions = []
    for forecast in forecasts:
        distribution = forecast.distribution
        positions.append(forecast.estimate)
        positions += [distribution.positions.item(index) for index, _ in distribution.modes]
    points = np.array(positions)
    lats, lons = network.projection.unproject(points.real.copy(), points.imag.copy())
    for lat, lon in zip(lats.round(6).tolist(), lons.round(6).tolist(), strict=True):
        yield {"lat": lat, "lon": lon}


def _serialize_destinations(
    distribution: DestinationDistribution, points: Iterable[responses.LatLon]
) -> list[Destination]:
    destinations = []
    for point, (index, probability) in zip(points, distribution.modes, strict=True):
        destination: Destination = {
            "lat": point["lat"],
            "lon": point["lon"],
            "probability": probability,
        }
        if index >= distribution.on_map_count:
            destination["off_map"] = True
        destinations.append(destination)
    return destinations


def _serialize_next_turns(
    network: Network, continuation: Continuation, segment_ids: Iterable[str]
) -> list[NextTurn]:
    """`segment_ids` are those that the turns enter. The most probable turn comes first."""
    rows = zip(
        segment_ids, continuation.turns.tolist(), continuation.probability.tolist(), strict=True
    )
    angles = network.turns.angle
    turns: list[NextTurn] = [
        {"segment": segment_id, "angle": round(angles.item(turn), 0), "probability": probability}
        for segment_id, turn, probability in rows
    ]
    return sorted(turns, key=itemgetter("probability"), reverse=True)


def _serialize_credible_region(
    network: Network, distribution: DestinationDistribution
) -> dict[str, Any]:
    """Return the smallest union of cells with 80% of the probability, as a GeoJSON geometry."""
    import shapely

    def unproject_coordinates(xy: Floats) -> Floats:
        lat, lon = network.projection.unproject(*xy.T)
        return np.column_stack([lon, lat]).round(6)

    squares = distribution.squares
    indices = find_credible_cells(squares.size_m, distribution.probabilities)
    west = squares.west[indices].round()
    south = squares.south[indices].round()
    size_m = squares.size_m[indices]
    region = shapely.union_all(shapely.box(west, south, west + size_m, south + size_m))
    region = shapely.orient_polygons(shapely.transform(region, unproject_coordinates))
    return dict(shapely.geometry.mapping(region))


def build_destination_response(
    model: FleetModel,
    trip: PartialTrip,
    conditions: Conditions,
    candidates: Sequence[Candidate] = (),
    *,
    flow: bool = False,
    region: bool = False,
) -> Forecast:
    """Return the forecast for `trip`. With `candidates`, there is no `region`."""
    forecast, routes = forecast_destination(
        model,
        trip,
        conditions.context,
        conditions.route_model,
        candidates,
        with_expected_counts=flow,
    )
    delays_s = compute_delays(model, conditions.route_model)
    route = None
    durations_s = {}
    if len(routes.pair):
        [route] = serializers.serialize_route_batch(model, routes, conditions.context, delays_s)
        lower_s, upper_s = route["duration_interval_s"]
        durations_s[0] = [lower_s, route["duration_s"], upper_s]
    [response] = _serialize_forecasts(model.network, [trip], [forecast], durations_s)
    response["route"] = route
    for destination, candidate in zip(response["destinations"], candidates, strict=False):
        destination["lat"] = candidate.lat
        destination["lon"] = candidate.lon
    if forecast.continuation.expected_counts is not None:
        response["flow"] = serialize_flow(model.network, forecast.continuation.expected_counts)
    if region and not candidates:
        response["region"] = _serialize_credible_region(model.network, forecast.distribution)
    return response


def build_destination_responses(
    model: FleetModel,
    trips: Sequence[PartialTrip],
    contexts: Sequence[TripContext],
    route_model: RouteModel,
    max_destinations: int,
) -> list[Forecast]:
    """Return the forecast among all cells for each of `trips`, at least one, without `route`."""
    forecasts, routes = forecast_destinations(model, trips, contexts, route_model)
    for forecast in forecasts:
        del forecast.distribution.modes[max_destinations:]
    indices = routes.pair.tolist()
    measures = model.travel_times.measure_paths(
        model.network,
        [contexts[index] for index in indices],
        routes.paths,
        compute_delays(model, route_model),
    )
    durations_s = dict(zip(indices, measures.quantiles_s.T.round(1).tolist(), strict=True))
    return list(_serialize_forecasts(model.network, trips, forecasts, durations_s))


def _serialize_forecasts(
    network: Network,
    trips: Sequence[PartialTrip],
    forecasts: Sequence[DestinationForecast],
    route_durations_s: Mapping[int, Sequence[float]],
) -> Iterator[Forecast]:
    """`route_durations_s` has the quantiles for the index of each trip that has a route."""
    points = _locate_forecasts(network, forecasts)
    turns = np.concatenate([forecast.continuation.turns for forecast in forecasts])
    current_segments = np.array([trip.pieces.segment.item(-1) for trip in trips], np.int32)
    segments = np.concatenate([current_segments, network.turn_segment.take(turns)])
    segment_ids = network.format_segment_ids(segments)
    turn_segment_ids = iter(segment_ids[len(trips) :])
    for index, (trip, forecast) in enumerate(zip(trips, forecasts, strict=True)):
        distribution = forecast.distribution
        continuation = forecast.continuation
        remaining_s = forecast.remaining_s.tolist()
        if index in route_durations_s:
            remaining_s = forecast.reconcile_with_route(route_durations_s[index])
        lower_s, median_s, upper_s = (round(seconds, 1) for seconds in remaining_s)
        estimate, *mode_points = islice(points, 1 + len(distribution.modes))
        next_segment_ids = islice(turn_segment_ids, len(continuation.turns))
        yield {
            "estimate": estimate,
            "radius_m": round(forecast.radius_m),
            "destinations": _serialize_destinations(distribution, mode_points),
            "leaves_map_probability": distribution.leaves_map_probability,
            "position_status": "off_map" if trip.is_off_map else "on_map",
            "segment": None if trip.is_off_map else segment_ids[index],
            "next_turns": _serialize_next_turns(network, continuation, next_segment_ids),
            "stop_probability": 0.0 if trip.is_off_map else distribution.stop_probability,
            "route": None,
            "remaining_s": median_s,
            "remaining_interval_s": [lower_s, upper_s],
        }


def handle_destination(
    resolver: RequestResolver, request: DestinationRequest
) -> DestinationResponse:
    """Return the destination, route and remaining time of a trip in progress."""
    common_fields = resolver.build_common_fields(request)
    trip, conditions = resolver.resolve_trip(request, allow_off_road=True)
    candidates = [
        Candidate(item.lat, item.lon, 1.0 if item.prior is None else item.prior)
        for item in request.candidates or ()
    ]
    forecast = build_destination_response(
        resolver.model,
        trip,
        conditions,
        candidates,
        flow=request.flow,
        region=request.region,
    )
    return {**common_fields, **forecast}
