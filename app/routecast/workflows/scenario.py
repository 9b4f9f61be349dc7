"""Scenarios: tables of changes, applied to a model on top of its closures."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.context_classes import LatentClass
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.route_choice.scenarios import reprice_model
from irl_core.network.features import compute_segment_features, get_feature_names
from irl_core.network.network import CustomFeature, Network
from irl_core.network.new_links import add_links
from irl_core.network.readers.attribute_tables import (
    find_first_rows,
    is_per_km_feature,
    join_table,
)
from irl_core.network.tags.car import RoadClass
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Bools, Floats, Ints
from routecast.serving.closure_table import ClosureTable, parse_periods, select_rows
from routecast.serving.closures import compute_delays
from routecast.workflows.scenario_links import parse_links
from routecast.workflows.scenario_table import (
    LINK_LAYOUT,
    ROAD_LAYOUTS,
    TURN_LAYOUTS,
    Layout,
    ScenarioTable,
    read_scenario,
)

_LENGTH_FEATURE = "link_length"  # a link table's own length column
_SPEED_TOLERANCE = 1e-6  # m/s


class Variant(NamedTuple):
    """The base or the scenario of an assignment."""

    route_model: RouteModel
    segment_seconds: Floats  # the time to drive each segment, with its penalty


def build_base_variant(model: FleetModel, route_model: RouteModel, context: TripContext) -> Variant:
    """Return the variant for `route_model`, which is one of `model` with any closures."""
    seconds = model.travel_times.compute_segment_seconds(context)
    delays_s = compute_delays(model, route_model)
    return Variant(route_model, seconds if delays_s is None else seconds + delays_s)


def build_scenario_variant(
    model: FleetModel,
    base: RouteModel,
    sources: Sequence[Any],
    context: TripContext,
    timestamp: float = math.nan,
) -> tuple[Variant, dict[str, Any]]:
    """Apply tables of changes in order, and return the result with a JSON summary of the changes.

    Args:
        model: The trained model.
        base: Its route model for `context`, whose closures and penalties stay in force.
        sources: Paths or data frames.
        context: The conditions of the trips.
        timestamp: The Unix time at which `from` and `until` are evaluated. NaN means now.

    Raises:
        InputError: A table is invalid, or sets a feature that has no weight.
        DivergenceError: The changes make the sum over all routes infinite.
    """
    choice = model.route_choice
    classes = choice.classes[choice.find_class(context)], *choice.outlier_classes
    editor = _NetworkEditor(model, classes, time.time() if math.isnan(timestamp) else timestamp)
    for source in sources:
        editor.apply_table(read_scenario(source, editor.network))
    network = editor.network
    route_model = base.without_closures or base
    if network is not model.network:
        route_model = reprice_model(route_model, classes, network, editor.original_turns)
    summary = editor.build_summary()

    penalties_s = editor.penalties_s.copy()
    base_penalties_s = penalties_s[: model.network.segment_count]
    base_delays_s = compute_delays(model, base)
    if base_delays_s is not None:
        base_penalties_s += base_delays_s
    if base.closed is not None:
        base_penalties_s[base.closed] = np.inf
    segments = np.flatnonzero(penalties_s).astype(np.int32)
    closures = Closures(segments, penalties_s[segments])
    [route_model] = apply_closures([route_model], closures, model.metadata.nats_per_second)
    seconds = _scale_seconds(model, network, context) + np.nan_to_num(penalties_s, posinf=0)
    return Variant(route_model, seconds), summary


def _scale_seconds(model: FleetModel, network: Network, context: TripContext) -> Floats:
    """Return the driving times on the changed `network`.

    A segment keeps its ratio of learned time to the time at the speed limit. A new one gets the
    ratio of its road class.
    """
    original = model.network
    seconds = model.travel_times.compute_segment_seconds(context)
    speed_ratios = original.segments.speed / network.segments.speed[: original.segment_count]
    added_seconds = []
    for segment in range(original.segment_count, network.segment_count):
        is_similar = original.segments.road_class == network.segments.road_class[segment]
        if not original.travel_time[is_similar].any():
            is_similar[:] = True
        delay_ratio = seconds[is_similar].sum() / original.travel_time[is_similar].sum()
        added_seconds.append(delay_ratio * network.travel_time[segment])
    return np.concatenate([seconds * speed_ratios, added_seconds])


class _NetworkEditor:
    """Applies scenario tables to a model's network, and records what they change.

    Attributes:
        network: The changed network. Its first segments are those of the model.
        original_turns: For each turn of the model, its index in `network`.
        penalties_s: The tables' penalty on each segment; infinite if they close it.
    """

    def __init__(self, model: FleetModel, classes: Sequence[LatentClass], timestamp: float) -> None:
        self.network = model.network
        self.original_turns: Ints = np.arange(len(model.network.turn_segment))
        self.penalties_s: Floats = np.zeros(model.network.segment_count)
        self._model = model
        self._classes = classes
        self._timestamp = timestamp
        has_weight = np.any([item.parameters.feature_weights for item in classes], axis=0)
        self._weighted_features = set(np.array(get_feature_names(model.network))[has_weight])
        self._row_counts: Counter[str] = Counter()
        self._unknown_examples: list[str] = []
        self._notes: list[str] = []

    def apply_table(self, scenario: ScenarioTable) -> None:
        """Apply the rows of `scenario` that are active. Raises InputError for an invalid one."""
        for name, values in scenario.feature_values.items():
            if name not in self._weighted_features:
                scenario.table.raise_for_rows(
                    ~np.isnan(values),
                    f"the feature `{name}` has a weight of 0 in this model, so changing it would "
                    "have no effect",
                )
        starts, ends = parse_periods(scenario.table, self._model.time_zone)
        is_active = (starts <= self._timestamp) & (self._timestamp < ends)
        self._row_counts["inactive"] += int((~is_active).sum())
        self._add_links(scenario, is_active)
        self._count_unknown_ids(scenario)
        self._add_penalties(scenario, is_active)
        for layout in (*ROAD_LAYOUTS, *TURN_LAYOUTS):
            rows = scenario.rows_by_layout[layout]
            self._set_values(scenario, layout, rows[is_active[rows]])

    def build_summary(self) -> dict[str, Any]:
        """Return the counts of what the tables changed, under `closures` and `scenario`."""
        original = self._model.network
        original_count = original.segment_count
        segments = self.network.segments
        changed_counts = {}
        for before, after in zip(
            original.custom_features, self.network.custom_features, strict=True
        ):
            values = after.values[self.original_turns if after.on_turns else slice(original_count)]
            if changed_count := int((values != before.values).sum()):
                changed_counts[after.name] = changed_count
        added = np.arange(original_count, self.network.segment_count)
        added_ids = self.network.format_segment_ids(added)
        new_segments = [
            {
                "segment": segment_id,
                "length_m": round(float(segments.length[segment]), 1),
                "speed_kmh": round(3.6 * float(segments.speed[segment]), 1),
                "road_class": RoadClass(segments.road_class[segment]).name.lower(),
                "lanes": float(segments.lanes[segment]),
            }
            for segment, segment_id in zip(added, added_ids, strict=True)
        ]
        speed_changes = segments.speed[:original_count] - original.segments.speed
        is_closed = np.isinf(self.penalties_s)
        return {
            "closures": {
                "closed": int(is_closed.sum()),
                "penalised": int(np.count_nonzero(self.penalties_s[~is_closed])),
                "unknown": self._row_counts["unknown"],
                "unknown_examples": self._unknown_examples,
            },
            "scenario": {
                "speeds": int(np.count_nonzero(speed_changes)),
                "features": changed_counts,
                "new_segments": new_segments,
                "inactive_rows": self._row_counts["inactive"],
                "notes": self._notes + self._check_speed_effects(speed_changes),
            },
        }

    def _check_speed_effects(self, speed_changes: Floats) -> list[str]:
        """Return a note if the weights make a lower speed no worse, or a higher one no better."""
        changed = np.flatnonzero(speed_changes)
        if not len(changed):
            return []
        original = self._model.network
        speeds = self.network.segments.speed[: original.segment_count]
        retimed = replace(original, segments=original.segments._replace(speed=speeds))
        feature_pairs = zip(
            compute_segment_features(original), compute_segment_features(retimed), strict=True
        )
        differences = np.array(
            [after.values[changed] - before.values[changed] for before, after in feature_pairs],
            float,
        )
        weights = self._classes[0].parameters.feature_weights[: len(differences)]
        perverse_count = int((weights @ differences * speed_changes[changed] >= 0).sum())
        if not perverse_count:
            return []
        return [
            f"on {perverse_count:,} segments a higher speed does not lower the cost; check the "
            "model's weights of `travel_time`, `slow` and `fast`"
        ]

    def _count_unknown_ids(self, scenario: ScenarioTable) -> None:
        """Count the ids that are not on the map, and refuse changes of which none applies."""
        joins = [
            join_table(self.network, select_rows(scenario.table, rows, layout))
            for layout, rows in scenario.rows_by_layout.items()
            if layout != LINK_LAYOUT and len(rows)
        ]
        examples = [example for join in joins for example in join.examples]
        unknown_count = sum(join.unknown for join in joins)
        if unknown_count == len(scenario.table.rows) and np.isnan(scenario.penalties_s).any():
            raise InputError(f"{scenario.table.name}: no id is on this map ({', '.join(examples)})")
        self._row_counts["unknown"] += unknown_count
        self._unknown_examples += examples

    def _add_penalties(self, scenario: ScenarioTable, is_active: Bools) -> None:
        id_columns = np.full(len(is_active), "", object)
        for layout in ROAD_LAYOUTS:
            id_columns[scenario.rows_by_layout[layout]] = layout[0]
        closures = ClosureTable(scenario.table, id_columns, scenario.penalties_s)
        rows = np.flatnonzero(is_active & ~np.isnan(scenario.penalties_s))
        self.penalties_s += np.maximum(closures.compute_segment_penalties(self.network, rows), 0)

    def _set_values(self, scenario: ScenarioTable, layout: Layout, rows: Ints) -> None:
        """Set the speeds and the feature values of `rows`, which have the key columns `layout`."""
        speeds = self._join_values(scenario, layout, rows, scenario.speeds, "speed")
        if speeds is not None:
            segments = self.network.segments
            # The map's speeds come from other arithmetic, so an equal one may differ in rounding.
            is_changed = np.abs(speeds - segments.speed) > _SPEED_TOLERANCE
            speeds = np.where(is_changed, speeds, segments.speed)
            self.network = replace(self.network, segments=segments._replace(speed=speeds))
        for feature in self.network.custom_features:
            if feature.name not in scenario.feature_values:
                continue
            row_values = scenario.feature_values[feature.name]
            values = self._join_values(scenario, layout, rows, row_values, f"`{feature.name}`")
            if values is None:
                continue
            if layout == ("way",) and not is_per_km_feature(feature):
                self._reject_split_ways(scenario, feature, ~np.isnan(values))
            self._set_feature(feature, values)

    def _join_values(
        self, scenario: ScenarioTable, layout: Layout, rows: Ints, row_values: Floats, name: str
    ) -> Floats | None:
        """Return the value of each segment or turn, NaN where it has none, or None if none has."""
        rows = rows[~np.isnan(row_values[rows])]
        if not len(rows):
            return None
        table = select_rows(scenario.table, rows, layout)
        values = row_values[rows]
        table.raise_for_rows(
            values != values[find_first_rows(table)], f"an earlier row gives this id another {name}"
        )
        join = join_table(self.network, table)
        return np.where(join.row >= 0, values[join.row], np.nan)

    def _reject_split_ways(
        self, scenario: ScenarioTable, feature: CustomFeature, is_named: Bools
    ) -> None:
        """Refuse a value for each traversal on a way that has several segments in a row."""
        segments = self.network.segments
        is_edge = is_named & (segments.reverse_segment < np.arange(len(is_named)))
        ways, edge_counts = np.unique(segments.way[is_edge], return_counts=True)
        if (edge_counts > 1).any():
            raise InputError(
                f"{scenario.table.name}: `{feature.name}` counts once on each segment, and way "
                f"{ways[edge_counts.argmax()]} has several; name them in a column `segment`"
            )

    def _set_feature(self, feature: CustomFeature, values: Floats) -> None:
        """Set the `values` that are not NaN. They are in the unit of the user's feature table."""
        if is_per_km_feature(feature):
            values = values * (self.network.segments.length / 1000)
        changed = feature._replace(values=np.where(np.isnan(values), feature.values, values))
        features = [changed if item is feature else item for item in self.network.custom_features]
        self.network = replace(self.network, custom_features=tuple(features))

    def _add_links(self, scenario: ScenarioTable, is_active: Bools) -> None:
        rows = scenario.rows_by_layout[LINK_LAYOUT]
        rows = rows[is_active[rows]]
        if not len(rows):
            return
        previous = self.network
        table = select_rows(scenario.table, rows, LINK_LAYOUT)
        extended = add_links(previous, parse_links(table, scenario.speeds[rows], previous))
        self.network = extended.network
        self.original_turns = extended.original_turns[self.original_turns]
        self.penalties_s = np.pad(self.penalties_s, (0, len(extended.segment_link)))

        for feature in self.network.custom_features:
            if feature.on_turns:
                continue
            values = np.full(self.network.segment_count, np.nan)
            added_values = values[previous.segment_count :]
            if feature.name in scenario.feature_values:
                added_values[:] = scenario.feature_values[feature.name][rows[extended.segment_link]]
            is_missing = np.isnan(added_values)
            if feature.name == _LENGTH_FEATURE:
                units_per_m = feature.values.sum() / previous.segments.length.sum()
                lengths_m = self.network.segments.length[previous.segment_count :]
                added_values[is_missing] = units_per_m * lengths_m[is_missing]
            elif is_missing.any() and feature.name in self._weighted_features:
                self._notes.append(f"new links without a value for `{feature.name}` have 0")
            self._set_feature(feature, values)
