"""The drift history: the live model's accuracy on each run's new trips, before it learned them."""

from typing import Any, TypedDict, cast

from irl_core.errors import InputError
from routecast.storage import layout
from routecast.storage.model_store import Store

_MAX_ENTRIES = 1000


class DriftEntry(TypedDict):
    """One run's scores. A score is None if none of the trips has what it needs."""

    started: str  # of the run, in ISO 8601
    version: str  # that was scored
    trips: int  # that were scored
    match: float | None  # the percentage of the driven distance that was predicted
    destination_error_m: float | None  # the mean, after half of a trip
    duration_error_s: float | None  # the mean absolute error


def read_drift_history(store: Store) -> list[DriftEntry]:
    """Return the entries, oldest first. A corrupt file gives none: nothing depends on them."""
    try:
        entries: Any = store.read_json(layout.DRIFT_HISTORY).get("entries", [])
    except InputError:
        return []
    return cast(list[DriftEntry], entries)


def append_drift_entry(store: Store, entry: DriftEntry) -> None:
    """Add `entry` to the history. The caller holds the store's lock."""
    entries = [*read_drift_history(store), entry]
    store.write_json(layout.DRIFT_HISTORY, {"entries": entries[-_MAX_ENTRIES:]})
