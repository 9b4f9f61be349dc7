"""The hashes of erased drivers and of their trips, which no later file can bring back."""

import re
from typing import Any
from urllib.parse import unquote

import numpy as np
import polars as pl

from irl_core.trips.context import compute_driver_key, compute_driver_key_variants
from irl_core.utils.arrays import Bools, Ints
from irl_core.utils.executor import Handle
from irl_core.utils.hashing import compute_digest, hash_rows
from routecast.storage import layout
from routecast.storage.model_store import Store
from routecast.storage.trip_table import TripTable

# The parts of a path or a message that may be a driver id. A bare number is more often a date or
# a count, so it qualifies only as the value in a `key=value` directory.
_ID_PATTERNS = (
    re.compile(r"(?<==)[^/=]+(?=/)"),
    re.compile(r"(?<=/)(?!\d+[./])[^/]+?(?=(?:\.\w+){0,2}(?:[/:]|$))"),
    re.compile(r"(?<=')(?!\d+')[^']+(?=')"),
)


class Denylist:
    """The content of `erased.json`. Writing needs the store's lock.

    Attributes:
        pending_trip_count: The number of trips of an erasure that is not complete, or None.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        document = store.read_json(layout.DENYLIST)
        self._driver_keys: set[int] = set(document.get("drivers", ()))
        self._trip_keys: set[int] = set(document.get("trips", ()))
        self.pending_trip_count: int | None = document.get("pending_trips")
        self._saved_document = self._encode()

    def save(self) -> None:
        """Write the file, if its content has changed."""
        document = self._encode()
        if document != self._saved_document:
            self._store.write_json(layout.DENYLIST, document)
            self._saved_document = document

    def contains_driver(self, driver: str) -> bool:
        """Return whether the id `driver` has been erased, in any spelling."""
        return not self._driver_keys.isdisjoint(compute_driver_key_variants(driver))

    def add_driver(self, driver: str) -> None:
        """Exclude the trips of the id `driver` from now on."""
        self._driver_keys |= compute_driver_key_variants(driver)

    def add_spellings(self, drivers: Handle[set[str]]) -> None:
        """Add the current keys of those `drivers` who were erased under a format 1 key."""
        self._driver_keys |= drivers.compute(_list_current_keys, self._driver_keys)

    def add_trips_of_erased_drivers(self, table: TripTable) -> None:
        """Record the trips of erased drivers in `table`, so that their copies are recognised."""
        if self._driver_keys:
            self._trip_keys |= table.rows.compute(_list_trip_keys, self._driver_keys)

    def find_erased_trips(self, table: TripTable) -> Bools:
        """Return which trips are by an erased driver, or are copies of a recorded trip."""
        return table.rows.compute(_find_erased_rows, self._driver_keys, self._trip_keys)

    def drop_erased_trips(self, table: TripTable) -> TripTable:
        """Return `table` without the trips of erased drivers and their copies, recording those."""
        if not self._driver_keys:
            return table
        self.add_trips_of_erased_drivers(table)
        return table.transform(
            lambda rows, *key_sets: rows.filter(~_find_erased_rows(rows, *key_sets)),
            self._driver_keys,
            self._trip_keys,
        )

    def redact_text(self, text: str) -> str:
        """Return a path or a message with the ids of erased drivers replaced."""

        def redact_match(match: re.Match[str]) -> str:
            driver = unquote(match[0])
            if not self.contains_driver(driver):
                return match[0]
            return f"erased-{compute_digest(compute_driver_key(driver))[:6]}"

        if self._driver_keys:
            for pattern in _ID_PATTERNS:
                text = pattern.sub(redact_match, text)
        return text

    def redact_document(self, value: Any) -> Any:
        """Return JSON values with `redact_text` applied to every key and string."""
        if isinstance(value, str):
            return self.redact_text(value)
        if isinstance(value, list):
            return [self.redact_document(item) for item in value]
        if isinstance(value, dict):
            return {
                self.redact_text(key): self.redact_document(item) for key, item in value.items()
            }
        return value

    def _encode(self) -> dict[str, Any]:
        return {
            "drivers": sorted(self._driver_keys),
            "trips": sorted(self._trip_keys),
            "pending_trips": self.pending_trip_count,
        }


def _list_current_keys(drivers: set[str], erased_keys: set[int]) -> set[int]:
    return {
        compute_driver_key(driver)
        for driver in drivers
        if not erased_keys.isdisjoint(compute_driver_key_variants(driver))
    }


def _list_trip_keys(rows: pl.DataFrame, driver_keys: set[int]) -> set[int]:
    """Return the copy keys of the trips of some drivers."""
    copy_keys = _compute_copy_keys(rows.filter(_is_in(rows["driver"].to_numpy(), driver_keys)))
    return {key for keys, is_defined in copy_keys for key in keys[is_defined].tolist()}


def _find_erased_rows(rows: pl.DataFrame, driver_keys: set[int], trip_keys: set[int]) -> Bools:
    drivers = rows["driver"].to_numpy()
    is_erased = _is_in(drivers, driver_keys)
    for keys, is_defined in _compute_copy_keys(rows):
        is_erased |= (drivers == 0) & is_defined & _is_in(keys, trip_keys)
    # A copy may name the vehicle instead. Without fixes or a time, a fingerprint is only an id and
    # a route, which another driver's trip may share.
    is_specific = (rows["start_key"].to_numpy() != 0) | (rows["departure_s"].to_numpy() != 0)
    is_erased |= is_specific & _is_in(rows["fingerprint"].to_numpy(), trip_keys)
    return is_erased


def _compute_copy_keys(rows: pl.DataFrame) -> list[tuple[Ints, Bools]]:
    """Return the hashes that a trip shares with its copies, and where each is defined."""
    departure = rows["departure_s"].to_numpy()
    arrival = rows["arrival_s"].to_numpy()
    trace_keys = rows["trace_key"].to_numpy()
    start_keys = rows["start_key"].to_numpy()
    has_fixes = start_keys != 0
    return [
        (rows["fingerprint"].to_numpy(), np.ones(len(rows), bool)),
        (hash_rows(trace_keys, np.where(has_fixes, 0, departure)), trace_keys != 0),
        (hash_rows(rows["leading_key"].to_numpy(), departure), has_fixes),
        (hash_rows(departure, arrival, rows["origin_key"].to_numpy()), arrival > departure),
    ]


def _is_in(keys: Ints, key_set: set[int]) -> Bools:
    return np.isin(keys, np.fromiter(key_set, np.int64, len(key_set)))
