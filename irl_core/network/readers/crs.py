"""Conversion of a map's coordinates to WGS 84."""

from typing import Any

import numpy as np
from pyproj import Transformer
from pyproj.exceptions import ProjError

from irl_core.errors import InputError
from irl_core.utils.arrays import Floats


def are_valid_degrees(lon: Floats, lat: Floats) -> bool:
    """Return whether all values lie in the ranges of longitude and latitude."""
    return bool(np.all(np.abs(lon) <= 180) and np.all(np.abs(lat) <= 90))


def transform_to_degrees(x: Floats, y: Floats, crs: Any, remedy: str) -> tuple[Floats, Floats]:
    """Return longitude and latitude.

    Raises InputError if `crs` is unknown, or, with `remedy`, if a point is out of its range.
    """
    try:
        lon, lat = Transformer.from_crs(crs, "epsg:4326", always_xy=True).transform(x, y)
    except ProjError as error:
        raise InputError(f"unknown `crs` ({error})") from error
    if not are_valid_degrees(lon, lat):
        raise InputError(f"some coordinates are no place on Earth in {crs}; {remedy}")
    return lon, lat
