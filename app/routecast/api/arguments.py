"""Conversion of Python arguments to the JSON values of an HTTP request."""

from collections.abc import Iterable, Mapping
from typing import Any

from irl_core.errors import InputError
from irl_core.ingest.read import read_single_trace
from routecast.serving.queries.traces import serialize_fixes

# (lat, lon), a segment id, or the fields of an HTTP waypoint. A Shapely point works too.
Waypoint = tuple[float, float] | str | Mapping[str, Any]


def convert_waypoint(waypoint: Any) -> Any:
    """Return the HTTP form of a `Waypoint`, or None for None. Raises InputError for other types."""
    if waypoint is None or isinstance(waypoint, Mapping):
        return waypoint
    if isinstance(waypoint, str):
        return {"segment": waypoint}
    if getattr(waypoint, "geom_type", None) == "Point" and not waypoint.is_empty:
        return {"lat": waypoint.y, "lon": waypoint.x}
    try:
        lat, lon = map(float, waypoint)
    except TypeError, ValueError:
        raise InputError(
            "a point must be a (lat, lon) pair, a Shapely point, a segment id or a dict, "
            f"and this {type(waypoint).__name__} is none of those"
        ) from None
    return {"lat": lat, "lon": lon}


def convert_waypoints(waypoints: Iterable[Any]) -> list[Any]:
    """Return the HTTP form of each waypoint."""
    return [convert_waypoint(waypoint) for waypoint in waypoints]


def convert_trace(trace: Any, time_zone: str) -> Any:
    """Return the HTTP form of a trace, or None for None.

    Args:
        trace: A list of points, an encoded polyline, a Shapely line, or a data frame with any
            columns that the file readers take.
        time_zone: The zone of a frame's times, if they name none.
    """
    if trace is None or isinstance(trace, Mapping):
        return trace
    if isinstance(trace, str):
        return {"polyline": trace}
    if hasattr(trace, "columns") or hasattr(trace, "geom_type"):
        return {"points": serialize_fixes(read_single_trace(trace, time_zone))}
    if not isinstance(trace, Iterable):
        raise InputError(
            "a trace must be a list of points, a data frame, a Shapely line or an encoded "
            f"polyline, and this {type(trace).__name__} is none of those"
        )
    return {"points": convert_waypoints(trace)}
