"""A single trace from the objects that Python callers have."""

import numpy as np
import polars as pl
import pytest
import shapely

from irl_core.errors import InputError
from irl_core.ingest.read import read_single_trace
from tests.support.sample_files import FIXES, GEO_LINES, GEO_POINTS, LINES, LISBON_TIME, TRIPS

TRIP = TRIPS[0]
ROWS = FIXES.filter(trip_id=TRIP.id)
POINTS = GEO_POINTS.head(len(ROWS))


@pytest.mark.parametrize(
    ("source", "has_times"),
    [
        (LINES[0], False),
        (POINTS.geometry.to_crs(3763), False),
        (GEO_LINES.head(1).drop(columns="start_time").to_crs(32629), False),
        (POINTS.to_crs(32629), True),
        (ROWS.reverse().to_pandas(), True),
        (ROWS.select(Latitude="lat", lng="lon", seen=LISBON_TIME.dt.strftime("%F %T")), True),
    ],
)
def test_each_source_gives_the_same_fixes(source, has_times):
    fixes = read_single_trace(source, "Europe/Lisbon")
    np.testing.assert_allclose([fixes.lat, fixes.lon], [TRIP.lat, TRIP.lon], atol=1e-7, rtol=0)
    np.testing.assert_array_equal(fixes.time, TRIP.time if has_times else np.nan)


@pytest.mark.parametrize(
    ("source", "message_pattern"),
    [
        (FIXES, "holds 40 trips"),
        (ROWS.clear(), "has no fixes"),
        (shapely.LineString(), "no position"),
        (pl.DataFrame({"lat": [1.0, None], "lon": 2.0}), "row 2: the row has no position"),
        (pl.DataFrame({"a": [1]}), "no latitude and longitude"),
    ],
)
def test_an_invalid_trace_is_refused(source, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        read_single_trace(source)
