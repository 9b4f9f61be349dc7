"""A store with its config file and inbox, and trips on a tiny map to deliver to it."""

from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import fsspec
import numpy as np

import routecast
from irl_core.trips.context import compute_driver_key
from irl_core.utils.progress import ignore_progress
from routecast.storage.model_store import Store
from routecast.storage.trip_store import IS_QUARANTINED, TripStore
from routecast.workflows.simulate import get_demo_map_path
from tests.support.drawing import build_osm_xml, to_lat_lon

DAY_S = 86_400
FIRST_DAY_S = 1_709_280_000  # 2024-03-01 08:00 UTC

_PICTURE = """
    a-------b-------c
    |       |       |
    d-------e-------f
"""
_WAYS = "abc", "def", "ad", "be", "cf"
_SCALE = 4
_NODE_POSITIONS = {  # metres east and north
    name: np.array([800.0 * (index % 3), -400.0 * (index // 3)])
    for index, name in enumerate("abcdef")
}
_ROUTES = "abcf", "adef", "abef", "cbad", "fedab", "debc", "feba"
_FIXES_PER_SEGMENT = 4
_FIX_INTERVAL_S = 15


def write_tiny_map(path, ways=_WAYS):
    path.write_text(build_osm_xml(_PICTURE, list(ways), scale=_SCALE))
    return path


@dataclass(frozen=True)
class Trip:
    """A trip on the tiny map. `seed` decides its route and its GPS noise."""

    trip_id: str
    driver: str
    departure_s: int | None
    seed: int
    fix_limit: int | None = None
    weather: str = "dry"

    def format_rows(self):
        rng = np.random.default_rng(self.seed)
        nodes = [_NODE_POSITIONS[name] for name in _ROUTES[self.seed % len(_ROUTES)]]
        fractions = (np.arange(_FIXES_PER_SEGMENT) + 0.5) / _FIXES_PER_SEGMENT
        positions = [
            start + fraction * (end - start) + rng.normal(0, 4, 2)
            for start, end in pairwise(nodes)
            for fraction in fractions
        ]
        for index, position in enumerate(positions[: self.fix_limit]):
            lat, lon = to_lat_lon(position)
            yield {
                "trip_id": self.trip_id,
                "driver_id": self.driver,
                "lat": f"{lat:.6f}",
                "lon": f"{lon:.6f}",
                "time": self.departure_s and self.departure_s + _FIX_INTERVAL_S * index,
                "weather": self.weather,
            }


def build_trips(day, trip_count=8, **changes):
    """Return one day's trips. Their ids are 0, 1, 2 and so on, as on every other day."""
    trips = [
        Trip(
            trip_id=str(index),
            driver=f"cab-{index % 4}",
            departure_s=FIRST_DAY_S + day * DAY_S + 97 * index + 1,
            seed=1000 * day + index,
        )
        for index in range(trip_count)
    ]
    return [replace(trip, **changes) for trip in trips]


def format_csv(trips, omitted_columns=()):
    rows = [row for trip in trips for row in trip.format_rows()]
    columns = [
        name for name in rows[0] if name not in omitted_columns and rows[0][name] is not None
    ]
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


@dataclass
class Deployment:
    """With a `url`, the inbox and the store are below it rather than in `directory`."""

    directory: Path
    url: str | None = None

    def configure(self, *lines, map_path=None):
        self.inbox.mkdir(parents=True, exist_ok=True)
        required_lines = (
            f"map = '{map_path or get_demo_map_path()}'",
            f"trips = '{self.url}/inbox'" if self.url else "trips = 'inbox'",
            f"store = '{self.url}/models'" if self.url else "store = 'models'",
        )
        self.config.write_text("\n".join([*required_lines, *lines]))
        return self

    def configure_tiny(self, *lines):
        self.directory.mkdir(parents=True, exist_ok=True)
        return self.configure(*lines, map_path=write_tiny_map(self.map_path).name)

    @property
    def config(self):
        return self.directory / "routecast.toml"

    @property
    def map_path(self):
        return self.directory / "map.osm"

    @property
    def inbox(self):
        return self.directory / "inbox"

    @property
    def store_location(self):
        return f"{self.url or self.directory}/models"

    @property
    def store(self):
        return Store.at(self.store_location)

    def get_source(self, name):
        return f"{self.url or self.directory}/inbox/{name}"

    def deliver(self, name, trips, omitted_columns=()):
        filesystem, path = fsspec.core.url_to_fs(self.get_source(name))
        if not self.url:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        filesystem.pipe_file(path, format_csv(trips, omitted_columns).encode())
        return self.get_source(name)

    def delete(self, name):
        filesystem, path = fsspec.core.url_to_fs(self.get_source(name))
        filesystem.rm_file(path)

    def retrain(self, progress=ignore_progress, **keywords):
        return routecast.retrain(self.config, progress=progress, **keywords)

    def load_live_model(self):
        store = self.store
        return store.load(store.get_live_version())

    def count_trained_trips(self):
        store = self.store
        return store.describe(store.get_live_version())["data"]["trips"]["used"]

    def read_catalog(self):
        return TripStore(self.store).history.filter(~IS_QUARANTINED).catalog

    def list_stored_trips(self):
        """Return the stored trips in the form of `summarize_trips`."""
        return sorted(self.read_catalog().select("departure_s", "driver", "point_count").rows())


def summarize_trips(trips):
    """Return the sorted departure, driver key and fix count of `trips`."""
    return sorted(
        (trip.departure_s or 0, compute_driver_key(trip.driver), len(list(trip.format_rows())))
        for trip in trips
    )
