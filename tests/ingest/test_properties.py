"""Seeded properties of the parsers."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from irl_core.errors import InputError
from irl_core.ingest.polyline import decode_polyline, decode_polylines
from tests.support.fuzz import run_fuzzer
from tests.support.trip_files import (
    encode_polyline,
    limit_chunk_size,
    read_batch,
    read_trip_list,
    write_file,
)

seeded_settings = settings(max_examples=25, derandomize=True, deadline=None, database=None)
POINTS = st.lists(st.tuples(st.floats(-90, 90), st.floats(-180, 180)), min_size=1)


def test_the_example_of_the_polyline_specification():
    lat, lon = decode_polyline("_p~iF~ps|U_ulLnnqC_mqNvxq`@", 5)
    assert (lat.tolist(), lon.tolist()) == ([38.5, 40.7, 43.252], [-120.2, -120.95, -126.453])


@pytest.mark.parametrize(
    "text", ["_p~iF", "_p~iF~ps|", "41.1,-8.6", "é?", "\ud800", "~" * 20 + "??", "_wemmA~bhaN"]
)
def test_a_bad_polyline_is_refused_without_its_content(text):
    with pytest.raises(InputError) as caught:
        decode_polyline(text, 5)
    assert text not in str(caught.value)


@seeded_settings
@given(POINTS, st.sampled_from([5, 6, 7]), st.text())
def test_polylines_round_trip_beside_any_neighbour(points, precision, neighbour):
    texts = [neighbour, encode_polyline(*np.transpose(points), precision), neighbour]
    offsets, lat, lon, is_valid = decode_polylines(texts, precision)
    assert is_valid[1]
    actual = np.column_stack([lat, lon])[offsets[1] : offsets[2]]
    np.testing.assert_allclose(actual, points, rtol=0, atol=0.51 / 10**precision)


@seeded_settings
@given(
    st.lists(st.integers(10**9, 3 * 10**9), min_size=1, max_size=9),
    st.sampled_from(
        [
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y/%m/%d %H:%M:%S UTC",
            "%d-%b-%y %I:%M:%S %p",
            "%Y%m%dT%H%M%SZ",
            "%B %d, %Y %H:%M:%S",
            "%m/%d/%Y, %I:%M:%S %p",
            "%Y-%m-%d %H:%M:%S,000 +0000",
        ]
    ),
)
def test_times_round_trip(times, time_format):
    cells = [datetime.fromtimestamp(time, UTC).strftime(time_format) for time in times]
    rows = pl.DataFrame({"time": cells, "polyline": "??"})
    assert read_batch(rows, date_order="mdy").labels.departure.tolist() == times


@seeded_settings
@given(st.lists(st.text('a,"\n ;', max_size=6), min_size=1, max_size=8), st.integers(1, 4))
def test_any_quoted_text_survives_any_chunk_size(tmp_path_factory, notes, chunk_size):
    rows = pl.DataFrame({"note": notes, "polyline": "??", "pad": "x" * 20})
    path = write_file(tmp_path_factory.mktemp("notes"), "a.csv", rows.write_csv())
    with limit_chunk_size(chunk_size):
        lines = [int(trip.id.partition("#")[2]) for trip in read_trip_list(path)]
    assert np.diff(lines).tolist() == [note.count("\n") + 1 for note in notes[:-1]]
    assert read_batch(path, context=("note",)).labels.context["note"] == [
        note.strip() for note in notes
    ]


def test_corrupted_files_are_read_or_refused(tmp_path):
    outcomes = run_fuzzer(tmp_path, range(150))
    assert outcomes.keys() == {"read", "refused"}
