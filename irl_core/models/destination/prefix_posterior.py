"""A trip in progress: how well each destination explains it, and how it continues.

`Z[a, b]` is the sum of exp(-cost) over all walks from state a to state b. The trip's origin is o,
its current state c, and a destination d.
"""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.matching.entry_times import interpolate_entry_seconds
from irl_core.matching.results import Matches
from irl_core.matching.trace_ends import classify_trace_ends
from irl_core.matching.u_turns import build_matched_routes
from irl_core.models.route_choice.mixture import RouteModel, log_sum_exp
from irl_core.models.route_choice.snapping import SnappedLocation
from irl_core.network.network import Network
from irl_core.solver import (
    LazySolution,
    WeightedStates,
    read_log_weights,
    solve_from_origins,
    solve_to_destinations,
)
from irl_core.trips.routes import Routes
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints

_PASSED_DISTANCE_M = 25.0  # a location this far behind on the current segment has been passed
_NO_FIXES = Fixes._make(np.empty((len(Fixes._fields), 0)))


class PartialTrip(NamedTuple):
    """The prefix of a trip, matched to the network."""

    pieces: Routes
    current: WeightedStates  # the vehicle's possible states with log-probabilities, best first
    offset_m: float  # along the best state's segment
    elapsed_s: float  # since departure, or NaN
    entry_seconds: Floats | None = None  # since departure, for each step of `pieces`; may be NaN
    is_off_map: bool = False  # the last fix is off the roads, so `current` is an earlier position
    off_map_position: complex | None = None  # of that fix, if the vehicle has left the map

    @classmethod
    def from_trace(cls, network: Network, fixes: Fixes, matches: Matches) -> PartialTrip:
        """Return the prefix for one trip's `fixes`, whose match must have at least one piece.

        `fixes` is empty for a trip that was given as segments.
        """
        [trip] = build_partial_trips(network, fixes, matches)
        assert trip is not None
        return trip

    @classmethod
    def from_matches(cls, network: Network, matches: Matches, elapsed_s: float) -> PartialTrip:
        """Return the prefix for the match of one trip, which must have at least one piece."""
        return cls.from_trace(network, _NO_FIXES, matches)._replace(elapsed_s=elapsed_s)

    @classmethod
    def from_routes(
        cls, model: RouteModel, pieces: Routes, elapsed_s: float = math.nan
    ) -> PartialTrip:
        """Return the prefix of a vehicle that is certainly halfway along the last segment."""
        segment = pieces.segment[-1]
        turn = pieces.turn[-1]
        state = model.network.turns.head[turn] if turn >= 0 else segment
        offset_m = model.network.segments.length[segment] / 2
        return cls(pieces, WeightedStates.from_states(state), offset_m, elapsed_s)


def build_partial_trips(
    network: Network, fixes: Fixes, matches: Matches
) -> list[PartialTrip | None]:
    """Return the prefix for each trip of `matches`, or None if it has no piece.

    `fixes` is empty for trips that were given as segments.
    """
    routes, extents = build_matched_routes(network, matches)
    fix_offsets = [0, *accumulate(matches.trips["fixes"].tolist())]
    has_fixes = len(fixes.lat) > 0
    if has_fixes:
        start_times = fixes.time.take(fix_offsets[:-1], mode="clip")
        entry_seconds = interpolate_entry_seconds(
            network, fixes, matches, routes, start_times, extents
        )
        ends = classify_trace_ends(network, fixes, matches)
    trips: list[PartialTrip | None] = []
    stop_piece = 0
    for index, piece_count in enumerate(matches.trips["pieces"].tolist()):
        if not piece_count:
            trips.append(None)
            continue
        offsets = routes.offsets[stop_piece : stop_piece + piece_count + 1]
        stop_piece += piece_count
        steps = slice(offsets.item(0), offsets.item(-1))
        pieces = Routes(offsets - steps.start, routes.segment[steps], routes.turn[steps])
        trip = PartialTrip(pieces, *_read_current_position(matches.current[index]), math.nan)
        if has_fixes:
            last_fix = fix_offsets[index + 1] - 1
            off_map_position = None
            if ends.has_left_map[index]:
                lat, lon = fixes.lat[last_fix], fixes.lon[last_fix]
                off_map_position = complex(*network.projection.project_point(lat, lon))
            trip = trip._replace(
                elapsed_s=fixes.time.item(last_fix) - start_times.item(index),
                entry_seconds=entry_seconds[steps],
                is_off_map=ends.is_off_map.item(index),
                off_map_position=off_map_position,
            )
        trips.append(trip)
    return trips


def _read_current_position(hypotheses: Array) -> tuple[WeightedStates, float]:
    """Return the possible states among `POSITION_DTYPE` records, and the best one's offset."""
    records = [record for record in hypotheses.tolist() if record[-1] > 0]
    states, offsets_m, probabilities = zip(*records, strict=True)
    return WeightedStates(np.array(states, np.int32), np.log(probabilities)), offsets_m[0]


class LocationEvidence(NamedTuple):
    """The likelihood of a prefix under each candidate destination, and the candidates' states."""

    log_likelihood: Floats  # log P(prefix | location)
    states: Indices  # on which a trip to some location may end
    state_fractions: Floats  # P(state | its location), under the main component
    state_location: Ints
    is_ahead: Bools  # the state is the current one, and its location has not been passed


class Continuation(NamedTuple):
    """The distribution of the rest of a trip."""

    turns: Ints  # out of the current state
    probability: Floats  # of each turn; the remainder is that of ending on the current segment
    expected_counts: Floats | None  # of each segment


class PrefixPosterior:
    """The solves from a trip's origin and from its current state, for each mixture component.

    They serve any destination, such as a caller's candidate. `route_evidence` is for the cells.

    Attributes:
        log_joints: log P(component, prefix) if the trip ended at the current state.
    """

    def __init__(self, model: RouteModel, partial_trip: PartialTrip) -> None:
        self.model = model
        self.partial_trip = partial_trip
        pieces = partial_trip.pieces
        current = partial_trip.current
        self.origin_solves = self._solve_from_start(pieces)
        log_z = self._read_origin_weights(current.state)
        if log_z[0, 0] == -math.inf:  # no road bridges a gap, so only the last piece counts
            pieces = pieces.take(np.array([pieces.route_count - 1]))
            self.origin_solves = self._solve_from_start(pieces)
            log_z = self._read_origin_weights(current.state)
        # The current states weighted by Z[o, c], so that a solve from them gives Z[o, c] Z[c, d].
        self._current_states = [
            WeightedStates(current.state, current.log_weight + row) for row in log_z
        ]
        self._current_solves: dict[int, LazySolution] = {}
        self.log_joints = model.combine_log_joints(
            model.compute_route_costs(pieces).sum(axis=1), log_z[:, 0]
        )

    def compute_log_visits(self, states: Indices, component: int) -> Floats:
        """Return log(Z[o, c] Z[c, d] / Z[o, d]), the expected visits to c, for each state d."""
        return _compute_log_ratio(
            read_log_weights(self._solve_from_current(component), states),
            read_log_weights(self.origin_solves[component], states),
        )

    def compute_log_weights_to_go(self, states: Indices) -> Floats:
        """Return the main component's log Z[c, d] for each state d, averaged over the states c."""
        log_total = log_sum_exp(self._current_states[0].log_weight)
        return read_log_weights(self._solve_from_current(0), states) - log_total

    def compute_location_evidence(self, locations: list[SnappedLocation]) -> LocationEvidence:
        """Return the likelihood of the prefix if the trip ends at each of `locations`."""
        model = self.model
        segments, offsets_m, snap_costs = map(np.concatenate, zip(*locations, strict=True))
        states, state_row = model.network.get_states(segments)
        segment_counts = [len(location.segment) for location in locations]
        state_location = np.repeat(np.arange(len(locations)), segment_counts)[state_row]
        arrival_weights = (model.compute_remaining_costs(segments, offsets_m) - snap_costs)[
            :, state_row
        ]
        is_current = states == self.partial_trip.current.state[0]
        is_behind = offsets_m[state_row] < self.partial_trip.offset_m - _PASSED_DISTANCE_M
        is_passed = is_current & is_behind

        def sum_by_location(log_weights: Floats) -> Floats:
            log_totals = np.full(len(locations), -math.inf)
            np.logaddexp.at(log_totals, state_location, log_weights)
            return log_totals

        log_likelihoods = []
        for component in reversed(range(len(model.components))):  # the main component is last
            via_current = read_log_weights(self._solve_from_current(component), states)
            # A passed location needs a loop, so the walk of no turns is subtracted.
            empty_walk_weight = self._current_states[component].log_weight[0]
            empty_walk_fraction = np.exp(
                np.minimum(empty_walk_weight - via_current[is_passed], -1e-12)
            )
            via_current[is_passed] += np.log1p(-empty_walk_fraction)
            via_current += arrival_weights[component]
            via_current_totals = sum_by_location(via_current)
            from_origin = read_log_weights(self.origin_solves[component], states)
            from_origin_totals = sum_by_location(from_origin + arrival_weights[component])
            log_visits = _compute_log_ratio(via_current_totals, from_origin_totals)
            log_likelihoods.append(self.log_joints[component] + log_visits)
        fractions = np.exp(_compute_log_ratio(via_current, via_current_totals[state_location]))
        return LocationEvidence(
            log_sum_exp(np.array(log_likelihoods)),
            states,
            fractions,
            state_location,
            is_current & ~is_behind,
        )

    def compute_continuation(
        self, states: Indices, probability: Floats, *, with_expected_counts: bool = False
    ) -> Continuation:
        """Return the rest of the trip, given the `probability` that it ends on each of `states`."""
        model = self.model
        network = model.network
        current_state = self.partial_trip.current.state[0]
        next_turns = np.arange(*network.turns.first_out[current_state : current_state + 2])
        queried_states = np.append(network.turns.head[next_turns], current_state)
        turn_weights = np.zeros(len(next_turns))
        total_weight = 0.0
        state_counts = np.zeros(network.state_count) if with_expected_counts else None
        for component, solve in enumerate(self._solve_to_destinations(states, probability)):
            current_weight = self._current_states[component].log_weight[0]
            log_weights = current_weight + read_log_weights(solve, queried_states)
            turn_costs = model.components[component].costs.turn[next_turns]
            turn_weights += np.exp(log_weights[:-1] - turn_costs)
            total_weight += np.exp(log_weights[-1])
            if state_counts is not None:
                from_current = read_log_weights(self._solve_from_current(component))
                state_counts += np.exp(from_current + read_log_weights(solve))
        segment_counts = None if state_counts is None else network.sum_by_segment(state_counts)
        return Continuation(next_turns, turn_weights / max(total_weight, 1e-300), segment_counts)

    def _solve_to_destinations(
        self, states: Indices, probability: Floats
    ) -> Iterator[LazySolution]:
        """Yield each component's solve to the states d, weighted by P(d, component) / Z[c, d]."""
        log_responsibilities = self.log_joints - log_sum_exp(self.log_joints)
        for index, component in enumerate(self.model.components):
            via_current = read_log_weights(self._solve_from_current(index), states)
            is_possible = (probability > 0) & (via_current > -math.inf)
            log_probability = np.log(probability[is_possible] / probability[is_possible].sum())
            log_weights = log_responsibilities[index] + log_probability - via_current[is_possible]
            destinations = WeightedStates(states[is_possible], log_weights)
            yield solve_to_destinations(self.model.symbolic, component.factors, destinations)

    def _solve_from_start(self, pieces: Routes) -> list[LazySolution]:
        origin = WeightedStates.from_states(pieces.segment[0])
        return [
            solve_from_origins(self.model.symbolic, component.factors, origin)
            for component in self.model.components
        ]

    def _solve_from_current(self, component: int) -> LazySolution:
        """Solve on first use, since some callers need only the main component."""
        if component not in self._current_solves:
            self._current_solves[component] = solve_from_origins(
                self.model.symbolic,
                self.model.components[component].factors,
                self._current_states[component],
            )
        return self._current_solves[component]

    def _read_origin_weights(self, states: Indices) -> Floats:
        """Return log Z[o, state], shape (components, states)."""
        return np.array([read_log_weights(solve, states) for solve in self.origin_solves])


def normalize_log_scores(log_scores: Array) -> Floats:
    """Return the softmax of `log_scores`. Raises NoRouteError if all are minus infinity."""
    if log_scores.max() == -math.inf:
        raise NoRouteError("no legal route leads from the vehicle to any of the candidates")
    weights = np.exp(log_scores - log_scores.max(), dtype=np.float64)
    return np.asarray(weights / weights.sum())


def _compute_log_ratio(log_numerator: Floats, log_denominator: Floats) -> Floats:
    """Subtract, with minus infinity for an unreachable state, where both are minus infinity."""
    return np.asarray(log_numerator - np.where(log_denominator > -math.inf, log_denominator, 0))
