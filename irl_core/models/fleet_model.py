"""Everything that is learned from a fleet."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from irl_core.matching.graph import SearchGraph
from irl_core.matching.matcher import Matcher
from irl_core.models.destination.model import DestinationModel
from irl_core.models.metadata import ModelMetadata, TrainingConfig, TripSources
from irl_core.models.route_choice.context_classes import RouteChoice
from irl_core.models.route_choice.detours import DetourCalibrator
from irl_core.models.route_choice.segment_statistics import SegmentStatistics
from irl_core.models.travel_time import TravelTimes
from irl_core.network.network import Network


@dataclass(frozen=True)
class FleetModel:
    """One model version: what `train` returns, a store holds and the service answers from."""

    route_choice: RouteChoice
    destination_model: DestinationModel
    detour_calibrator: DetourCalibrator
    travel_times: TravelTimes
    segment_statistics: SegmentStatistics
    gps_noise_m: float  # the fleet's GPS error in metres
    config: TrainingConfig
    sources: TripSources
    metadata: ModelMetadata

    @property
    def record(self) -> dict[str, Any]:
        """The metadata as JSON values, for display. Code that acts on it reads `metadata`."""
        return self.metadata.to_record()

    @property
    def network(self) -> Network:
        return self.route_choice.network

    @property
    def time_zone(self) -> str:
        return self.route_choice.time_zone

    @cached_property
    def search_graph(self) -> SearchGraph:
        """The graph of a `Matcher` with the learned costs."""
        return Matcher(self.network, self.route_choice.base_model.costs).graph
