"""`Model.route_pairs`, against `Model.routes`."""

import numpy as np
import polars as pl
import pytest
import shapely

import routecast
from irl_core.errors import InputError, NoSegmentError, TooBigError


@pytest.fixture(scope="module")
def model(town_store):
    return routecast.load(town_store)


@pytest.fixture(scope="module")
def ends(model):
    """Rows of an origin and a destination, as (lat, lon)."""
    trips = [model.example(seed) for seed in range(6)]
    return np.array([[(fix["lat"], fix["lon"]) for fix in (trip[0], trip[-1])] for trip in trips])


def test_rows_equal_the_single_replies(model, ends):
    context = {"departure": "2026-03-02T08:10", "weather": "rain"}
    table = model.route_pairs(ends[:, 0], ends[:, 1], 2, context=context)
    expected = [
        (index, route)
        for index, pair in enumerate(ends)
        for route in model.routes(*pair, 2, context=context)["routes"]
    ]
    assert table.summary == {"model_version": "v1", "ignored_context": ["weather"]}
    for row, (index, route) in zip(table.to_polars().to_dicts(), expected, strict=True):
        assert (row["pair"], row["status"], row["segments"]) == (index, "ok", route["segments"])
        for name in ("length_m", "duration_s", "probability", "log_probability"):
            assert row[name] == pytest.approx(route[name])
        assert [row["duration_low_s"], row["duration_high_s"]] == route["duration_interval_s"]
        assert shapely.from_wkb(row["geometry"]) == shapely.geometry.shape(route["geometry"])


def test_pairs_without_a_route_have_a_status(model, ends):
    origin, destination = map(tuple, ends[0])
    segments = model.routes(origin, destination)["routes"][0]["segments"]
    closed_segment = segments[len(segments) // 2]
    table = model.route_pairs(
        [(0, 0), shapely.Point(origin[::-1]), origin],
        [destination, closed_segment, {"segment": segments[0]}],
        avoid=[closed_segment],
    )
    frame = table.to_polars()
    assert frame["status"].to_list() == ["off_map", "no_route", "ok"]
    assert frame["length_m"].is_null().to_list() == [True, True, False]
    assert table.to_geodataframe().geometry.isna().tolist() == [True, True, False]
    assert model.route_pairs([], []).to_polars().schema == frame.schema


@pytest.mark.parametrize(
    ("origins", "k", "error_type", "message"),
    [
        ([(0, 0), (0, 0)], 1, InputError, "same length"),
        (np.array([[np.nan, 0]]), 1, InputError, "origins.0.lat"),
        ([(0, 181)], 1, InputError, "origins.0.lon"),
        ([None], 1, InputError, "origins.0"),
        ((0, 0), 1, InputError, "a point must be"),
        ("1:2:3", 1, InputError, "sequence of waypoints"),
        (pl.DataFrame({"lon": [0.0], "lat": [0.0]}), 1, InputError, "data frame"),
        (["1:2:3"], 1, NoSegmentError, "origins.0"),
        ([(0, 0)], 101, TooBigError, "k"),
    ],
)
def test_invalid_input_is_refused(model, origins, k, error_type, message):
    with pytest.raises(error_type, match=message):
        model.route_pairs(origins, [(0, 0)], k)
