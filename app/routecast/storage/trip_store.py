"""The fleet's history: the matched trips of a store, and which of them each version used.

Trips are kept in immutable batch files. A commit writes the batches that changed under new names,
replaces the index atomically, and then deletes the batches that the index lists as obsolete. A
file that the index does not list at all is never deleted unread: it is merged into the history.
"""

import secrets
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import polars as pl
from pydantic import BaseModel, ValidationError

from irl_core.errors import ClusterError, InputError
from irl_core.models.metadata import TripSources
from irl_core.network.network import Network
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.archive import read_archive, write_archive
from irl_core.utils.arrays import Ints
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor
from irl_core.utils.hashing import compute_digest
from irl_core.utils.schema import Schema
from routecast.storage import layout
from routecast.storage.denylist import Denylist
from routecast.storage.filesystem import RemoteError
from routecast.storage.model_store import Store
from routecast.storage.trip_adoption import TripAdopter
from routecast.storage.trip_table import TripTable

IS_QUARANTINED = pl.col("quarantine_run") != 0

_BATCH_PREFIX = f"{layout.TRIPS_DIRECTORY}/batch-"
_MAX_BATCH_TRIPS = 50_000  # bounds what one corrected trip rewrites
_MEMBERS_KIND = "training set"
_OWNER_ONLY = 0o700


class TrainingSetMembers(NamedTuple):
    """The trips that a version was trained on, as arrays of shape (trip_count,)."""

    fingerprint: Ints
    driver: Ints


_MEMBERS_SCHEMA = Schema(TrainingSetMembers, fingerprint="fingerprint", driver="driver")


class Withdrawal(BaseModel):
    """The trips that one `trips remove` withdrew, which their files must not bring back."""

    file_keys: list[int]
    start_s: int | None
    end_s: int | None
    fingerprints: list[int]

    def build_predicate(self) -> pl.Expr:
        """Return the expression that is true for the incoming trips that were withdrawn."""
        # The time range also covers these trips if other read options split them differently.
        is_in_file = pl.col("file_key").is_in(self.file_keys)
        is_in_file &= build_departure_predicate(self.start_s, self.end_s)
        is_copy = pl.col("fingerprint").is_in(self.fingerprints)
        if 0 not in self.file_keys:  # 0 stands for the unknown files of a format 1 store
            is_copy &= pl.col("is_reread")
        return is_in_file | is_copy


class TripIndex(BaseModel):
    """The content of `trips.json`. The field names are its keys."""

    batches: list[str] = []
    obsolete: list[str] = []  # files that a killed commit may have left
    loss_count: int = 0  # commits that found a batch corrupt; each makes all files be read again
    withdrawals: list[Withdrawal] = []
    quarantined_files: list[int] = []  # the file keys of quarantined trips
    anomalous_run_count: int = 0  # the runs that have quarantined trips
    anomaly_streak: int = 0  # how many of those came since the last run with only ordinary trips
    last_candidate: str = ""  # a digest of the last trips, map and settings that were decided on
    last_inputs: str = ""  # a digest of the last completed run's files and settings


def build_departure_predicate(start_s: float | None, end_s: float | None) -> pl.Expr:
    """Return the expression for a known departure in `[start_s, end_s)`, or any without bounds."""
    departure = pl.col("departure_s")
    predicate = departure.is_not_null()
    if start_s is not None:
        predicate &= (departure != 0) & (departure >= start_s)
    if end_s is not None:
        predicate &= (departure != 0) & (departure < end_s)
    return predicate


class TripStore:
    """A snapshot of a store's trips. To write, create it while holding the store's lock.

    `executor` holds the trips. Its workers need no access to the store, since this process reads
    and writes the files, one batch at a time.

    Attributes:
        unreadable_files: The error of each trips file that `history` had to skip, by name.
    """

    def __init__(self, store: Store, executor: Executor = LOCAL_EXECUTOR) -> None:
        self.store = store
        self._executor = executor
        try:
            self.index = TripIndex.model_validate(store.read_json(layout.TRIP_INDEX))
        except ValidationError as error:
            raise InputError(f"{store.name}/{layout.TRIP_INDEX}: damaged") from error
        self.unreadable_files: dict[str, str] = {}
        self._saved_index = self.index.model_copy(deep=True)
        self._batches: dict[str, TripTable] = {}  # the intact files that the index lists
        self._merged_files: list[str] = []  # the intact files that it does not
        self._adopted_members: dict[str, TrainingSetMembers] = {}

    @cached_property
    def denylist(self) -> Denylist:
        return Denylist(self.store)

    @cached_property
    def history(self) -> TripTable:
        """All stored trips, including the quarantined ones. They are read on first use."""
        names = self.list_trip_files()
        unlisted_tables = self._adopt_files(
            [name for name in names if not name.startswith(_BATCH_PREFIX)]
        )
        for file_index, name in enumerate(names):
            if name.startswith(_BATCH_PREFIX):
                path = self.store.fetch_file(name)
                try:
                    table = TripTable.read(path, name, self._executor, file_index)
                except ClusterError:
                    raise
                except InputError as error:
                    self.unreadable_files[name] = str(error)
                    continue
                if name in self.index.batches:
                    self._batches[name] = table
                else:
                    unlisted_tables.append(table)
                    self._merged_files.append(name)
        if len(self._batches) < len(self.index.batches):
            self.index.loss_count += 1
        unlisted_trips = TripTable.concatenate(unlisted_tables).merge_groups("part")
        unlisted_trips = self.drop_withdrawn_trips(unlisted_trips)
        return unlisted_trips.merge(TripTable.concatenate(list(self._batches.values())))

    def list_trip_files(self) -> list[str]:
        """Return the names of the trips files that are not obsolete."""
        names = self.store.list_files(layout.TRIPS_DIRECTORY, suffix=".trips")
        return sorted(set(names) - set(self.index.obsolete))

    def drop_withdrawn_trips(self, incoming: TripTable) -> TripTable:
        """Return `incoming` without the trips that were withdrawn from these same files."""
        for withdrawal in self.index.withdrawals:
            incoming = incoming.filter(~withdrawal.build_predicate())
        return incoming

    def build_merged_history(self, incoming: TripTable) -> TripTable:
        """Return the history with `incoming` merged in, and without the trips of erased drivers.

        A quarantined trip never replaces an accepted one, but an accepted one replaces it.
        """
        self.denylist.add_trips_of_erased_drivers(incoming)
        history = self.denylist.drop_erased_trips(self.history)
        incoming = self.denylist.drop_erased_trips(incoming)
        accepted = incoming.filter(~IS_QUARANTINED)
        quarantined = history.filter(IS_QUARANTINED).drop_versions_of(accepted)
        return TripTable.concatenate(
            [
                history.filter(~IS_QUARANTINED).merge(accepted),
                quarantined.merge(incoming.filter(IS_QUARANTINED)),
            ]
        )

    def commit(self, history: TripTable) -> None:
        """Replace `self.history` atomically by `history`, without the trips of erased drivers.

        Raises:
            InputError: The store can't be written. It then holds the earlier history.
        """
        self.denylist.add_trips_of_erased_drivers(self.history)
        history = self.denylist.drop_erased_trips(history).with_columns(is_reread=False)
        self.denylist.save()
        for name, members in self._adopted_members.items():
            self._write_members(name, members)

        batches = self._write_changed_batches(history)
        replaced_names = self._batches.keys() - batches.keys()
        self.index.obsolete = sorted({*self.index.obsolete, *replaced_names, *self._merged_files})
        self.index.batches = sorted(batches)
        quarantined_files = history.filter(IS_QUARANTINED).get_column("file_key")
        self.index.quarantined_files = np.unique(quarantined_files).tolist()
        self.save_index()

        for name in self.index.obsolete:
            self.store.delete_file(name)
        self.store.push()
        self.index.obsolete = []
        self.save_index()
        self._batches = batches
        self._merged_files = []
        self._adopted_members = {}
        self.history = TripTable.concatenate(list(batches.values()))

    def save_index(self) -> None:
        """Write the index, if it has changed."""
        if self.index != self._saved_index:
            self.store.write_json(layout.TRIP_INDEX, self.index.model_dump())
            self._saved_index = self.index.model_copy(deep=True)

    def save_members(self, sources: TripSources, trips: TripSet) -> None:
        """Record that the model with these `sources` was trained on `trips`."""
        members = trips.endpoints.compute(
            lambda trips: TrainingSetMembers(trips.fingerprint, trips.driver)
        )
        self._write_members(_get_members_name(sources), members)

    def load_members(self, sources: TripSources) -> TrainingSetMembers:
        """Return the trips of the model with these `sources`. Raises InputError if unknown."""
        name = _get_members_name(sources)
        path = self.store.fetch_file(name)
        if not path.exists() and self.history.trip_count and name in self._adopted_members:
            return self._adopted_members[name]
        return read_archive(path, _MEMBERS_KIND, _MEMBERS_SCHEMA.decode)

    def load_training_trips(
        self, sources: TripSources, network: Network | None = None
    ) -> Demonstrations:
        """Return those trips of a model that are still stored, on `network` or the live model's.

        Raises:
            InputError: The store has no record of them, or a trips file is corrupt.
        """
        if not sources.keys:
            raise InputError(f"{self.store.name}: the live model was stored without its trips")
        history = self.denylist.drop_erased_trips(self.history).filter(~IS_QUARANTINED)
        self.check_readable()
        members = self.load_members(sources)
        is_member = np.isin(history.get_column("fingerprint"), members.fingerprint)
        network = network or self.store.load_live()[1].network
        return history.filter(is_member).build_demonstrations(network)

    def check_readable(self) -> None:
        """Raise InputError if `history` had to skip a file."""
        for error in self.unreadable_files.values():
            raise InputError(f"{error}; restore this file from a backup, or delete it")

    def prune_members(self) -> None:
        """Delete the training sets of the versions that no longer exist."""
        required_names = set()
        for version in self.store.versions():
            try:
                required_names.add(_get_members_name(self.store.read_header(version).sources))
            except RemoteError:
                raise
            except InputError:
                continue
        for name in self.store.list_files(layout.TRAINING_SETS_DIRECTORY, suffix=".keys"):
            if name not in required_names:
                self.store.delete_file(name)

    def _adopt_files(self, names: Collection[str]) -> list[TripTable]:
        """Read format 1 trips files, oldest first, and derive their models' training sets."""
        if not names:
            return []
        adopter = TripAdopter(self.store)
        tables = {}
        for name in adopter.sort_files(list(names)):
            try:
                tables[PurePosixPath(name).stem] = adopter.read_file(name)
            except RemoteError:
                raise
            except InputError as error:
                self.unreadable_files[name] = str(error)
            else:
                self._merged_files.append(name)
        for sources in adopter.version_sources.values():
            used_tables = [tables[key] for key in sources.keys if key in tables]
            if used_tables and not self.store.fetch_file(_get_members_name(sources)).exists():
                is_expired = build_departure_predicate(None, sources.since)
                used_trips = TripTable.concatenate(used_tables).filter(~is_expired)
                self._adopted_members[_get_members_name(sources)] = TrainingSetMembers(
                    used_trips.get_column("fingerprint"), used_trips.get_column("driver")
                )
        return list(tables.values())

    def _write_changed_batches(self, history: TripTable) -> dict[str, TripTable]:
        """Return the batches of `history` by name, writing those that do not exist yet."""
        stored_rows = TripTable.concatenate(list(self._batches.values())).rows
        unchanged_names = history.rows.compute(_list_unchanged_batches, stored_rows)
        batches = {name: self._batches[name] for name in unchanged_names}
        changed = history.filter(~pl.col("part").is_in(unchanged_names))
        # In departure order, trips that leave the window together are in few batches. The order is
        # total, so that a cluster that repeats the sort neither skips nor repeats a trip.
        changed = changed.transform(lambda rows: rows.sort("departure_s", "part", "row"))
        for batch_index, start in enumerate(range(0, changed.trip_count, _MAX_BATCH_TRIPS)):
            name = f"{_BATCH_PREFIX}{secrets.token_hex(12)}.trips"
            batch = changed.transform(pl.DataFrame.slice, start, _MAX_BATCH_TRIPS)
            batches[name] = batch.save(self._create_private_path(name), name, batch_index)
        return batches

    def _write_members(self, name: str, members: TrainingSetMembers) -> None:
        path = self._create_private_path(name)
        write_archive(path, _MEMBERS_KIND, _MEMBERS_SCHEMA.encode(members))

    def _create_private_path(self, name: str) -> Path:
        """Return the path of `name`, in a directory that only its owner can read."""
        path = self.store.directory / name
        with suppress(OSError):  # writing the file reports the cause
            path.parent.mkdir(_OWNER_ONLY, exist_ok=True)
        return path


def _list_unchanged_batches(rows: pl.DataFrame, stored_rows: pl.DataFrame) -> list[str]:
    """Return the names of the parts that have the same rows in both catalogs."""
    stored_parts = stored_rows.partition_by("part", as_dict=True)
    return [
        key[0]
        for key, part_rows in rows.partition_by("part", as_dict=True).items()
        if key in stored_parts and part_rows.sort("row").equals(stored_parts[key])
    ]


def _get_members_name(sources: TripSources) -> str:
    digest = compute_digest(list(sources.keys), float(sources.since))
    return f"{layout.TRAINING_SETS_DIRECTORY}/{digest}.keys"
