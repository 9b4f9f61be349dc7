"""Feature weights in units that a person can read."""

from typing import Any, NamedTuple

import numpy as np

from irl_core.models.route_choice.context_classes import LatentClass, RouteChoice
from irl_core.network.features import (
    compute_segment_features,
    compute_turn_features,
    get_feature_names,
)
from irl_core.network.network import Network
from irl_core.network.tags.car import RoadClass
from irl_core.solver import (
    Factors,
    SymbolicFactorization,
    choose_partition_count,
    compute_expected_counts,
)
from irl_core.trips.demonstrations import Demonstrations
from irl_core.trips.trip_set import TripSet
from irl_core.utils.arrays import Floats, sum_by_group

_MIN_NATS_PER_SECOND = 1e-3
_PSEUDO_TURN_COUNT = 1e-6  # so that a road class that nobody drove is averaged over the map
_THROUGH_FEATURES = "segment", "straight"  # the turn features that apply to staying on a road
_CLASS_FEATURES = [road_class.name.lower() for road_class in RoadClass]


class _FeatureTotal(NamedTuple):
    name: str
    meaning: str
    total: float


class _TradeOffs:
    """Converts weights to seconds of driving on the reference road: the class driven the longest.

    Time, length and road class are collinear, so their weights mean little one by one. Their rows
    therefore state the whole cost of driving along such a road as the fleet does, without turning.
    """

    def __init__(self, network: Network, turn_counts: Floats) -> None:
        self._feature_names = get_feature_names(network)
        meanings = {feature.name: feature.meaning for feature in compute_segment_features(network)}
        self._class_meanings = [meanings[name] for name in _CLASS_FEATURES]
        self._class_totals = _sum_road_features(network, turn_counts + _PSEUDO_TURN_COUNT)
        self._minutes = self._class_totals[:, self._feature_names.index("travel_time")]
        self._km = self._class_totals[:, self._feature_names.index("length")]
        self._reference = RoadClass(int(self._minutes.argmax()))

    @property
    def reference_road(self) -> str:
        """The reference road's class in words, such as "a primary road"."""
        name = self._class_meanings[self._reference].removeprefix("a km of ")
        return f"an {name}" if name[0] in "aeiou" else f"a {name}"

    def compute_nats_per_second(self, weights: Floats) -> float:
        """Return the cost of one second on the reference road, at its speed limit."""
        cost = self._class_totals[self._reference] @ weights
        seconds = max(60 * self._minutes[self._reference], 1e-12)
        return max(float(cost / seconds), _MIN_NATS_PER_SECOND)

    def compute_seconds(self, weights: Floats) -> dict[str, float]:
        """Return the worth of one unit of each feature in seconds, by the feature's name."""
        nats = dict(zip(self._feature_names, weights.tolist(), strict=True))
        class_costs = self._class_totals @ weights
        nats_per_km = class_costs / np.maximum(self._km, 1e-12)
        # A class that the map lacks is priced as the reference road with that class's weight.
        class_weights = np.array([nats[name] for name in _CLASS_FEATURES])
        fallback = nats_per_km[self._reference] + class_weights - class_weights[self._reference]
        nats_per_km = np.where(self._km > 0, nats_per_km, fallback)
        nats.update(zip(_CLASS_FEATURES, nats_per_km.tolist(), strict=True))
        nats["length"] = float(class_costs.sum() / max(self._km.sum(), 1e-12))
        nats_per_second = self.compute_nats_per_second(weights)
        seconds = {name: cost / nats_per_second for name, cost in nats.items()}
        return seconds | {"travel_time": 60.0}


def describe_route_choice(
    choice: RouteChoice, whole_trips: TripSet, shared_trips: TripSet
) -> dict[str, Any]:
    """Return the fields of `ModelMetadata` that describe `choice`, by their Python names.

    A row of `weights` has the coefficient in `nats`, and in `seconds` the driving on the reference
    road that costs as much: the whole cost of one unit if its `kind` is "road", and the added cost
    if it is "extra". Its `observed` and `expected` totals are over `shared_trips`. A weight with
    a small observed total is mostly its prior mean.

    `nats_per_second` is another rate, which prices closures and preferences: the cost of all of
    `whole_trips`, turns included, over their time at the speed limits.
    """
    network = choice.network
    whole_counts = whole_trips.count_turns(network).astype(float)
    whole_totals = np.array([feature.total for feature in _sum_features(network, whole_counts)])
    total_seconds = max(float(whole_counts @ network.travel_time[network.turn_segment]), 1e-9)
    shared_counts = shared_trips.count_turns(network).astype(float)
    observed = _sum_features(network, shared_counts)
    trade_offs = _TradeOffs(network, shared_counts)
    base_weights = choice.classes[0].parameters.feature_weights

    def describe_weights(latent_class: LatentClass) -> list[dict[str, Any]]:
        weights = latent_class.parameters.feature_weights
        seconds = trade_offs.compute_seconds(weights)
        meanings = {"travel_time": f"a minute on {trade_offs.reference_road}"}
        road_features = "travel_time", "length", *_CLASS_FEATURES
        return [
            {
                "feature": feature.name,
                "meaning": meanings.get(feature.name, feature.meaning),
                "kind": "road" if feature.name in road_features else "extra",
                "nats": round(weight, 4),
                "seconds": round(seconds[feature.name], 1),
                "observed": round(feature.total, 1),
            }
            for weight, feature in zip(weights.tolist(), observed, strict=True)
        ]

    base_rows = describe_weights(choice.classes[0])
    expected = _sum_features(network, _compute_expected_turn_counts(choice, shared_trips))
    for row, feature in zip(base_rows, expected, strict=True):
        row["expected"] = round(feature.total, 1)
    return {
        "converged": choice.converged,
        "diagnostics": choice.diagnostics,
        "weights": base_rows,
        "reference_road": trade_offs.reference_road,
        "reference_nats_per_second": trade_offs.compute_nats_per_second(base_weights),
        "nats_per_second": max(
            float(base_weights @ whole_totals) / total_seconds, _MIN_NATS_PER_SECOND
        ),
        "offset_precision": choice.offset_precision,
        "outlier_weight": choice.outlier_weight,
        "classes": [
            {
                "when": [choice.classes[node].context_value for node in choice.get_ancestry(index)],
                "weights": describe_weights(choice.classes[index]),
            }
            for index in range(1, len(choice.classes))
        ],
    }


def _compute_expected_turn_counts(choice: RouteChoice, trips: TripSet) -> Floats:
    """Return the base model's expected turn counts between the ends of the routes of `trips`."""
    model = choice.base_model
    turn_counts = np.zeros(len(choice.network.turn_segment))
    for component, mixture_weight in zip(model.components, model.mixture_weights, strict=True):
        factors = trips.executor.store_value(component.factors)
        counts = trips.partitions.map(
            _count_expected_turns, choice.network, choice.symbolic, factors
        )
        turn_counts += mixture_weight * counts.compute_sum()
    return turn_counts


def _count_expected_turns(
    trips: Demonstrations, network: Network, symbolic: SymbolicFactorization, factors: Factors
) -> Floats:
    pairs = trips.routes.build_od_pairs(network)
    counts = compute_expected_counts(
        symbolic,
        factors,
        pairs,
        np.ones(pairs.pair_count),
        partition_count=choose_partition_count(symbolic, pairs.pair_count),
    )
    return counts.arc_counts


def _sum_features(network: Network, turn_counts: Floats) -> list[_FeatureTotal]:
    segment_counts = sum_by_group(network.turn_segment, turn_counts, network.segment_count)
    return [
        _FeatureTotal(feature.name, feature.meaning, float((feature.values * counts).sum()))
        for features, counts in (
            (compute_segment_features(network), segment_counts),
            (compute_turn_features(network), turn_counts),
        )
        for feature in features
    ]


def _sum_road_features(network: Network, turn_counts: Floats) -> Floats:
    """Return feature totals by the class of the entered road, shape (road classes, features).

    Of the turn features, only the `_THROUGH_FEATURES` count.
    """
    segment_class = network.segments.road_class
    turn_class = segment_class[network.turn_segment]
    segment_counts = sum_by_group(network.turn_segment, turn_counts, network.segment_count)
    columns = [
        sum_by_group(segment_class, feature.values * segment_counts, len(RoadClass))
        for feature in compute_segment_features(network)
    ]
    columns += [
        sum_by_group(turn_class, feature.values * turn_counts, len(RoadClass))
        if feature.name in _THROUGH_FEATURES
        else np.zeros(len(RoadClass))
        for feature in compute_turn_features(network)
    ]
    return np.column_stack(columns)
