"""Parsing of positions: coordinate columns, JSON lists, GeoJSON, WKT, WKB, GeoArrow, polylines.

The functions return frames of points, as `irl_core.ingest.coordinates` defines them.
"""

import numpy as np
import polars as pl
import shapely

from irl_core.ingest.coordinates import parse_coordinates
from irl_core.ingest.polyline import decode_polylines
from irl_core.ingest.wkb_validation import parse_wkb
from irl_core.tables.parsing import (
    cast_to_text,
    explode_lists,
    keep_where,
    parse_list_items,
    parse_numbers,
)
from irl_core.utils.arrays import Array, compute_row_indices

_SCHEMA = pl.Schema(
    {"index": pl.UInt32, "x": pl.Float64, "y": pl.Float64, "form": pl.String, "srid": pl.Int32}
)
_NO_SRID = pl.lit(0, pl.Int32)
_GEOJSON_TYPE_PATTERN = r'"type"\s*:\s*"(Multi)?(Point|LineString)"'
_GEOJSON_COORDINATES_PATTERN = r'"coordinates"\s*:\s*(\[[^:}]*\])'
_WKT_PATTERN = r"(?i)^(MULTI)?(POINT|LINESTRING)[ ZM]*[-+.,()\de\s]*$"
_SRID_PATTERN = r"(?i)^SRID=([0-9]{1,9});\s*"


def parse_geometries(cells: pl.Series, polyline_precision: int) -> pl.DataFrame:
    """Return the points of all cells in order, with the `srid` that a cell declares, or 0.

    An unreadable cell has no points, or points with null coordinates.
    """
    if cells.dtype == pl.Binary:
        return _extract_points(parse_wkb(cells))
    text = cast_to_text(cells)
    if cells.dtype.is_nested():
        # GeoArrow's points are structs, which are rewritten here as JSON lists.
        as_lists = text.str.replace_many(
            ['{"x":', '"y":', '"z":', '"m":', "}"], ["[", "", "", "", "]"]
        )
        text = as_lists.zip_with(text.str.contains('{"x":', literal=True), text)

    parts = [pl.DataFrame(schema=_SCHEMA)]
    # An encoded polyline has no digits, while every other form does.
    is_polyline = ~text.str.contains(r"[\d\s]") & (text != "[]")
    if is_polyline.any():
        parts.append(_parse_polylines(keep_where(text, is_polyline), polyline_precision))
    text = keep_where(text, ~is_polyline)

    is_list = text.str.starts_with("[")
    if is_list.any():
        parts.append(_parse_coordinate_lists(keep_where(text, is_list), "list"))
    is_geojson = text.str.starts_with("{")
    if is_geojson.any():
        objects = keep_where(text, is_geojson & text.str.contains(_GEOJSON_TYPE_PATTERN))
        lists = objects.str.extract(_GEOJSON_COORDINATES_PATTERN)
        parts.append(_parse_coordinate_lists(lists, "line"))
    is_well_known = ~is_list & ~is_geojson
    if is_well_known.any():
        text = keep_where(text, is_well_known)
        parts += [_parse_wkt(text), _parse_hex_wkb(text)]
    return _concatenate_in_order(parts)


def parse_coordinate_columns(x_cells: pl.Series, y_cells: pl.Series) -> pl.DataFrame:
    """Return the points of two columns whose cells are coordinates, or equally long lists."""
    points = pl.DataFrame(
        {"x": parse_coordinates(x_cells, "EW"), "y": parse_coordinates(y_cells, "NS")}
    )
    points = points.with_row_index().with_columns(form=pl.lit("point"))
    if not points["x"].has_nulls():
        return points
    x_text = cast_to_text(keep_where(x_cells, points["x"].is_null()))
    y_text = cast_to_text(keep_where(y_cells, points["x"].is_null()))
    has_equal_lengths = x_text.str.count_matches(",") == y_text.str.count_matches(",")
    is_line = x_text.str.starts_with("[") & has_equal_lengths
    x_items = parse_list_items(keep_where(x_text, is_line))
    y_items = parse_list_items(keep_where(y_text, is_line))
    line_points = x_items.select(
        "index",
        x=parse_numbers(x_items["item"]),
        y=parse_numbers(y_items["item"]),
        form=pl.lit("line"),
    )
    return _concatenate_in_order([points.filter(~is_line.fill_null(False)), line_points])


def _concatenate_in_order(parts: list[pl.DataFrame]) -> pl.DataFrame:
    points = pl.concat(parts)
    return points if points["index"].is_sorted() else points.sort("index", maintain_order=True)


def _parse_coordinate_lists(text: pl.Series, line_form: str) -> pl.DataFrame:
    # The text is split rather than decoded as JSON, so that one bad cell does not fail its chunk.
    text = text.str.replace_many(["(", ")"], ["[", "]"])  # Python prints tuples in parentheses
    opening_counts = text.str.count_matches("[", literal=True)
    closing_counts = text.str.count_matches("]", literal=True)
    tuples = explode_lists(keep_where(text, opening_counts == closing_counts).str.split("]"))
    tuples = tuples.with_columns(pl.col("item").str.strip_chars("[, \t\n"))
    tuples = tuples.filter(pl.col("item") != "")
    x_text, y_text, remainder = tuples["item"].str.splitn(",", 3).struct.unnest()
    is_point = (opening_counts == 1).gather(tuples["index"])
    # More values than x, y, z and m make a flat list, whose order is unknown.
    is_flat_list = remainder.str.count_matches(",", literal=True).fill_null(0) > 1
    return tuples.select(
        "index",
        x=keep_where(parse_numbers(x_text), ~is_flat_list),
        y=parse_numbers(y_text),
        form=pl.when(is_point).then(pl.lit("point")).otherwise(pl.lit(line_form)),
        srid=_NO_SRID,
    )


def _parse_polylines(text: pl.Series, precision: int) -> pl.DataFrame:
    offsets, lat, lon, _ = decode_polylines(text.fill_null("").to_list(), precision)
    points = pl.DataFrame({"index": compute_row_indices(offsets), "x": lon, "y": lat})
    return points.with_columns(form=pl.lit("polyline"), srid=_NO_SRID).cast(_SCHEMA)


def _parse_wkt(text: pl.Series) -> pl.DataFrame:
    srids = text.str.extract(_SRID_PATTERN).cast(pl.Int32).fill_null(0)
    text = text.str.replace(_SRID_PATTERN, "").str.replace_all("\N{NO-BREAK SPACE}", " ")
    wkt = keep_where(text, text.str.contains(_WKT_PATTERN)).to_numpy()
    with np.errstate(all="ignore"):
        points = _extract_points(shapely.from_wkt(wkt, on_invalid="ignore"))
    return points.with_columns(srid=srids.gather(points["index"]))


def _parse_hex_wkb(text: pl.Series) -> pl.DataFrame:
    digits = text.str.replace(r"^(\\{1,2}|0)x", "")  # the prefix of PostgreSQL's bytea, or of SQL
    wkb = keep_where(digits, digits.str.starts_with("0")).str.decode("hex", strict=False)
    return _extract_points(parse_wkb(wkb))


def _extract_points(geometries: Array) -> pl.DataFrame:
    coordinates, indices = shapely.get_coordinates(geometries, return_index=True)
    is_point = shapely.get_type_id(geometries)[indices] == shapely.GeometryType.POINT
    points = pl.DataFrame({"index": indices, "x": coordinates[:, 0], "y": coordinates[:, 1]})
    points = points.fill_nan(None).with_columns(
        form=pl.when(pl.Series(is_point)).then(pl.lit("point")).otherwise(pl.lit("line")),
        srid=pl.Series(np.maximum(shapely.get_srid(geometries)[indices], 0)),
    )
    return points.cast(_SCHEMA)
