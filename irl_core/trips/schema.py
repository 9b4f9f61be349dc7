"""The stored form of matched trips."""

from pathlib import Path

from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.routes import Routes
from irl_core.utils.archive import Document, read_archive
from irl_core.utils.schema import Schema

_KIND = "trips file"
_ROUTES = Schema(Routes, offsets="offsets", segment="segment", turn="turn")
_DEMONSTRATIONS = Schema(
    Demonstrations,
    fingerprint="fingerprint",
    driver="driver",
    departure="departure",
    context="context",
    end_observed="end_observed",
    gps_noise_m="gps_noise_m",
    duration="duration",
    route_offsets="route_offsets",
    entry_seconds="entry_seconds",
    routes=("routes", _ROUTES),
)


def encode_demonstrations(trips: Demonstrations) -> Document:
    """Return the stored form of `trips`. It has `off_map_end` only if some trip leaves the map."""
    document = _DEMONSTRATIONS.encode(trips)
    if trips.leaves_map.any():
        document["off_map_end"] = trips.off_map_end
    return document


def decode_demonstrations(document: Document) -> Demonstrations:
    """Return the trips of `document`: the inverse of `encode_demonstrations`."""
    if "off_map_end" in document:
        return _DEMONSTRATIONS.decode(document, off_map_end=document["off_map_end"])
    return _DEMONSTRATIONS.decode(document)


def read_demonstrations(path: Path) -> Demonstrations:
    """Read a file of demonstrations alone. Raises InputError if it does not hold them."""
    return read_archive(path, _KIND, decode_demonstrations)
