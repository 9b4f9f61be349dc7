"""Request handling for one model version, shared by the service and the Python API."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from irl_core.errors import RoutecastError
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.snapping import Point
from irl_core.models.tracking.tracker import Tracker
from routecast.serving import examples, requests, responses
from routecast.serving.queries.destination import (
    DestinationRequest,
    DestinationResponse,
    handle_destination,
)
from routecast.serving.queries.likelihood import (
    LikelihoodRequest,
    LikelihoodResponse,
    handle_likelihood,
)
from routecast.serving.queries.match import MatchRequest, MatchResponse, handle_match
from routecast.serving.queries.matrix import MatrixRequest, MatrixResponse, handle_matrix
from routecast.serving.queries.routes import (
    FlowRequest,
    FlowResponse,
    RoutesRequest,
    RoutesResponse,
    SamplesRequest,
    handle_flow,
    handle_routes,
    handle_samples,
)
from routecast.serving.queries.traces import TracesRequest, TracesResponse, handle_traces
from routecast.serving.queries.track import handle_track
from routecast.serving.resolver import RequestResolver
from routecast.serving.tiles import TileRenderer
from routecast.serving.tracking.schemas import TrackRequest, TrackResponse


class Predictor(RequestResolver):
    """Computes the responses of one model version. Thread-safe.

    The methods named after HTTP paths take a validated request and return JSON values, as
    docs/http.md describes. They raise a RoutecastError if the request does not fit the map.
    """

    def __init__(self, model: FleetModel, version: str, *, allow_driver_ids: bool = True) -> None:
        super().__init__(model, version, allow_driver_ids=allow_driver_ids)
        self._tile_renderer = TileRenderer(model)

    @cached_property
    def _tracker(self) -> Tracker:
        return Tracker(self.model, self.matcher)

    def describe(self) -> dict[str, Any]:
        """Return the model's version and record, and a summary of the closures."""
        return {
            "model_version": self.version,
            "version": self.version,
            **self.model.record,
            "closures": self.closure_cache.summary,
        }

    def routes(self, request: RoutesRequest) -> RoutesResponse:
        """Return the `k` most probable routes, in descending order of probability."""
        return handle_routes(self, request)

    def samples(self, request: SamplesRequest) -> RoutesResponse:
        """Return `n` independent samples from the route distribution."""
        return handle_samples(self, request)

    def flow(self, request: FlowRequest) -> FlowResponse:
        """Return the expected number of traversals of each segment."""
        return handle_flow(self, request)

    def matrix(self, request: MatrixRequest) -> MatrixResponse:
        """Return the length, duration and logsum from each origin to each destination."""
        return handle_matrix(self, request)

    def likelihood(self, request: LikelihoodRequest) -> LikelihoodResponse:
        """Return the likelihood and the detour score of a complete or partial trip."""
        return handle_likelihood(self, request)

    def destination(self, request: DestinationRequest) -> DestinationResponse:
        """Return the destination, route and remaining time of a trip in progress."""
        return handle_destination(self, request)

    def track(self, request: TrackRequest) -> TrackResponse:
        """Return the position, destination and remaining time of many vehicles, from new fixes."""
        return handle_track(self, self._tracker, request)

    def match(self, request: MatchRequest) -> MatchResponse:
        """Return the route of a trace, and the status of each fix."""
        return handle_match(self, request)

    def nearest(self, request: requests.NearestRequest) -> responses.NearestResponse:
        """Return the road closest to a point, with the segments of both directions."""
        among = self.model.network.find_segments(request.among) if request.among else None
        road = self._tile_renderer.find_nearest_road(Point(request.lat, request.lon), among)
        return {"model_version": self.version, **road}

    def roads(self, request: requests.RoadsRequest) -> responses.RoadsResponse:
        """Return the roads of a map tile."""
        tile = self._tile_renderer.render_tile(request.z, request.x, request.y)
        return {"model_version": self.version, **tile}

    def example(self, request: requests.ExampleRequest) -> responses.ExampleResponse:
        """Return simulated trips, sampled from the model."""
        return examples.handle_example(self.model, self.version, request)

    def traces(self, request: TracesRequest) -> TracesResponse:
        """Return the trips in an uploaded file. The file is neither stored nor logged."""
        return handle_traces(self, request)

    def warm_up(self) -> None:
        """Run example requests, so that no caller waits for a kernel to load."""
        with suppress(RoutecastError):  # a map with no two connected roads has no examples
            bodies = examples.build_example_requests(self.model)
            self.routes(RoutesRequest(**bodies["routes"]))
            self.samples(SamplesRequest(**bodies["samples"]))
            self.matrix(MatrixRequest(**bodies["matrix"]))
            self.likelihood(LikelihoodRequest(**bodies["likelihood"]))
            self.destination(DestinationRequest(**bodies["destination"]))
            self.track(TrackRequest(**bodies["track"]))
