"""The features of sampled destination cells, for a batch of trips in progress.

The first feature is a score from Bayes' rule: where trips end, times how often a trip to there
passes the vehicle's position, times a term for the remaining distance. An MLP corrects it from all
features. A stored MLP depends on their order and definitions, so new ones go at the end.
Distances, times and densities are logarithms.
"""

import math
from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np

from irl_core.models.destination.cell_sampling import (
    DISTANCE_SHIFT_M,
    compute_base_weight,
)
from irl_core.models.destination.conditional_counts import fill_log_lifts
from irl_core.models.destination.prior import (
    CellTable,
    DestinationPrior,
    LiftTable,
    list_hour_keys,
)
from irl_core.models.destination.route_evidence import RouteEvidence, compute_route_evidence
from irl_core.models.destination.summaries import compute_length
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.network.tags.car import RoadClass
from irl_core.trips.context import TripContext
from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.compiled import add_logs
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel


class CellFeature(IntEnum):
    """The features that differ between the cells of one trip."""

    BASE_SCORE = 0
    NARROW_DENSITY = auto()
    WIDE_DENSITY = auto()
    ROAD_LENGTH = auto()
    DETOUR = auto()  # how seldom a trip from the origin to the cell passes the vehicle
    COST_TO_GO = auto()
    DISTANCE = auto()  # from the vehicle
    DISTANCE_FROM_ORIGIN = auto()
    ALIGNMENT_SINCE_ORIGIN = auto()  # of the direction to the cell with that of travel
    ALIGNMENT_500_M = auto()
    CURRENT_SEGMENT_LIFT = auto()
    RECENT_SEGMENTS_LIFT = auto()
    ORIGIN_LIFT = auto()
    HOUR_LIFT = auto()
    VALUE_LIFT = auto()
    DRIVER_LIFT = auto()  # exactly 0 without a known driver id
    ALIGNMENT_200_M = auto()
    ALIGNMENT_1500_M = auto()
    EXCESS_DISTANCE = auto()  # of the straight lines via the vehicle, over the direct one
    SHORT_DISTANCE = auto()  # as DISTANCE, but it resolves the last 100 m
    IS_EXIT = auto()


class TripFeature(IntEnum):
    """The features that are equal for all cells of one trip."""

    ORIGIN_DENSITY = 0  # of trip ends
    CURRENT_DENSITY = auto()
    DRIVEN_LENGTH = auto()
    DISPLACEMENT = auto()
    FREE_FLOW_DELAY = auto()
    SURPRISAL = auto()  # of the route so far
    SPEED_LIMIT = auto()
    LEARNED_PACE = auto()  # seconds a metre so far
    SEGMENT_LENGTH = auto()
    IS_HIGHWAY = auto()
    ROAD_CLASS = auto()
    HAS_TIMES = auto()  # the next six are 0 without times
    ELAPSED_TIME = auto()
    LEARNED_DELAY = auto()
    SEGMENT_ELAPSED_TIME = auto()
    SPEED_30_S = auto()
    SPEED_60_S = auto()
    SPEED_180_S = auto()
    IS_WEEKEND = auto()  # this and the rest are 0 without a departure time
    DAILY_SINE = auto()
    DAILY_COSINE = auto()
    HALF_DAILY_SINE = auto()
    HALF_DAILY_COSINE = auto()


CELL_FEATURE_COUNT = len(CellFeature)
TRIP_FEATURE_COUNT = len(TripFeature)
FEATURE_COUNT = CELL_FEATURE_COUNT + TRIP_FEATURE_COUNT
# The index of each feature among the inputs of a stored MLP.
CELL_INPUTS = np.r_[0:10, 17:28]
TRIP_INPUTS = np.setdiff1d(np.arange(FEATURE_COUNT), CELL_INPUTS)
DURATION_SHIFT_S = 30.0

_EXCESS_SHIFT_M = 50.0
_SHORT_SHIFT_M = 20.0
_SHORT_SHIFT_S = 10.0
_MAX_COST = 1000.0  # nats; a cell that can't be reached is unlikely, but not impossible
_TYPICAL_DELAY_RATIO = 1.5  # a fleet's duration over the time at the speed limits
_TYPICAL_SPEED_M_PER_S = 8.0
_TYPICAL_LENGTH_M = 300.0  # at that speed, counted beside the trip's own roads
_DETOUR_EXPONENT = 1.5
_RECENT_SEGMENT_COUNT = 3  # of the lookback segments
_NO_HOUR_KEYS = -1, -1, -1


class Features(NamedTuple):
    """The MLP's inputs as float32, which are 0 in the columns that are padding."""

    of_trips: Array  # shape (prefixes, TRIP_FEATURE_COUNT)
    of_cells: Array  # shape (prefixes, CELL_FEATURE_COUNT, columns)


class SegmentEvidence(NamedTuple):
    """The sampled cells' representative segments, in arrays of shape (prefixes, columns, 3)."""

    label_rows: Indices  # indices into `Cells.representative_segments.ravel()`, or -1
    log_visits: Floats  # log(Z[o, c] Z[c, d] / Z[o, d]), the expected visits to the vehicle
    fractions: Floats  # P(segment | cell)
    routes: RouteEvidence  # for `label_rows`, with the last two axes joined


def compute_features(
    prior: DestinationPrior,
    model: RouteModel,
    prefixes: Array,
    contexts: Sequence[TripContext],
    cells: Indices,
) -> tuple[Features, SegmentEvidence]:
    """Return the features of `cells`, which has a row for each prefix, padded with -1."""
    network = model.network
    row_count, column_count = cells.shape
    label_rows = prior.label_rows.take(cells, axis=0)
    routes = compute_route_evidence(
        model, prior.get_cell_labels(model.symbolic), prefixes, label_rows.reshape(row_count, -1)
    )
    shape = label_rows.shape
    segments = SegmentEvidence(label_rows, np.zeros(shape), np.zeros(shape), routes)
    features = Features(
        np.zeros((row_count, TRIP_FEATURE_COUNT), np.float32),
        np.zeros((row_count, CELL_FEATURE_COUNT, column_count), np.float32),
    )
    roads = _Roads(
        network.complex_midpoints,
        network.segments.length,
        network.segments.speed,
        network.segments.road_class,
    )
    trips = _Trips(prefixes, _encode_contexts(prior, contexts), cells)
    _fill_features(prior.cell_table, prior.lift_table, roads, trips, segments, features)
    return features, segments


def compute_learned_pace(driving_s: Any, length_m: Any) -> Any:
    """Return seconds per metre, shrunk towards a typical value if `length_m` is short."""
    typical_s = _TYPICAL_LENGTH_M / _TYPICAL_SPEED_M_PER_S
    return (driving_s + typical_s) / (length_m + _TYPICAL_LENGTH_M)


_compute_pace_in_kernel = compile_inline(compute_learned_pace)


class _Roads(NamedTuple):
    midpoint: Array
    length_m: Floats
    speed: Floats
    road_class: Indices


class _Trips(NamedTuple):
    prefixes: Array
    contexts: Ints  # a result of `_encode_contexts`
    cells: Indices


def _encode_contexts(prior: DestinationPrior, contexts: Sequence[TripContext]) -> Ints:
    """Return each context's driver, three keys of `by_hour` and keys of `by_value`, or -1."""
    rows = [
        [
            context.driver,
            *(list_hour_keys(context) or _NO_HOUR_KEYS),
            *prior.find_value_keys(context),
        ]
        for context in contexts
    ]
    width = max(map(len, rows))
    return np.array([row + [-1] * (width - len(row)) for row in rows], np.int64)


@compile_kernel
def _fill_features(
    table: CellTable,
    lifts: LiftTable,
    roads: _Roads,
    trips: _Trips,
    segments: SegmentEvidence,
    features: Features,
) -> None:
    """Write all `features`, and the visits and fractions of `segments`."""
    for row in range(len(trips.prefixes)):
        prefix = trips.prefixes[row]
        cells = trips.cells[row]
        values = features.of_cells[row]
        _fill_cell_features(table, roads.midpoint, prefix, cells, segments, row, values)
        keys = np.empty(2 + _RECENT_SEGMENT_COUNT, np.int64)
        keys[0] = lifts.zones.of_cells[0, table.segment_cell[prefix.origin_segment]]
        keys[1] = prefix.current_segment
        for i in range(_RECENT_SEGMENT_COUNT):
            keys[2 + i] = prefix.lookback_segments[i]
        context = trips.contexts[row]
        for feature, counts, feature_keys in (
            (CellFeature.ORIGIN_LIFT.value, lifts.by_origin, keys[:1]),
            (CellFeature.CURRENT_SEGMENT_LIFT.value, lifts.by_segment, keys[1:2]),
            (CellFeature.RECENT_SEGMENTS_LIFT.value, lifts.by_segment, keys[2:]),
            (CellFeature.DRIVER_LIFT.value, lifts.by_driver, context[:1]),
            (CellFeature.HOUR_LIFT.value, lifts.by_hour, context[1:4]),
            (CellFeature.VALUE_LIFT.value, lifts.by_value, context[4:]),
        ):
            fill_log_lifts(counts, lifts.zones, feature_keys, cells, values[feature])
        log_joints = segments.routes.log_joints[row]
        log_probability = add_logs(log_joints[0], log_joints[1])
        hour_of_week = context[2]  # the middle of the window
        _fill_trip_features(
            table, roads, prefix, log_probability, hour_of_week, features.of_trips[row]
        )


@compile_internal
def _fill_trip_features(
    table: CellTable,
    roads: _Roads,
    prefix: Any,
    log_probability: float,
    hour_of_week: int,
    values: Array,
) -> None:
    """Write the `values` of one prefix. An unknown `hour_of_week` is -1."""
    segment = prefix.current_segment
    for feature, cell in (
        (TripFeature.ORIGIN_DENSITY.value, table.segment_cell[prefix.origin_segment]),
        (TripFeature.CURRENT_DENSITY.value, table.segment_cell[segment]),
    ):
        values[feature] = table.log_wide_density[cell] - table.log_road_length[cell]
    displacement_m = compute_length(roads.midpoint[segment] - roads.midpoint[prefix.origin_segment])
    pace = _compute_pace_in_kernel(prefix.driving_s, prefix.driven_m)
    surprisal = min(max(-log_probability, 0.0), _MAX_COST)
    values[TripFeature.DRIVEN_LENGTH.value] = math.log(prefix.driven_m + DISTANCE_SHIFT_M)
    values[TripFeature.DISPLACEMENT.value] = math.log(displacement_m + DISTANCE_SHIFT_M)
    values[TripFeature.SURPRISAL.value] = math.log1p(surprisal)
    values[TripFeature.SPEED_LIMIT.value] = roads.speed[segment]
    values[TripFeature.LEARNED_PACE.value] = math.log(pace)
    values[TripFeature.SEGMENT_LENGTH.value] = math.log(roads.length_m[segment] + _SHORT_SHIFT_M)
    values[TripFeature.IS_HIGHWAY.value] = roads.road_class[segment] <= RoadClass.TRUNK.value
    values[TripFeature.ROAD_CLASS.value] = min(roads.road_class[segment], RoadClass.SERVICE.value)
    if prefix.elapsed_s >= 0:
        _fill_time_features(prefix, values)
    if hour_of_week >= 0:
        angle = hour_of_week * 2 * math.pi / 24
        values[TripFeature.IS_WEEKEND.value] = 1 if hour_of_week >= 24 else -1
        values[TripFeature.DAILY_SINE.value] = math.sin(angle)
        values[TripFeature.DAILY_COSINE.value] = math.cos(angle)
        values[TripFeature.HALF_DAILY_SINE.value] = math.sin(2 * angle)
        values[TripFeature.HALF_DAILY_COSINE.value] = math.cos(2 * angle)


@compile_internal
def _fill_time_features(prefix: Any, values: Array) -> None:
    """Each feature is relative to a typical value, so that 0 stands for an unknown one."""
    shifted_s = prefix.elapsed_s + DURATION_SHIFT_S
    values[TripFeature.HAS_TIMES.value] = 1
    for feature, typical_s in (
        (TripFeature.FREE_FLOW_DELAY.value, _TYPICAL_DELAY_RATIO * prefix.free_flow_s),
        (TripFeature.ELAPSED_TIME.value, prefix.driven_m / _TYPICAL_SPEED_M_PER_S),
        (TripFeature.LEARNED_DELAY.value, prefix.driving_s),
    ):
        values[feature] = math.log(shifted_s / (typical_s + DURATION_SHIFT_S))
    if prefix.segment_elapsed_s >= 0:
        values[TripFeature.SEGMENT_ELAPSED_TIME.value] = math.log(
            0.5 + prefix.segment_elapsed_s / (2 * _SHORT_SHIFT_S)
        )
    for i in range(len(prefix.recent_speeds)):
        if prefix.recent_speeds[i] >= 0:
            speed_ratio = prefix.recent_speeds[i] / _TYPICAL_SPEED_M_PER_S
            values[TripFeature.SPEED_30_S.value + i] = math.sqrt(speed_ratio) - 1


@compile_internal
def _fill_cell_features(
    table: CellTable,
    midpoints: Array,
    prefix: Any,
    cells: Indices,
    segments: SegmentEvidence,
    row: int,
    values: Array,
) -> None:
    """Write one prefix's features of geometry and route evidence, and its `row` of `segments`."""
    evidence = segments.routes
    origin = midpoints[prefix.origin_segment]
    position = midpoints[prefix.current_segment]
    for i in range(len(cells)):
        cell = cells[i]
        if cell < 0:
            break
        detour = _log(1 + max(-_fill_segment_evidence(evidence, segments, row, i), 0.0))
        via_current = evidence.via_current[row, i * segments.fractions.shape[2]]
        cost_to_go = min(max(evidence.log_total[row] - via_current, 0.0), _MAX_COST)
        ahead = table.position[cell] - position
        distance_m = compute_length(ahead)
        origin_distance_m = compute_length(table.position[cell] - origin)
        excess_m = distance_m + compute_length(position - origin) - origin_distance_m
        weight = compute_base_weight(table.narrow_density[cell], distance_m, prefix.driven_m)
        values[CellFeature.BASE_SCORE.value, i] = _log(weight) - _DETOUR_EXPONENT * detour
        values[CellFeature.NARROW_DENSITY.value, i] = table.log_narrow_density[cell]
        values[CellFeature.WIDE_DENSITY.value, i] = table.log_wide_density[cell]
        values[CellFeature.ROAD_LENGTH.value, i] = table.log_road_length[cell]
        values[CellFeature.DETOUR.value, i] = detour
        values[CellFeature.COST_TO_GO.value, i] = _log(1 + cost_to_go)
        values[CellFeature.DISTANCE.value, i] = _log(distance_m + DISTANCE_SHIFT_M)
        values[CellFeature.DISTANCE_FROM_ORIGIN.value, i] = _log(
            origin_distance_m + DISTANCE_SHIFT_M
        )
        values[CellFeature.EXCESS_DISTANCE.value, i] = _log(excess_m + _EXCESS_SHIFT_M)
        values[CellFeature.SHORT_DISTANCE.value, i] = _log(distance_m + _SHORT_SHIFT_M)
        values[CellFeature.IS_EXIT.value, i] = cell >= table.on_map_count
    for feature, earlier_segment in (
        (CellFeature.ALIGNMENT_SINCE_ORIGIN.value, prefix.origin_segment),
        (CellFeature.ALIGNMENT_200_M.value, prefix.lookback_segments[0]),
        (CellFeature.ALIGNMENT_500_M.value, prefix.lookback_segments[1]),
        (CellFeature.ALIGNMENT_1500_M.value, prefix.lookback_segments[3]),
    ):
        heading = position - midpoints[earlier_segment]
        for i in range(len(cells)):
            if cells[i] >= 0:
                ahead = table.position[np.uint32(cells[i])] - position
                values[feature, i] = _compute_alignment(ahead, heading)


@compile_inline
def _fill_segment_evidence(
    evidence: RouteEvidence, segments: SegmentEvidence, row: int, column: int
) -> float:
    """Write one cell's visits and fractions, and return the logarithm of the mean visits."""
    count = segments.fractions.shape[2]
    max_log_visits = -_MAX_COST
    for j in range(count):
        from_origin = evidence.from_origin[row, column * count + j]
        log_visits = evidence.via_current[row, column * count + j] - from_origin
        log_visits = max(log_visits, -_MAX_COST) if from_origin > -math.inf else -_MAX_COST
        segments.log_visits[row, column, j] = log_visits
        max_log_visits = max(max_log_visits, log_visits)
    total = 0.0
    for j in range(count):
        weight = math.exp(np.float32(segments.log_visits[row, column, j] - max_log_visits))
        segments.fractions[row, column, j] = weight
        total += weight
    for j in range(count):
        segments.fractions[row, column, j] /= total
    return max_log_visits + _log(total / count)


@compile_inline
def _log(value: float) -> float:
    """The logarithm in single precision, which is that of the features."""
    return math.log(np.float32(value))


@compile_inline
def _compute_alignment(displacement: complex, heading: complex) -> float:
    """Return the cosine of the angle between two vectors, shrunk towards 0 if they are short."""
    product = displacement * heading.conjugate()
    return product.real / (compute_length(product) + DISTANCE_SHIFT_M**2)
