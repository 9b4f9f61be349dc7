"""Parsing of OSRM's URLs. An error message never quotes the URL, which holds positions."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from urllib.parse import unquote

from irl_core.errors import InputError, RoutecastError, TooBigError
from irl_core.ingest.polyline import decode_polyline
from routecast.serving.requests import MAX_FIXES, MAX_MATRIX_SIDE, MAX_STOPS

ANNOTATIONS = ("duration", "distance", "speed", "weight", "nodes", "datasources")
_MAX_COORDINATES = {
    "route": MAX_STOPS + 2,
    "table": 2 * MAX_MATRIX_SIDE,
    "match": MAX_FIXES,
    "nearest": MAX_FIXES,  # more than 1 is InvalidOptions, not TooBig
}
SERVICES = tuple(_MAX_COORDINATES)
_PROFILES = ("driving", "car")
_PATH = re.compile(r"/([^/]+)/v([0-9]+)/([^/]+)/(.+)", re.DOTALL)
_POLYLINE = re.compile(r"polyline(6?)\((.+)\)")
_NUMBER = re.compile(r"[-+]?(?:[0-9]{1,20}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_UNSIGNED_INTEGER = re.compile(r"[0-9]{1,18}")


class OsrmError(RoutecastError):
    """An error whose `code` only OSRM's protocol has, such as "InvalidQuery"."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Bearing(NamedTuple):
    """The directions within `tolerance` of `value`, in degrees clockwise from north."""

    value: float
    tolerance: float


class Coordinate(NamedTuple):
    """An input position, with its elements of `bearings` and `radiuses`."""

    lon: float
    lat: float
    bearing: Bearing | None = None
    radius_m: float | None = None


@dataclass(frozen=True)
class Options:
    """The query string, with OSRM's names and defaults. An empty list is an absent option."""

    bearings: list[Bearing | None] = field(default_factory=list)
    radiuses: list[float | None] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)  # OSRM too ignores those of another dataset
    approaches: list[str] = field(default_factory=list)
    exclude: str = ""
    snapping: str = "default"  # every road is a candidate, whatever the value
    generate_hints: bool = True
    skip_waypoints: bool = False
    departure: str | None = None  # routecast's extension
    steps: bool = False
    geometries: str = "polyline"
    overview: str = "simplified"
    annotations: list[str] = field(default_factory=list)
    waypoints: list[int] = field(default_factory=list)
    alternatives: int = 0
    continue_straight: str = "default"
    sources: list[int] = field(default_factory=list)
    destinations: list[int] = field(default_factory=list)
    fallback_speed: float | None = None
    fallback_coordinate: str = "input"
    scale_factor: float = 1.0
    timestamps: list[int] = field(default_factory=list)
    gaps: str = "split"
    tidy: bool = False  # the matcher always copes with dense and noisy traces
    number: int = 1


class OsrmRequest(NamedTuple):
    service: str  # one of `SERVICES`
    coordinates: list[Coordinate]
    options: Options


def parse_request(path: str, query: str) -> OsrmRequest:
    """Return the request for a percent-decoded `path` and an undecoded `query` string.

    Raises:
        OsrmError: The URL is malformed, or its options don't fit its coordinates.
        TooBigError: There are too many coordinates.
        InputError: A value is out of range, or routecast can't honour it.
    """
    match = _PATH.fullmatch(path)
    if match is None:
        raise OsrmError("InvalidUrl", "the path must be /SERVICE/v1/driving/COORDINATES")
    service, version, profile, coordinate_text = match.groups()
    if service not in SERVICES:
        raise OsrmError("InvalidService", f"the services are {', '.join(SERVICES)}")
    if version != "1":
        raise OsrmError("InvalidVersion", "the version must be v1")
    if profile not in _PROFILES:
        raise InputError(f"the profile must be {' or '.join(_PROFILES)}")
    positions = _parse_positions(coordinate_text.removesuffix(".json"), service)
    options = _parse_options(query, service)
    _check_consistency(service, len(positions), options)
    _check_values(options, len(positions))
    bearings = options.bearings or [None] * len(positions)
    radii_m = options.radiuses or [None] * len(positions)
    coordinates = [
        Coordinate(lon, lat, bearing, radius_m)
        for (lon, lat), bearing, radius_m in zip(positions, bearings, radii_m, strict=True)
    ]
    return OsrmRequest(service, coordinates, options)


def _parse_positions(text: str, service: str) -> list[tuple[float, float]]:
    """Return (lon, lat) pairs."""
    if text.endswith(".flatbuffers"):
        raise InputError("the only format is json")
    if match := _POLYLINE.fullmatch(text):
        lats, lons = decode_polyline(match[2], int(match[1] or 5))
        positions = list(zip(lons.tolist(), lats.tolist(), strict=True))
    else:
        try:
            positions = [_parse_pair(element) for element in text.split(";")]
        except ValueError:
            message = "coordinates must be LON,LAT;LON,LAT..., polyline(...) or polyline6(...)"
            raise OsrmError("InvalidQuery", message) from None
    if len(positions) > _MAX_COORDINATES[service]:
        raise TooBigError(f"{service} takes at most {_MAX_COORDINATES[service]:,} coordinates")
    for index, (lon, lat) in enumerate(positions):
        if abs(lon) > 180 or abs(lat) > 90:
            raise InputError(f"coordinate {index} is out of range; the order is LON,LAT")
    return positions


def _parse_options(query: str, service: str) -> Options:
    parsers = _GENERAL_PARSERS | _SERVICE_PARSERS[service]
    values = {}
    for parameter in filter(None, query.split("&")):
        name, _, text = map(unquote, parameter.partition("="))
        if name not in parsers:
            message = f"unknown option; those of {service} are {', '.join(parsers)}"
            raise OsrmError("InvalidQuery", message)
        try:
            values[name] = parsers[name](text)
        except ValueError as error:
            raise OsrmError("InvalidQuery", f"{name}: {error}") from None
    return Options(**values)


def _check_consistency(service: str, coordinate_count: int, options: Options) -> None:
    """Raise the errors that OSRM calls InvalidOptions."""

    def require(condition: bool, message: str) -> None:
        if not condition:
            raise OsrmError("InvalidOptions", message)

    if service == "nearest":
        require(coordinate_count == 1, "nearest takes exactly one coordinate")
    else:
        require(coordinate_count >= 2, f"{service} needs at least two coordinates")
    for name in ("bearings", "radiuses", "hints", "approaches", "timestamps"):
        element_count = len(getattr(options, name))
        require(
            element_count in (0, coordinate_count),
            f"{name} has {element_count} elements for {coordinate_count} coordinates",
        )
    for name in ("sources", "destinations", "waypoints"):
        require(
            max(getattr(options, name), default=0) < coordinate_count,
            f"{name}: an index must be below the number of coordinates, {coordinate_count}",
        )
    for value, tolerance in filter(None, options.bearings):
        require(
            0 <= value <= 360 and 0 <= tolerance <= 180,
            "bearings: a value must be from 0 to 360, and a range from 0 to 180",
        )
    require(min(filter(None, options.radiuses), default=0) >= 0, "radiuses must be at least 0")
    require(options.number >= 1, "number must be at least 1")
    require(options.scale_factor > 0, "scale_factor must be above 0")
    require(
        options.fallback_speed is None or options.fallback_speed > 0,
        "fallback_speed must be above 0",
    )


def _check_values(options: Options, coordinate_count: int) -> None:
    """Raise the errors that OSRM calls InvalidValue."""
    if options.exclude:
        raise InputError("exclude is not supported; use `avoid` in /v1/routes, or a closures file")
    if set(options.approaches) - {"", "unrestricted"}:
        raise InputError("approaches: only unrestricted is supported")
    if options.continue_straight == "false" and coordinate_count > 2:
        raise InputError("continue_straight=false is not supported; request each leg separately")
    if any(later < earlier for earlier, later in pairwise(options.timestamps)):
        raise InputError("timestamps must not decrease")
    waypoints = options.waypoints
    if waypoints and (waypoints[0] != 0 or waypoints[-1] != coordinate_count - 1):
        raise InputError("waypoints must start with the first coordinate and end with the last")
    if any(later <= earlier for earlier, later in pairwise(waypoints)):
        raise InputError("waypoints must increase")


def _parse_number(text: str) -> float:
    if not _NUMBER.fullmatch(text):
        raise ValueError("must be a number")
    return float(text)


def _parse_unsigned_integer(text: str) -> int:
    if not _UNSIGNED_INTEGER.fullmatch(text):
        raise ValueError("must be an integer of at least 0")
    return int(text)


def _parse_pair(text: str) -> tuple[float, float]:
    first, separator, second = text.partition(",")
    if not separator:
        raise ValueError("must be two numbers with a comma between them")
    return _parse_number(first), _parse_number(second)


def _build_choice_parser(*choices: str) -> Callable[[str], str]:
    def parse_choice(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be {' or '.join(filter(None, choices))}")
        return text

    return parse_choice


def _build_list_parser[Element](
    parse_element: Callable[[str], Element], separator: str = ";"
) -> Callable[[str], list[Element]]:
    return lambda text: [parse_element(element) for element in text.split(separator)]


def _parse_boolean(text: str) -> bool:
    return _build_choice_parser("true", "false")(text) == "true"


def _parse_bearing(text: str) -> Bearing | None:
    return Bearing(*_parse_pair(text)) if text else None


def _parse_radius(text: str) -> float | None:
    return None if text in ("", "unlimited") else _parse_number(text)


def _parse_alternatives(text: str) -> int:
    return int(text == "true") if text in ("true", "false") else _parse_unsigned_integer(text)


def _parse_indices(text: str) -> list[int]:
    return [] if text == "all" else _parse_unsigned_integers(text)


def _parse_annotations(text: str) -> list[str]:
    if text in ("true", "false"):
        return list(ANNOTATIONS) if text == "true" else []
    return _build_list_parser(_build_choice_parser(*ANNOTATIONS), ",")(text)


type _Parsers = dict[str, Callable[[str], Any]]

_parse_unsigned_integers = _build_list_parser(_parse_unsigned_integer)
_GENERAL_PARSERS: _Parsers = {
    "bearings": _build_list_parser(_parse_bearing),
    "radiuses": _build_list_parser(_parse_radius),
    "hints": _build_list_parser(str),
    "approaches": _build_list_parser(_build_choice_parser("", "unrestricted", "curb", "opposite")),
    "exclude": str,
    "snapping": _build_choice_parser("default", "any"),
    "generate_hints": _parse_boolean,
    "skip_waypoints": _parse_boolean,
}
_ROUTE_FORMAT_PARSERS: _Parsers = {
    "steps": _parse_boolean,
    "geometries": _build_choice_parser("polyline", "polyline6", "geojson"),
    "overview": _build_choice_parser("simplified", "full", "false", "by_legs"),
    "annotations": _parse_annotations,
    "waypoints": _parse_unsigned_integers,
}
_SERVICE_PARSERS: dict[str, _Parsers] = {
    "route": {
        **_ROUTE_FORMAT_PARSERS,
        "alternatives": _parse_alternatives,
        "continue_straight": _build_choice_parser("default", "true", "false"),
        "departure": str,
    },
    "table": {
        "sources": _parse_indices,
        "destinations": _parse_indices,
        "annotations": _build_list_parser(_build_choice_parser("duration", "distance"), ","),
        "fallback_speed": _parse_number,
        "fallback_coordinate": _build_choice_parser("input", "snapped"),
        "scale_factor": _parse_number,
        "departure": str,
    },
    "match": {
        **_ROUTE_FORMAT_PARSERS,
        "timestamps": _parse_unsigned_integers,
        "gaps": _build_choice_parser("split", "ignore"),
        "tidy": _parse_boolean,
    },
    "nearest": {"number": _parse_unsigned_integer},
}
