"""The kernel that finds the most probable routes of origin-destination pairs."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import (
    MAX_PRODUCT,
    SUM_PRODUCT,
    EndStates,
    KernelModel,
    get_values,
)
from irl_core.models.route_choice.pair_ends import (
    PairEnds,
    Route,
    build_pair_ends,
    build_segments,
    compute_walk_log_joints,
    flatten_routes,
    get_location,
    list_end_states,
    merge_walks,
)
from irl_core.models.route_choice.snap_variants import (
    SnapVariants,
    build_variants,
    compute_key,
    compute_max_gain,
    list_variants,
)
from irl_core.models.route_choice.snapping import SnappedLocations
from irl_core.solver import (
    SolveBuffers,
    ValueFunction,
    WalkQueue,
    WeightedStates,
    build_solution,
    create_walk_queue,
    get_stop_value,
    join_solutions,
    peek_log_weight,
    pop_walk,
    restart_solution,
    solve_values,
)
from irl_core.utils.arrays import Array, Bools, Floats, Ints
from irl_core.utils.compiled import add_logs, create_int_list, expand_inline, to_int64
from irl_core.utils.jit import compile_allocating, compile_internal, compile_kernel

# To find the top k routes, at most 4 k + 30 walks are examined, or 8 times that with snap variants.
_EXAMINED_PER_ROUTE = 4
_EXTRA_EXAMINED_ROUTES = 30
_EXAMINED_VARIANTS_PER_ROUTE = 8
_ROUNDING_TOLERANCE = 1e-9  # of probabilities and their logarithms
# A ranking costs a solve. It is not started while its component's unread routes together have less
# than this fraction of the k-th route's probability, since a few more of the main's then suffice.
_NEGLIGIBLE_FRACTION = 0.9


class PairQueries(NamedTuple):
    """Pair `i` goes from location `i` of `origins` to location `i` of `destinations`.

    Attributes:
        last_state: (pairs,) The only state on which the pair's routes may end, or -1 for any.
        log_z: (pairs, component_count) The log partition functions, by which probabilities are
            normalised. `rank_routes` computes those that are NaN.
    """

    origins: SnappedLocations
    destinations: SnappedLocations
    last_state: Ints
    log_z: Floats


class _Bounds(NamedTuple):
    """What is known of the routes that have not been read, for each component."""

    log_joints: Floats  # of the next walk of its ranking, which bounds all later ones
    gains: Floats  # the most by which merging snap variants raises a log joint
    total_joints: Floats  # P(component, any unread route)


@compile_kernel
def rank_routes(model: KernelModel, queries: PairQueries, k: int) -> tuple[Array, ...]:
    """Return up to `k` routes for each pair, the most probable first, as `flatten_routes` does.

    Each factorisation serves all pairs in turn, which keeps its top separators in the CPU cache.
    Consecutive pairs with one destination share its solves.
    """
    log_z = queries.log_z
    pairs = []
    for index in range(len(log_z)):
        origin = get_location(queries.origins, index)
        pair = build_pair_ends(model, origin, get_location(queries.destinations, index))
        pairs.append((pair, list_end_states(model, pair, queries.last_state[index])))
    component_count = log_z.shape[1]
    is_solved = np.zeros(component_count, np.bool_)  # for the current destination and semiring
    for component in range(component_count):
        for index, (pair, ends) in enumerate(pairs):
            is_solved[component] &= index > 0 and _are_equal(ends, pairs[index - 1][1])
            if math.isnan(log_z[index, component]):
                values = get_values(model, component, SUM_PRODUCT, ends)
                if not is_solved[component]:
                    solve_values(values)
                    is_solved[component] = True
                spare_buffers = model.buffers[1 - component]
                log_z[index, component] = _compute_log_partition(
                    values, pair, component, spare_buffers
                )
    routes = []
    route_pairs = create_int_list()
    for index, (pair, ends) in enumerate(pairs):
        for component in range(component_count):
            is_solved[component] &= index > 0 and _are_equal(ends, pairs[index - 1][1])
        if k > 0 and log_z[index, 0] > -math.inf:
            for route in _rank_pair(model, pair, ends, is_solved, log_z[index], k):
                routes.append(route)
                route_pairs.append(index)
    return (np.array(route_pairs), *flatten_routes(routes, component_count))


@compile_internal
def _are_equal(left: EndStates, right: EndStates) -> bool:
    if len(left.state) != len(right.state):
        return False
    is_equal = True
    for entry in range(len(left.state)):
        is_equal &= left.state[entry] == right.state[entry]
        for component in range(len(left.log_weights)):
            is_equal &= left.log_weights[component, entry] == right.log_weights[component, entry]
    return is_equal


@compile_allocating
def _compute_log_partition(
    values: ValueFunction, pair: PairEnds, component: int, buffers: SolveBuffers
) -> float:
    """Return log Z: the sum over the first action from each origin point.

    `values` must not have been read. `buffers` are overwritten by the solve from the origin.
    """
    first_out, heads, turn_costs = values.graph
    entry_count = 0
    for state in pair.origin.segment:
        entry_count += first_out[state + 1] - first_out[state]
    second_states = WeightedStates(np.empty(entry_count, np.int32), np.empty(entry_count))
    log_z = -math.inf
    entry = 0
    for point, state in enumerate(pair.origin.segment):
        cost = pair.origin_costs[component, point]
        if pair.may_stop[point]:
            log_z = add_logs(log_z, get_stop_value(values.destinations, to_int64(state)) - cost)
        for turn in range(first_out[state], first_out[state + 1]):
            second_states.state[entry] = heads[turn]
            second_states.log_weight[entry] = -cost - turn_costs[turn]
            entry += 1
    from_origin = build_solution(values.solution.symbolic, values.solution.factors, buffers, True)
    restart_solution(from_origin, second_states, entry_count)
    return add_logs(log_z, join_solutions(from_origin, values.solution))


@expand_inline
def _rank_pair(
    model: KernelModel,
    pair: PairEnds,
    ends: EndStates,
    is_solved: Bools,
    log_z: Floats,
    k: int,
) -> list[Route]:
    """Fagin's threshold algorithm over the components' rankings of walks.

    They are read until no unread route can be in the top `k`, or up to a limit that only near ties
    reach. Each new walk is merged with its snap variants. `is_solved` records which components'
    buffers hold a max-product solve to `ends`.
    """
    turns = model.roads.turns
    log_weights = model.mixture.log_weights
    variants = build_variants(model, pair.origin, pair.destination)
    max_walk_count = _EXAMINED_PER_ROUTE * k + _EXTRA_EXAMINED_ROUTES
    if variants.origin.has_variants or variants.destination.has_variants:
        max_walk_count *= _EXAMINED_VARIANTS_PER_ROUTE
    bounds = _initialize_bounds(model, pair, variants)
    rankings: list[WalkQueue] = []
    routes: list[Route] = []
    visited_keys = create_int_list()
    walk_count = 0
    threshold = -math.inf  # the log-probability of the k-th route
    component = to_int64(0)
    while component >= 0 and (len(routes) < k or walk_count < max_walk_count):
        values = get_values(model, component, MAX_PRODUCT, ends)
        if not is_solved[component]:
            solve_values(values)
            is_solved[component] = True
        if component == len(rankings):
            rankings.append(create_walk_queue(values, _get_origins(pair, component), pair.may_stop))
        else:
            walk_count += 1
            point, walk_turns = pop_walk(values, rankings[component])
            segments = build_segments(turns, pair.origin.segment[point], walk_turns)
            key = compute_key(variants, segments)
            if key not in visited_keys:
                visited_keys.append(key)
                walks = list_variants(model, variants, segments)
                log_joints = compute_walk_log_joints(model, pair, log_z, walks)
                route = merge_walks(turns, pair.origin, pair.destination, walks, log_joints)
                for index in range(len(log_z)):
                    bounds.total_joints[index] -= math.exp(route.log_joints[index])
                routes.append(route)
                threshold = _restore_order(routes, k)
        log_normalizer = log_z[component] - log_weights[component]
        bounds.log_joints[component] = peek_log_weight(rankings[component]) - log_normalizer
        component = _select_component(bounds, threshold, len(rankings))
    return routes


@expand_inline
def _initialize_bounds(model: KernelModel, pair: PairEnds, variants: SnapVariants) -> _Bounds:
    roads = model.roads
    log_weights, costs, _ = model.mixture
    bounds = _Bounds(log_weights.copy(), np.zeros(len(log_weights)), np.empty(len(log_weights)))
    for component, log_weight in enumerate(log_weights):
        bounds.total_joints[component] = math.exp(log_weight)
        for rules, point_costs in (
            (variants.origin, pair.origin_costs[component]),
            (variants.destination, pair.destination_costs[component]),
        ):
            bounds.gains[component] += compute_max_gain(
                roads, rules, costs[component].turn, point_costs
            )
    return bounds


@compile_allocating
def _get_origins(pair: PairEnds, component: int) -> WeightedStates:
    log_weights = np.empty(len(pair.may_stop))
    for point in range(len(log_weights)):
        log_weights[point] = -pair.origin_costs[component, point]
    return WeightedStates(pair.origin.segment, log_weights)


@compile_allocating
def _restore_order(routes: list[Route], k: int) -> float:
    """Insertion-sort the last of `routes`, and keep `k`. Return the k-th's log-probability."""
    index = len(routes) - 1
    while index > 0 and routes[index].log_probability > routes[index - 1].log_probability:
        routes[index - 1], routes[index] = routes[index], routes[index - 1]
        index -= 1
    if len(routes) > k:
        routes.pop()
    return routes[-1].log_probability if len(routes) == k else -math.inf


@compile_internal
def _select_component(bounds: _Bounds, threshold: float, started_count: int) -> int:
    """Return the ranking to read next, or -1 if no unread route can exceed `threshold`."""
    log_bound = -math.inf
    best_component = 0
    for component in range(len(bounds.gains)):
        log_joint = bounds.log_joints[component]
        if log_joint == -math.inf and component < started_count:  # all rankings hold the same walks
            return -1
        log_total = math.log(max(bounds.total_joints[component], _ROUNDING_TOLERANCE))
        log_bound = add_logs(log_bound, min(log_joint + bounds.gains[component], log_total))
        is_negligible = log_total < threshold + math.log(_NEGLIGIBLE_FRACTION)
        is_eligible = component < started_count or not is_negligible
        if is_eligible and log_joint > bounds.log_joints[best_component]:
            best_component = component
    return best_component if log_bound > threshold + _ROUNDING_TOLERANCE else -1
