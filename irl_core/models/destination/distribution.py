"""The distribution of a trip's end: over cells, over a caller's candidates, or beyond the map.

Positions are complex numbers in the network's projection: metres east + i · metres north.
"""

import math
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from irl_core.errors import NoSegmentError
from irl_core.models.destination import summaries
from irl_core.models.destination.model import SampledPosterior
from irl_core.models.destination.prefix_posterior import PrefixPosterior, normalize_log_scores
from irl_core.models.destination.prior import CellTable, DestinationPrior
from irl_core.models.route_choice.snapping import Point, SnappedLocation, snap_waypoint
from irl_core.network.network import Network
from irl_core.utils.arrays import Array, Floats, Indices
from irl_core.utils.jit import compile_kernel

MAX_MODES = 10
# Often all routes to a cell pass the vehicle, so its segments' probabilities differ only by the
# labels' rounding. Within this relative tolerance, they are tied.
_TIE_TOLERANCE = 0.002
# A metre of the cell's other roads counts as this much of the vehicle's own segment. A vehicle
# slows down and waits where its trip ends, so it is seen there more often than while passing.
_OTHER_ROAD_WEIGHT = 0.15

# Beyond the map, a trip may end where no earlier one did: straight ahead, at these multiples of
# the distance that it has travelled off the map. Together they count as one trip to an exit cell.
_EXTRAPOLATION_FACTORS = np.array([0, 0.1, 0.25, 0.5, 1, 2])
_EXTRAPOLATED_SIZE_M = 400.0
# An exit cell's weight falls by a factor of e with each such excess of the way via the vehicle
# over the straight line: this length, plus this fraction of the straight line.
_EXCESS_SCALE_M = 200.0
_EXCESS_SCALE_FRACTION = 0.05
# It is also Gaussian in the distance between the points where its trips and the vehicle left.
_GATEWAY_STD_M = 800.0


class Candidate(NamedTuple):
    """A possible destination that the caller proposes."""

    lat: float
    lon: float
    prior: float = 1.0  # relative to the other candidates


class Squares(NamedTuple):
    """The extent of each possible destination, in metres."""

    west: Floats
    south: Floats
    size_m: Floats


class DestinationDistribution(NamedTuple):
    """The posterior over destination cells or candidates."""

    positions: Array  # (n,) of the cells or candidates
    squares: Squares  # (n,) of size 0 for candidates
    probabilities: Floats  # (n,)
    on_map_count: int  # the positions from this index on are beyond the map
    modes: list[tuple[int, float]]  # (index, probability) of the distinct peaks, or all candidates
    top_location: SnappedLocation | None  # of the most probable mode; None once the map is left
    stop_probability: float  # of ending on the current segment, without a further turn

    @property
    def leaves_map_probability(self) -> float:
        """The probability that the trip ends beyond the map."""
        if not self.on_map_count:
            return 1.0
        return min(float(self.probabilities[self.on_map_count :].sum()), 1.0)

    @property
    def top_mode(self) -> tuple[int, float]:
        """The index and the probability of the most probable mode."""
        return max(self.modes, key=itemgetter(1))


def compute_stop_fractions(
    prior: DestinationPrior, network: Network, prefixes: Array, posterior: SampledPosterior
) -> Floats:
    """Return P(the trip ends in the current cell), and P(on the current segment | in that cell).

    Within its cell, an end is spread over the roads that a trip would reach via the vehicle. The
    result has the shape (2, prefixes).
    """
    strata = posterior.sample.cell_column, posterior.probabilities, posterior.segments.log_visits
    return _compute_stop_fractions(prior.cell_table, network.segments.length, prefixes, strata)


@compile_kernel
def _compute_stop_fractions(
    table: CellTable, lengths_m: Floats, prefixes: Array, strata: tuple[Indices, Floats, Floats]
) -> Floats:
    cell_columns, probabilities, log_visits = strata
    fractions = np.empty((2, len(prefixes)))
    for row in range(len(prefixes)):
        segment = prefixes[row].current_segment
        cell = table.segment_cell[segment]
        column = cell_columns[row, cell]
        mean_visits = 0.0
        for value in log_visits[row, column]:
            mean_visits += math.exp(min(value, 0.0)) / log_visits.shape[2]
        current_m = lengths_m[segment] + 1
        other_m = max(table.road_length_m[cell] - current_m, 0.0) * mean_visits
        fractions[0, row] = probabilities[row, column]
        fractions[1, row] = current_m / (current_m + _OTHER_ROAD_WEIGHT * other_m)
    return fractions


def build_cell_distributions(
    prior: DestinationPrior,
    network: Network,
    prefixes: Array,
    posterior: SampledPosterior,
    stop_fractions: Floats,
) -> Iterator[DestinationDistribution]:
    """Yield each prefix's distribution over all cells of `prior`. Its modes are sampled cells.

    `stop_fractions` is the result of `compute_stop_fractions`.
    """
    cells = prior.cells
    squares = Squares(cells.west, cells.south, cells.size_m)
    sample = posterior.sample
    via_current = posterior.segments.routes.via_current.reshape(posterior.segments.fractions.shape)
    rows = zip(
        sample.spread_probabilities(posterior.probabilities),
        prefixes["current_segment"].tolist(),
        prefixes["offset_m"].tolist(),
        *stop_fractions.tolist(),
        strict=True,
    )
    for row, (probabilities, segment, offset_m, cell_probability, stop_fraction) in enumerate(rows):
        modes = _list_modes(prior.cell_positions, probabilities, sample.cells[row])
        top_cell, _ = modes[0]
        column = sample.cell_column.item(row, top_cell)
        representative = _choose_representative(
            posterior.segments.fractions[row, column].tolist(), via_current[row, column].tolist()
        )
        top_segment = cells.representative_segments.item(top_cell, representative)
        if top_cell == cells.segment_cell.item(segment) and stop_fraction > 0.5:
            top_segment = segment
        top_offset_m = network.segments.length.item(top_segment)
        if top_cell < cells.on_map_count:
            top_offset_m /= 2
        if top_segment == segment:  # an end behind the vehicle would need a loop
            top_offset_m = max(top_offset_m, offset_m)
        yield DestinationDistribution(
            positions=prior.cell_positions,
            squares=squares,
            probabilities=probabilities,
            on_map_count=cells.on_map_count,
            modes=modes,
            top_location=SnappedLocation.on_segment(top_segment, top_offset_m),
            stop_probability=cell_probability * stop_fraction,
        )


def _choose_representative(fractions: list[float], log_weights: list[float]) -> int:
    """Return the most probable of a cell's segments, and among ties the cheapest to reach."""
    min_fraction = (1 - _TIE_TOLERANCE) * max(fractions)
    tied_indices = [index for index, fraction in enumerate(fractions) if fraction >= min_fraction]
    return max(tied_indices, key=log_weights.__getitem__)


def _list_modes(positions: Array, probabilities: Floats, peaks: Indices) -> list[tuple[int, float]]:
    indices, mode_probabilities = summaries.find_modes(positions, probabilities, peaks, MAX_MODES)
    return list(zip(indices.tolist(), mode_probabilities.tolist(), strict=True))


def build_off_map_distribution(
    network: Network, prior: DestinationPrior, exit_position: complex, position: complex
) -> DestinationDistribution:
    """Return the distribution for a vehicle that left at `exit_position` and is at `position`."""
    cells = prior.cells
    exits = slice(cells.on_map_count, None)
    exit_cell_positions = prior.cell_positions[exits]
    direct_m = np.abs(exit_cell_positions - exit_position)
    via_vehicle_m = abs(position - exit_position) + np.abs(exit_cell_positions - position)
    excess_m = np.maximum(via_vehicle_m - direct_m - cells.size_m[exits], 0)
    gateways = network.complex_midpoints[cells.representative_segments[exits]]
    gateway_distances_m = np.abs(gateways - exit_position).min(axis=1)
    penalties = excess_m / (_EXCESS_SCALE_M + _EXCESS_SCALE_FRACTION * direct_m)
    penalties += 0.5 * (gateway_distances_m / _GATEWAY_STD_M) ** 2
    exit_weights = prior.narrow_density[exits] * np.exp(-penalties)

    extrapolated = position + _EXTRAPOLATION_FACTORS * (position - exit_position)
    # The least popular exit cell has about three trips.
    trip_weight = prior.narrow_density[exits].min(initial=1) / 3
    weights = np.append(np.full(len(extrapolated), trip_weight / len(extrapolated)), exit_weights)
    probabilities = weights / weights.sum()
    positions = np.append(extrapolated, exit_cell_positions)
    size_m = np.append(np.full(len(extrapolated), _EXTRAPOLATED_SIZE_M), cells.size_m[exits])
    peaks = np.arange(len(positions), dtype=np.int32)
    return DestinationDistribution(
        positions=positions,
        squares=Squares(positions.real - size_m / 2, positions.imag - size_m / 2, size_m),
        probabilities=probabilities,
        on_map_count=0,
        modes=_list_modes(positions, probabilities, peaks),
        top_location=None,
        stop_probability=0.0,
    )


def build_candidate_distribution(
    trip: PrefixPosterior, candidates: Sequence[Candidate]
) -> tuple[DestinationDistribution, Indices, Floats]:
    """Apply Bayes' rule to the candidates' priors and the likelihood of the trip so far.

    Returns:
        The distribution, the states on which the trip may end, and their probabilities.

    Raises:
        NoSegmentError: A candidate is too far from any road.
        NoRouteError: No candidate is reachable.
    """
    network = trip.model.network
    lat, lon, priors = np.array(candidates, float).T
    x, y = network.projection.project(lat, lon)
    locations = [
        _snap_candidate(network, candidate, index) for index, candidate in enumerate(candidates)
    ]
    evidence = trip.compute_location_evidence(locations)
    with np.errstate(divide="ignore"):  # a prior may be 0
        probabilities = normalize_log_scores(evidence.log_likelihood + np.log(priors))
    state_probabilities = evidence.state_fractions * probabilities[evidence.state_location]
    distribution = DestinationDistribution(
        positions=x + 1j * y,
        squares=Squares(x, y, np.zeros(len(x))),
        probabilities=probabilities,
        on_map_count=len(candidates),
        modes=list(enumerate(probabilities.tolist())),
        top_location=locations[int(np.argmax(probabilities))],
        stop_probability=min(float(state_probabilities[evidence.is_ahead].sum()), 1.0),
    )
    return distribution, evidence.states, state_probabilities


def _snap_candidate(network: Network, candidate: Candidate, index: int) -> SnappedLocation:
    point = Point(candidate.lat, candidate.lon)
    try:
        return snap_waypoint(network, point, is_end=True, use_fallback_radius=True)
    except NoSegmentError as error:
        raise NoSegmentError(f"candidates.{index}: {error}") from None
