"""Training from scratch: add trips to a store's history, and publish a model of all of it."""

from collections.abc import Callable, Iterable

from irl_core.errors import InputError
from irl_core.matching.batch import MatchedBatch
from irl_core.matching.matcher import Matcher
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import TrainingConfig
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.training.pipeline import train_model
from irl_core.trips.context import find_time_zone
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from routecast.storage.model_store import Store
from routecast.storage.remote import fetch_named_sources
from routecast.storage.trip_store import TripStore
from routecast.workflows.delivery import Delivery, SourceFileCache, build_delivery
from routecast.workflows.distributed_delivery import read_delivery_on_workers
from routecast.workflows.erase import complete_pending_erasure
from routecast.workflows.publish import check_trip_count, publish_model, select_training_set
from routecast.workflows.trip_source import TripSource, match_trips


def read_delivery(
    network: Network,
    source: TripSource,
    stats: IngestStats,
    progress: ProgressCallback,
    executor: Executor = LOCAL_EXECUTOR,
    inspect_batches: Callable[[Iterable[MatchedBatch]], Iterable[MatchedBatch]] | None = None,
) -> Delivery:
    """Read and match the trips of `source`, on a cluster's workers if they can read it.

    Args:
        inspect_batches: Receives the matched batches in this process, and passes them on.

    Raises:
        InputError: A source is unreadable, or no trip is usable.
    """
    if executor is not LOCAL_EXECUTOR and inspect_batches is None:
        progress(ProgressEvent("Matching trips"))
        if delivery := read_delivery_on_workers(network, source, stats, executor):
            return delivery
    with fetch_named_sources(source.sources) as (local_sources, source_urls):
        trips = TripSource(local_sources, source.options).read(network, stats)
        batches = match_trips(Matcher(network), trips, stats, progress, executor=executor)
        describe_file = SourceFileCache(source_urls).describe_file
        inspected_batches = inspect_batches(batches) if inspect_batches else batches
        return build_delivery(
            network, inspected_batches, stats, source.options, describe_file, executor
        )


def train_and_publish(
    store: Store,
    network: Network,
    delivery: Delivery,
    stats: IngestStats,
    config: TrainingConfig,
    progress: ProgressCallback,
    keep: int | None = None,
    executor: Executor = LOCAL_EXECUTOR,
    *,
    map_digest: str = "",
    force: bool = False,
    build_model: Callable[[Demonstrations], FleetModel] | None = None,
) -> str:
    """Merge `delivery` into the store, train on all its trips, and return the version.

    Args:
        stats: Those of `read_delivery`.
        keep: Delete all versions but this many.
        force: Take withdrawn trips back, and publish even on under half of the live model's trips.
        build_model: Makes the model from the store's trips, in place of `train_model`.

    Raises:
        InputError: No trip is usable, or there are too few. No trip is then added.
    """
    with store.lock_for_writing():
        trip_store = TripStore(store, executor)
        complete_pending_erasure(trip_store, progress)
        trip_store.denylist.add_spellings(delivery.drivers)
        incoming = delivery.trips
        if not force:
            incoming = trip_store.drop_withdrawn_trips(incoming)
        if not incoming.trip_count:
            raise InputError(
                f"{store.name}: all these trips were withdrawn from it; "
                "add them again with `force=True`"
            )
        history = trip_store.build_merged_history(incoming.merge_groups("source"))
        trip_store.check_readable()
        training_set = select_training_set(history, network, delivery.context_columns)
        trips = training_set.trips
        if not trips.trip_count:
            raise InputError(f"{store.name}: every trip is by a driver who was erased from it")
        if not force and (reason := check_trip_count(store, trips.trip_count)):
            raise InputError(f"{store.name}: {reason}")

        if build_model:
            model = build_model(trips.fetch_trips())
        else:
            model = train_model(network, trips, find_time_zone(network), config, progress)
        progress(ProgressEvent("Publishing"))
        trip_store.commit(history)
        version = publish_model(trip_store, model, training_set, map_digest, stats)
        if keep:
            store.prune(keep)
            trip_store.prune_members()
    return version
