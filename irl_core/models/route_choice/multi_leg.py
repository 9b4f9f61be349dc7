"""Routes with stops. Each leg is a separate choice, from the state on which the last one ended."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from irl_core.errors import NoRouteError
from irl_core.models.route_choice.distribution import RouteDistribution, select_top_routes
from irl_core.models.route_choice.kernel_model import get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel, log_sum_exp
from irl_core.models.route_choice.pair_ends import Route, merge_walks
from irl_core.models.route_choice.route_ranking import PairQueries
from irl_core.models.route_choice.snap_variants import build_variants, compute_key, list_variants
from irl_core.models.route_choice.snapping import SnappedLocation, SnappedLocations
from irl_core.models.route_choice.top_routes import build_queries, query_routes
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import (
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    concatenate_ranges,
)
from irl_core.utils.cancellation import check_cancellation

_ORIGIN = -1  # the start state of the first leg
_DESTINATION = -2  # the end state of the last leg, whichever its route ends on
_MAX_EXTRA_CANDIDATES = 10


class _Leg(NamedTuple):
    """The route choices to one stop or the destination, by the start states that have a route."""

    target: SnappedLocation
    origins: dict[int, SnappedLocation]
    distributions: dict[int, RouteDistribution]


class MultiLegDistribution:
    """A Markov chain of legs over the states of the stops, with `RouteDistribution`'s queries."""

    def __init__(
        self, model: RouteModel, origin: SnappedLocation, *targets: SnappedLocation
    ) -> None:
        """`targets` are the stops and then the destination. Raises NoRouteError if unconnected."""
        self._model = model
        self._origin = origin
        self._legs: list[_Leg] = []
        target = targets[-1]
        for stop in reversed(targets[:-1]):
            leg, target = self._build_leg_from_stop(stop, target)
            self._legs.insert(0, leg)
        first_distribution = RouteDistribution(model, origin, target)
        self._legs.insert(0, _Leg(target, {_ORIGIN: origin}, {_ORIGIN: first_distribution}))
        self.variants = build_variants(get_kernel_model(self._model), origin, targets[-1])

    def find_top_routes(self, k: int) -> list[Route]:
        """Return up to `k` routes, the most probable first, each merged with its snap variants.

        K-best dynamic programming over the stops' states gives the candidates. It sees only a part
        of each one's variants, so it keeps some extra, and all are ranked by exact probability.
        """
        has_stop_at_junction = any(
            build_variants(
                get_kernel_model(self._model), leg.target, leg.target
            ).destination.has_variants
            for leg in self._legs[:-1]
        )
        extra_count = k + 1 if has_stop_at_junction else k - 1
        candidate_count = k + min(extra_count, _MAX_EXTRA_CANDIDATES)
        prefixes: dict[int, list[Route]] = {}
        for leg in self._legs:
            extended: dict[int, list[Route]] = defaultdict(list)
            start_states = [state for state in leg.origins if state in prefixes or state == _ORIGIN]
            for end_state, queries in self._iterate_branches(leg, start_states):
                batch = query_routes(self._model, queries, candidate_count)
                leg_routes = defaultdict(list)
                for index, route in zip(batch.pair.tolist(), batch.list_routes(), strict=True):
                    leg_routes[start_states[index]].append(route)
                for start_state, routes in leg_routes.items():
                    if start_state != _ORIGIN:
                        routes = _join_best_routes(prefixes[start_state], routes, candidate_count)
                    extended[end_state] += routes
            prefixes = {
                state: select_top_routes(self._sum_duplicates(routes), candidate_count)
                for state, routes in extended.items()
            }
        return select_top_routes(list(map(self.merge_variants, prefixes[_DESTINATION])), k)

    def merge_variants(self, route: Route) -> Route:
        """Return the most probable snap variant of a walk, with the probability of them all.

        That includes each choice of the steps at which the walk stops.
        """
        check_cancellation()
        walks = list_variants(get_kernel_model(self._model), self.variants, route.segments)
        log_joints = self._compute_log_probabilities(walks)[None]
        turns = self._model.network.turns
        return merge_walks(turns, self._origin, self._legs[-1].target, walks, log_joints)

    def sample_routes(self, route_count: int, rng: np.random.Generator) -> list[Route]:
        """Return up to `route_count` independent samples, omitting any that reach a dead end."""
        routes = self._legs[0].distributions[_ORIGIN].sample_routes(route_count, rng)
        for leg in self._legs[1:]:
            routes = [route for route in routes if route.last_state in leg.origins]
            last_states = np.array([route.last_state for route in routes])
            for start_state, distribution in leg.distributions.items():
                check_cancellation()
                indices = np.flatnonzero(last_states == start_state)
                leg_routes = distribution.sample_routes(len(indices), rng)
                for index, leg_route in zip(indices, leg_routes, strict=True):
                    routes[index] = _join_routes(routes[index], leg_route)
        return routes

    def compute_expected_counts(self) -> Floats:
        """Return the expected number of traversals of each segment, shape (segment_count,)."""
        network = self._model.network
        counts = np.zeros(network.segment_count)
        start_probabilities = {_ORIGIN: 1.0}
        for leg in self._legs:
            start_states = [state for state in leg.origins if state in start_probabilities]
            for state in start_states:
                leg_counts = leg.distributions[state].compute_expected_counts()
                counts += start_probabilities[state] * leg_counts
                if state != _ORIGIN:  # the previous leg has counted the stop's segment
                    counts[network.turns.state_segment[state]] -= start_probabilities[state]
            weights = np.array([start_probabilities[state] for state in start_states])
            start_probabilities = {
                end_state: float(weights @ self._compute_branch_probabilities(queries))
                for end_state, queries in self._iterate_branches(leg, start_states)
            }
        return counts

    def _iterate_branches(
        self, leg: _Leg, start_states: list[int]
    ) -> Iterator[tuple[int, PairQueries]]:
        """Yield each end state, and a query for the routes to it from each of `start_states`.

        Those routes keep their probabilities in the whole leg.
        """
        origins = SnappedLocations.from_locations([leg.origins[state] for state in start_states])
        log_z = np.array([leg.distributions[state].log_z for state in start_states])
        if leg is self._legs[-1]:
            branches = [(_DESTINATION, leg.target)]
        else:
            states, points = self._model.network.get_states(leg.target.segment)
            locations = [leg.target.select_points([point]) for point in points]
            branches = list(zip(states.tolist(), locations, strict=True))
        for end_state, location in branches if start_states else ():
            check_cancellation()
            destinations = SnappedLocations.from_locations([location] * len(start_states))
            last_states = np.full(len(start_states), max(end_state, -1))
            yield end_state, PairQueries(origins, destinations, last_states, log_z)

    def _compute_branch_probabilities(self, queries: PairQueries) -> Floats:
        """Return P(end state | start state) for each query of `_iterate_branches`."""
        branch_log_z = np.full_like(queries.log_z, np.nan)
        query_routes(self._model, queries._replace(log_z=branch_log_z), 0)
        return np.asarray(np.exp(branch_log_z - queries.log_z) @ self._model.mixture_weights)

    def _sum_duplicates(self, routes: list[Route]) -> list[Route]:
        """Return the first of each set of variants, with the sum of their probabilities."""
        distinct_routes: dict[int, Route] = {}
        for route in routes:
            key = compute_key(self.variants, route.segments)
            if key in distinct_routes:
                first = distinct_routes[key]
                log_probability = float(np.logaddexp(first.log_probability, route.log_probability))
                distinct_routes[key] = first._replace(log_probability=log_probability)
            else:
                distinct_routes[key] = route
        return list(distinct_routes.values())

    def _compute_log_probabilities(self, walks: Routes) -> Floats:
        """Return log P(walk), summed over the steps of its stops by the forward algorithm."""
        network = self._model.network
        step_states = walks.compute_states(network)
        step_segments = network.turns.state_segment[step_states]
        step_walks = compute_row_indices(walks.offsets)
        last_steps = walks.offsets[1:] - 1
        leg_keys = np.full(len(step_states), _ORIGIN)
        # log P(the walk up to a step, and the previous leg ends at that step)
        log_forward = np.full(len(step_states), -np.inf)
        log_forward[walks.offsets[:-1]] = 0
        for leg in self._legs:
            is_end = (step_segments[:, None] == leg.target.segment).any(axis=1)
            next_log_forward = np.full(len(step_states), -np.inf)
            live_steps = np.flatnonzero(log_forward > -np.inf)
            live_keys = leg_keys[live_steps]
            for start_state in sorted(leg.origins.keys() & live_keys.tolist()):
                distribution = leg.distributions[start_state]
                starts = live_steps[live_keys == start_state]
                # Each start is paired with each possible end from there to the end of its walk.
                step_counts = last_steps[step_walks[starts]] + 1 - starts
                ends = concatenate_ranges(starts, step_counts)
                starts = starts.repeat(step_counts)[is_end[ends]]
                ends = ends[is_end[ends]]
                if len(starts):
                    leg_walks = _slice_walks(walks._replace(segment=step_states), starts, ends)
                    log_probabilities = log_sum_exp(distribution.compute_log_joints(leg_walks))
                    np.logaddexp.at(next_log_forward, ends, log_forward[starts] + log_probabilities)
            log_forward = next_log_forward
            leg_keys = step_states
        return log_forward[last_steps]

    def _build_leg_from_stop(
        self, stop: SnappedLocation, target: SnappedLocation
    ) -> tuple[_Leg, SnappedLocation]:
        """Return the leg to `target`, and the points of `stop` that have a route to it."""
        model = self._model
        states, points = model.network.get_states(stop.segment)
        origins = SnappedLocations.on_states(states, stop.offset_m[points])
        queries = build_queries(
            model, origins, SnappedLocations.from_locations([target] * len(states))
        )
        query_routes(self._model, queries, 0)
        has_route = queries.log_z[:, 0] > -np.inf
        is_live_point = has_route[states == stop.segment[points]]
        if not is_live_point.any():
            raise NoRouteError("no legal route leads on from a stop")
        leg = _Leg(target, {}, {})
        for index in np.flatnonzero(has_route & is_live_point[points]).tolist():
            state = int(states[index])
            leg.origins[state] = origin = origins.get_location(index)
            leg.distributions[state] = RouteDistribution(
                model, origin, target, queries.log_z[index]
            )
        return leg, stop.select_points(is_live_point)


def _slice_walks(walks: Routes, first_steps: Ints, last_steps: Ints) -> Routes:
    """Return a walk for each range of steps, with both bounds included."""
    step_counts = last_steps + 1 - first_steps
    steps = concatenate_ranges(first_steps, step_counts)
    offsets = compute_offsets(step_counts)
    turns = walks.turn[steps]
    turns[offsets[:-1]] = -1
    return Routes(offsets, walks.segment[steps], turns)


def _join_best_routes(prefixes: list[Route], leg_routes: list[Route], count: int) -> list[Route]:
    """Return the concatenations of two rankings that can be among the best `count`.

    The pair of ranks (i, j) is no better than i × j − 1 others.
    """
    return [
        _join_routes(prefix, route)
        for rank, prefix in enumerate(prefixes, 1)
        for route in leg_routes[: count // rank]
    ]


def _join_routes(prefix: Route, leg_route: Route) -> Route:
    """Return the concatenation. Its `log_joints` are those of the last leg alone."""
    return leg_route._replace(
        segments=np.concatenate([prefix.segments, leg_route.segments[1:]]),
        start=prefix.start,
        log_probability=prefix.log_probability + leg_route.log_probability,
    )
