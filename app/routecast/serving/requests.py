"""The schemas of the request bodies, and their limits. Unknown fields are refused."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from irl_core.errors import InputError, TooBigError

MAX_BODY_BYTES = 4 * 1024 * 1024
MAX_FIXES = 20_000
MAX_CANDIDATES = 10_000
MAX_ROUTES = 100
MAX_SAMPLES = 1000
MAX_STOPS = 8
MAX_MATRIX_SIDE = 1000
MAX_MATRIX_CELLS = 62_500
MAX_CONTEXT_KEYS = 1000
MAX_QUOTED_NAME_LENGTH = 40
_TOO_BIG = "too_big"
_NUMBER_TYPES = int, float
_MIN_UNIX_MILLISECONDS = 1e11  # as seconds, this would be after the year 5000
_MAX_UNIX_MILLISECONDS = 1e14
# Years such as 0001 and 9999 are placeholders for an unset time, and overflow in a time zone.
_MIN_YEAR = 1900
_MAX_YEAR = 5000


def validate_request[Request: BaseModel](
    request_type: type[Request], body: bytes | bytearray | Mapping[str, Any]
) -> Request:
    """Return `body`, which is JSON text or a mapping, as a `request_type`.

    A message names the field and the reason, but never the value, which may be a position.

    Raises:
        TooBigError: A limit is exceeded.
        InputError: A field is unknown, missing or invalid.
    """
    try:
        if isinstance(body, Mapping):
            return request_type.model_validate(body)
        return request_type.model_validate_json(body)
    except ValidationError as error:
        details = error.errors(include_url=False, include_context=False, include_input=False)
    limit_details = [detail for detail in details if detail["type"] in (_TOO_BIG, "too_long")]
    # A misspelt required field is both unknown and missing. The first is more informative.
    unknown_details = [detail for detail in details if detail["type"] == "extra_forbidden"]
    detail = (limit_details or unknown_details or details)[0]
    location = ".".join(str(part)[:MAX_QUOTED_NAME_LENGTH] for part in detail["loc"]) or "the body"
    reason = detail["msg"].removeprefix("Value error, ")
    if limit_details:
        raise TooBigError(f"{location}: {reason}")
    if unknown_details:
        field_names = _list_field_names(request_type, detail["loc"][:-1])
        reason = f"unknown field; the fields are {', '.join(field_names)}"
    raise InputError(f"{location}: {reason}")


def _list_field_names(annotation: Any, location: tuple[int | str, ...]) -> list[str]:
    """Return the field names of the schema at `location` within the type `annotation`."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        arguments = get_args(annotation)  # of a list or a union
        return [name for argument in arguments for name in _list_field_names(argument, location)]
    keys = tuple(part for part in location if isinstance(part, str))
    if not keys:
        return list(annotation.model_fields)
    return _list_field_names(annotation.model_fields[keys[0]].annotation, keys[1:])


def build_limit_validator(limit: int) -> AfterValidator:
    """Like `Field(le=limit)`, but a larger value gives a TooBigError."""

    def check_limit(value: int) -> int:
        if value > limit:
            raise PydanticCustomError(_TOO_BIG, "may be at most {limit}", {"limit": limit})
        return value

    return AfterValidator(check_limit)


def _parse_timestamp(value: Any) -> float | datetime:
    """Return Unix seconds for a number of seconds or milliseconds, and a datetime for ISO 8601."""
    if type(value) not in _NUMBER_TYPES:  # a trace has one time a fix, so numbers skip these checks
        if isinstance(value, str):
            value = _parse_timestamp_text(value)
        if isinstance(value, datetime):
            if not _MIN_YEAR <= value.year <= _MAX_YEAR:
                raise ValueError(f"the year must be from {_MIN_YEAR} to {_MAX_YEAR}")
            return value
        if isinstance(value, bool) or not isinstance(value, _NUMBER_TYPES):
            value = math.nan
    if not 0 <= value < _MAX_UNIX_MILLISECONDS:
        raise ValueError("must be ISO 8601 or Unix seconds")
    return float(value / 1000 if value >= _MIN_UNIX_MILLISECONDS else value)


def _parse_timestamp_text(text: str) -> float | datetime | None:
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return None


Lat = Annotated[float, Field(ge=-90, le=90, strict=True)]
Lon = Annotated[float, Field(ge=-180, le=180, strict=True)]
Heading = Annotated[float, Field(ge=-360, le=360, description="Degrees clockwise from north")]
Timestamp = Annotated[float | datetime, BeforeValidator(_parse_timestamp)]
SegmentIds = Annotated[list[str], Field(min_length=1, max_length=MAX_FIXES)]
NodeIds = Annotated[
    list[Annotated[int, Field(gt=-(10**18), lt=10**18)]], Field(min_length=2, max_length=MAX_FIXES)
]


class _Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    def _require_exactly_one(self, *names: str) -> Self:
        if sum(getattr(self, name) is not None for name in names) != 1:
            raise ValueError(f"give exactly one of {', '.join(names[:-1])} and {names[-1]}")
        return self


class Fix(_Schema):
    lat: Lat
    lon: Lon
    time: Timestamp | None = None
    accuracy: float | None = Field(default=None, ge=0, le=1e6, description="Metres")
    heading: Heading | None = None


class Trace(_Schema):
    points: list[Fix] | None = Field(default=None, min_length=1, max_length=MAX_FIXES)
    polyline: str | None = Field(default=None, min_length=2)
    precision: Literal[5, 6] = 5

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        return self._require_exactly_one("points", "polyline")


class Waypoint(_Schema):
    lat: Lat | None = None
    lon: Lon | None = None
    heading: Heading | None = None
    segment: str | None = None

    @model_validator(mode="after")
    def _check_location(self) -> Self:
        coordinate_count = (self.lat is not None) + (self.lon is not None)
        expected_count = 2 if self.segment is None else 0
        if coordinate_count != expected_count:
            raise ValueError("give either lat and lon, or segment")
        return self


Stops = Annotated[
    list[Waypoint], Field(max_length=MAX_STOPS, description="Planned stops, in order")
]
AvoidedSegments = Annotated[list[str], Field(max_length=MAX_FIXES, description="Closed segments")]


class Context(BaseModel):
    """Other keys are context columns. `ignored_context` lists those the model does not use."""

    model_config = ConfigDict(extra="allow")

    departure: Timestamp | None = None
    driver: str | int | None = None

    @model_validator(mode="after")
    def _check_key_count(self) -> Self:
        if len(self.model_extra or ()) > MAX_CONTEXT_KEYS:
            raise PydanticCustomError(
                _TOO_BIG, "may have at most {limit} keys", {"limit": MAX_CONTEXT_KEYS}
            )
        return self


class Candidate(_Schema):
    lat: Lat
    lon: Lon
    prior: float | None = Field(default=None, ge=0, le=1e100)


class ContextRequest(_Schema):
    context: Context | None = None


class TripRequest(ContextRequest):
    trace: Trace | None = None
    segments: SegmentIds | None = None
    nodes: NodeIds | None = Field(default=None, description="OSM node ids, in driving order")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        return self._require_exactly_one("trace", "segments", "nodes")


class NearestRequest(_Schema):
    lat: Lat
    lon: Lon
    among: SegmentIds | None = Field(default=None, description="Consider only these segments")


class RoadsRequest(_Schema):
    """A tile of the web map."""

    z: int = Field(ge=0, le=22)
    x: int = Field(ge=0, lt=2**22)
    y: int = Field(ge=0, lt=2**22)


class ExampleRequest(_Schema):
    seed: int = Field(default=0, ge=0, lt=2**64)
    detour: bool = Field(default=False, description="Include a detour")
    count: int | None = Field(default=None, ge=1, le=100, description="Add this many `trips`")
