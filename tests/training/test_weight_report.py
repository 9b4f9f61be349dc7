"""Weights as seconds of driving on a reference road."""

from dataclasses import replace

import numpy as np
import pytest

from irl_core.network.features import get_feature_names
from irl_core.training.weight_report import describe_route_choice
from irl_core.trips.trip_set import TripSet
from routecast.cli.model_summary import format_model_record
from routecast.report import write_report
from tests.support.drawing import draw_map
from tests.support.drawn_fleets import build_drawn_trips, train_on_drawn_trips


def test_seconds_are_those_of_the_most_driven_road_class():
    drawn = draw_map(
        """
        a---b---c---d---e
                |
                f
        """,
        {"abcde": {"highway": "primary", "maxspeed": "60"}, "cf": {"maxspeed": "30"}},
    )
    trips = build_drawn_trips(drawn, [("ana", "ace")] * 5 + [("ana", "acf")])
    choice = train_on_drawn_trips(drawn, trips).route_choice
    nats = {"travel_time": 3, "length": 2, "primary": 1, "motorway": -1, "left": 1.5}
    weights = np.array([nats.get(name, 0.0) for name in get_feature_names(drawn.network)])
    base_class = choice.classes[0]
    parameters = base_class.parameters._replace(feature_weights=weights)
    choice = replace(choice, classes=(base_class._replace(parameters=parameters),))

    fields = describe_route_choice(choice, TripSet.from_trips(trips), TripSet.from_trips(trips))
    seconds = {row["feature"]: row["seconds"] for row in fields["weights"]}
    assert fields["reference_road"] == "a primary road"
    # A minute on the primary road covers 1 km, and so costs 3 + 2 + 1 nats.
    assert fields["reference_nats_per_second"] == pytest.approx(0.1)
    assert (seconds["travel_time"], seconds["primary"], seconds["left"]) == (60, 60, 15)
    assert seconds["residential"] == 80  # two minutes and 1 km
    assert seconds["motorway"] == 40  # absent from the map


def test_the_summary_and_the_report_name_the_unit_and_one_accuracy(town_model, tmp_path):
    map_error = {
        "kind": "wrong_way",
        "street": "<b>Mill Lane",
        "segments": [],
        "lat": 45.0,
        "lon": 7.0,
        "trips": 12,
    }
    metadata = town_model.metadata.model_copy(update={"map_errors": [map_error]})
    write_report(replace(town_model, metadata=metadata), "v1", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text("utf-8")
    summary = "\n".join(format_model_record(metadata.to_record()))
    for text in (report, summary):
        assert f"seconds of driving on {metadata.reference_road} at its speed limit" in text
        assert f"{metadata.held_out.trip_count} held-out trips" in text
        assert "Privacy filter" in text
    assert f"A minute on {metadata.reference_road}<td>60&nbsp;s" in report
    assert report.count("%</b>") == 1
    assert "&lt;b&gt;Mill Lane<td>against a one-way" in report
