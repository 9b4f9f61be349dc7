"""The schemas of the response bodies. docs/http.md defines each field."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict


class ErrorResponse(TypedDict):
    code: str
    message: str


class Response(TypedDict):
    model_version: str


class ContextResponse(Response):
    """The response to a request that may have a `context`."""

    ignored_context: NotRequired[list[str]]


class LatLon(TypedDict):
    lat: float
    lon: float


class LineString(TypedDict):
    type: Literal["LineString"]
    coordinates: list[list[float]]


class Path(TypedDict):
    segments: list[str]
    geometry: LineString
    length_m: float


class Route(Path):
    duration_s: float
    duration_interval_s: list[float]
    probability: float
    log_probability: float


class FlowProperties(TypedDict):
    segment: str
    expected_use: float


class FlowFeature(TypedDict):
    type: Literal["Feature"]
    geometry: LineString
    properties: FlowProperties


class FlowCollection(TypedDict):
    type: Literal["FeatureCollection"]
    features: list[FlowFeature]


class Road(Path):
    name: str | None
    road_class: str
    trips: int
    liking_s: float


class NearestResponse(Road, Response):
    pass


class Tile(TypedDict):
    """Line `i` has the points `first[i]:first[i + 1]`, each an x and a y within the tile."""

    extent: int
    first: list[int]
    points: list[int]
    road_class: list[int]
    trips: list[int]
    liking_s: list[float]
    names: list[str | None]


class RoadsResponse(Tile, Response):
    pass


class TimedPoint(LatLon):
    time: float


class ExampleTrip(TypedDict):
    points: list[TimedPoint]


class ExampleResponse(ExampleTrip, Response):
    trips: NotRequired[list[ExampleTrip]]
