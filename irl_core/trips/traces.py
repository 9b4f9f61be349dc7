"""Batches of trips, as the readers produce them and the matcher consumes them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from irl_core.utils.arrays import Floats, Ints


class Fixes(NamedTuple):
    """GPS fixes in driving order, as arrays of shape (fix_count,).

    An unknown value is NaN; `lat` and `lon` are always known.
    """

    lat: Floats  # WGS 84 degrees
    lon: Floats
    time: Floats  # Unix seconds, or seconds since any origin if the trip has no departure time
    accuracy: Floats  # metres
    heading: Floats  # degrees clockwise from north


@dataclass(frozen=True)
class TripLabels:
    """The attributes of each trip other than its positions. Each has one item per trip.

    Attributes:
        ids: Trip ids, which need not be unique.
        drivers: The driver id, else the vehicle id, else "".
        departure: Unix seconds; NaN if unknown, or if the trip's times are relative.
        context: The values of the requested context columns, by column name.
        sources: The path of the file that holds the trip's first row, which for a member of an
            archive is the archive's path. It is "" for a data frame, and by default.
    """

    ids: list[str]
    drivers: list[str]
    departure: Floats
    context: dict[str, list[str]] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.sources:
            object.__setattr__(self, "sources", [""] * len(self.ids))


@dataclass(frozen=True)
class Trips:
    """GPS traces. Trip `i` has the fixes `fix_offsets[i]:fix_offsets[i + 1]`, at least one."""

    labels: TripLabels
    fix_offsets: Ints
    fixes: Fixes


@dataclass(frozen=True)
class PrematchedTrips:
    """Trips that another program matched. Trip `i` is `steps[i]`, in driving order."""

    labels: TripLabels
    steps: list[list[str]]
    by_node: bool  # the steps are OSM node ids rather than segment ids
