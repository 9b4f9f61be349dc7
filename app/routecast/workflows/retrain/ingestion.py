"""Reading and matching the inbox files that are new or have changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from irl_core.errors import ClusterError, RoutecastError
from irl_core.ingest.options import ReadOptions
from irl_core.ingest.read import group_trip_files
from irl_core.matching.batch import match_fleet
from irl_core.matching.matcher import Matcher
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.traces import Fixes, PrematchedTrips, TripLabels, Trips
from irl_core.utils.arrays import Ints, take_ragged
from irl_core.utils.executor import Executor
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from routecast.storage.filesystem import RemoteError
from routecast.storage.remote import replace_local_paths
from routecast.storage.trip_keys import compute_trace_columns
from routecast.storage.trip_store import TripStore
from routecast.storage.trip_table import TripTable
from routecast.workflows.delivery import (
    Delivery,
    SourceFile,
    build_delivery,
    compute_file_key,
    summarize_for_store,
)
from routecast.workflows.retrain.inbox import InboxFile
from routecast.workflows.retrain.manifest import FileManifest, FileStatus
from routecast.workflows.trip_source import TripBatches, TripSource


class Ingestion:
    """One run's reading of the inbox. It updates `manifest` in memory, and writes nothing.

    Attributes:
        summaries: The `IngestStats` summary of each table that was read, by its first new file.
        errors: The reason for each file that this run failed to read, by name.
        has_transient_error: Some failure was not caused by a file's content, so it is retried.
    """

    def __init__(
        self,
        trip_store: TripStore,
        manifest: FileManifest,
        network: Network,
        options: ReadOptions,
        progress: ProgressCallback,
        executor: Executor,
    ) -> None:
        self._trip_store = trip_store
        self._manifest = manifest
        self._network = network
        self._options = options
        self._progress = progress
        self._executor = executor
        self._statuses: dict[str, FileStatus] = {}  # by name, for the files that have a key
        self._current_names: set[str] = set()  # of the files whose status still holds
        self.summaries: dict[str, Any] = {}
        self.errors: dict[str, str] = {}
        self.has_transient_error = False

    def read_changed_files(self, files: Sequence[InboxFile], conditions: str) -> TripTable:
        """Return the trips of the `files` that were not yet read under `conditions`.

        Withdrawn trips are left out. A file that can't be read is recorded in `errors`.
        """
        known_keys = {status.key for status in self._manifest.files.values() if not status.error}
        files_by_path = {file.path: file for file in files if self._hash_file(file, conditions)}
        groups = [
            [files_by_path[path] for path in paths] for paths in group_trip_files(files_by_path)
        ]
        changed_groups = [group for group in groups if self._select_changed(group)]
        tables = []
        for number, group in enumerate(changed_groups, 1):
            self._progress(ProgressEvent("Matching new files", number, len(changed_groups)))
            if delivery := self._read_group(group):
                self._trip_store.denylist.add_spellings(delivery.drivers)
                tables.append(delivery.trips)
        for file in files_by_path.values():
            if file.name in self._statuses:
                self._manifest.set_status(file, self._statuses[file.name])
        incoming = TripTable.concatenate(tables).with_columns(
            is_reread=pl.col("file_key").is_in(known_keys)
        )
        return self._trip_store.drop_withdrawn_trips(incoming)

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher(self._network)

    def _hash_file(self, file: InboxFile, conditions: str) -> bool:
        """Compute the status of `file`, and return whether that succeeded."""
        status = self._manifest.get_status(file)
        if status and file.signature and status.signature == file.signature:
            key = status.key
        else:
            try:
                key = compute_file_key(file.fetch())
            except RoutecastError as error:
                self.errors[file.name] = str(error)
                self.has_transient_error = True
                return False
        if status and status.key == key and status.conditions == conditions:
            self._current_names.add(file.name)
            status = status.model_copy(update={"signature": file.signature})
        else:
            status = FileStatus(signature=file.signature, key=key, conditions=conditions)
        self._statuses[file.name] = status
        return True

    def _select_changed(self, files: Sequence[InboxFile]) -> list[InboxFile]:
        return [file for file in files if file.name not in self._current_names]

    def _read_group(self, group: list[InboxFile]) -> Delivery | None:
        """Read the files of one table. If that fails, read those that are readable alone."""
        group = [file for file in group if not self._statuses[file.name].error]
        try:
            return self._read_table(
                group, skip_stored=len(self._select_changed(group)) < len(group)
            )
        except RoutecastError as error:
            if len(group) == 1:
                self._record_error(group[0], error)
                return None
        for file in self._select_changed(group):
            try:
                self._read_table([file], skip_stored=False)
            except RoutecastError as error:
                self._record_error(file, error)
        group = [file for file in group if file.name not in self.errors]
        changed_files = self._select_changed(group)
        if not changed_files:
            return None
        try:
            return self._read_table(group, skip_stored=False)
        except RoutecastError as error:
            for file in changed_files:
                self._record_error(file, error)
            return None

    def _read_table(self, files: list[InboxFile], *, skip_stored: bool) -> Delivery:
        files_by_path = {str(file.fetch()): file for file in files}

        def get_source_file(path: str) -> SourceFile:
            name = files_by_path[path].name
            return SourceFile(name, self._statuses[name].key)

        stats = IngestStats()
        paths = [Path(path) for path in files_by_path]
        batches: TripBatches = TripSource(paths, self._options).read(self._network, stats)
        if skip_stored:
            current_paths = {
                path for path, file in files_by_path.items() if file.name in self._current_names
            }
            batches = self._skip_stored_trips(batches, current_paths, stats)
        matched_batches = match_fleet(self._matcher, batches, stats, executor=self._executor)
        delivery = build_delivery(
            self._network, matched_batches, stats, self._options, get_source_file, self._executor
        )
        self.summaries[self._select_changed(files)[0].name] = summarize_for_store(stats)
        return delivery

    def _skip_stored_trips(
        self, batches: TripBatches, current_paths: set[str], stats: IngestStats
    ) -> Iterator[Trips | PrematchedTrips]:
        """Avoid matching a partitioned table's old trips again, unless a new file extends them."""
        stored_keys = np.sort(self._trip_store.history.get_column("content_key"))
        for batch in batches:
            if not isinstance(batch, Trips) or not len(stored_keys):
                yield batch
                continue
            labels = batch.labels
            keys = compute_trace_columns(
                batch.fixes, batch.fix_offsets, labels.departure, labels.context
            )["content_key"]
            is_stored = stored_keys.take(stored_keys.searchsorted(keys), mode="clip") == keys
            is_stored &= np.array([path in current_paths for path in labels.sources])
            stored_ids = [labels.ids[index] for index in np.flatnonzero(is_stored)]
            stats.record_dropped("trips", "it was read before", stored_ids)
            if not is_stored.all():
                yield _take_trips(batch, np.flatnonzero(~is_stored))

    def _record_error(self, file: InboxFile, error: RoutecastError) -> None:
        reason = replace_local_paths(str(error), {str(file.path): file.name})
        self.errors[file.name] = reason
        self.summaries.pop(file.name, None)
        if isinstance(error, RemoteError | ClusterError) or getattr(error.__cause__, "errno", None):
            self.has_transient_error = True
            del self._statuses[file.name]
        else:
            self._statuses[file.name].error = reason


def _take_trips(batch: Trips, indices: Ints) -> Trips:
    def take_items(items: list[str]) -> list[str]:
        return [items[index] for index in indices]

    labels: TripLabels = replace(
        batch.labels,
        ids=take_items(batch.labels.ids),
        drivers=take_items(batch.labels.drivers),
        departure=batch.labels.departure[indices],
        context={name: take_items(values) for name, values in batch.labels.context.items()},
        sources=take_items(batch.labels.sources),
    )
    fix_offsets, fix_indices = take_ragged(batch.fix_offsets, indices)
    return Trips(labels, fix_offsets, Fixes._make(values[fix_indices] for values in batch.fixes))
