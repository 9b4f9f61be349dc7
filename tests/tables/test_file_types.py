"""Parquet, GeoPackage, GPX, KML and workbooks."""

import gzip
from datetime import datetime

import geopandas
import pyarrow as pa
import pyarrow.parquet
import pyproj
import pytest
import shapely

from irl_core.errors import InputError, TooBigError
from irl_core.tables import parquet
from irl_core.tables.ingest_stats import IngestStats
from tests.support.table_files import (
    FIXES,
    build_workbook,
    open_readers,
    read_frame,
    read_rows,
    write_file,
)

SHEET = [["driver", "lat", "lon"], ["João", 41.1, -8.6], ["Ana", 41.2, -8.7]]
LINE = shapely.LineString([(532000, 4555000), (532100, 4555000)])
KML = """<kml xmlns:gx="http://www.google.com/kml/ext/2.2"><Document><name>Fleet</name>
<Placemark><name>a</name>
  <ExtendedData><Data name="driver"><value>João</value></Data></ExtendedData>
  <gx:Track><when>2024-01-31T13:00:00Z</when><when>2024-01-31T13:00:10Z</when>
  <gx:coord>-8.6 41.1 0</gx:coord><gx:coord>-8.7 41.2 0</gx:coord></gx:Track></Placemark>
<Placemark><name>b</name><TimeSpan><begin>2024-01-31T14:00:00Z</begin></TimeSpan>
  <LineString><coordinates>-8.6,41.1,0
  -8.7, 41.2</coordinates></LineString></Placemark>
<Placemark><Polygon><LinearRing><coordinates>0,0 1,1 1,0</coordinates></LinearRing></Polygon>
</Placemark></Document></kml>"""


def test_only_int96_timestamps_are_defined_as_utc(tmp_path):
    table = pa.table({"time": [datetime(2024, 1, 31, 13)], "local": ["2024-01-31 08:00"]})
    pa.parquet.write_table(table, tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True)
    pa.parquet.write_table(table, tmp_path / "naive.parquet")
    naive, spark = open_readers(tmp_path)
    assert read_frame(spark)["time"].to_list() == [datetime(2024, 1, 31, 13)]
    assert spark.get_time_zone("time") == "UTC"
    assert spark.get_time_zone("local") is None
    assert naive.get_time_zone("time") is None


@pytest.mark.parametrize("shape", ["plain", "dictionary", "list"])
def test_a_parquet_dictionary_cannot_expand_past_the_limit(tmp_path, monkeypatch, shape):
    # 4 GiB when decoded. The first rows are short, so that a sample would miss it.
    indices = pa.array([0] * 100 + [1] * 4096, pa.int32())
    column = pa.DictionaryArray.from_arrays(indices, ["", "?" * 2**20])
    if shape == "list":
        column = pa.ListArray.from_arrays([0, 1, len(column)], column)
    path = tmp_path / "a.parquet"
    pa.parquet.write_table(pa.table({"geometry": column}), path, store_schema=shape == "dictionary")
    decoded_sizes = [0]
    convert_arrow_array = parquet.convert_arrow_array

    def record_size(array):
        series = convert_arrow_array(array)
        decoded_sizes.append(series.estimated_size())
        return series

    monkeypatch.setattr(parquet, "convert_arrow_array", record_size)
    with pytest.raises(TooBigError, match="expands"):
        read_rows(path)
    assert sum(decoded_sizes) < 2**27


def test_gpx_times_without_a_zone_are_utc(tmp_path):
    point = '<trkpt lat="1" lon="2"><time>2024-01-31T13:00:00</time></trkpt>'
    [reader] = open_readers(write_file(tmp_path / "a.gpx", f"<gpx><trk>{point}</trk></gpx>"))
    assert read_frame(reader)["time"].to_list() == ["2024-01-31T13:00:00"]
    assert reader.get_time_zone("time") == "UTC"


def test_kml_tracks_keep_their_times_and_data(tmp_path):
    line = "LINESTRING (-8.6 41.1, -8.7 41.2)"
    times = '["2024-01-31T13:00:00Z","2024-01-31T13:00:10Z"]'
    assert read_rows(write_file(tmp_path / "a.kml", KML)) == [
        {"trip_id": "a", "driver": "João", "geometry": line, "time": times},
        {"trip_id": "b", "driver": "", "geometry": line, "time": "2024-01-31T14:00:00Z"},
    ]


def test_a_geopackage_gives_its_geometry_and_crs(tmp_path):
    path = tmp_path / "a.gpkg"
    trips = geopandas.GeoDataFrame({"driver": ["João"]}, geometry=[LINE], crs=32629)
    trips.to_file(path, layer="trips")
    trips.assign(geometry=trips.buffer(1)).to_file(path, layer="zones")
    compressed = write_file(tmp_path / "b.gpkg.gz", gzip.compress(path.read_bytes()))
    for reader in open_readers(path, compressed):
        [row] = read_frame(reader).to_dicts()
        assert (row["driver"], shapely.from_wkb(row[reader.geometry])) == ("João", LINE)
        assert pyproj.CRS(reader.crs).to_epsg() == 32629

    trips.rename(columns={"driver": "depot"}).to_file(path, layer="depots")
    with pytest.raises(InputError, match=r"layer 'trips' and .* layer 'depots' could each be"):
        open_readers(path)


@pytest.mark.parametrize("name", ["a.gpkg", "a.xlsx", "a.kml"])
def test_a_file_of_another_type_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=rf"{name}: can't be read"):
        open_readers(write_file(tmp_path / name, '{"type": "FeatureCollection", "features": []}'))


def test_each_sheet_with_the_header_is_a_table(tmp_path):
    sheets = {"Notes": [["Exported by Ana"]], "Mon": [["Title"], [], *SHEET], "Tue": SHEET, "X": []}
    path = write_file(tmp_path / "a.xlsx", build_workbook(sheets, first_row=2, first_column=1))
    stats = IngestStats()
    monday, _ = open_readers(path, stats=stats)
    assert read_rows(path) == FIXES * 2
    assert (monday.columns[0], read_frame(monday)["row_number"].to_list()) == ("", [6, 7])
    assert list(stats.skipped_files.values()) == [[f"{path} sheet 'Notes'"]]


def test_workbook_cells_keep_their_meaning(tmp_path):
    cells = [12345678901, 1372636858620000589, datetime(2024, 2, 1, 8, 30), "#DIV/0!"]
    path = write_file(tmp_path / "a.xlsx", build_workbook({"Log": [cells]}))
    [row] = read_rows(path, allow_headerless=True)
    expected = ["12345678901", "1.37263685862000E+18", "2024-02-01T08:30:00", "#DIV/0!"]
    assert list(row.values()) == expected
