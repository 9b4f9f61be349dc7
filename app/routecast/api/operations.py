"""The functions that write to a store, or list its trips. See docs/python.md."""

import weakref
from collections.abc import Sequence
from datetime import date
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

from irl_core.cluster import connect_cluster
from irl_core.errors import InputError
from irl_core.methods.registry import get_method_spec
from irl_core.models.metadata import TrainingConfig
from irl_core.utils.progress import ProgressCallback, ignore_progress
from routecast.api.functions import load
from routecast.api.model import Model
from routecast.storage.model_store import Store
from routecast.storage.temporary import create_temporary_directory, exit_on_sigterm
from routecast.workflows.erase import erase_driver
from routecast.workflows.map_source import compute_map_digest, load_map
from routecast.workflows.stored_trips import count_stored_trips, withdraw_trips
from routecast.workflows.train import read_delivery, train_and_publish
from routecast.workflows.trip_source import ReadKeywords, open_trips


def train(
    map: Any,
    trips: Any,
    store: str | Path | Store | None = None,
    *,
    method: str = "maxent",
    features: Sequence[Any] = (),
    driver_history: bool = False,
    seed: int = 0,
    keep: int | None = None,
    force: bool = False,
    scheduler: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **reading: Unpack[ReadKeywords],
) -> Model:
    """Add `trips` to the store, train on all its trips, and publish and return the model.

    Args:
        store: Without one, a temporary store lasts as long as the returned model.
        keep: Delete all versions but this many.
        force: Take withdrawn trips back, and publish even on under half of the live model's trips.

    Raises:
        InputError: The map, the trips or the store can't be used.
    """
    exit_on_sigterm()
    get_method_spec(method)
    if keep is not None and keep < 1:
        raise InputError(f"`keep={keep}` must be at least 1")
    store = _create_temporary_store() if store is None else Store.at(store)
    store.check_writable()
    source, stats = open_trips(trips, reading)
    with connect_cluster(scheduler) as executor:
        network = load_map(map, features, progress)
        has_only_files = all(isinstance(item, str | PathLike) for item in (map, *features))
        version = train_and_publish(
            store,
            network,
            read_delivery(network, source, stats, progress, executor),
            stats,
            TrainingConfig(method, seed, driver_history),
            progress,
            keep,
            executor,
            map_digest=compute_map_digest(map, features) if has_only_files else "",
            force=force,
        )
    model = load(store, version)
    model.summary = {"data": stats.build_summary()}
    return model


def retrain(
    config: str | Path,
    *,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
    **settings: Any,
) -> dict[str, Any]:
    """Run the nightly job once, and return its record, whose `outcome` says if it published.

    Args:
        force: Publish the candidate even if it fails the gate.
        settings: These override the file `config`.

    Raises:
        InputError: A setting is invalid, or the store can't be opened or locked.
    """
    from routecast.settings import Settings
    from routecast.workflows.retrain import run

    return run.retrain(Settings.load(Path(config), **settings), progress, force=force)


def erase(
    store: str | Path | Store, driver: str, *, progress: ProgressCallback = ignore_progress
) -> dict[str, Any]:
    """Delete a driver's trips, retrain, delete the older versions, and exclude the id for good.

    Returns:
        `erased_trips`, and the new `version` or, if no trip is left, `emptied`.

    Raises:
        InputError: The store holds nothing of `driver`, or a trips file is corrupt.
    """
    return erase_driver(Store.at(store), driver, progress)


def list_trips(store: str | Path | Store) -> dict[str, Any]:
    """Return the numbers of stored `trips` and of those `set_aside`, and `sources`.

    `sources` has both numbers for each `source` file and `day`, in the map's `time_zone`.

    Raises:
        InputError: There is no such store, or a trips file is corrupt.
    """
    return count_stored_trips(Store.at(store))


def remove_trips(
    store: str | Path | Store,
    *,
    source: str | Path | None = None,
    from_day: date | str | None = None,
    to_day: date | str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[str, Any]:
    """Withdraw the stored trips that meet all the criteria, and retrain without them.

    Args:
        source: The file, directory or URL that delivered them. It need not exist any more.
        from_day: The first day of departure, in the map's time zone.
        to_day: The last day of departure, inclusive.

    Returns:
        `removed_trips`, and the new `version` or, if no trip is left, `emptied`.

    Raises:
        InputError: No criterion is set, or no trip meets them.
    """
    return withdraw_trips(Store.at(store), source, from_day, to_day, progress)


def _create_temporary_store() -> Store:
    temporary_directory = create_temporary_directory()
    store = Store(Path(temporary_directory.name))
    weakref.finalize(store, temporary_directory.cleanup)
    return store
