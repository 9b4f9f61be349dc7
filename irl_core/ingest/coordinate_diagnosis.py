"""The likely reason why coordinates lie outside the range of degrees, or outside a map."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Floats

WORLD_BOUNDS = (-180.0, -90.0, 180.0, 90.0)


class CoordinateDiagnosis(NamedTuple):
    """A cause and a remedy. `str()` joins them for an error message."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def diagnose_coordinates(
    lat: Floats,
    lon: Floats,
    bounds: Sequence[float] = WORLD_BOUNDS,
    polyline_precision: int | None = None,
) -> CoordinateDiagnosis:
    """Return the first common mistake whose correction moves most points inside `bounds`.

    Args:
        lat: Latitudes as they were read, shape (point_count,), not empty.
        lon: Longitudes, of the same shape.
        bounds: West, south, east and north, in degrees.
        polyline_precision: The precision with which the points were decoded, if they are known
            to come from encoded polylines.
    """
    west, south, east, north = bounds
    is_map = tuple(bounds) != WORLD_BOUNDS
    for new_lat, new_lon, diagnosis in _iterate_corrections(lat, lon, is_map, polyline_precision):
        is_inside = (south <= new_lat) & (new_lat <= north) & (west <= new_lon) & (new_lon <= east)
        if is_inside.mean() > 0.5:
            return diagnosis
    if is_map:
        return CoordinateDiagnosis(
            f"the map covers latitude {south:.2f} to {north:.2f} and longitude {west:.2f} to "
            f"{east:.2f}, but the fixes lie near {np.median(lat):.0f}, {np.median(lon):.0f}",
            "check for the wrong map or too small an extract, or pass `crs=...` if the "
            "coordinates are projected",
        )
    return CoordinateDiagnosis(
        "the coordinates look projected, or scaled to integers",
        "pass their coordinate reference system as `crs=...`, or a divisor such as "
        "`coordinate_scale=1e7`",
    )


def _iterate_corrections(
    lat: Floats, lon: Floats, is_map: bool, polyline_precision: int | None
) -> Iterator[tuple[Floats, Floats, CoordinateDiagnosis]]:
    """Yield the corrected latitudes and longitudes for each mistake, the likeliest first."""
    if is_map:
        cause = "the fixes lie within the map's bounds but away from its roads"
        yield lat, lon, CoordinateDiagnosis(cause, "if they use another datum, pass `crs=...`")

    # Any coordinates fit the world once divided, so scaling needs a map or a polyline as evidence.
    if is_map or polyline_precision:
        precision = (polyline_precision or 5) + 1
        cause = f"the coordinates are ten times too large, as in polylines of precision {precision}"
        remedy = f"pass `polyline_precision={precision}`"
        yield lat / 10, lon / 10, CoordinateDiagnosis(cause, remedy)

    remedy = (
        'name the columns with `columns={"lat": "NAME", "lon": "NAME"}`, '
        "and write geometries with longitude first"
    )
    yield lon, lat, CoordinateDiagnosis("latitude and longitude look swapped", remedy)

    cause = "the longitudes appear to run from 0 to 360"
    wrapped_lon = np.where(lon > 180, lon - 360, lon)
    yield lat, wrapped_lon, CoordinateDiagnosis(cause, "subtract 360 from those over 180")

    if not is_map:
        return
    cause = "the coordinates are ten times too small, as in polylines of precision 5"
    yield lat * 10, lon * 10, CoordinateDiagnosis(cause, "pass `polyline_precision=5`")

    remedy = "write west and south as negative numbers"
    yield lat, -lon, CoordinateDiagnosis("the longitudes have the wrong sign", remedy)
    yield -lat, lon, CoordinateDiagnosis("the latitudes have the wrong sign", remedy)
    yield -lat, -lon, CoordinateDiagnosis("both coordinates have the wrong sign", remedy)

    cause = "the coordinates are in radians"
    yield np.degrees(lat), np.degrees(lon), CoordinateDiagnosis(cause, "convert them to degrees")
