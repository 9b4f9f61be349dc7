"""One-way streets and turn restrictions that several drivers do not obey."""

from dataclasses import replace

import numpy as np
import pytest

from irl_core.training.map_errors import find_map_errors
from irl_core.training.training_trips import TrainingTrips
from tests.support.drawing import draw_map
from tests.support.driving import BLOCKS_PICTURE, build_fixes, build_training_set, simulate_drive


@pytest.fixture(scope="module")
def drawn():
    ways = {name: {} for name in ("abc", "de", "fg", "ghij", "af", "bg", "ch", "di", "ej")}
    ways["dc"] = {"oneway": "yes", "name": "Mill Lane"}
    return draw_map(BLOCKS_PICTURE, ways, [("no_left_turn", "fg", "g", "bg")], scale=2)


def list_errors(drawn, nodes, drivers):
    """`drivers` each drive through `nodes` once. Three others drive legally."""
    paths = [nodes] * len(drivers) + ["fghij"] * 3
    trips = build_training_set(drawn, *(build_fixes(simulate_drive(drawn, path)) for path in paths))
    trips = replace(trips, driver=np.array([*drivers, 101, 102, 103]))
    return find_map_errors(TrainingTrips.build(drawn.network, trips))


@pytest.mark.parametrize(
    ("nodes", "kind", "junctions", "street", "location"),
    [("abcdej", "wrong_way", "dc", "Mill Lane", "cd"), ("afgbc", "banned_turn", "fgb", None, "g")],
)
def test_violation_by_three_drivers_is_listed(drawn, nodes, kind, junctions, street, location):
    [error] = list_errors(drawn, nodes, [1, 2, 3])
    assert error["kind"] == kind
    assert error["street"] == street
    assert error["segments"] == drawn.network.format_segment_ids(drawn.route(junctions))
    assert error["trips"] == 3
    assert {"lat": error["lat"], "lon": error["lon"]} == pytest.approx(drawn.point(location))


def test_violation_by_two_drivers_is_not_listed(drawn):
    assert list_errors(drawn, "abcdej", [1, 1, 1, 2, 2]) == []


def test_frequent_driver_counts_no_more_than_the_others(drawn):
    [error] = list_errors(drawn, "abcdej", [1, 1, 1, 1, 2, 3])
    assert error["trips"] == 3
