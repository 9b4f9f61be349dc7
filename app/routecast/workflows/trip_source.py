"""Reading and map matching of the trips that a command or a function call names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from irl_core.ingest.options import OptionKeywords, ReadOptions
from irl_core.matching.batch import MatchedBatch, match_fleet
from irl_core.matching.matcher import Matcher
from irl_core.matching.to_demonstrations import collect_demonstrations
from irl_core.models.fleet_model import FleetModel
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.trips.context import find_time_zone
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.traces import PrematchedTrips, Trips
from irl_core.utils.executor import LOCAL_EXECUTOR, Executor
from irl_core.utils.progress import ProgressCallback, ProgressEvent
from routecast.storage import remote

TripBatches = Iterable[Trips | PrematchedTrips]


class ReadKeywords(OptionKeywords, total=False):
    """The keyword arguments of every function that reads trips."""

    dropped: str | Path | None  # a CSV file in which to list the dropped rows and trips


@dataclass(frozen=True)
class TripSource:
    """Paths, globs, URLs or data frames of trips, and the options for reading them."""

    sources: Sequence[Any]
    options: ReadOptions = field(default_factory=ReadOptions)

    def read(
        self, network: Network | None, stats: IngestStats
    ) -> Iterator[Trips | PrematchedTrips]:
        """Yield batches of trips. `network` gives the default time zone, which is else UTC.

        Raises:
            InputError: A source is unreadable or ambiguous, or no source holds a trip.
        """
        from irl_core.ingest.read import read_trips

        map_time_zone = None if network is None else find_time_zone(network)
        with remote.fetch_sources(self.sources) as sources:
            yield from read_trips(sources, self.options, stats, map_time_zone)

    def with_context(self, model: FleetModel) -> TripSource:
        """Return a source that keeps the context columns of `model`, unless it names others."""
        if self.options.context:
            return self
        context = tuple(model.metadata.settings.context_columns)
        return replace(
            self, options=replace(self.options, context=context, context_is_optional=True)
        )


def open_trips(trips: Any, keywords: ReadKeywords) -> tuple[TripSource, IngestStats]:
    """Return the source and empty statistics for a path, glob, URL, frame or `Table`, or a list.

    Raises:
        InputError: A keyword is unknown, or its value is invalid.
    """
    from routecast.export.writers import open_dropped_log

    option_keywords = {name: value for name, value in keywords.items() if name != "dropped"}
    options = ReadOptions.from_keywords(option_keywords)
    items = trips if isinstance(trips, list | tuple) else [trips]
    sources = [item.to_polars() if hasattr(item, "to_polars") else item for item in items]
    dropped_path = keywords.get("dropped")
    on_drop = open_dropped_log(Path(dropped_path)) if dropped_path else None
    return TripSource(sources, options), IngestStats(on_drop)


def match_trips(
    matcher: Matcher,
    trips: TripBatches,
    stats: IngestStats,
    progress: ProgressCallback,
    gps_noise_m: float | None = None,
    executor: Executor = LOCAL_EXECUTOR,
) -> Iterator[MatchedBatch]:
    """Yield the batches of `match_fleet`, and report the number of trips read after each."""
    progress(ProgressEvent("Matching trips"))
    for batch in match_fleet(matcher, trips, stats, gps_noise_m, executor):
        progress(ProgressEvent("Matching trips", stats.read_counts["trips"]))
        yield batch


def build_demonstrations(
    network: Network,
    trips: TripBatches,
    stats: IngestStats,
    progress: ProgressCallback,
    executor: Executor = LOCAL_EXECUTOR,
) -> Demonstrations:
    """Match `trips` to `network`, and return the routes that are usable for training."""
    batches = match_trips(Matcher(network), trips, stats, progress, executor=executor)
    return collect_demonstrations(network, batches, stats)
