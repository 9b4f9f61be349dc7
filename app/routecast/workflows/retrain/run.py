"""One run of the nightly job: ingest new files, train a candidate, test it, and publish it."""

import logging
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from irl_core.cluster import connect_cluster
from irl_core.errors import InputError, RoutecastError
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import TrainingConfig
from irl_core.network.network import Network
from irl_core.training.pipeline import train_model, update_model
from irl_core.trips.context import find_time_zone
from irl_core.trips.trip_set import TripSet
from irl_core.utils.arrays import Bools
from irl_core.utils.executor import Executor
from irl_core.utils.hashing import compute_digest
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from routecast.settings import Settings
from routecast.storage import layout
from routecast.storage.denylist import Denylist
from routecast.storage.drift import append_drift_entry
from routecast.storage.model_store import Store
from routecast.storage.temporary import exit_on_sigterm
from routecast.storage.trip_store import IS_QUARANTINED, TripStore
from routecast.storage.trip_table import TripTable
from routecast.workflows.erase import complete_pending_erasure
from routecast.workflows.map_source import compute_map_digest, load_map
from routecast.workflows.publish import (
    TrainingSet,
    check_trip_count,
    compute_candidate_digest,
    drop_expired_trips,
    load_live_model,
    publish_model,
    select_training_set,
)
from routecast.workflows.retrain.candidate import train_candidate
from routecast.workflows.retrain.drift import measure_drift
from routecast.workflows.retrain.inbox import InboxFile, compute_source_digest, list_inbox_files
from routecast.workflows.retrain.ingestion import Ingestion
from routecast.workflows.retrain.manifest import FileManifest
from routecast.workflows.retrain.screening import release_lasting_change, screen_trips
from routecast.workflows.retrain.validation import check_map_coverage
from routecast.workflows.retrain.window import compute_window_start

logger = logging.getLogger("routecast")

EXIT_STATUS = {"published": 0, "failed": 1, "rejected": 3, "nothing new": 4}


class _MapChoice(NamedTuple):
    """The map that a run uses. It is the live model's if the configured one can't be used."""

    network: Network
    digest: str
    rejection_reason: str | None = None
    error: RoutecastError | None = None


def retrain(
    settings: Settings, progress: ProgressCallback, *, force: bool = False
) -> dict[str, Any]:
    """Run the job once, and return its record, which is also saved in the store.

    Args:
        force: Publish the candidate even if it fails the gate.

    Raises:
        InputError: The store can't be opened or locked. Other errors give the outcome "failed".
    """
    exit_on_sigterm()
    store = Store.at(settings.get_required("store"))
    started_at = datetime.now(UTC)
    start_time = time.monotonic()
    record: dict[str, Any] = {
        "started": started_at.isoformat(timespec="seconds"),
        "outcome": "failed",
    }
    with store.lock_for_writing(wait=False):
        try:
            with connect_cluster(settings.scheduler) as executor, ExitStack() as cleanup:
                run = RetrainRun(settings, store, record, progress, executor, force=force)
                run.execute(cleanup)
            store.push()
        except RoutecastError as error:
            record |= {"outcome": "failed", "reason": str(error)}
        finally:
            record["seconds"] = round(time.monotonic() - start_time, 1)
            _save_record(store, f"{started_at:%Y%m%dT%H%M%S.%fZ}.json", record)
    return record


def _save_record(store: Store, file_name: str, record: dict[str, Any]) -> None:
    try:
        if record["outcome"] == "failed":
            store.pull()  # discards what a conflict or an error left unpushed
        with suppress(InputError):
            record = Denylist(store).redact_document(record)
        store.write_json(f"{layout.RUNS_DIRECTORY}/{file_name}", record)
        store.push()
    except InputError as error:
        logger.warning("The run's record was not saved: %s", error)


class RetrainRun:
    """The steps of a run. They fill in `record` as they go, so that a failure keeps it.

    New trips are committed before anything is trained, so no later failure or rejection loses them.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        record: dict[str, Any],
        progress: ProgressCallback,
        executor: Executor,
        *,
        force: bool,
    ) -> None:
        self._settings = settings
        self._store = store
        self._record = record
        self._progress = progress
        self._executor = executor
        self._force = force
        self._config = TrainingConfig(settings.method, settings.seed, settings.driver_history)
        self._trip_store = TripStore(store, executor)
        self._manifest = FileManifest.load(store)
        self._files: list[InboxFile] = []
        self._live: FleetModel | None = None
        self._is_live_intact = False
        self._has_transient_error = False
        self._has_new_quarantine = False

    def execute(self, cleanup: ExitStack) -> None:
        """Set the record's outcome. Raises RoutecastError if the run fails."""
        index = self._trip_store.index
        sources = self._settings.get_required("trips")
        self._load_live_model()
        self._files = list_inbox_files(sources, self._manifest.sources, cleanup)
        self._manifest.sources = [compute_source_digest(source) for source in sources]
        self._report_quarantined_files({})
        if self._has_unchanged_inputs():
            self._set_outcome("nothing new", "no file is new or changed")
            return

        map_choice = self._choose_map()
        self._ingest_files(map_choice)
        if erasure := complete_pending_erasure(self._trip_store, self._progress):
            self._record["erasure"] = erasure
            self._load_live_model()
        if map_choice.error:
            raise map_choice.error
        if map_choice.rejection_reason:
            self._set_outcome("rejected", map_choice.rejection_reason)
        else:
            self._train_and_publish(map_choice)

        self._store.prune(self._settings.keep_versions)
        self._trip_store.prune_members()
        index.last_inputs = "" if self._has_transient_error else self._compute_inputs_digest()
        self._trip_store.save_index()

    def _load_live_model(self) -> None:
        self._live = None
        self._is_live_intact = False
        if live := load_live_model(self._store):
            version, self._live = live
            self._record["live"] = version
            self._is_live_intact = version == self._store.get_live_version()

    def _must_train(self) -> bool:
        """Return whether the live model needs replacing even if the trips have not changed."""
        if self._force or self._live is None or not self._is_live_intact:
            return True
        return self._live.metadata.privacy is None

    @cached_property
    def _map_digest(self) -> str:
        return compute_map_digest(self._settings.get_required("map"), self._settings.features)

    def _compute_inputs_digest(self) -> str:
        settings = self._settings
        return compute_digest(
            [(file.name, file.signature) for file in self._files],
            self._trip_store.list_trip_files(),
            self._map_digest,
            self._config,
            (settings.reading, settings.window_days, settings.max_odd_share),
            settings.keep_versions,
        )

    def _has_unchanged_inputs(self) -> bool:
        """Decide without reading any trips, so that an idle run is cheap."""
        if self._must_train() or self._trip_store.denylist.pending_trip_count is not None:
            return False
        if not all(file.signature for file in self._files):
            return False
        try:
            return self._compute_inputs_digest() == self._trip_store.index.last_inputs
        except InputError:  # the map is unreadable, which `_choose_map` reports
            return False

    def _choose_map(self) -> _MapChoice:
        """Fall back on the live model's map, so that tonight's trips are stored in any case."""
        live = self._live
        settings = self._settings
        try:
            if live and live.metadata.map_digest == self._map_digest:
                return _MapChoice(live.network, self._map_digest)
            network = load_map(settings.get_required("map"), settings.features, self._progress)
        except RoutecastError as error:
            if live is None:
                raise
            return _MapChoice(live.network, live.metadata.map_digest, error=error)
        if live and not self._force:
            history = self._trip_store.history.filter(~IS_QUARANTINED)
            if reason := check_map_coverage(history, live.network, network):
                return _MapChoice(live.network, live.metadata.map_digest, reason)
        return _MapChoice(network, self._map_digest)

    def _ingest_files(self, map_choice: _MapChoice) -> None:
        """Read, screen and commit the new trips."""
        settings = self._settings
        trip_store = self._trip_store
        history = trip_store.history
        if trip_store.unreadable_files:
            self._record["damaged"] = list(trip_store.unreadable_files.values())
        conditions = compute_digest(
            map_choice.digest,
            (settings.reading, settings.window_days, settings.max_odd_share),
            trip_store.index.loss_count,
        )
        ingestion = Ingestion(
            trip_store,
            self._manifest,
            map_choice.network,
            settings.reading,
            self._progress,
            self._executor,
        )
        incoming = ingestion.read_changed_files(self._files, conditions)
        self._record["files"] = ingestion.summaries
        self._report_quarantined_files(ingestion.errors)

        trip_store.denylist.add_trips_of_erased_drivers(history)
        incoming = trip_store.denylist.drop_erased_trips(incoming).merge_groups("source")
        incoming, anomalies = screen_trips(
            incoming, history, trip_store.index, self._live, settings.max_odd_share
        )
        new_trips = incoming.drop_versions_of(history)
        history = trip_store.build_merged_history(incoming)
        if released_history := release_lasting_change(history, trip_store.index):
            history = released_history
            anomalies = {}
            self._record["lasting_change"] = True
        for file in self._files:
            if file.name in anomalies and (status := self._manifest.get_status(file)):
                status.anomaly = anomalies[file.name]

        trip_store.commit(history)
        self._manifest.save(self._store, self._files, trip_store.denylist)
        self._store.push()
        self._report_quarantined_files(ingestion.errors)
        self._has_transient_error = ingestion.has_transient_error
        self._has_new_quarantine = bool(anomalies or ingestion.errors)
        self._record_drift(new_trips)

    def _record_drift(self, new_trips: TripTable) -> None:
        """Score the live model on `new_trips`, including quarantined ones."""
        if self._live is None:
            return
        self._progress(ProgressEvent("Scoring the live model"))
        entry = measure_drift(self._live, self._record["live"], self._record["started"], new_trips)
        if entry is not None:
            self._record["drift"] = entry
            append_drift_entry(self._store, entry)

    def _report_quarantined_files(self, errors: dict[str, str]) -> None:
        quarantined_keys = set(self._trip_store.index.quarantined_files)
        reasons = self._manifest.list_quarantined_files(self._files, quarantined_keys)
        self._record["set_aside"] = reasons | errors

    def _train_and_publish(self, map_choice: _MapChoice) -> None:
        trip_store = self._trip_store
        accepted_rows = trip_store.history.filter(~IS_QUARANTINED).rows
        departures = accepted_rows.apply(lambda rows: rows["departure_s"].to_numpy())
        window_start = departures.compute(
            compute_window_start, self._settings.window_days, time.time()
        )
        training_set = select_training_set(
            trip_store.history, map_choice.network, self._settings.reading.context, window_start
        )
        idle_outcome = "rejected" if self._has_new_quarantine else "nothing new"
        if not training_set.trips.trip_count:
            self._set_outcome(idle_outcome, "no file holds a usable trip")
            return

        digest = compute_candidate_digest(training_set.sources, map_choice.digest, self._config)
        is_live = self._live is not None and digest == compute_candidate_digest(
            self._live.sources, self._live.metadata.map_digest, self._live.config
        )
        if not self._must_train() and (is_live or digest == trip_store.index.last_candidate):
            self._set_outcome(idle_outcome, "no usable trip is new")
        elif model := self._train_accepted_model(map_choice.network, training_set):
            self._progress(ProgressEvent("Publishing"))
            version = publish_model(trip_store, model, training_set, map_choice.digest)
            self._record |= {"outcome": "published", "version": version}
            is_live = True
        trip_store.index.last_candidate = digest
        if is_live:  # after a rejection, the window itself may be the mistake
            trip_store.commit(drop_expired_trips(trip_store.history, window_start))

    def _train_accepted_model(
        self, network: Network, training_set: TrainingSet
    ) -> FleetModel | None:
        """Return a model of all the trips or, if the gate rejects it, set the outcome."""
        trips = training_set.trips
        is_new = self._find_new_trips(trips)
        self._record |= {"trips": trips.trip_count, "new_trips": int(is_new.sum())}
        if not self._force and (reason := check_trip_count(self._store, trips.trip_count)):
            self._set_outcome("rejected", reason)
            return None
        if self._live is None:
            time_zone = find_time_zone(network)
            return train_model(network, trips, time_zone, self._config, self._progress)
        candidate = train_candidate(
            self._live,
            network,
            trips,
            is_new,
            self._config,
            self._progress,
            from_scratch="lasting_change" in self._record,
        )
        self._record |= {"tuned_afresh": candidate.is_tuned, "test": candidate.gate.scores}
        if candidate.gate.rejection_reason and not self._force:
            self._set_outcome("rejected", candidate.gate.rejection_reason)
            return None
        return update_model(candidate.model, trips, self._progress)

    def _find_new_trips(self, trips: TripSet) -> Bools:
        """Return which `trips` the live model was not trained on: all, if that is unknown."""
        if self._live:
            with suppress(InputError):
                members = self._trip_store.load_members(self._live.sources)
                return trips.endpoints.compute(
                    lambda trips, keys: ~np.isin(trips.fingerprint, keys), members.fingerprint
                )
        return np.ones(trips.trip_count, bool)

    def _set_outcome(self, outcome: str, reason: str) -> None:
        self._record |= {"outcome": outcome, "reason": reason}
