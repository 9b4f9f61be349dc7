"""JSON documents of various shapes."""

import json

import pytest

from irl_core.errors import InputError
from tests.support.table_files import FIXES, open_readers, read_frame, read_rows, write_file

POINTS = [{"lat": 41.1, "lon": -8.6}, {"lat": 41.2, "lon": -8.7}]


def write_json(directory, document):
    return write_file(directory / "a.json", json.dumps(document))


@pytest.mark.parametrize(
    "document",
    [
        {"result": FIXES, "jsonrpc": "2.0", "id": 1},
        {"messwerte": FIXES},
        {"data": {"page": {"records": FIXES}}},
    ],
)
def test_records_are_found_under_any_key(tmp_path, document):
    assert read_rows(write_json(tmp_path, document)) == FIXES


@pytest.mark.parametrize("outer_key", ["data", "vehicles"])
@pytest.mark.parametrize("list_key", ["gps", "breadcrumbs"])
def test_a_nested_list_of_fixes_is_found_under_any_key(tmp_path, outer_key, list_key):
    vehicles = [{"id": name, list_key: POINTS} for name in "ab"]
    [reader] = open_readers(write_json(tmp_path, {"status": "ok", outer_key: vehicles}))
    assert read_frame(reader).select("group_number", "id", "lat").rows() == [
        (1, "a", "41.1"),
        (1, "a", "41.2"),
        (2, "b", "41.1"),
        (2, "b", "41.2"),
    ]


def test_a_list_of_stops_beside_a_geometry_is_not_expanded(tmp_path):
    [row] = read_rows(write_json(tmp_path, {"geometry": "??", "stops": POINTS}))
    assert row["geometry"] == "??"


def test_two_possible_lists_of_fixes_are_refused(tmp_path):
    with pytest.raises(InputError, match="both 'planned' and 'driven'"):
        read_rows(write_json(tmp_path, [{"planned": POINTS, "driven": POINTS}]))


def test_a_driver_beside_the_list_applies_to_its_records(tmp_path):
    rows = read_rows(write_json(tmp_path, {"data": POINTS, "driver_id": "ana", "time": "now"}))
    assert rows[1] == {"driver_id": "ana", "lat": "41.2", "lon": "-8.7"}


def test_integers_of_any_size_keep_their_digits(tmp_path):
    records = [POINTS[0] | {"hash": number} for number in (18446744073709551000, 10**25 + 1)]
    hashes = [row["hash"] for row in read_rows(write_json(tmp_path, records))]
    assert hashes == ["18446744073709551000", str(10**25 + 1)]


def test_the_times_of_a_multi_line_string_become_one_list(tmp_path):
    geometry = {"type": "MultiLineString", "coordinates": [[[1, 2], [1, 3]], [[1, 4.5]]]}
    feature = {"properties": {"coordinateProperties": {"times": [[5, 6], [7]]}}}
    [row] = read_rows(write_json(tmp_path, {"features": [feature | {"geometry": geometry}]}))
    assert json.loads(row["coordinateProperties.times"]) == [5, 6, 7]
    assert json.loads(row["geometry"]) == geometry


def test_the_encoding_applies_to_json(tmp_path):
    path = write_file(tmp_path / "a.json", json.dumps(FIXES, ensure_ascii=False).encode("cp1252"))
    with pytest.raises(InputError, match="line 1: is not UTF-8"):
        read_rows(path)
    assert read_rows(path, encoding="cp1252") == FIXES


@pytest.mark.parametrize("escape", [r"\udc00", r"\ud800\u0041"])
def test_a_line_with_an_unpaired_surrogate_is_dropped(tmp_path, escape):
    path = write_file(tmp_path / "a.jsonl", f'{{"lat": 1, "lon": 2}}\n{{"lat": "{escape}"}}')
    assert read_rows(path) == [{"lat": "1", "lon": "2"}]
