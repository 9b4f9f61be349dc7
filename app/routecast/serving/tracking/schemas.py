"""The request and the response of `/v1/track`. docs/tracking.md defines each field."""

from typing import Annotated, Literal, NotRequired, TypeGuard

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation
from typing_extensions import TypedDict

from routecast.serving import requests
from routecast.serving.queries.likelihood import DetourStatus
from routecast.serving.responses import ErrorResponse, LatLon, LineString, Response

MAX_VEHICLES = 5000
MAX_HORIZON_M = 10_000
MAX_ID_LENGTH = 256
MAX_TRACK_BODY_BYTES = 16 * 1024 * 1024  # for `MAX_VEHICLES` states, each with 25 fixes


def is_valid_id(value: object) -> TypeGuard[str | int]:
    """Return whether `value` can be a vehicle's `id`."""
    if isinstance(value, str):
        return len(value) <= MAX_ID_LENGTH
    return type(value) is int and -(2**63) <= value < 2**63


def _check_id(value: object) -> str | int:
    if not is_valid_id(value):
        raise ValueError(
            f"must be a 64-bit integer, or a string of up to {MAX_ID_LENGTH} characters"
        )
    return value


class Vehicle(requests.ContextRequest):
    id: Annotated[str | int, BeforeValidator(_check_id)] = Field(
        description="Returned with the vehicle, and not used otherwise"
    )
    points: list[requests.Fix] = Field(
        default=[], max_length=requests.MAX_FIXES, description="The fixes since the last call"
    )
    state: str | None = Field(default=None, description="From the last reply; none starts a trip")
    destination: requests.Waypoint | None = Field(default=None, description="If it is booked")


class TrackRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # The handler validates each vehicle separately, so that an invalid one fails no other.
    vehicles: list[SkipValidation[Vehicle]] = Field(max_length=MAX_VEHICLES)
    horizon_m: float | None = Field(
        default=None, ge=0, le=MAX_HORIZON_M, description="Add the likely segments this far ahead"
    )
    geometry: bool = Field(default=False, description="Add the line of each segment in `horizon`")


class Position(LatLon):
    segment: str | None
    heading: float | None


class HorizonSegment(TypedDict):
    segment: str
    parent: int | None
    distance_m: float
    probability: float
    geometry: NotRequired[LineString]


class TrackedVehicle(TypedDict):
    id: str | int
    state: str
    position_status: Literal["on_map", "off_map"]
    position: Position
    estimate: LatLon
    radius_m: float
    remaining_s: float
    remaining_interval_s: list[float]
    detour_score: float | None
    detour_status: NotRequired[DetourStatus]
    horizon: NotRequired[list[HorizonSegment]]
    ignored_points: NotRequired[int]
    ignored_context: NotRequired[list[str]]


class FailedVehicle(TypedDict):
    id: str | int | None
    error: ErrorResponse
    state: str | None


class TrackResponse(Response):
    vehicles: list[TrackedVehicle | FailedVehicle]
