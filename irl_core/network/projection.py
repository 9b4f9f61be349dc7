"""The local map projection in which a network's distances and angles are measured."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pyproj import Proj

from irl_core.utils.arrays import Floats


@dataclass(frozen=True)
class LocalProjection:
    """An oblique stereographic projection centred on `lat`, `lon` (WGS 84 degrees).

    It is conformal, and its scale error is below 0.2% within 500 km of the centre.
    """

    lat: float
    lon: float

    @classmethod
    def around(cls, lat: Floats, lon: Floats) -> LocalProjection:
        """Return the projection centred on the points, which may straddle the antimeridian."""
        circular_mean_lon = np.angle(np.exp(1j * np.radians(lon)).mean(), deg=True)
        return cls(round(float(lat.mean()), 2), round(float(circular_mean_lon), 2))

    @cached_property
    def _proj(self) -> Proj:
        return Proj(proj="sterea", lat_0=self.lat, lon_0=self.lon, ellps="WGS84")

    def project(self, lat: Floats, lon: Floats) -> tuple[Floats, Floats]:
        """Return x and y, in metres east and north of the centre."""
        x, y = self._proj.transform(lon, lat)
        return np.atleast_1d(x), np.atleast_1d(y)

    def project_point(self, lat: float, lon: float) -> tuple[float, float]:
        """Return x and y of one point, several times faster than `project` on arrays of one."""
        return self._proj.transform(lon, lat)

    def unproject(self, x: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return latitude and longitude in degrees: the inverse of `project`."""
        lon, lat = self._proj.transform(x, y, direction="INVERSE")
        return np.atleast_1d(lat), np.atleast_1d(lon)
