"""Custom features from users' tables."""

import polars as pl
import pytest

from irl_core.errors import InputError
from irl_core.network.readers.attribute_tables import add_custom_features
from tests.support.drawing import compute_way_id, draw_map
from tests.support.network_comparison import count_warnings

WAY_AB = compute_way_id("ab")
WAY_BC = compute_way_id("bc")


@pytest.fixture(scope="module")
def network():
    """Two one-way segments of 1 km."""
    return draw_map(
        "a---b---c", {"ab": {"oneway": "yes"}, "bc": {"oneway": "yes"}}, scale=10
    ).network


@pytest.fixture
def add_table(network, tmp_path):
    def add_text(text):
        path = tmp_path / "features.csv"
        path.write_text(text.format(ab=WAY_AB, bc=WAY_BC))
        return add_custom_features(network, path)

    return add_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('way,aadt\n{ab},"12,500.0"\n{bc},800\n', [12_500, 800]),
        ("OSM ID;AADT;comment\n{ab};1,5;busy\n{bc};;\n", [1.5, 0]),
        ("id,way,aadt,name,ref,survey_note\n1,{ab}.0,2,Main,101,2019\n", [2, 0]),
        ("way,aadt\n{ab},TRUE\n{bc},no\n", [1, 0]),
        ("segment,aadt\n{bc}:98:99,3\n{bc}:98:99,3\n", [0, 3]),
    ],
)
def test_a_column_of_numbers_becomes_a_feature(add_table, text, expected):
    [feature] = add_table(text).custom_features
    assert feature.name == "aadt"
    assert feature.values == pytest.approx(expected, rel=1e-4)


def test_two_key_columns_give_a_turn_feature(network):
    table = pl.DataFrame({"from_way": [WAY_AB], "To Way": [WAY_BC], "Wait": [2.5]})
    [feature] = add_custom_features(network, table).custom_features
    assert feature.on_turns
    assert feature.values.tolist() == [2.5]


def test_unknown_ids_are_counted(add_table):
    assert count_warnings(add_table("way,aadt\n{ab},1\n999,2\n"), "on this map ('999')") == 1


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ('way,aadt\n{ab},"12,500"\n{bc},800\n', "line 2: `aadt` is ambiguous"),
        ("way,aadt\n{ab},2\n{bc},high\n", "line 3: `aadt` is not a number"),
        ("way,width\n{ab},2\n{bc},9 ft\n", "line 3: `width` has an unknown unit"),
        ("way,aadt,direction\n{ab},2,north\n", "unknown column 'direction'"),
        ("way,aadt\n{ab},2\n{ab},3\n", "line 3: an earlier row gives this id another"),
        ("way,left\n{ab},2\n", "a feature `left` already"),
        ("way,aadt\n777,2\n", "no id is on this map .'777'"),
        ("way,aadt\n", "needs 1 to 100 columns of numbers"),
    ],
)
def test_a_bad_table_is_refused_with_its_location(add_table, text, reason):
    with pytest.raises(InputError, match=rf"features\.csv.*{reason}"):
        add_table(text)
