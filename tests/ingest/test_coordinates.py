"""Coordinate notations, datums, and the diagnosis of coordinates that miss a map."""

import numpy as np
import polars as pl
import pyproj
import pytest

from irl_core.ingest.coordinate_diagnosis import diagnose_coordinates
from tests.support.trip_files import read_trip_list

PORTO_BOUNDS = (-8.7, 41.1, -8.5, 41.2)


def test_degrees_minutes_and_seconds_with_a_hemisphere():
    rows = pl.DataFrame({"trip_id": [1], "lat": ["33°51'36\" S"], "lon": ["151° 12.6′E"]})  # noqa: RUF001
    (trip,) = read_trip_list(rows)
    assert (trip.lat, trip.lon) == ([-33.86], [151.21])


def test_each_geometry_is_transformed_from_its_srid_unless_a_crs_is_passed():
    line = "LINESTRING(-8.61 41.15,-8.611 41.151)"
    rows = pl.DataFrame({"geom": [f"SRID=4230;{line}", line, f"SRID=4326;{line}"]})
    _, lat = pyproj.Transformer.from_crs(4230, 4326, always_xy=True).transform(-8.61, 41.15)
    assert [trip.lat[0] for trip in read_trip_list(rows)] == [round(lat, 7), 41.15, 41.15]
    assert [trip.lat[0] for trip in read_trip_list(rows, crs="EPSG:4326")] == [41.15] * 3


@pytest.mark.parametrize(
    ("lat", "lon", "expected_text"),
    [
        (41.15, -8.6, "datum"),
        (-8.6, 41.15, "swapped"),
        (411.5, -86, "`polyline_precision=6`"),
        (4.115, -0.86, "`polyline_precision=5`"),
        (41.15, 351.4, "0 to 360"),
        (41.15, 8.6, "longitudes have the wrong sign"),
        (*np.radians([41.15, -8.6]), "radians"),
        (48.0, 11.0, "near 48, 11"),
    ],
)
def test_the_diagnosis_names_the_mistake(lat, lon, expected_text):
    assert expected_text in str(
        diagnose_coordinates(np.array([lat]), np.array([lon]), PORTO_BOUNDS)
    )
