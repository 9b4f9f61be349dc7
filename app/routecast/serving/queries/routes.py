"""`/v1/routes`, `/v1/samples` and `/v1/flow`: the routes between waypoints."""

from typing import Annotated, NotRequired, cast

import numpy as np
from pydantic import (
    Field,
)

from irl_core.models.route_choice import snapping
from irl_core.models.route_choice.alternatives import find_alternatives
from irl_core.models.route_choice.distribution import Route, RouteDistribution, snap_and_connect
from irl_core.models.route_choice.multi_leg import MultiLegDistribution
from irl_core.models.route_choice.top_routes import route_waypoints
from routecast.serving import responses, serializers
from routecast.serving.closures import compute_delays
from routecast.serving.requests import (
    MAX_ROUTES,
    MAX_SAMPLES,
    AvoidedSegments,
    ContextRequest,
    Stops,
    Waypoint,
    build_limit_validator,
)
from routecast.serving.resolver import Conditions, RequestResolver
from routecast.serving.responses import ContextResponse, FlowCollection

RouteCount = Annotated[
    int, Field(ge=1, description=f"At most {MAX_ROUTES}"), build_limit_validator(MAX_ROUTES)
]


class FlowRequest(ContextRequest):
    origin: Waypoint
    destination: Waypoint
    via: Stops = Field(default=[])
    avoid: AvoidedSegments = Field(default=[])


class RoutesRequest(FlowRequest):
    k: RouteCount = 1
    max_overlap: float | None = Field(
        default=None,
        ge=0,
        le=1,
        strict=True,
        description="No two routes share more than this fraction of the longer one's length",
    )


class SamplesRequest(FlowRequest):
    n: Annotated[
        int, Field(ge=1, description=f"At most {MAX_SAMPLES}"), build_limit_validator(MAX_SAMPLES)
    ] = 10
    seed: int | None = Field(default=None, ge=0, lt=2**128)


class ListedRoute(responses.Route):
    corridor_probability: NotRequired[float]


class RoutesResponse(ContextResponse):
    routes: list[ListedRoute]


class FlowResponse(FlowCollection, ContextResponse):
    pass


def handle_routes(resolver: RequestResolver, request: RoutesRequest) -> RoutesResponse:
    """Return the top `k` routes or, with `max_overlap`, alternatives; the most probable first."""
    common_fields = resolver.build_common_fields(request)
    conditions = resolver.resolve_conditions(request.context, request.avoid)
    if request.max_overlap is None and not request.via:
        origin, destination = _parse_waypoints(resolver, request)
        batch = route_waypoints(conditions.route_model, [origin], [destination], request.k)
        if len(batch.pair):  # otherwise the distribution below raises the error that explains why
            delays_s = compute_delays(resolver.model, conditions.route_model)
            serialized = serializers.serialize_route_batch(
                resolver.model, batch, conditions.context, delays_s
            )
            return {**common_fields, "routes": cast(list[ListedRoute], serialized)}
    distribution = _build_distribution(resolver, request, conditions)
    if request.max_overlap is None:
        routes = distribution.find_top_routes(request.k)
        return {**common_fields, "routes": _serialize_routes(resolver, routes, conditions)}
    alternatives = find_alternatives(
        resolver.model.network, distribution, request.k, request.max_overlap
    )
    routes = [alternative.route for alternative in alternatives]
    serialized_routes = _serialize_routes(resolver, routes, conditions)
    for serialized_route, alternative in zip(serialized_routes, alternatives, strict=True):
        serialized_route["corridor_probability"] = alternative.corridor_probability
    return {**common_fields, "routes": serialized_routes}


def handle_samples(resolver: RequestResolver, request: SamplesRequest) -> RoutesResponse:
    """Return `n` independent samples from the route distribution."""
    common_fields = resolver.build_common_fields(request)
    conditions = resolver.resolve_conditions(request.context, request.avoid)
    rng = np.random.default_rng(request.seed)
    routes = _build_distribution(resolver, request, conditions).sample_routes(request.n, rng)
    return {**common_fields, "routes": _serialize_routes(resolver, routes, conditions)}


def handle_flow(resolver: RequestResolver, request: FlowRequest) -> FlowResponse:
    """Return the expected number of traversals of each segment."""
    common_fields = resolver.build_common_fields(request)
    distribution = _build_distribution(
        resolver, request, resolver.resolve_conditions(request.context, request.avoid)
    )
    expected_counts = distribution.compute_expected_counts()
    return {**common_fields, **serializers.serialize_flow(resolver.model.network, expected_counts)}


def _parse_waypoints(resolver: RequestResolver, request: FlowRequest) -> list[snapping.Waypoint]:
    fields = [request.origin, *request.via, request.destination]
    return [
        resolver.parse_waypoint(field, snapping.format_waypoint_name(index, len(fields)))
        for index, field in enumerate(fields)
    ]


def _build_distribution(
    resolver: RequestResolver, request: FlowRequest, conditions: Conditions
) -> RouteDistribution | MultiLegDistribution:
    waypoints = _parse_waypoints(resolver, request)
    if request.via:
        return snap_and_connect(conditions.route_model, waypoints, MultiLegDistribution)
    return RouteDistribution.from_waypoints(conditions.route_model, *waypoints)


def _serialize_routes(
    resolver: RequestResolver, routes: list[Route], conditions: Conditions
) -> list[ListedRoute]:
    delays_s = compute_delays(resolver.model, conditions.route_model)
    serialized = serializers.serialize_routes(resolver.model, routes, conditions.context, delays_s)
    return cast(list[ListedRoute], serialized)
