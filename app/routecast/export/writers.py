"""Conversion of result tables to GeoPandas and to files, which are written atomically."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import orjson
import polars as pl
import pyarrow.parquet as pq
import shapely

from irl_core.errors import InputError
from irl_core.tables.ingest_stats import RecordUnit
from irl_core.utils.atomic_write import write_atomically

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_GEOPARQUET_METADATA = {
    "version": "1.1.0",
    "primary_column": "geometry",
    "columns": {"geometry": {"encoding": "WKB", "geometry_types": []}},
}
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def convert_to_geodataframe(table: pl.DataFrame) -> GeoDataFrame:
    """Return `table` in WGS 84. Raises InputError if it has no geometry or coordinates."""
    import geopandas

    attributes = table.drop("geometry", strict=False).to_pandas()
    return geopandas.GeoDataFrame(attributes, geometry=_decode_geometries(table), crs=4326)


def write_tables(path: Path, tables: Iterable[pl.DataFrame]) -> None:
    """Write one or more batches of rows in the format that the suffix of `path` names.

    Raises:
        InputError: The suffix is unknown, or the file can't be written.
    """
    writers = {
        ".parquet": _write_parquet,
        ".geojson": write_geojson,
        ".gpkg": _write_geopackage,
        ".csv": _write_csv,
    }
    if path.suffix.lower() not in writers:
        raise InputError(f"{path}: the name must end in {' or '.join(writers)}")
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        writers[path.suffix.lower()](file, iter(tables))


def write_geojson(file: BinaryIO, tables: Iterable[pl.DataFrame]) -> None:
    """Write a FeatureCollection with one feature, on its own line, for each row."""
    file.write(b'{"type":"FeatureCollection","features":[')
    separator = b"\n"
    for table in tables:
        geometries = shapely.to_geojson(_decode_geometries(table))
        rows = _format_datetimes(table.drop("geometry", strict=False)).iter_rows(named=True)
        for geometry, properties in zip(geometries, rows, strict=True):
            feature = {
                "type": "Feature",
                "properties": properties,
                "geometry": orjson.Fragment(geometry) if geometry else None,
            }
            file.write(separator + orjson.dumps(feature))
            separator = b",\n"
    file.write(b"\n]}\n")


def open_dropped_log(path: Path) -> Callable[[RecordUnit, str, Sequence[str]], None]:
    """Start a CSV file, and return a callback that appends dropped rows or trips to it.

    The file is not written atomically, so that it explains a run that fails.
    """

    def write_rows(mode: str, rows: Iterable[Sequence[str]]) -> None:
        try:
            with path.open(mode, newline="", encoding="utf-8") as file:
                csv.writer(file).writerows(rows)
        except OSError as error:
            raise InputError(f"{path}: can't be written ({error.strerror})") from error

    def append_dropped(unit: RecordUnit, reason: str, names: Sequence[str]) -> None:
        kind = unit.removesuffix("s")
        write_rows("a", ((kind, _escape_formula(name), _escape_formula(reason)) for name in names))

    write_rows("w", [("kind", "name", "reason")])
    return append_dropped


def _write_parquet(file: BinaryIO, tables: Iterator[pl.DataFrame]) -> None:
    first_table = next(tables).to_arrow()
    schema = first_table.schema
    if "geometry" in schema.names:
        schema = schema.with_metadata({"geo": orjson.dumps(_GEOPARQUET_METADATA)})
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table.to_arrow())


def _write_geopackage(file: BinaryIO, tables: Iterator[pl.DataFrame]) -> None:
    content = io.BytesIO()
    frame = convert_to_geodataframe(_join_string_lists(pl.concat(tables)))
    frame.to_file(content, driver="GPKG", layer="routecast")
    file.write(content.getbuffer())


def _write_csv(file: BinaryIO, tables: Iterator[pl.DataFrame]) -> None:
    escaped_strings = pl.col(pl.String).map_elements(_escape_formula, pl.String)
    for index, table in enumerate(tables):
        attributes = _join_string_lists(table.drop("geometry", strict=False))
        attributes = _format_datetimes(attributes.with_columns(escaped_strings))
        attributes.rename(_escape_formula).write_csv(file, include_header=index == 0)


def _decode_geometries(table: pl.DataFrame) -> Any:
    """Return Shapely geometries from the WKB in `geometry`, or else from `lat` and `lon`."""
    if "geometry" in table.columns:
        return shapely.from_wkb(table["geometry"].to_numpy())
    if {"lat", "lon"} <= set(table.columns):
        return shapely.points(table["lon"], table["lat"])
    raise InputError("this table has no geometry; use `to_pandas`, or save it as .csv or .parquet")


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe where a spreadsheet would evaluate `text` as a formula."""
    return "'" + text if text.startswith(_FORMULA_PREFIXES) else text


def _format_datetimes(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(pl.col(pl.Datetime("ms", "UTC")).dt.strftime("%Y-%m-%dT%H:%M:%S%.fZ"))


def _join_string_lists(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(pl.col(pl.List(pl.String)).list.join(" "))
