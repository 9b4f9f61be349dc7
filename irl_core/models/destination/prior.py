"""Where a fleet's trips end: overall, and given one condition at a time."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from irl_core.models.destination.cell_labels import CellLabels
from irl_core.models.destination.cells import Cells, compute_curve_order
from irl_core.models.destination.conditional_counts import (
    ConditionalCounts,
    Zones,
    compute_zone_probabilities,
)
from irl_core.solver import SymbolicFactorization
from irl_core.trips.context import PERIOD_COLUMN, TripContext
from irl_core.utils.arrays import Array, Floats, Indices, Ints


class CellTable(NamedTuple):
    """What the kernels read of each cell."""

    position: Array  # complex
    narrow_density: Floats
    log_narrow_density: Floats
    log_wide_density: Floats
    road_length_m: Floats
    log_road_length: Floats
    curve_order: Ints  # as `compute_curve_order` gives it
    representative_segments: Indices
    segment_cell: Indices
    on_map_count: int


class LiftTable(NamedTuple):
    """The counts of a `DestinationPrior`, for the kernels."""

    zones: Zones
    by_segment: ConditionalCounts
    by_origin: ConditionalCounts
    by_hour: ConditionalCounts
    by_value: ConditionalCounts
    by_driver: ConditionalCounts


@dataclass(frozen=True)
class DestinationPrior:
    """Densities and counts of trip ends. All but `by_driver` come from filtered data."""

    cells: Cells
    narrow_density: Floats  # each cell's fraction of the ends, smoothed with a narrow bandwidth
    wide_density: Floats  # the same with a wide bandwidth
    by_segment: ConditionalCounts  # keyed by a segment that the trip passed
    by_origin: ConditionalCounts  # keyed by `compute_origin_keys`
    by_hour: ConditionalCounts  # keyed by `TripContext.hour_of_week`
    by_value: ConditionalCounts  # keyed by an index into `context_values`
    by_driver: ConditionalCounts  # keyed by `TripContext.driver`; empty without `driver_history`
    context_values: list[str]  # as "column=value"

    @cached_property
    def lift_table(self) -> LiftTable:
        """The counts, and the sum of `narrow_density` in each zone."""
        probabilities = compute_zone_probabilities(self.cells.zones, self.narrow_density)
        return LiftTable(
            Zones(self.cells.zones, probabilities),
            self.by_segment,
            self.by_origin,
            self.by_hour,
            self.by_value,
            self.by_driver,
        )

    @cached_property
    def cell_positions(self) -> Array:
        """The cells' centres as complex numbers: metres east + i · metres north."""
        return self.cells.x + 1j * self.cells.y

    @cached_property
    def cell_table(self) -> CellTable:
        """The cells' columns for the kernels."""
        return CellTable(
            position=self.cell_positions,
            narrow_density=self.narrow_density.copy(),  # a read-only one would compile separately
            log_narrow_density=np.log(self.narrow_density),
            log_wide_density=np.log(self.wide_density),
            road_length_m=self.cells.road_length_m.copy(),
            log_road_length=np.log(self.cells.road_length_m),
            curve_order=compute_curve_order(self.cells),
            representative_segments=self.cells.representative_segments.copy(),
            segment_cell=self.cells.segment_cell,
            on_map_count=self.cells.on_map_count,
        )

    @cached_property
    def label_rows(self) -> Indices:
        """The rows of each cell in `CellLabels`, and a last row of -1 for the padding cell -1."""
        segments = self.cells.representative_segments
        rows = np.arange(segments.size, dtype=np.int32).reshape(segments.shape)
        return np.pad(rows, ((0, 1), (0, 0)), constant_values=-1)

    def get_cell_labels(self, symbolic: SymbolicFactorization) -> CellLabels:
        """Return the cache of the cells' labels. `symbolic` is that of this prior's network."""
        if not self._cell_labels:
            self._cell_labels.append(CellLabels(symbolic, self.cells.representative_segments))
        return self._cell_labels[0]

    @cached_property
    def _cell_labels(self) -> list[CellLabels]:
        return []

    @cached_property
    def _key_by_value(self) -> dict[str, int]:
        return {value: key for key, value in enumerate(self.context_values)}

    def find_value_keys(self, context: TripContext) -> list[int]:
        """Return the keys of `by_value` for those values of `context` that have one."""
        values = list_context_values(context)
        return [self._key_by_value[value] for value in values if value in self._key_by_value]


def compute_origin_keys(cells: Cells, segments: Array | int) -> Array:
    """Return the keys of `by_origin` for trips that start on `segments`: their finest zones."""
    return np.asarray(cells.zones[0, cells.segment_cell[segments]])


def list_hour_keys(context: TripContext) -> list[int]:
    """Return the keys of `by_hour` for a window of three hours, or none for an unknown time."""
    if context.hour is None:
        return []
    return [24 * context.weekend + (context.hour + shift) % 24 for shift in (-1, 0, 1)]


def list_context_values(context: TripContext) -> list[str]:
    """Return the values of the user's context columns, as "column=value"."""
    return [value for column, value in context.context_values.items() if column != PERIOD_COLUMN]
