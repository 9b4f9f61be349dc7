"""`Model.predict`, against the single requests that it batches."""

import polars as pl
import pytest
import shapely

import routecast
from routecast.serving.queries.likelihood import LikelihoodRequest


def test_each_row_equals_the_replies_for_its_trip(town_store, monkeypatch):
    monkeypatch.setattr("routecast.workflows.predict._TRIPS_PER_CHUNK", 3)
    monkeypatch.setattr("routecast.workflows.predict._CHUNKS_PER_TABLE", 2)
    model = routecast.load(town_store)
    traces = {f"trip-{seed}": model.example(seed=seed)[:-3] for seed in range(7)}
    traces["trip-4"] = [point | {"lat": point["lat"] + 1} for point in traces["trip-4"]]
    fixes = [point | {"trip_id": name} for name, points in traces.items() for point in points]
    rows = model.predict(pl.DataFrame(fixes)).to_polars().rows_by_key("trip_id", named=True)

    assert rows.pop("trip-4")[0]["estimate_lat"] is None
    assert len(rows) == 6
    for name, [row] in rows.items():
        forecast = model.destination(traces[name])
        request = LikelihoodRequest(trace={"points": traces[name]}, geometry=True)
        likelihood = model._predictor.likelihood(request)
        assert row["estimate_lat"] == pytest.approx(forecast["estimate"]["lat"], abs=1e-5)
        assert row["destination_lon"] == forecast["destinations"][0]["lon"]
        assert row["remaining_s"] == pytest.approx(forecast["remaining_s"], abs=0.11)
        assert row["next_segment"] == forecast["next_turns"][0]["segment"]
        assert row["log_probability"] == pytest.approx(likelihood["log_probability"])
        lines = [line["coordinates"] for line in likelihood["driven_lines"]]
        assert shapely.from_wkb(row["geometry"]) == shapely.MultiLineString(lines)
