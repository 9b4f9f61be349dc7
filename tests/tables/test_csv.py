"""Delimited text: syntax, line numbers, headers and encodings."""

import csv
import io
import random

import pytest

from irl_core.errors import InputError
from tests.support.table_files import (
    FIXES,
    FIXES_CSV,
    limit_chunk_bytes,
    open_readers,
    read_frame,
    read_rows,
    write_file,
)

SPELLINGS = {
    "spaces": FIXES_CSV.replace(",", " "),
    "aligned": "# driver   lat   lon\n  João\t41.1  -8.6 \n   Ana  41.2  -8.7\n",
    "spaces under a title": "Van lat lon export\n" + FIXES_CSV.replace(",", " "),
    "quoted with spaces": 'driver lat lon\n"João" 41.1 -8.6\n"Ana" 41.2 -8.7',
    "title that has the names": "Export of lat lon data\n" + FIXES_CSV,
    "blank rows": FIXES_CSV.replace("\n", '\n\n,,\n \n"","",""\n'),
    "repeated header": FIXES_CSV.replace("Ana", "\ufeffdriver,lat,lon\nAna"),
    "trailing separators": FIXES_CSV.replace("6\n", "6,\n").replace("7\n", "7,,\n"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_rows(tmp_path, spelling):
    assert read_rows(write_file(tmp_path / "a.txt", SPELLINGS[spelling])) == FIXES


@pytest.mark.parametrize("seed", range(12))
def test_cells_and_line_numbers_agree_with_the_standard_library(tmp_path, seed):
    rng = random.Random(seed)
    separator = rng.choice(",;\t|")
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator="\n")
    writer.writerow(["lat", "lon", "note"])
    for row_index in range(15):
        texts = ["".join(rng.choices('aé"\n\n ,;', k=rng.randrange(6))) for _ in range(3)]
        writer.writerow([row_index, *texts[: rng.choice([1, 2, 2, 2, 3])]])
        buffer.write("\n" * rng.choice([0, 0, 2]))

    expected = []
    oracle = csv.reader(io.StringIO(buffer.getvalue()), delimiter=separator)
    line_number = 1
    for cells in oracle:
        if cells and line_number > 1:
            is_valid = len(cells) >= 3 and not "".join(cells[3:]).strip()
            expected.append((line_number, cells[:3] if is_valid else None))
        line_number = oracle.line_num + 1

    with limit_chunk_bytes(rng.choice([10, 60, 10_000])):
        [reader] = open_readers(write_file(tmp_path / "a.csv", buffer.getvalue()))
        rows = read_frame(reader).select("row_number", "drop_reason", "lat", "lon", "note").rows()
    assert [(row[0], None if row[1] else list(row[2:])) for row in rows] == expected


@pytest.mark.parametrize("chunk_bytes", [8, 10_000])
@pytest.mark.parametrize("last_row", ["5,6,x", '5,6,"x"', '"5",6,x'])
def test_a_stray_quote_never_swallows_rows(tmp_path, last_row, chunk_bytes):
    path = write_file(tmp_path / "a.csv", f'lat,lon,note\n0,0,x\n1,2,"x\n3,4,x\n{last_row}\n')
    with limit_chunk_bytes(chunk_bytes), pytest.raises(InputError, match="line 3: a quote opens"):
        read_rows(path)


@pytest.mark.parametrize(
    ("text", "first_row"),
    [
        (
            "T1,40.0,-39.9,2024-03-15T00:24:14Z\r\n" * 2,
            ["T1", "40.0", "-39.9", "2024-03-15T00:24:14Z"],
        ),
        ("7,2024-06-01 12:00:00,-7.9,40.9\n" * 2, ["7", "2024-06-01 12:00:00", "-7.9", "40.9"]),
        ("37.75 -122.39 0 1211032949\n" * 2, ["37.75", "-122.39", "0", "1211032949"]),
        ("a;41,1;-8,6\n" * 2, ["a", "41,1", "-8,6"]),
        ("Geolife trajectory\nWGS 84\n0\n39.9,116.3\n39.9,116.3\n", ["39.9", "116.3"]),
    ],
)
def test_columns_without_a_header_are_named_by_position(tmp_path, text, first_row):
    path = write_file(tmp_path / "a.txt", text)
    expected = {str(number): cell for number, cell in enumerate(first_row, 1)}
    assert read_rows(path, allow_headerless=True) == [expected] * 2
    assert not open_readers(path, allow_headerless=True)[0].has_header


def test_a_header_is_still_used_where_none_is_required(tmp_path):
    assert read_rows(write_file(tmp_path / "a.csv", FIXES_CSV), allow_headerless=True) == FIXES


@pytest.mark.parametrize(
    ("encoding", "line_number"), [("cp1252", 2), ("utf-16", 1), ("utf-16-le", 2)]
)
def test_another_encoding_is_refused_unless_named(tmp_path, encoding, line_number):
    path = write_file(tmp_path / "a.csv", FIXES_CSV.encode(encoding))
    with pytest.raises(InputError, match=rf"a\.csv line {line_number}: is not UTF-8.*`encoding="):
        read_rows(path)
    assert read_rows(path, encoding=encoding) == FIXES


def test_an_undecodable_byte_late_in_the_file_is_located(tmp_path):
    path = write_file(tmp_path / "a.csv", b"lat,lon\n" + b"1,2\n" * 50_000 + b"\xe3,2\n")
    with pytest.raises(InputError, match="line 50002: is not UTF-8"):
        read_rows(path)


@pytest.mark.parametrize("encoding", ["ansi text", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(InputError, match="not a known text encoding"):
        open_readers(encoding=encoding)
