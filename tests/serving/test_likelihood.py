"""The verdict of `/v1/likelihood` and of the prediction table, for each kind of trip."""

import numpy as np
import polars as pl
import pytest

from irl_core.errors import NoSegmentError
from irl_core.utils.progress import ignore_progress
from routecast.serving.predictor import Predictor
from routecast.serving.queries.likelihood import LikelihoodRequest
from routecast.serving.queries.routes import RoutesRequest
from routecast.workflows.predict import predict_trips
from routecast.workflows.trip_source import open_trips
from tests.support.drawing import draw_map
from tests.support.drawn_fleets import TUESDAY_NOON, build_drawn_trips, train_on_drawn_trips
from tests.support.driving import build_fixes, simulate_drive

PICTURE = """
    y-------a-------b-------c-------d-------e-------z
            |       |       |       |       |
            |       |       |       |       |
            |       |       |       |       |
            f-------g-------h-------i-------j
            |       |       |       |       |
            |       |       |       |       |
            |       |       |       |       |
            k-------l-------m-------n-------o
"""
WAYS = ["yabc", "dez", "fghij", "klmno", "afk", "bgl", "chm", "din", "ejo"]


@pytest.fixture(scope="module")
def drawn():
    ways = {name: {"name": f"Street {name}"} for name in WAYS}
    return draw_map(PICTURE, ways | {"dc": {"name": "Mill Lane", "oneway": "yes"}})


@pytest.fixture(scope="module")
def predictor(drawn):
    paths = ["zedcbay", "yabchidez", "fghij", "klmno", "onmlk", "yafk", "bglm", "jihgf"]
    trips = [(f"driver {index}", path) for index in range(8) for path in paths]
    return Predictor(train_on_drawn_trips(drawn, build_drawn_trips(drawn, trips)), "v1")


def build_points(drawn, nodes):
    fixes = build_fixes(simulate_drive(drawn, nodes, every=40))
    rows = zip(*(column.tolist() for column in fixes[:3]), strict=True)
    return [{"lat": lat, "lon": lon, "time": TUESDAY_NOON + time} for lat, lon, time in rows]


def request_likelihood(predictor, drawn, nodes, **fields):
    trace = {"points": build_points(drawn, nodes)}
    return predictor.likelihood(LikelihoodRequest(trace=trace, **fields))


def test_detour_has_lengths_times_street_and_expected_route(predictor, drawn):
    response = request_likelihood(predictor, drawn, "zedinmlgbay", geometry=True)
    detour = response["detour"]
    assert response["detour_score"] > 0.9
    assert detour["driven_m"] == pytest.approx(1960, abs=3)
    assert detour["expected_m"] == pytest.approx(1160, abs=3)
    assert detour["extra_m"] == pytest.approx(detour["driven_m"] - detour["expected_m"])
    assert detour["driven_s"] == 245
    assert detour["street"] == "Street din"
    assert detour["start"] == pytest.approx(drawn.point("d"))

    origin, destination = drawn.point("ze", 0.1), drawn.point("ay", 0.9)
    context = {"departure": TUESDAY_NOON}
    request = RoutesRequest(origin=origin, destination=destination, context=context)
    [route] = predictor.routes(request)["routes"]
    assert detour["expected_route"]["segments"] == route["segments"]
    assert detour["expected_route"]["length_m"] == pytest.approx(detour["expected_m"], abs=0.2)
    assert detour["expected_s"] == pytest.approx(route["duration_s"], abs=0.5)


def test_wrong_way_trip_is_scored_and_reported(predictor, drawn):
    response = request_likelihood(predictor, drawn, "yabcdez")
    [bridge] = response["bridges"]
    assert (bridge["reason"], bridge["street"]) == ("wrong_way", "Mill Lane")
    assert response["detour_status"] == "scored"
    assert response["detour_score"] <= 0.75
    assert response["detour"]["driven_m"] == pytest.approx(1160, abs=3)
    assert response["detour"]["extra_m"] == pytest.approx(-400, abs=3)


def test_bridge_hides_no_detour(predictor, drawn):
    response = request_likelihood(predictor, drawn, "klgbcdino")
    assert response["pieces"] == 2
    assert response["detour_score"] > 0.9
    assert response["detour"]["extra_m"] == pytest.approx(800, abs=3)


def test_unusual_route_of_the_expected_length_is_no_detour(predictor, drawn):
    response = request_likelihood(predictor, drawn, "yafghmno")
    assert response["log_probability"] < -2
    assert response["detour"]["extra_m"] == pytest.approx(0, abs=1)
    assert response["detour_score"] <= 0.75


def test_round_trip_is_labelled_unless_its_turning_point_is_a_stop(predictor, drawn):
    response = request_likelihood(predictor, drawn, "fghijonmlkf")
    assert response["detour_status"] == "round_trip"
    assert response["detour_score"] is None
    planned = request_likelihood(predictor, drawn, "fghijonmlkf", via=[drawn.point("jo")])
    assert planned["detour_status"] == "scored"


def test_remaining_time_is_that_of_the_route_to_the_destination(predictor, drawn):
    destination = drawn.point("no")
    response = request_likelihood(predictor, drawn, "klm", destination=destination)
    request = RoutesRequest(
        origin=drawn.point("lm", 0.9), destination=destination, context={"departure": TUESDAY_NOON}
    )
    [route] = predictor.routes(request)["routes"]
    assert response["remaining_s"] == pytest.approx(route["duration_s"], abs=0.5)
    assert response["remaining_interval_s"] == pytest.approx(route["duration_interval_s"], abs=0.5)

    via = [drawn.point("ch")]
    with_stop = request_likelihood(predictor, drawn, "klm", destination=destination, via=via)
    assert with_stop["remaining_s"] > 1.5 * response["remaining_s"]
    arrived = request_likelihood(predictor, drawn, "klm", destination=drawn.point("lm", 0.85))
    assert arrived["remaining_s"] == 0
    assert "remaining_s" not in request_likelihood(predictor, drawn, "klm")


def test_nodes_give_the_likelihood_of_their_segments(predictor, drawn):
    segment_ids = drawn.network.format_segment_ids(drawn.route("fghmno"))
    expected = predictor.likelihood(LikelihoodRequest(segments=segment_ids))
    nodes = list(map(ord, "fghmno"))
    assert predictor.likelihood(LikelihoodRequest(nodes=nodes)) == expected
    assert predictor.likelihood(LikelihoodRequest(nodes=list(map(str, nodes)))) == expected
    assert expected["detour"]["driven_s"] is None

    wrong_way = predictor.likelihood(LikelihoodRequest(nodes=list(map(ord, "abcdez"))))
    assert [bridge["reason"] for bridge in wrong_way["bridges"]] == ["wrong_way"]
    with pytest.raises(NoSegmentError, match=r"nodes\.1: not on a road"):
        predictor.likelihood(LikelihoodRequest(nodes=[ord("f"), 7]))


def test_prediction_table_has_the_detour_and_the_driver(predictor, drawn):
    paths = {"wrong way": "yabcdez", "round": "fghijonmlkf", "one fix": "klm"}
    rows = [
        point | {"trip_id": trip_id, "driver": "ana"}
        for trip_id, nodes in paths.items()
        for point in build_points(drawn, nodes)[: 1 if trip_id == "one fix" else None]
    ]
    [table] = predict_trips(predictor, *open_trips(pl.DataFrame(rows), {}), ignore_progress)
    row_by_id = {row["trip_id"]: row for row in table.to_dicts()}
    assert set(table["driver"]) == {"ana"}
    assert row_by_id["round"]["status"] == "round_trip"
    assert row_by_id["wrong way"]["violations"] == "wrong_way (Mill Lane)"
    detour = request_likelihood(predictor, drawn, paths["wrong way"])["detour"]
    for name in ("extra_m", "driven_m", "expected_m", "driven_s", "expected_s", "street"):
        assert row_by_id["wrong way"][name] == detour[name]
    assert row_by_id["one fix"]["detour_score"] is None
    assert np.isfinite(row_by_id["one fix"]["remaining_high_s"])
