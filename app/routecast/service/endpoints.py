"""The POST paths under /v1, and how a request reaches the predictor."""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from irl_core.errors import InputError, NoMatchError, RoutecastError
from irl_core.utils.cancellation import declare_long_step
from routecast.service import short_requests
from routecast.service.admission import BODY_SCOPE_KEY
from routecast.service.metrics import Metrics
from routecast.service.reloader import ModelReloader
from routecast.service.responses import (
    build_json_response,
    build_short_json_response,
    convert_error,
)
from routecast.service.scheduler import MAX_INLINE_BYTES, Scheduler
from routecast.serving import requests, responses
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest, DestinationResponse
from routecast.serving.queries.likelihood import LikelihoodRequest, LikelihoodResponse
from routecast.serving.queries.match import MatchRequest, MatchResponse
from routecast.serving.queries.matrix import MatrixRequest, MatrixResponse
from routecast.serving.queries.routes import (
    FlowRequest,
    FlowResponse,
    RoutesRequest,
    RoutesResponse,
    SamplesRequest,
)
from routecast.serving.queries.traces import TracesRequest, TracesResponse
from routecast.serving.tracking.schemas import MAX_TRACK_BODY_BYTES, TrackRequest, TrackResponse

type RouteHandler = Callable[[Request], Coroutine[Any, Any, Response]]


class Endpoint(NamedTuple):
    name: str  # the path after /v1/
    compute_response: Callable[[Predictor, Any], Mapping[str, Any]]
    request_type: type[BaseModel]
    response_type: type
    is_short: Callable[[Any], bool] | None = None  # None if no request is short
    max_body_bytes: int = requests.MAX_BODY_BYTES


ENDPOINTS = (
    Endpoint("match", Predictor.match, MatchRequest, MatchResponse, short_requests.is_short_match),
    Endpoint(
        "likelihood",
        Predictor.likelihood,
        LikelihoodRequest,
        LikelihoodResponse,
        short_requests.is_short_likelihood,
    ),
    Endpoint(
        "routes", Predictor.routes, RoutesRequest, RoutesResponse, short_requests.is_short_routes
    ),
    Endpoint("samples", Predictor.samples, SamplesRequest, RoutesResponse),
    Endpoint("flow", Predictor.flow, FlowRequest, FlowResponse),
    Endpoint(
        "destination",
        Predictor.destination,
        DestinationRequest,
        DestinationResponse,
        short_requests.is_short_destination,
    ),
    Endpoint(
        "matrix", Predictor.matrix, MatrixRequest, MatrixResponse, short_requests.is_short_matrix
    ),
    Endpoint(
        "track", Predictor.track, TrackRequest, TrackResponse, max_body_bytes=MAX_TRACK_BODY_BYTES
    ),
    Endpoint(
        "nearest",
        Predictor.nearest,
        requests.NearestRequest,
        responses.NearestResponse,
        short_requests.is_short_nearest,
    ),
    Endpoint("roads", Predictor.roads, requests.RoadsRequest, responses.RoadsResponse),
    Endpoint("example", Predictor.example, requests.ExampleRequest, responses.ExampleResponse),
    Endpoint("traces", Predictor.traces, TracesRequest, TracesResponse),
)


class UnparsedRoute(APIRoute):
    """A route whose schemas FastAPI documents, but whose handler gets the raw request."""

    def get_route_handler(self) -> RouteHandler:
        return self.endpoint


class DispatchMiddleware:
    """Passes a POST straight to its `UnparsedRoute`'s handler, which needs nothing of the router.

    The router's matching and its layers of context managers would add to every request's latency.
    """

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute]) -> None:
        self._app = app
        self._handlers = {
            route.path: route.endpoint for route in routes if isinstance(route, UnparsedRoute)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = self._app
        if scope.get("method") == "POST" and scope["path"] in self._handlers:
            try:
                response = await self._handlers[scope["path"]](Request(scope, receive))
            except RoutecastError as error:
                response = convert_error(error)
        await response(scope, receive, send)


def build_route_handler(
    endpoint: Endpoint, reloader: ModelReloader, metrics: Metrics, scheduler: Scheduler
) -> RouteHandler:
    """Return a handler for an `UnparsedRoute`. `scheduler` runs all its work on the body."""

    def process_body(body: bytes) -> Response:
        request = requests.validate_request(endpoint.request_type, body)
        is_short = endpoint.is_short is not None and endpoint.is_short(request)
        if not is_short:
            declare_long_step()
        try:
            content = endpoint.compute_response(reloader.get_predictor(), request)
        except NoMatchError:
            metrics.record_trace(is_matched=False)
            raise
        if getattr(request, "trace", None):
            metrics.record_trace(is_matched=True)
        if is_short and len(body) <= MAX_INLINE_BYTES:
            return build_short_json_response(content)
        return build_json_response(content)

    async def handle_request(request: Request) -> Response:
        # A page on another site can post other content types without a CORS preflight.
        media_type, _, _ = request.headers.get("content-type", "").partition(";")
        if "json" not in media_type.lower():
            raise InputError("the body: must be JSON, sent with `Content-Type: application/json`")
        body = request.scope[BODY_SCOPE_KEY]
        return await scheduler.run(partial(process_body, body), request.receive, len(body))

    # FastAPI takes the schema of the request body from this annotation.
    handle_request.__annotations__["request"] = endpoint.request_type
    return handle_request
