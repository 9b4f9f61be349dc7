"""Estimation from trip files: match them, fit the coefficients, and perhaps publish a model."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from irl_core.errors import InputError
from irl_core.matching.batch import MatchedBatch
from irl_core.matching.matcher import Matcher
from irl_core.matching.to_demonstrations import collect_demonstrations, convert_batch
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import TrainingConfig
from irl_core.network.network import Network
from irl_core.tables.ingest_stats import IngestStats
from irl_core.training.estimation.diagnostics import find_round_trips
from irl_core.training.estimation.fit import Fit, Specification, fit_model
from irl_core.training.estimation.serving import build_estimated_route_choice
from irl_core.training.estimation.statistics import summarize_fit
from irl_core.training.fitter import Fitter
from irl_core.training.pipeline import train_model_with_route_choice
from irl_core.training.privacy import PrivacyFilter
from irl_core.trips.context import find_time_zone
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Bools
from irl_core.utils.progress import ProgressCallback
from routecast.workflows.trip_source import TripSource, match_trips


@dataclass
class Study:
    """One estimation. `estimate_from_source` or `build_model` sets `fit` and `result`."""

    network: Network
    specification: Specification
    excludes_round_trips: bool
    errors: str | None
    progress: ProgressCallback
    fit: Fit = field(init=False)
    result: dict[str, Any] = field(init=False)
    _trip_ids: dict[int, str] = field(init=False, default_factory=dict)  # by fingerprint

    def record_trip_ids(self, batches: Iterable[MatchedBatch]) -> Iterator[MatchedBatch]:
        """Yield `batches`, and keep their trips' ids, of which demonstrations hold only hashes."""
        for batch in batches:
            trips, batch_indices = convert_batch(self.network, batch, IngestStats())
            for fingerprint, index in zip(trips.fingerprint.tolist(), batch_indices, strict=True):
                self._trip_ids.setdefault(fingerprint, batch.labels.ids[index])
            yield batch

    def estimate_from_source(self, source: TripSource, stats: IngestStats) -> None:
        """Match the trips of `source`, and estimate on them."""
        network = self.network
        batches = match_trips(Matcher(network), source.read(network, stats), stats, self.progress)
        self._estimate(collect_demonstrations(network, self.record_trip_ids(batches), stats))

    def build_model(self, stored_trips: Demonstrations) -> FleetModel:
        """Estimate on the recorded trips among `stored_trips`, and return a model to publish.

        A store omits the trips of erased drivers. Destinations and times use all its trips.
        """
        is_recorded = np.isin(stored_trips.fingerprint, list(self._trip_ids))
        if not is_recorded.any():
            raise InputError("all these trips were erased or withdrawn from the store")
        privacy = PrivacyFilter.from_trips(self.network, stored_trips).take(is_recorded)
        self._estimate(stored_trips.filter(is_recorded), privacy)
        choice = build_estimated_route_choice(self.fit, self.result)
        return train_model_with_route_choice(choice, stored_trips, TrainingConfig(), self.progress)

    def select_trips(self, trips: Demonstrations) -> Bools:
        """Return which of `trips` are observations. Raises InputError if none is."""
        if not self.excludes_round_trips:
            return np.ones(trips.trip_count, bool)
        is_round_trip = find_round_trips(self.network, trips)
        if is_round_trip.all():
            raise InputError(
                "every trip is a round trip, so `exclude_round_trips=True` leaves none"
            )
        return ~is_round_trip

    def _estimate(self, trips: Demonstrations, privacy: PrivacyFilter | None = None) -> None:
        is_selected = self.select_trips(trips)
        trips = trips.filter(is_selected)
        self.fit = fit_model(
            Fitter.from_network(self.network, self.progress),
            trips,
            self.specification,
            find_time_zone(self.network),
            privacy and privacy.take(is_selected),
        )
        trip_ids = [self._trip_ids[fingerprint] for fingerprint in trips.fingerprint.tolist()]
        self.result = summarize_fit(self.fit, trips, trip_ids, self.errors)
        self.result["round_trips"]["excluded"] = int((~is_selected).sum())
