"""Count where trips end, through the privacy filter."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from irl_core.models.destination.cells import (
    ZONE_SIZES_M,
    Cells,
    EndSegments,
    build_cells,
    estimate_adaptive_kde,
    find_exit_cells,
    number_grid_squares,
    weigh_end_segments,
)
from irl_core.models.destination.conditional_counts import ConditionalCounts, count_conditional_ends
from irl_core.models.destination.prior import (
    DestinationPrior,
    compute_origin_keys,
    list_context_values,
)
from irl_core.network.network import Network
from irl_core.training.destination_exits import append_exit_cells, generalise_exits
from irl_core.training.privacy import GeneralisedRecords, PrivacyFilter
from irl_core.training.training_trips import TrainingTrips
from irl_core.trips.demonstrations import Demonstrations
from irl_core.utils.arrays import Array, Bools, Floats, Ints, compute_row_indices, sum_by_group
from irl_core.utils.executor import Handle, Partitioned

_AREA_SIZES_M = (100, 200, *ZONE_SIZES_M, np.inf)
_NEIGHBOUR_COUNTS = 5, 40  # the ends within the narrow and the wide bandwidth


class EndAreas(NamedTuple):
    """The nested areas to which a trip end is generalised: its segment, then ever larger squares.

    They depend on the map alone, so their layout reveals nothing.
    """

    areas: Ints  # shape (levels, segments)
    segments: EndSegments

    @classmethod
    def from_network(cls, network: Network) -> EndAreas:
        """Return the areas of `network`."""
        x, y = network.midpoints
        squares = number_grid_squares(x - x.min(), y - y.min(), _AREA_SIZES_M)
        areas = np.vstack([np.arange(network.segment_count), network.segment_count + squares])
        return cls(areas, weigh_end_segments(network))

    def spread_ends(self, ends: GeneralisedRecords) -> Floats:
        """Return the ends on each segment, with each end spread uniformly over its area's roads."""
        area_count = int(self.areas.max()) + 1
        has_area = ends.area >= 0
        area_ends = sum_by_group(ends.area[has_area], ends.weight[has_area], area_count)
        weight_m = self.segments.weight_m
        area_weight_m = sum_by_group(
            self.areas.ravel(), np.tile(weight_m, len(self.areas)), area_count
        )
        return np.asarray((area_ends / area_weight_m)[self.areas].sum(axis=0) * weight_m)

    def sample_segments(self, areas: Ints, rng: np.random.Generator) -> Ints:
        """Return a segment of each of `areas`, drawn as `spread_ends` spreads an end."""
        order = np.argsort(self.areas.ravel(), kind="stable")
        sorted_areas = self.areas.ravel()[order]
        segments = order % self.areas.shape[1]
        cumulative_m = np.append(0, np.cumsum(self.segments.weight_m[segments]))
        starts = sorted_areas.searchsorted(areas)
        stops = sorted_areas.searchsorted(areas, "right")
        positions = cumulative_m.searchsorted(
            rng.uniform(cumulative_m[starts], cumulative_m[stops])
        )
        return np.asarray(segments[np.clip(positions - 1, starts, stops - 1)])


def list_segment_passes(
    trips: TrainingTrips,
) -> tuple[Partitioned[Array], Partitioned[Array]]:
    """Return the trip and the segment of each distinct pair of a trip and a segment on it.

    The trip is an index into its partition.
    """
    passes = trips.partitions.map(_list_partition_passes, trips.network.segment_count)
    return passes.get_item(0), passes.get_item(1)


def _list_partition_passes(trips: Demonstrations, segment_count: int) -> tuple[Array, Array]:
    keys = np.sort(compute_row_indices(trips.step_offsets) * segment_count + trips.routes.segment)
    trip_indices, segments = np.divmod(keys[np.diff(keys, prepend=-1) > 0], segment_count)
    return trip_indices.astype(np.int32), segments.astype(np.int32)


class TripConditions(NamedTuple):
    """The conditions by which the ends of some trips are counted, with an item for each trip."""

    hours: Ints  # `TripContext.hour_of_week`, or -1
    values: Array  # of lists, as `list_context_values` gives them

    @classmethod
    def from_trips(cls, trips: Demonstrations, time_zone: str) -> TripConditions:
        """Return the conditions of `trips`, with their hours in `time_zone`."""
        contexts = trips.build_contexts(time_zone)
        hours = [-1 if context.hour is None else context.hour_of_week for context in contexts]
        values = np.fromiter(map(list_context_values, contexts), object, len(contexts))
        return cls(np.array(hours, np.int64), values)

    def take(self, indices: Array) -> TripConditions:
        """Return the conditions of the trips at `indices`, which may be a mask."""
        return TripConditions(self.hours[indices], self.values[indices])


class PriorFitter:
    """Fits priors on subsets of some trips, from their observed ends on the map or beyond it.

    With `driver_history`, `by_driver` alone is unfiltered.
    """

    def __init__(self, trips: TrainingTrips, time_zone: str, driver_history: bool = False) -> None:
        self._trips = trips
        self._driver_history = driver_history
        self._conditions = trips.endpoints.apply(TripConditions.from_trips, time_zone)
        self._pass_trips, self._pass_segments = list_segment_passes(trips)
        self.end_areas = trips.endpoints.apply(
            lambda _, network: EndAreas.from_network(network), trips.network
        )

    def fit_prior(self, mask: Handle[Bools] | None = None) -> DestinationPrior:
        """Return the prior of the trips in `mask`, or of all. Only those are its contributors."""
        trips = self._trips
        if mask is None:
            mask = trips.endpoints.apply(lambda trips: np.ones(trips.trip_count, bool))
        counted = trips.endpoints.apply(
            _count_trip_ends,
            self._conditions,
            trips.endpoint_privacy,
            mask,
            trips.network,
            self.end_areas,
            self._driver_history,
        )
        prior: DestinationPrior = counted.get_item(0).fetch()
        trip_cells = trips.scatter_column(counted.get_item(1))
        pass_cells = trip_cells.get_item(self._pass_trips)
        has_end = pass_cells.map(lambda cells: cells >= 0)
        segments = self._pass_segments.get_item(has_end)
        privacy = trips.privacy.take(self._pass_trips.get_item(has_end))
        ends = privacy.generalise_areas(prior.cells.zones, pass_cells.get_item(has_end), segments)
        # A contributor's weights in a group sum to an integer, so partitions may round theirs.
        counts = segments.map(lambda keys, ends: count_conditional_ends(keys, *ends), ends)
        return replace(prior, by_segment=counts.reduce(_add_counts).fetch())


def _add_counts(partitions: list[ConditionalCounts]) -> ConditionalCounts:
    return count_conditional_ends(*map(np.concatenate, zip(*partitions, strict=True)))


def _count_trip_ends(
    trips: Demonstrations,
    conditions: TripConditions,
    privacy: PrivacyFilter,
    mask: Bools,
    network: Network,
    end_areas: EndAreas,
    driver_history: bool,
) -> tuple[DestinationPrior, Array]:
    """Count the trips in `mask` by all conditions but their routes.

    Returns:
        The prior with an empty `by_segment`, and each trip's end cell, or -1 if it does not count.
    """
    trips = trips.filter(mask)
    conditions = conditions.take(mask)
    privacy = privacy.take(mask)
    ends = privacy.take(trips.end_observed).generalise_areas(
        end_areas.areas, trips.last_segments[trips.end_observed]
    )
    segment_ends = end_areas.spread_ends(ends)
    cells = build_cells(network, end_areas.segments, segment_ends)
    cell_ends = sum_by_group(cells.segment_cell, segment_ends, len(cells.x))
    densities = estimate_adaptive_kde(cells, cell_ends, _NEIGHBOUR_COUNTS)
    end_cells = np.where(trips.end_observed, cells.segment_cell[trips.last_segments], -1)

    exits = generalise_exits(network, trips, privacy)
    if len(exits.trip):
        cells, exit_ends = append_exit_cells(
            network, cells, exits, trips.last_segments[exits.trip], privacy.take(exits.trip)
        )
        counts = np.hstack([densities * (cell_ends.sum() + 1), [exit_ends, exit_ends]])
        densities = counts / counts.sum(axis=1, keepdims=True)
        end_cells[exits.trip] = find_exit_cells(cells, exits.centre)
    narrow_density, wide_density = densities
    trip_cells = np.full(len(mask), -1, np.int32)
    trip_cells[mask] = end_cells
    has_end = end_cells >= 0
    privacy = privacy.take(has_end)
    trips = trips.filter(has_end)
    end_cells = end_cells[has_end]

    def count_ends(trip_indices: Array, keys: Array) -> ConditionalCounts:
        return _count_shared_ends(privacy.take(trip_indices), cells, end_cells[trip_indices], keys)

    hours, trip_values = conditions.take(has_end)
    dated_trips = np.flatnonzero(hours >= 0)
    values, value_keys = np.unique(
        np.array([value for row in trip_values for value in row], object), return_inverse=True
    )
    value_trips = np.repeat(np.arange(trips.trip_count), np.array(list(map(len, trip_values)), int))
    by_value = count_ends(value_trips, value_keys)
    # A value is stored only if it has a count, since a rare one may name a person.
    counted_keys, renumbered_keys = np.unique(by_value.key, return_inverse=True)

    history_trips = np.flatnonzero((trips.driver != 0) & driver_history)
    # Treating each trip as a contributor only smooths a driver's history: sparse ends count in a
    # larger zone.
    by_driver = _count_shared_ends(
        PrivacyFilter(np.arange(len(history_trips)), privacy.min_contributors),
        cells,
        end_cells[history_trips],
        trips.driver[history_trips],
    )
    prior = DestinationPrior(
        cells,
        narrow_density,
        wide_density,
        by_segment=count_conditional_ends(np.empty(0, int), np.empty(0, int), np.empty(0)),
        by_origin=count_ends(
            np.arange(trips.trip_count), compute_origin_keys(cells, trips.first_segments)
        ),
        by_hour=count_ends(dated_trips, hours[dated_trips]),
        by_value=by_value._replace(key=renumbered_keys),
        by_driver=by_driver,
        context_values=values[counted_keys].tolist(),
    )
    return prior, trip_cells


def _count_shared_ends(
    privacy: PrivacyFilter, cells: Cells, end_cells: Array, keys: Array
) -> ConditionalCounts:
    ends = privacy.generalise_areas(cells.zones, end_cells, keys)
    return count_conditional_ends(keys, ends.area, ends.weight)
