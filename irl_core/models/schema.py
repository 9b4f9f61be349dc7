"""The stored form of a model: what was learned, without what can be derived from that.

Route choice is stored as the cost of each segment and turn, so a stored model gives the same
probabilities if a later release defines its features differently. The feature weights are stored
by name, and the offsets are derived as the part of the costs that those weights do not explain.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from irl_core.models.destination.schema import DESTINATION_MODEL_SCHEMA
from irl_core.models.duration_regression import DurationRegression
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import ModelMetadata, TrainingConfig, TripSources
from irl_core.models.route_choice.analysis import analyze_network
from irl_core.models.route_choice.context_classes import LatentClass, RouteChoice
from irl_core.models.route_choice.detours import DetourCalibrator
from irl_core.models.route_choice.linear_costs import (
    CostParameters,
    LinearCosts,
    build_feature_terms,
    compute_parameter_keys,
)
from irl_core.models.route_choice.mixture import factorise_component
from irl_core.models.route_choice.segment_statistics import SegmentStatistics
from irl_core.models.travel_time import HourlyProfiles, TravelTimes
from irl_core.network.features import Costs, get_feature_names
from irl_core.network.network import Network
from irl_core.network.schema import decode_network, encode_network
from irl_core.solver import SymbolicFactorization
from irl_core.utils.archive import Document, read_archive, read_manifest, write_archive
from irl_core.utils.arrays import Floats
from irl_core.utils.schema import Schema

_KIND = "model"
_COSTS = Schema(Costs, segment="segment", turn="turn")
_ROUTE_CHOICE = Schema(
    RouteChoice,
    time_zone="time_zone",
    outlier_weight="outlier_weight",
    offset_precision="offset_precision",
    converged="converged",
    diagnostics="diagnostics",
)
_DETOUR_CALIBRATOR = Schema(DetourCalibrator, log_length_m="log_length_m", quantiles="quantiles")
_HOURLY_PROFILES = Schema(HourlyProfiles, segment_profile="segment_profile", ratios="factors")
_DURATION_REGRESSION = Schema(
    DurationRegression,
    coefficients="coefficients",
    slot_effects="slot_effects",
    origin_effects="origin_effects",
    destination_effects="destination_effects",
    segment_zone="segment_zone",
    zone_pair_effects="zone_pair_effects",
    origin_block_effects="origin_block_effects",
    destination_block_effects="destination_block_effects",
)
_TRAVEL_TIMES = Schema(
    TravelTimes,
    segment_seconds="segment_seconds",
    hourly_factors="hourly_factors",
    band_log_seconds="band_log_seconds",
    band_ratios="band_ratios",
    profiles=("profiles", _HOURLY_PROFILES),
    regression=("regression", _DURATION_REGRESSION),
)
_SEGMENT_STATISTICS = Schema(
    SegmentStatistics, trip_band="trip_band", preference_offset="preference_offset"
)
_CONFIG = Schema(TrainingConfig, method="method", seed="seed", driver_history="driver_history")
_SOURCES = Schema(TripSources, keys="keys", since="since")
_MODEL = Schema(
    FleetModel,
    gps_noise_m="gps_noise_m",
    destination_model=("destination_model", DESTINATION_MODEL_SCHEMA),
    detour_calibrator=("detour_calibrator", _DETOUR_CALIBRATOR),
    travel_times=("travel_times", _TRAVEL_TIMES),
    segment_statistics=("segment_statistics", _SEGMENT_STATISTICS),
    config=("config", _CONFIG),
    sources=("sources", _SOURCES),
)


class ModelHeader(NamedTuple):
    """What a model file tells without its arrays being read."""

    metadata: ModelMetadata
    sources: TripSources
    checksum: str  # of the arrays


def save_model(model: FleetModel, path: Path) -> None:
    """Write `model` atomically. Raises InputError if `path` can't be written."""
    document = _MODEL.encode(model) | {
        "network": encode_network(model.network),
        "route_choice": _encode_route_choice(model.route_choice),
        "record": model.metadata.to_record(),
        "state_order": model.route_choice.symbolic.rank,
    }
    write_archive(path, _KIND, document)


def read_model(path: Path, symbolic: SymbolicFactorization | None = None) -> FleetModel:
    """Read a model of any released format, and rebuild its spatial index and factorisations.

    `irl_core.models.cache.load_model` avoids the rebuild. A process that has just saved the model
    can pass its `symbolic`, so that the network is not ordered again.

    Raises:
        InputError: The file is unreadable, corrupt or not a model.
    """
    return read_archive(path, _KIND, lambda document: _decode_model(document, symbolic))


def read_model_header(path: Path) -> ModelHeader:
    """Read only the manifest. Raises InputError as `read_model` does."""
    document, checksum = read_manifest(path, _KIND)
    metadata = ModelMetadata.from_record(document["record"])
    return ModelHeader(metadata, _SOURCES.decode(document["sources"]), checksum)


def _decode_model(document: Document, symbolic: SymbolicFactorization | None) -> FleetModel:
    network = decode_network(document["network"])
    if symbolic is None:
        symbolic = analyze_network(network, document.get("state_order"))  # not in format 1
    return _MODEL.decode(
        document,
        route_choice=_decode_route_choice(document["route_choice"], network, symbolic),
        metadata=ModelMetadata.from_record(document["record"]),
    )


def _encode_route_choice(choice: RouteChoice) -> Document:
    def encode_class(latent_class: LatentClass) -> Document:
        return {
            "costs": _COSTS.encode(latent_class.component.costs),
            "feature_weights": latent_class.parameters.feature_weights,
            "parent": latent_class.parent,
            "context_value": latent_class.context_value,
        }

    return _ROUTE_CHOICE.encode(choice) | {
        "feature_names": get_feature_names(choice.network),
        "feature_only_weights": choice.feature_only_weights,
        "classes": [encode_class(latent_class) for latent_class in choice.classes],
        "outlier_classes": [encode_class(latent_class) for latent_class in choice.outlier_classes],
    }


def _decode_route_choice(
    document: Document, network: Network, symbolic: SymbolicFactorization
) -> RouteChoice:
    feature_costs = LinearCosts(network, build_feature_terms(network))
    feature_names = get_feature_names(network)

    def align_weights(stored_weights: Floats) -> Floats:
        """Order the weights as `feature_names`. A feature with none stored gets its prior mean."""
        weights = dict(zip(feature_names, feature_costs.prior_mean, strict=True))
        weights.update(zip(document["feature_names"], stored_weights, strict=False))
        return np.array([weights[name] for name in feature_names])

    def decode_class(class_document: Document) -> LatentClass:
        costs = _COSTS.decode(class_document["costs"])
        weights = align_weights(class_document["feature_weights"])
        explained = feature_costs.compute_costs(weights)
        segment_offsets = costs.segment - explained.segment
        turn_offsets = costs.turn - explained.turn - segment_offsets[network.turn_segment]
        return LatentClass(
            factorise_component(symbolic, costs),
            CostParameters(weights, segment_offsets, turn_offsets),
            class_document["parent"],
            class_document["context_value"],
        )

    return _ROUTE_CHOICE.decode(
        document,
        network=network,
        symbolic=symbolic,
        classes=tuple(map(decode_class, document["classes"])),
        outlier_classes=tuple(map(decode_class, document["outlier_classes"])),
        parameter_keys=compute_parameter_keys(network, feature_names),
        feature_only_weights=align_weights(document["feature_only_weights"]),
    )
