"""Erasure of one driver from a store.

The denylist is written first, with a marker that is cleared last. Any later writer that finds the
marker completes the erasure, so an interruption can delay it but not lose it.
"""

import re
from typing import Any

import numpy as np

from irl_core.errors import InputError
from irl_core.trips.context import compute_driver_key_variants
from irl_core.utils.progress import ProgressCallback
from routecast.storage import layout
from routecast.storage.filesystem import RemoteError
from routecast.storage.model_store import Store
from routecast.storage.trip_store import TripStore
from routecast.workflows.publish import replace_history

_REPORT_NAME = re.compile(r"v\d+\.html")


def erase_driver(store: Store, driver: str, progress: ProgressCallback) -> dict[str, Any]:
    """Delete the trips of `driver` and their copies, retrain, and delete all older versions.

    The id is excluded from later files even if this raises because of a corrupt file or no match.

    Returns:
        `erased_trips`, and either the new `version` or `emptied`.

    Raises:
        InputError: The store holds nothing of `driver`, or a trips file can't be checked.
    """
    if not compute_driver_key_variants(driver):
        raise InputError("`driver=...` needs an id")
    store.check_exists()
    with store.lock_for_writing():
        trip_store = TripStore(store)
        denylist = trip_store.denylist
        was_erased = denylist.contains_driver(driver)
        denylist.add_driver(driver)
        denylist.add_trips_of_erased_drivers(trip_store.history)
        trip_count = int(denylist.find_erased_trips(trip_store.history).sum())
        is_known = trip_count > 0 or _is_in_some_version(trip_store, driver)
        if is_known and not trip_store.unreadable_files:
            denylist.pending_trip_count = max(trip_count, denylist.pending_trip_count or 0)
        denylist.save()
        store.push()
        trip_store.check_readable()
        summary = complete_pending_erasure(trip_store, progress)
        if summary is None:
            _redact_records(trip_store)
    if summary is None or not (is_known or was_erased):
        cause = "it was erased before" if was_erased else "check its spelling"
        raise InputError(
            f"{store.name}: holds no trip of that driver id ({cause}), so nothing was erased; "
            "trips with that id in later files will be left out"
        )
    return summary


def complete_pending_erasure(
    trip_store: TripStore, progress: ProgressCallback
) -> dict[str, Any] | None:
    """Complete the erasure that the denylist marks, if any, and return as `erase_driver` does."""
    store = trip_store.store
    denylist = trip_store.denylist
    if denylist.pending_trip_count is None:
        return None
    summary: dict[str, Any] = {"erased_trips": denylist.pending_trip_count}
    history = denylist.drop_erased_trips(trip_store.history)
    new_version = replace_history(trip_store, history, progress)
    summary |= {"version": new_version} if new_version else {"emptied": True}

    store.clear_cache()
    for version in store.versions():
        if version != new_version:
            store.delete(version)
    for name in store.list_files(suffix=".html"):  # its model may have been deleted by hand
        if _REPORT_NAME.fullmatch(name) and name != f"{new_version}.html":
            store.delete_file(name)
    trip_store.prune_members()
    _redact_records(trip_store)
    store.push()
    denylist.pending_trip_count = None
    denylist.save()
    return summary


def _is_in_some_version(trip_store: TripStore, driver: str) -> bool:
    """Return whether a version was trained on `driver`, whose trips may since have expired."""
    store = trip_store.store
    driver_keys = list(compute_driver_key_variants(driver))
    for version in store.versions():
        try:
            members = trip_store.load_members(store.read_header(version).sources)
        except RemoteError:
            raise
        except InputError:
            continue
        if np.isin(members.driver, driver_keys).any():
            return True
    return False


def _redact_records(trip_store: TripStore) -> None:
    """Remove erased ids from the paths and messages in the run records and the file manifest."""
    store = trip_store.store
    for name in [layout.FILE_MANIFEST, *store.list_files(layout.RUNS_DIRECTORY, suffix=".json")]:
        try:
            document = store.read_json(name)
        except RemoteError:
            raise
        except InputError:  # it can't be checked, and no trip depends on it
            store.delete_file(name)
            continue
        redacted_document = trip_store.denylist.redact_document(document)
        if redacted_document != document:
            store.write_json(name, redacted_document)
