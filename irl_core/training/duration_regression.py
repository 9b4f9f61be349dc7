"""Fit a `DurationRegression` by minimising its absolute error in seconds, with a ridge penalty."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from irl_core.models.duration_regression import (
    BLOCK_COUNT,
    SLOT_COUNT,
    SLOT_MINUTES,
    DepartureIndices,
    DurationRegression,
    compute_size_features,
)
from irl_core.network.network import Network
from irl_core.training.privacy import PrivacyFilter
from irl_core.training.traversals import (
    SECONDS_PER_DAY,
    compute_recency_weights,
    number_areas,
    number_groups,
)
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Floats, Ints, sum_by_group

_ZONE_M = 1600
_END_AREAS_M = _ZONE_M, 400, 100
_MAX_ZONES = 255  # bounds the table of zone pairs
# The loss and the ridge precisions are relative to the mean duration.
_HUBER_DELTA = 0.03
_EFFECT_PRECISION = 300.0
_DAY_PRECISION = 150.0
_COEFFICIENT_PRECISIONS = 0.01, 10.0, 10.0
_MIN_COEFFICIENTS = -np.inf, -0.8, 0.0  # keep durations monotonic
_CURVATURE_PER_TRIP = 2.5  # of the loss in one effect, roughly; only scales the variables
_MAX_ITERATIONS = 80


class RouteTotals(NamedTuple):
    """What is summed along each trip's most probable route. Both are NaN if there is none."""

    driving_s: Floats
    length_m: Floats


class _Effect(NamedTuple):
    """A categorical term: one parameter for each entry of a table."""

    trip_entry: Ints  # each trip's index into the table, or -1 if the term does not apply
    entry_count: int
    precision: float = _EFFECT_PRECISION


def fit_duration_regression(
    network: Network,
    trips: Demonstrations,
    departures: DepartureIndices,
    totals: RouteTotals,
    privacy: PrivacyFilter,
) -> DurationRegression:
    """Return the regression for timed `trips`, which are the records of `privacy`."""
    origins = trips.first_segments
    destinations = trips.last_segments
    segment_zone = _number_zones(network, trips, privacy)
    zone_count = int(segment_zone.max()) + 1
    origin_zones = segment_zone[origins].astype(np.int64)
    destination_zones = segment_zone[destinations].astype(np.int64)
    is_dated = departures.slot < SLOT_COUNT

    effects = {}
    areas_by_size = {size_m: number_areas(network, size_m) for size_m in _END_AREAS_M}
    for end, segments, zones in (
        ("origin", origins, origin_zones),
        ("destination", destinations, destination_zones),
    ):
        for size_m, areas in areas_by_size.items():
            effects[f"{end} {size_m}"] = _Effect(areas[segments], int(areas.max()) + 1)
        effects[f"{end} block"] = _Effect(
            np.where(is_dated & (zones > 0), zones * (BLOCK_COUNT + 1) + departures.block, -1),
            zone_count * (BLOCK_COUNT + 1),
        )
    has_zones = (origin_zones > 0) & (destination_zones > 0)
    effects["zone pair"] = _Effect(
        np.where(has_zones, origin_zones * zone_count + destination_zones, -1), zone_count**2
    )
    slot_groupings = _build_slot_groupings()
    for name, slot_group in slot_groupings.items():
        effects[name] = _Effect(np.append(slot_group, -1)[departures.slot], SLOT_COUNT)
    # A nuisance term, which is not stored: it keeps one day's rain out of the other effects.
    dates = number_groups(np.nan_to_num(trips.departure) // SECONDS_PER_DAY)
    effects["date"] = _Effect(np.where(is_dated, dates, -1), int(dates.max()) + 1, _DAY_PRECISION)

    coefficients, tables = _fit_parameters(trips, totals, effects, privacy)

    def sum_area_effects(end: str) -> Array:
        terms = [tables[f"{end} {size_m}"][areas] for size_m, areas in areas_by_size.items()]
        return np.asarray(np.sum(terms, axis=0))

    slot_terms = [tables[name][slot_group] for name, slot_group in slot_groupings.items()]
    return DurationRegression(
        coefficients=coefficients,
        slot_effects=np.pad(np.sum(slot_terms, axis=0), (0, 1)),
        origin_effects=sum_area_effects("origin"),
        destination_effects=sum_area_effects("destination"),
        segment_zone=segment_zone,
        zone_pair_effects=tables["zone pair"].reshape(zone_count, -1),
        origin_block_effects=tables["origin block"].reshape(zone_count, -1),
        destination_block_effects=tables["destination block"].reshape(zone_count, -1),
    )


def _number_zones(network: Network, trips: Demonstrations, privacy: PrivacyFilter) -> Array:
    """Number the squares with the most shared trip ends from 1, and return each segment's."""
    areas = number_areas(network, _ZONE_M)
    end_areas = areas[np.concatenate([trips.first_segments, trips.last_segments])]
    weights = privacy.take(np.tile(np.arange(trips.trip_count), 2)).compute_weights(end_areas)
    end_counts = sum_by_group(end_areas, weights, int(areas.max()) + 1)
    is_zone = end_counts > 0
    is_zone[np.argsort(-end_counts, kind="stable")[_MAX_ZONES:]] = False
    return np.where(is_zone, is_zone.cumsum(), 0).astype(np.uint8)[areas]


def _build_slot_groupings() -> dict[str, Ints]:
    """Return several partitions of the week, each as a group index for every slot."""
    weekday, minute = np.divmod(np.arange(SLOT_COUNT) * SLOT_MINUTES, 24 * 60)
    is_weekend = weekday >= 5
    return {
        "weekday": weekday,
        "3 hours of a weekday": number_groups(weekday, minute // 180),
        "hour": number_groups(is_weekend, minute // 60),
        "slot": number_groups(is_weekend, minute),
    }


def _build_effect_columns(effect: _Effect, privacy: PrivacyFilter) -> sparse.csr_array:
    """Return the design matrix of `effect`, shape (trips, entries).

    A trip's value is its privacy weight, not 1. So an entry with too few contributors stays zero,
    and under an absolute loss a commuter's pull on any other is that of the third contributor.
    """
    trip_indices = np.flatnonzero(effect.trip_entry >= 0)
    entries = effect.trip_entry[trip_indices]
    weights = privacy.take(trip_indices).compute_weights(entries)
    shape = len(effect.trip_entry), effect.entry_count
    return sparse.csr_array((weights, (trip_indices, entries)), shape)


def _fit_parameters(
    trips: Demonstrations, totals: RouteTotals, effects: dict[str, _Effect], privacy: PrivacyFilter
) -> tuple[Floats, dict[str, Array]]:
    """Return `DurationRegression.coefficients`, and the table of each of `effects`."""
    size_features = np.column_stack([np.ones(trips.trip_count), *compute_size_features(*totals)])
    blocks = [sparse.csr_array(size_features)]
    precisions = [np.array(_COEFFICIENT_PRECISIONS)]
    for effect in effects.values():
        blocks.append(_build_effect_columns(effect, privacy))
        precisions.append(np.full(effect.entry_count, effect.precision))
    design = sparse.hstack(blocks, format="csr")
    is_free = design.power(2).sum(axis=0) > 0
    is_free[: len(_MIN_COEFFICIENTS)] = True

    parameters = np.zeros(len(is_free))
    mean_duration_s = trips.duration.mean()
    parameters[is_free] = _minimize_absolute_error(
        design[:, is_free],
        np.concatenate(precisions)[is_free],
        totals.driving_s / mean_duration_s,
        trips.duration / mean_duration_s,
        compute_recency_weights(trips.departure),
    )
    coefficients, *tables = np.split(parameters, np.cumsum(list(map(len, precisions)))[:-1])
    return coefficients, {
        name: table.astype(np.float32) for name, table in zip(effects, tables, strict=True)
    }


def _minimize_absolute_error(
    design: sparse.csr_array,
    precisions: Floats,
    baselines: Floats,
    targets: Floats,
    weights: Floats,
) -> Floats:
    """L-BFGS-B on the pseudo-Huber loss of `baselines · exp(design @ x) − targets`. Returns x."""
    # Imported here, so that a command that fits no regression does not wait for it.
    from scipy.optimize import Bounds, minimize

    scale = 1 / np.sqrt(_CURVATURE_PER_TRIP * design.power(2).sum(axis=0) + precisions)

    def compute_loss(scaled_parameters: Floats) -> tuple[float, Floats]:
        parameters = scale * scaled_parameters
        predictions = baselines * np.exp(design @ parameters)
        errors = predictions - targets
        losses = np.hypot(errors, _HUBER_DELTA)
        loss = (weights * losses).sum() + (precisions * parameters**2).sum() / 2
        gradient = design.T @ (weights * predictions * errors / losses) + precisions * parameters
        return float(loss), scale * gradient

    lower_bounds = np.full(len(scale), -np.inf)
    lower_bounds[: len(_MIN_COEFFICIENTS)] = _MIN_COEFFICIENTS
    result = minimize(
        compute_loss,
        np.zeros(len(scale)),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(lower_bounds / scale, np.inf),
        options={"maxiter": _MAX_ITERATIONS},
    )
    return np.asarray(scale * result.x)
