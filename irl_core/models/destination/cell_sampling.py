"""Choose the cells to evaluate for each trip, by stratified importance sampling.

A cheap proposal weighs every cell by its density of trip ends and its position relative to the
trip. A cell with a large weight is a stratum of its own. The others are merged, along a Hilbert
curve, into strata of equal weight, which therefore grow with the distance from the vehicle. One
cell of each stratum is evaluated.
"""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.destination.prior import CellTable
from irl_core.models.destination.summaries import compute_length
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.jit import compile_inline, compile_kernel

DISTANCE_SHIFT_M = 150.0  # added to distances, so that all shorter ones are similar
# A cell's weight falls to a quarter if the way to it via the vehicle exceeds the straight line from
# the origin by this length, plus this fraction of its distance from the vehicle.
_EXCESS_SCALE_M = 1000.0
_EXCESS_SCALE_FRACTION = 0.3
_UNIFORM_FRACTION = 0.05  # of the proposal, over all cells; and as much again over the exit cells


class CellSample(NamedTuple):
    """The sampled cells of some prefixes, with a row for each prefix.

    Attributes:
        cells: (rows, columns) Each row is padded with -1.
        log_inclusion: (rows, columns) The log-probability of sampling the cell; inf for padding.
        cell_column: (rows, all cells) The column that represents the stratum of each cell.
        cell_inclusion: (rows, all cells) The probability of sampling each cell, which is its
            fraction of its stratum.
    """

    cells: Indices
    log_inclusion: Array
    cell_column: Indices
    cell_inclusion: Array

    def spread_probabilities(self, probabilities: Floats) -> Floats:
        """Return the probabilities of all cells, given those of the columns' strata."""
        return _spread_probabilities(self.cell_column, self.cell_inclusion, probabilities)


def sample_cells(
    table: CellTable, network: Network, prefixes: Array, budget: int, offsets: Floats
) -> CellSample:
    """Return at most `budget` + 2 cells for each prefix; all cells, if there are at most `budget`.

    The cell of the current segment is always a stratum of its own.

    Args:
        offsets: For each prefix, the quantile at which its strata are sampled. If it is uniform in
            [0, 1), sums over the sample divided by the inclusion probabilities are unbiased.
    """
    shape = len(prefixes), len(table.position)
    sample = CellSample(
        cells=np.full((len(prefixes), budget + 2), -1, np.int32),
        log_inclusion=np.full((len(prefixes), budget + 2), np.inf, np.float32),
        cell_column=np.empty(shape, np.int32),
        cell_inclusion=np.empty(shape, np.float32),
    )
    width = _fill_sample(table, network.complex_midpoints, prefixes, offsets, sample)
    return sample._replace(
        cells=sample.cells[:, :width].copy(), log_inclusion=sample.log_inclusion[:, :width].copy()
    )


@compile_kernel
def _spread_probabilities(cell_column: Indices, inclusion: Array, probabilities: Floats) -> Floats:
    cell_probabilities = np.empty(cell_column.shape)
    for row in range(len(cell_column)):
        values = cell_probabilities[row]
        total = 0.0
        for cell in range(len(values)):
            column = np.uint32(cell_column[row, cell])
            values[cell] = probabilities[row, column] * inclusion[row, cell]
            total += values[cell]
        scale = 1 / total  # the inclusions are rounded to single precision
        for cell in range(len(values)):
            values[cell] *= scale
    return cell_probabilities


@compile_inline
def compute_base_weight(density: float, distance_m: float, driven_m: float) -> float:
    """Return density · min(1, driven / remaining)^1.5, for a cell `distance_m` from the vehicle."""
    ratio = min((driven_m + DISTANCE_SHIFT_M) / (distance_m + DISTANCE_SHIFT_M), 1.0)
    return density * ratio * math.sqrt(ratio)


@compile_kernel
def _fill_sample(
    table: CellTable, midpoints: Array, prefixes: Array, offsets: Floats, sample: CellSample
) -> int:
    """Fill every row of `sample`, and return the largest number of columns in use."""
    budget = sample.cells.shape[1] - 2
    weights = np.empty(len(table.position))
    members = np.empty(len(weights), np.int64)
    width = 0
    for row in range(len(prefixes)):
        prefix = prefixes[row]
        origin = midpoints[prefix.origin_segment]
        _fill_proposal(table, origin, midpoints[prefix.current_segment], prefix.driven_m, weights)
        current_cell = table.segment_cell[prefix.current_segment]
        column_count = 0
        member_count = 0
        stratum_weight = 0.0
        for cell in table.curve_order:
            if weights[cell] * budget >= 1 or cell == current_cell or len(weights) <= budget:
                sample.cells[row, column_count] = cell
                sample.log_inclusion[row, column_count] = 0
                sample.cell_column[row, cell] = column_count
                sample.cell_inclusion[row, cell] = 1
                column_count += 1
            else:
                members[member_count] = cell
                member_count += 1
                stratum_weight += weights[cell]
            if stratum_weight * budget >= 1 or (member_count and cell == table.curve_order[-1]):
                stratum = members[:member_count]
                _add_stratum(sample, row, column_count, stratum, weights, offsets[row])
                column_count += 1
                member_count = 0
                stratum_weight = 0.0
        width = max(width, column_count)
    return width


@compile_inline
def _fill_proposal(
    table: CellTable, origin: complex, position: complex, driven_m: float, weights: Floats
) -> None:
    """Write each cell's probability under the proposal."""
    displacement_m = compute_length(position - origin)
    total_weight = 0.0
    for cell in range(len(weights)):
        distance_m = compute_length(table.position[cell] - position)
        excess_m = distance_m + displacement_m - compute_length(table.position[cell] - origin)
        scale_m = _EXCESS_SCALE_M + _EXCESS_SCALE_FRACTION * distance_m
        directness = scale_m / (scale_m + excess_m)
        base_weight = compute_base_weight(table.narrow_density[cell], distance_m, driven_m)
        weights[cell] = base_weight * directness * directness
        total_weight += weights[cell]
    scale = (1 - 2 * _UNIFORM_FRACTION) / total_weight
    for cell in range(len(weights)):
        weights[cell] = weights[cell] * scale + _UNIFORM_FRACTION / len(weights)
    for cell in range(table.on_map_count, len(weights)):
        weights[cell] += _UNIFORM_FRACTION / (len(weights) - table.on_map_count)


@compile_inline
def _add_stratum(
    sample: CellSample, row: int, column: int, members: Ints, weights: Floats, offset: float
) -> None:
    """Give `column` to `members`, and sample the one at the quantile `offset` of their weights."""
    total_weight = 0.0
    for cell in members:
        total_weight += weights[cell]
    sampled_cell = members[0]
    cumulative = 0.0
    for cell in members:
        sampled_cell = cell if cumulative <= offset else sampled_cell
        inclusion = weights[cell] / total_weight
        cumulative += inclusion
        sample.cell_column[row, cell] = column
        sample.cell_inclusion[row, cell] = inclusion
    sample.cells[row, column] = sampled_cell
    sample.log_inclusion[row, column] = math.log(sample.cell_inclusion[row, sampled_cell])
