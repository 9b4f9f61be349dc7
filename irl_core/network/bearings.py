"""Directions of travel, in degrees clockwise from north."""

import numpy as np

from irl_core.utils.arrays import Array, Floats


def compute_bearings(start_points: Array, end_points: Array) -> Floats:
    """Return degrees clockwise from north, from 0 to 360, for nearby (lon, lat) rows."""
    lon_differences, lat_differences = (end_points - start_points).T
    east = wrap_degrees(lon_differences) * np.cos(np.radians(start_points[:, 1]))
    return np.asarray(np.degrees(np.arctan2(east, lat_differences)) % 360)


def wrap_degrees(angles: Array) -> Floats:
    """Return the equivalent angles from -180 to 180."""
    return np.asarray((angles + 180) % 360 - 180)
