"""The same 40 trips in every supported file format and layout."""

import bz2
import gzip
import json
import lzma
from datetime import UTC, datetime

import geopandas
import polars as pl
import pyarrow as pa
import pyproj
import shapely

from tests.support.trip_files import (
    build_fix_rows,
    build_trip_rows,
    encode_polyline,
    generate_trips,
)

TRIPS = generate_trips()
FIXES = build_fix_rows(TRIPS)
CSV = FIXES.write_csv()
UTC_TIME = pl.from_epoch("time").dt.replace_time_zone("UTC")
LISBON_TIME = UTC_TIME.dt.convert_time_zone("Europe/Lisbon")
COORDINATE_LISTS = [list(map(list, zip(trip.lon, trip.lat, strict=True))) for trip in TRIPS]
LINES = [shapely.LineString(pairs) for pairs in COORDINATE_LISTS]
TRIP_LABELS = build_trip_rows(TRIPS).select(
    "trip_id", "driver_id", start_time=pl.col("time").list.first()
)
GEO_POINTS = geopandas.GeoDataFrame(
    FIXES.drop("lat", "lon").to_pandas(),
    geometry=shapely.points(FIXES.select("lon", "lat").to_numpy()),
    crs=4326,
)
GEO_LINES = geopandas.GeoDataFrame(TRIP_LABELS.to_pandas(), geometry=LINES, crs=4326)
NESTED_FIXES = FIXES.group_by("trip_id", "driver_id", maintain_order=True).agg(
    start_time=pl.col("time").first(), points=pl.struct("lat", "lon", time=UTC_TIME)
)
PROJECTED_LINES = GEO_LINES.to_crs(32629).geometry.to_numpy()
E7_FIXES = FIXES.with_columns((pl.col("lat", "lon") * 1e7).round().cast(pl.Int64))
INTERVAL_OPTION = {"interval": 15}
COLUMN_POSITIONS = {"trip": 1, "driver": 2, "lat": 3, "lon": 4, "time": "5"}


def format_iso(time):
    return datetime.fromtimestamp(time, UTC).isoformat()


def format_csv_with_times(time, **columns):
    return FIXES.with_columns(time=time, **columns).write_csv()


def format_csv_with_lines(cells, name="geometry"):
    return TRIP_LABELS.with_columns(pl.Series(name, list(cells))).write_csv()


def format_projected_csv():
    transformer = pyproj.Transformer.from_crs(4326, 32629, always_xy=True)
    x, y = transformer.transform(FIXES["lon"].to_numpy(), FIXES["lat"].to_numpy())
    return FIXES.drop("lat", "lon").with_columns(easting=x, northing=y).write_csv()


def format_gpx():
    tracks = (
        f"<trk><name>{trip.id}</name><extensions><a:driver>{trip.driver}</a:driver></extensions>"
        + "<trkseg>\n"
        + "".join(
            f'<trkpt lat="{lat}" lon="{lon}"><name>p</name>'
            f"<time>{format_iso(time)}</time></trkpt>\n"
            for lat, lon, time in zip(*trip[2:], strict=True)
        )
        + "</trkseg></trk>"
        for trip in TRIPS
    )
    return f'<gpx xmlns:a="urn:a"><wpt lat="1" lon="1"/>{"".join(tracks)}</gpx>'


def iterate_features():
    for trip, line in zip(TRIPS, LINES, strict=True):
        properties = {"driver": trip.driver, "coordTimes": [format_iso(time) for time in trip.time]}
        geometry = line.__geo_interface__
        yield {"type": "Feature", "id": trip.id, "properties": properties, "geometry": geometry}


def iterate_trace_records():
    for trip in TRIPS:
        fixes = [
            dict(zip(("lat", "lon", "time"), fix, strict=True))
            for fix in zip(*trip[2:], strict=True)
        ]
        yield {"id": trip.id, "vehicle": {"id": trip.driver}, "trace": {"points": fixes}}


def encode_parquet(frame, **options):
    buffer = pa.BufferOutputStream()
    (frame.to_pandas() if isinstance(frame, pl.DataFrame) else frame).to_parquet(buffer, **options)
    return buffer.getvalue().to_pybytes()


# The content of each file, and the options that it needs.
SAMPLE_FILES = {
    "plain.csv": (CSV, {}),
    "tabs.tsv": (FIXES.write_csv(separator="\t"), {}),
    "pipes.txt": (FIXES.write_csv(separator="|"), {}),
    "decimal-commas.csv": (FIXES.write_csv(separator=";", decimal_comma=True), {}),
    "quoted-decimal-commas.csv": (FIXES.write_csv(decimal_comma=True), {}),
    "bom-crlf.CSV": ("\ufeff" + CSV.replace("\n", "\r\n"), {}),
    "old-mac.csv": (CSV.replace("\n", "\r").rstrip(), {}),
    "empty-rows.csv": (CSV.replace("\n", "\n\n,,,,\n  \n"), {}),
    "title.csv": ('sep=,\n"Fleet export, July"\nLatitude of depot,41.1\n\n' + CSV, {}),
    "spaced.csv": (FIXES.write_csv(quote_style="always").replace(",", ", "), {}),
    "rows-end-in-comma.csv": (CSV.replace("\n", ",\n").replace(",\n", "\n", 1), {}),
    "header-ends-in-comma.csv": (CSV.replace("\n", ",\n", 1), {}),
    "notes.csv": (FIXES.with_columns(note=pl.lit('a, "b"\nc')).write_csv(), {}),
    "inches.csv": (CSV.replace("\n", ',17" wheel\n'), {}),
    "latin-1.csv": (CSV.replace("\n", ",São João\n").encode("latin-1"), {"encoding": "latin-1"}),
    "positions.csv": (FIXES.write_csv(include_header=False), {"columns": COLUMN_POSITIONS}),
    "positions-with-header.csv": (CSV, {"columns": COLUMN_POSITIONS}),
    "spaces.txt": (
        FIXES.write_csv(include_header=False, separator=" "),
        {"columns": COLUMN_POSITIONS},
    ),
    "e7.csv": (E7_FIXES.rename({"lat": "latitudeE7", "lon": "longitudeE7"}).write_csv(), {}),
    "scaled.csv": (E7_FIXES.write_csv(), {"coordinate_scale": 1e7}),
    "hemispheres.csv": (
        FIXES.with_columns(
            lat=pl.format("{}N", "lat"), lon=pl.format("W {}°", -pl.col("lon"))
        ).write_csv(),
        {},
    ),
    "bytea.csv": (format_csv_with_lines(f"\\x{line.wkb.hex()}" for line in LINES), INTERVAL_OPTION),
    "ewkt.csv": (
        format_csv_with_lines(f"SRID=32629;{line.wkt}" for line in PROJECTED_LINES),
        INTERVAL_OPTION,
    ),
    "ewkb.csv": (
        format_csv_with_lines(
            shapely.to_wkb(shapely.set_srid(PROJECTED_LINES, 32629), hex=True, include_srid=True)
        ),
        INTERVAL_OPTION,
    ),
    "wkt-with-time-list.csv": (
        build_trip_rows(TRIPS)
        .select("trip_id", "driver_id", pl.col("time").cast(pl.List(pl.String)).list.join(","))
        .with_columns(geom=pl.Series([line.wkt for line in LINES]))
        .write_csv(separator=";"),
        {},
    ),
    "words.csv": ("Trip ID,TAXI_ID,Latitude (°),LNG,TimeStamp" + CSV[CSV.index("\n") :], {}),
    "custom-names.csv": (
        "a,b,c,d,e" + CSV[CSV.index("\n") :],
        {"columns": {"trip": "a", "driver": "b", "lat": "C", "lon": "d", "time": "e"}},
    ),
    "newest-first.csv": (FIXES.sort("time", descending=True).write_csv(), {}),
    "interleaved.csv": (FIXES.sort("time").write_csv(), {}),
    "driver-once.csv": (
        FIXES.with_columns(pl.when(pl.col("trip_id").is_last_distinct()).then("driver_id"))
        .sort("time")
        .write_csv(),
        {},
    ),
    "float-ids.csv": (FIXES.cast({"trip_id": pl.Float64}).write_csv(), {}),
    "twice.csv": (pl.concat([FIXES, FIXES]).write_csv(), {}),
    "milliseconds.csv": (format_csv_with_times(pl.col("time") * 1000), {}),
    "nanoseconds.csv": (format_csv_with_times(pl.col("time") * 10**9), {}),
    "iso-z.csv": (format_csv_with_times(UTC_TIME.dt.strftime("%FT%T%.3fZ")), {}),
    "iso-offset.csv": (
        format_csv_with_times(LISBON_TIME.dt.strftime("%FT%T%:z")),
        {"time_zone": "Asia/Tokyo"},
    ),
    "postgres.csv": (format_csv_with_times(LISBON_TIME.dt.strftime("%F %T+01")), {}),
    "local.csv": (
        format_csv_with_times(LISBON_TIME.dt.strftime("%F %T")),
        {"time_zone": "Europe/Lisbon"},
    ),
    "compact.csv": (format_csv_with_times(UTC_TIME.dt.strftime("%Y%m%d%H%M%S")), {}),
    "day-first.csv": (format_csv_with_times(UTC_TIME.dt.strftime("%d.%m.%y %T")), {}),
    "month-first.csv": (format_csv_with_times(UTC_TIME.dt.strftime("%-m/%-d/%Y %-I:%M:%S %p")), {}),
    "month-name.csv": (format_csv_with_times(UTC_TIME.dt.strftime("%a, %d %b %Y %T GMT")), {}),
    "date-and-time.csv": (
        format_csv_with_times(UTC_TIME.dt.time(), date=UTC_TIME.dt.strftime("%d/%m/%Y")),
        {},
    ),
    "plain-date.csv": (
        format_csv_with_times(UTC_TIME.dt.time(), date=UTC_TIME.dt.strftime("%Y%m%d")),
        {},
    ),
    "projected.csv": (format_projected_csv(), {"crs": "EPSG:32629"}),
    "gzip.csv.gz": (gzip.compress(CSV.encode()), {}),
    "bzip.csv.bz2": (bz2.compress(CSV.encode()), {}),
    "lzma.csv.xz": (lzma.compress(CSV.encode()), {}),
    "zstd.csv.zst": (pa.compress(CSV.encode(), "zstd", asbytes=True), {}),
    "json-list.csv": (format_csv_with_lines(map(json.dumps, COORDINATE_LISTS)), INTERVAL_OPTION),
    "porto.csv": (
        format_csv_with_lines(map(json.dumps, COORDINATE_LISTS), "POLYLINE").replace(
            "start_time", "TIMESTAMP"
        ),
        {},
    ),
    "wkt.csv": (format_csv_with_lines(line.wkt for line in LINES), INTERVAL_OPTION),
    "wkt-points.csv": (GEO_POINTS.to_csv(index=False), {}),
    "hex-wkb.csv": (format_csv_with_lines(line.wkb_hex for line in LINES), INTERVAL_OPTION),
    "two-part-wkb.csv": (
        format_csv_with_lines(
            shapely.force_3d(shapely.MultiLineString([pairs[:3], pairs[3:]])).wkb_hex
            for pairs in COORDINATE_LISTS
        ),
        INTERVAL_OPTION,
    ),
    "polyline.csv": (
        format_csv_with_lines(encode_polyline(trip.lat, trip.lon) for trip in TRIPS),
        INTERVAL_OPTION,
    ),
    "polyline6.csv": (
        format_csv_with_lines(encode_polyline(trip.lat, trip.lon, 6) for trip in TRIPS),
        INTERVAL_OPTION | {"polyline_precision": 6},
    ),
    "fixes.parquet": (encode_parquet(FIXES.with_columns(time=LISBON_TIME)), {}),
    "dates.parquet": (
        encode_parquet(FIXES.with_columns(time=UTC_TIME.dt.time(), date=UTC_TIME.dt.date())),
        {},
    ),
    "packed.parquet.gz": (gzip.compress(encode_parquet(FIXES)), {}),
    "lists.parquet": (
        encode_parquet(build_trip_rows(TRIPS).with_columns(geom=pl.Series(COORDINATE_LISTS))),
        {},
    ),
    "structs.parquet": (encode_parquet(NESTED_FIXES), {}),
    "list-columns.parquet": (encode_parquet(build_trip_rows(TRIPS)), {}),
    "points.geoparquet": (encode_parquet(GEO_POINTS.to_crs(3763).rename_geometry("where")), {}),
    "lines.geoparquet": (encode_parquet(GEO_LINES), INTERVAL_OPTION),
    "arrow-lines.parquet": (
        encode_parquet(GEO_LINES, geometry_encoding="geoarrow"),
        INTERVAL_OPTION,
    ),
    "arrow-points.parquet": (encode_parquet(GEO_POINTS, geometry_encoding="geoarrow"), {}),
    "tracks.gpx": (format_gpx(), {}),
    "tracks.gpx.gz": (gzip.compress(format_gpx().encode()), {}),
    "points.geojson": ("\ufeff" + GEO_POINTS.to_json(), {}),
    "projected.geojson": (GEO_LINES.to_crs(32629).to_json(), INTERVAL_OPTION),
    "lines.geojson": (json.dumps({"features": list(iterate_features())}, indent=1), {}),
    "lines.geojsonl": ("\n".join(map(json.dumps, iterate_features())), {}),
    "fixes.jsonl": (FIXES.write_ndjson(), {}),
    "nan.jsonl": (FIXES.write_ndjson().replace("}", ', "accuracy": NaN}'), {}),
    "fixes.json": (FIXES.write_json(), {}),
    "json-lines.json": (FIXES.write_ndjson(), {}),
    "traces.jsonl": ("\n\n".join(map(json.dumps, iterate_trace_records())), {}),
}
