"""Conversion of a file's coordinates to WGS 84 degrees.

A frame of points has `index`, the row of the chunk that the point came from; `x` and `y`, which
point east and north; and `form`, which is "point" if the row holds one fix, and otherwise says
how the line was written: "list", "polyline" or "line".
"""

import re
from functools import lru_cache
from typing import Any

import polars as pl
import pyproj

from irl_core.errors import InputError
from irl_core.ingest.coordinate_diagnosis import CoordinateDiagnosis, diagnose_coordinates
from irl_core.ingest.options import ReadOptions
from irl_core.tables.parsing import keep_where, normalize_name, parse_numbers

IS_IN_RANGE = (pl.col("y").abs() <= 90) & (pl.col("x").abs() <= 180)
_MAX_DIAGNOSED_POINTS = 100_000
_WGS84_SRID = 4326
# Degrees with a hemisphere letter on either side, and optional minutes and seconds.
_HEMISPHERE_PATTERN = (
    r"^(?<prefix>[NSEW])?\s*(?<degrees>[\d.,]+)\s*(?:[°º]\s*"
    r"(?:(?<minutes>[\d.,]+)\s*['\u2032\u2019]\s*(?:(?<seconds>[\d.,]+)\s*(?:[\x22\u2033\u201d]|'')\s*)?)?)?"
    r"(?<suffix>[NSEW])?$"
)


def create_transformer(crs: Any, origin: str) -> pyproj.Transformer | None:
    """Return the transformation from `crs` to WGS 84, or None if `crs` is None.

    Its first axis points east and its second north, as in GeoParquet, whatever `crs` defines.

    Raises:
        InputError: `crs` is unknown, or neither geographic nor projected. The message starts with
            `origin`.
    """
    if crs is None:
        return None
    try:
        system = pyproj.CRS.from_user_input(crs)
        if system.is_projected or system.is_geographic:
            return pyproj.Transformer.from_crs(system, "OGC:CRS84", always_xy=True)
    except pyproj.exceptions.ProjError:
        pass
    raise InputError(
        f"{origin}: the coordinate reference system is unknown, or is neither geographic nor "
        'projected; pass one such as `crs="EPSG:32629"`'
    )


def transform_points(points: pl.DataFrame, transformer: pyproj.Transformer | None) -> pl.DataFrame:
    """Return `points` in degrees. Encoded polylines are in degrees by definition, and are kept."""
    if transformer is None or points.is_empty():
        return points
    x, y = transformer.transform(points["x"].to_numpy(), points["y"].to_numpy())
    has_position = pl.col("x").is_not_null() & pl.col("y").is_not_null()
    is_transformed = has_position & (pl.col("form") != "polyline")
    return points.with_columns(
        x=pl.when(is_transformed).then(pl.Series(x)).otherwise("x"),
        y=pl.when(is_transformed).then(pl.Series(y)).otherwise("y"),
    )


def transform_points_by_srid(
    points: pl.DataFrame, default_transformer: pyproj.Transformer | None, file_name: str
) -> pl.DataFrame:
    """Return `points` in degrees, each from the EPSG code in `srid`, or by default if that is 0."""
    if not (points["srid"] != 0).any():
        return transform_points(points, default_transformer)
    parts = []
    for part in points.partition_by("srid"):
        srid = part["srid"][0]
        transformer = _create_srid_transformer(srid, file_name) if srid else default_transformer
        parts.append(transform_points(part, transformer))
    return pl.concat(parts).sort("index", maintain_order=True)


@lru_cache(maxsize=16)
def _create_srid_transformer(srid: int, file_name: str) -> pyproj.Transformer | None:
    if srid == _WGS84_SRID:
        return None
    return create_transformer(f"EPSG:{srid}", f"{file_name}, SRID {srid}")


def get_coordinate_scale(column_name: str, options: ReadOptions) -> float:
    """Return the divisor of a coordinate column: the option, or 10^7 for a name like `latE7`."""
    if options.coordinate_scale:
        return options.coordinate_scale
    match = re.search(r"e([567])$", normalize_name(column_name))
    return 10.0 ** int(match[1]) if match else 1.0


def parse_coordinates(cells: pl.Series, hemispheres: str) -> pl.Series:
    """Return the numbers in `cells`, and null where a cell is unreadable.

    `hemispheres` is "NS" or "EW": the letters that mark a positive and a negative coordinate.
    """
    numbers = parse_numbers(cells)
    if cells.dtype != pl.String or numbers.null_count() == cells.null_count():
        return numbers
    text = keep_where(cells, numbers.is_null()).str.strip_chars().str.to_uppercase()
    parts = text.str.extract_groups(_HEMISPHERE_PATTERN).struct.unnest()
    degrees = parse_numbers(parts["degrees"])
    degrees += parse_numbers(parts["minutes"].fill_null("0")) / 60
    degrees += parse_numbers(parts["seconds"].fill_null("0")) / 3600
    letters = parts["prefix"].fill_null("") + parts["suffix"].fill_null("")
    signs = letters.replace_strict(list(hemispheres), [1.0, -1.0], default=None)
    return numbers.fill_null(degrees * signs)


def diagnose_range(
    points: pl.DataFrame, options: ReadOptions
) -> tuple[int, CoordinateDiagnosis] | None:
    """Return a point's `index` and the likely cause if most distinct positions are out of range."""
    # A device without a fix repeats one impossible position, which says nothing about the file.
    positions = points.head(_MAX_DIAGNOSED_POINTS).drop_nulls()
    positions = positions.unique(["x", "y"], maintain_order=True)
    outside = positions.filter(~IS_IN_RANGE)
    if len(outside) < 2 or 2 * len(outside) <= len(positions):
        return None
    is_polyline = outside["form"][0] == "polyline"
    if options.crs and not is_polyline:
        diagnosis = CoordinateDiagnosis(
            f'they do not fit `crs="{options.crs}"`', "check the system and the order of the axes"
        )
    else:
        diagnosis = diagnose_coordinates(
            outside["y"].to_numpy(),
            outside["x"].to_numpy(),
            polyline_precision=options.polyline_precision if is_polyline else None,
        )
    return outside["index"][0], diagnosis
