"""Adoption of the trips files of a format 1 store, whose routes index the map of some model."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import unquote

import numpy as np

from irl_core.errors import InputError
from irl_core.models.metadata import TripSources
from irl_core.network.network import Network
from irl_core.trips.context import compute_driver_key
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.schema import read_demonstrations
from irl_core.utils.executor import LOCAL_EXECUTOR
from irl_core.utils.hashing import compute_digest
from routecast.storage import layout
from routecast.storage.model_store import Store
from routecast.storage.trip_keys import build_catalog
from routecast.storage.trip_table import PortableTrips, TripTable

_DRIVER_DIRECTORY = re.compile(r"/driver(?:_?id)?=([^/]+)/", re.IGNORECASE)


def format_unknown_source(path: str) -> str:
    """Return the source name that adopted trips have if only a hash of their `path` survives."""
    return f"unknown-{compute_digest(path)}"


class TripAdopter:
    """Converts trips files. A file's key is `<hash of its source path>-<hash of its content>`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._networks: dict[str, Network] = {}  # by map digest or version
        self.version_sources: dict[str, TripSources] = {}  # oldest first
        self._map_names: dict[str, str] = {}  # by version
        for version in store.versions():
            with suppress(InputError):
                header = store.read_header(version)
                self.version_sources[version] = header.sources
                self._map_names[version] = header.metadata.map_digest or version
        paths = store.read_json(layout.FILE_MANIFEST).get("stamps", {})
        self._source_paths = {format_unknown_source(path): path for path in paths}

    def sort_files(self, names: list[str]) -> list[str]:
        """Return `names` by the last version that used each, and those of no version last."""
        ranks = {
            key: rank
            for rank, sources in enumerate(self.version_sources.values())
            for key in sources.keys
        }
        unused_rank = len(self.version_sources)
        return sorted(names, key=lambda name: ranks.get(PurePosixPath(name).stem, unused_rank))

    def read_file(self, name: str) -> TripTable:
        """Return the trips of the file `name`.

        Raises:
            InputError: The file is corrupt, or no intact model has the map of its routes.
        """
        path = self._store.fetch_file(name)
        trips = read_demonstrations(path)
        if not trips.trip_count:
            return TripTable()
        for network in self._iterate_networks(path.stem):
            if _is_on_network(trips, network):
                source = f"unknown-{path.stem.partition('-')[0]}"
                source = self._source_paths.get(source, source)
                drivers = np.where(trips.driver != 0, trips.driver, _parse_driver_key(source))
                catalog = build_catalog(trips, network, source=source, driver=drivers)
                return TripTable.from_trips(
                    LOCAL_EXECUTOR.store_value(catalog),
                    LOCAL_EXECUTOR.store_value(PortableTrips(trips, network.segment_keys)),
                )
        raise InputError(f"{path}: no intact model has the map on which these trips were matched")

    def _iterate_networks(self, key: str) -> Iterator[Network]:
        """Yield the networks of the intact versions, first of those that were trained on `key`."""
        versions = list(reversed(self.version_sources))
        versions.sort(key=lambda version: key not in self.version_sources[version].keys)
        for version in versions:
            map_name = self._map_names[version]
            if map_name not in self._networks:
                with suppress(InputError):
                    self._networks[map_name] = self._store.load(version).network
            if map_name in self._networks:
                yield self._networks[map_name]


def _parse_driver_key(path: str) -> int:
    """Return the key of the driver that a directory of `path` names, which format 1 ignored."""
    match = _DRIVER_DIRECTORY.search(path)
    return compute_driver_key(unquote(match[1])) if match else 0


def _is_on_network(trips: Demonstrations, network: Network) -> bool:
    """Return whether each stored turn index leads to its stored segment in `network`."""
    routes = trips.routes
    if routes.turn.max() >= len(network.turn_segment):
        return False
    is_turn = routes.turn >= 0
    enters_segment = network.turn_segment[routes.turn[is_turn]] == routes.segment[is_turn]
    return bool(np.all(enters_segment) and routes.segment.max() < network.segment_count)
