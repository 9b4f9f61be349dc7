"""What the rows of a closures table mean, and their effect on routes and times."""

import math
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from irl_core.errors import InputError
from routecast.serving import closures
from routecast.serving.closure_table import read_closures
from routecast.serving.closures import ClosureCache
from routecast.serving.examples import build_example_requests
from routecast.serving.predictor import Predictor
from routecast.serving.queries.destination import DestinationRequest
from routecast.serving.queries.matrix import MatrixRequest
from routecast.serving.queries.routes import RoutesRequest, SamplesRequest


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text):
        path = tmp_path / "closures.csv"
        path.write_text(text)
        return read_closures(path)

    return write_and_read


@pytest.fixture
def build_predictor(town_model, read_text):
    def build_with_closures(text=None):
        predictor = Predictor(town_model, "v1")
        if text is not None:
            predictor.closure_cache = ClosureCache(town_model, read_text(text))
        return predictor

    return build_with_closures


@pytest.fixture(scope="module")
def endpoints(town_model):
    return build_example_requests(town_model)["flow"]


@pytest.fixture(scope="module")
def open_route(town_model, endpoints):
    return find_best_route(Predictor(town_model, "v1"), endpoints)


def find_best_route(predictor, endpoints, **context):
    return predictor.routes(RoutesRequest(**endpoints, context=context))["routes"][0]


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("way\n73\n", [math.inf]),
        ("way,penalty_s,why\n73,,works\n16,120,queues\n", [math.inf, 120]),
        ("way,penalty (min)\n73,2\n", [120]),
        ("way,penalty_minutes\n73,2\n", [120]),
        ("way,Penalty [h]\n73,0.5\n", [1800]),
        ("way,seconds\n73,30\n", [30]),
        ("way,penalty_s\n", []),
    ],
)
def test_penalties_are_converted_to_seconds(read_text, text, expected):
    assert read_text(text).penalties_s.tolist() == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("way,delay_s\n73,120\n", "unknown column 'delay_s'"),
        ("way,toll\n73,2.50\n", "unknown column 'toll'"),
        ("way,status\n73,open\n", "unknown column 'status'"),
        ("way,penalty (EUR)\n73,2\n", "unknown unit"),
        ("way,\n73,120\n", "no header"),
        ("way,penalty_s\n73,\n16,2 min\n", "line 3"),
        ("way,penalty_s\n73,#N/A\n", "line 2: the penalty is a placeholder"),
        ("way,penalty_s\n73,none\n", "line 2: the penalty is a placeholder"),
        ("way,penalty_s\n73,-5\n", "line 2: the penalty must be from 0"),
        ("way,penalty_s\n7e,\n", "line 2: `way` must be one id"),
        ("way,penalty_s\n,5\n", "line 2: the row needs"),
        ("way,until\n73,01/02/2030\n", "line 2: `until`"),
        ("way,from,until\n73,2030-02-01,2030-01-01\n", "line 2: `until` must be later"),
    ],
)
def test_ambiguous_table_is_refused(read_text, text, reason):
    with pytest.raises(InputError, match=reason):
        read_text(text).parse_periods("UTC")


def test_times_are_local_unless_they_have_an_offset(read_text):
    table = read_text(
        "way,from,until\n1,2030-07-01 08:00,2030-07-01T08:00Z\n2,2030-07-01,2030-07-01\n3,,\n"
    )
    starts, ends = table.parse_periods("Europe/Berlin")
    midnight = parse_timestamp("2030-07-01T00:00+02:00")
    assert starts.tolist() == [midnight + 8 * 3600, midnight, -math.inf]
    assert ends.tolist() == [midnight + 10 * 3600, midnight + 24 * 3600, math.inf]


def test_closure_applies_to_departures_in_its_period(build_predictor, endpoints, open_route):
    segment_id = open_route["segments"][4]
    predictor = build_predictor(
        f"segment,penalty_s,from,until\n{segment_id},,2130-01-01T00:00Z,2130-02-01T00:00Z\n"
    )
    assert find_best_route(predictor, endpoints) == open_route
    assert predictor.closure_cache.summary["closed"] == 0
    assert predictor.closure_cache.summary["scheduled"] == 1
    for departure, is_closed in [
        ("2129-12-31T23:59Z", False),
        ("2130-01-01T00:00Z", True),
        ("2130-01-31T23:59Z", True),
        ("2130-02-01T00:00Z", False),
    ]:
        route = find_best_route(predictor, endpoints, departure=departure)
        assert (segment_id not in route["segments"]) == is_closed


def test_closure_starts_and_ends_on_time(build_predictor, endpoints, open_route, monkeypatch):
    clock = SimpleNamespace(time=time.time)
    monkeypatch.setattr(closures, "time", clock)
    segment_id = open_route["segments"][4]
    predictor = build_predictor(f"segment,from,until\n{segment_id},2130-01-01,2130-01-31\n")
    clock.time = lambda: parse_timestamp("2130-01-15T00:00Z")
    assert segment_id not in find_best_route(predictor, endpoints)["segments"]
    assert predictor.closure_cache.summary["closed"] == 1
    clock.time = lambda: parse_timestamp("2130-02-15T00:00Z")
    assert find_best_route(predictor, endpoints) == open_route


@pytest.mark.parametrize("row_order", [1, -1])
def test_closure_outranks_a_penalty_in_any_row_order(build_predictor, open_route, row_order):
    segment_id = open_route["segments"][4]
    way_id, _, _ = segment_id.partition(":")
    rows = [f"{segment_id},,", f"{segment_id},,60", f",{way_id},30"][::row_order]
    summary = build_predictor("\n".join(["segment,way,penalty_s", *rows])).closure_cache.summary
    assert summary["closed"] == 1
    assert summary["penalised"] > 0
    assert summary["unknown"] == 0


def test_penalty_lengthens_route_and_matrix_durations(build_predictor, open_route):
    # A penalty on the destination's segment is unavoidable.
    segment_ids = open_route["segments"]
    origin = {"segment": segment_ids[0]}
    destination = {"segment": segment_ids[-1]}
    endpoints = {"origin": origin, "destination": destination}
    matrix_request = MatrixRequest(origins=[origin], destinations=[destination])

    def list_durations(predictor):
        route = find_best_route(predictor, endpoints)
        [sample] = predictor.samples(SamplesRequest(**endpoints, n=1, seed=0))["routes"]
        [[matrix_s]] = predictor.matrix(matrix_request)["duration_s"]
        return [route["duration_s"], *route["duration_interval_s"], sample["duration_s"], matrix_s]

    expected = [seconds + 120 for seconds in list_durations(build_predictor())]
    predictor = build_predictor(f"segment,penalty_s\n{segment_ids[-1]},120\n")
    assert list_durations(predictor) == pytest.approx(expected, abs=0.11)


def test_unavoidable_penalty_lengthens_the_remaining_time(build_predictor, open_route):
    # Every way out of the current segment has the penalty.
    driven_ids = open_route["segments"][:4]
    lon, lat = open_route["geometry"]["coordinates"][-1]
    request = DestinationRequest(segments=driven_ids, candidates=[{"lat": lat, "lon": lon}])
    before = build_predictor().destination(request)
    rows = [f"{turn['segment']},120" for turn in before["next_turns"]]
    after = build_predictor("\n".join(["segment,penalty_s", *rows])).destination(request)
    assert after["route"]["duration_s"] == pytest.approx(before["route"]["duration_s"] + 120, abs=1)
    assert after["remaining_s"] == pytest.approx(before["remaining_s"] + 120, abs=3)
    expected_interval = [seconds + 120 for seconds in before["remaining_interval_s"]]
    assert after["remaining_interval_s"] == pytest.approx(expected_interval, abs=3)
