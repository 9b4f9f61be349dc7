"""Numbers, units, times and unknown columns in tables that people edit by hand."""

import math
from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest

from irl_core.errors import InputError
from irl_core.tables.attribute_table import read_attribute_table
from irl_core.tables.quantities import SECONDS_PER_UNIT
from tests.support.table_files import build_workbook, write_file

ROLES = {"way": "way_id", "value": "value_min value_s", "until": ""}


def read_table(source):
    return read_attribute_table(source, ROLES, [("way",)])


def read_cells(*cells, header="value"):
    return read_table(pl.DataFrame({"way": range(len(cells)), header: cells}))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200", "3.5"], [1200, 3.5]),
        (["1,200", "1,200,000"], [1200, 1_200_000]),
        (["1.200", "3,5"], [1200, 3.5]),
        (["1.200,5", "-2"], [1200.5, -2]),
        (["1\xa0200", "1'200", "12,34,567"], [1200, 1200, 1_234_567]),
        (["0,125", "1,200"], [0.125, 1.2]),
        (["1.200", "800"], [1.2, 800]),
        (["−1,5", "+.5e1"], [-1.5, 5]),
        ([1.234, 5.0], [1.234, 5]),
    ],
)
def test_numbers_are_read_in_the_convention_of_their_column(cells, expected):
    assert read_cells(*cells).parse_numbers("value").tolist() == expected


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["12,500", "800"], "ambiguous"),
        (["1,200", "0,5"], "ambiguous"),
        (["1,200", "0,5", "0.5"], "ambiguous"),
        (["1,20,0"], "not a number"),
        (["inf"], "not a number"),
        (["5%"], "unknown unit"),
        (["2k"], "unknown unit"),
    ],
)
def test_an_unclear_number_is_refused(cells, reason):
    with pytest.raises(InputError, match=f"row 1: `value` .*{reason}.*{cells[0]}"):
        read_cells(*cells).parse_numbers("value")


def test_the_rest_of_the_file_bears_on_an_ambiguous_number(tmp_path):
    path = tmp_path / "a.csv"
    table = read_table(write_file(path, 'way,lat,value\n1,39.9973,"1,200"\n'))
    assert table.parse_numbers("value").tolist() == [1200]
    table = read_table(write_file(path, "way;lat;value\n1;41,150;1.200\n"))
    assert table.parse_numbers("lat", grouping=False).tolist() == [41.15]
    with pytest.raises(InputError, match="line 2: `value` is ambiguous"):
        table.parse_numbers("value")


@pytest.mark.parametrize(
    ("header", "cell"),
    [("value", "120"), ("Value (min)", "2"), ("valueMin", "2"), ("value_s", "2 minutes")],
)
def test_units_are_converted(header, cell):
    table = read_cells(cell, None, header=header)
    assert table.parse_numbers("value", 7, units=SECONDS_PER_UNIT).tolist() == [120, 7]


@pytest.mark.parametrize(
    ("header", "cell"), [("value (weeks)", "2"), ("value", "2 m"), ("value_s [min]", "2")]
)
def test_an_unknown_or_contradictory_unit_is_refused(header, cell):
    with pytest.raises(InputError, match="unit"):
        read_cells(cell, header=header).parse_numbers("value", units=SECONDS_PER_UNIT)


def test_a_column_of_quantities_is_numeric_but_one_of_names_is_not():
    assert read_cells("$3", "$4").is_numeric("value")
    assert not read_cells("5th", "Main", "Elm").is_numeric("value")


@pytest.mark.parametrize(
    "cell",
    [
        "2024-07-01T23:00:00Z",
        "2024-07-02 01:00+02:00",
        "2024/07/01 23:00 UTC",
        "2024-07-02 00:00",
        "2024-07-01",
        datetime(2024, 7, 2),
        datetime(2024, 7, 1, 23, tzinfo=UTC),
    ],
)
def test_timestamps_are_read(cell):
    table = read_cells(cell, None, header="until")
    np.testing.assert_equal(
        table.parse_timestamps("until", "Europe/Lisbon", end_of_day=True),
        [datetime(2024, 7, 1, 23, tzinfo=UTC).timestamp(), math.nan],
    )


@pytest.mark.parametrize(
    ("cell", "time_zone", "reason"),
    [
        ("01/02/2024", "UTC", "not a date"),
        ("2024-07-01 08:00", None, "no UTC offset"),
        ("2023-10-29 01:30", "Europe/Lisbon", "clock change"),
    ],
)
def test_an_unclear_timestamp_is_refused(cell, time_zone, reason):
    with pytest.raises(InputError, match=f"row 1: `until` .*{reason}"):
        read_cells(cell, header="until").parse_timestamps("until", time_zone)


def test_only_annotations_and_empty_columns_may_be_unknown(tmp_path):
    path = write_file(tmp_path / "a.csv", ",way,why,Toll note,delay,Toll\n0,1,works,new,,2\n")
    read_table(path).reject_unknown_columns(ignored=["toll"])
    with pytest.raises(InputError, match=r"unknown column 'Toll'.*way, value, until"):
        read_table(path).reject_unknown_columns()


def test_a_number_without_a_header_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: column 2 holds a number but has no header"):
        read_table(write_file(tmp_path / "a.csv", "way,\n73,120\n"))


def test_a_workbook_is_read_and_its_error_cells_are_not_blank(tmp_path):
    rows = [["Closures"], ["Way ID", "value"], [73, 1.5], [74, "#DIV/0!"]]
    table = read_table(write_file(tmp_path / "a.xlsx", build_workbook({"A": rows})))
    assert table.get_strings("way") == ["73", "74"]
    with pytest.raises(InputError, match="row 4: `value` is not a number"):
        table.parse_numbers("value", blank=0)
