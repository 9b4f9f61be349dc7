"""The tree of likely segments ahead of each vehicle, with its destination marginalised out.

With the posterior P(d) over destinations, a path from the current state c to the state s has the
probability exp(−cost) · Σ P(d) · Z[s, d] / Z[c, d], summed over the mixture's components.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from irl_core.matching.results import MAX_CURRENT_POSITIONS
from irl_core.models.destination.cell_labels import CellLabels
from irl_core.models.destination.prefix_summary import MAX_COMPONENTS
from irl_core.models.destination.route_evidence import RouteEvidence, get_solution
from irl_core.models.route_choice.kernel_model import KernelModel, Roads, get_kernel_model
from irl_core.models.route_choice.mixture import RouteModel, log_sum_exp
from irl_core.network.network import Network, Turns
from irl_core.solver import (
    LabelLayout,
    Labels,
    WeightedStates,
    allocate_origin_labels,
    query_labels,
    read_log_weight,
    solve_origin_labels,
    solve_to_labels,
)
from irl_core.utils.arrays import Array, Floats, Indices
from irl_core.utils.compiled import expand_inline, to_int64
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel
from irl_core.utils.object_cache import cache_by_identity

MAX_HORIZON_SEGMENTS = 128
_MIN_PROBABILITY = 0.02  # of a path in the tree
_MAX_DESTINATIONS = 200  # less probable ones than 1 in this many are resampled
_FRONTIER_CAPACITY = 2 * round(1 / _MIN_PROBABILITY)  # its paths are disjoint events

HORIZON_DTYPE = np.dtype(
    [
        ("segment", np.int32),
        ("parent", np.int32),  # an index among the same vehicle's nodes; -1 for the current segment
        ("state", np.int32),
        ("distance_m", np.float64),  # from the vehicle to the start of the segment
        ("probability", np.float64),  # of driving the path to this node
        ("costs", np.float64, (MAX_COMPONENTS,)),  # of that path, under each component
    ],
    align=True,
)


class Destinations(NamedTuple):
    """Weighted representative segments, with a row for each prefix. Nearby ones are adjacent."""

    label_rows: Indices  # padded with -1
    probabilities: Floats


class DestinationSamples(NamedTuple):
    """Samples of `Destinations`, in arrays of shape (prefixes, samples, destinations)."""

    label_rows: Indices  # padded with -1
    probabilities: Floats
    columns: Indices  # of `Destinations`; unspecified for padding


class Horizons(NamedTuple):
    """What lies ahead of each vehicle."""

    nodes: Array  # (vehicles, capacity) of `HORIZON_DTYPE`, by descending probability
    node_counts: Indices
    turn_weights: Floats  # (vehicles, max turns) proportional to P(turn) out of the current state


class _Problem(NamedTuple):
    layout: LabelLayout
    labels: tuple[Labels, ...]  # by component
    samples: DestinationSamples  # one for each component
    evidence: RouteEvidence
    stop_probabilities: Floats
    horizon_m: float


def resample_destinations(destinations: Destinations, scales: Floats) -> DestinationSamples:
    """Multiply each row's probabilities by a scale, and resample the small ones systematically.

    Few destinations are not resampled.

    Args:
        scales: Shape (prefixes, samples).
    """
    shape = *scales.shape, _MAX_DESTINATIONS + 1
    result = DestinationSamples(
        np.empty(shape, np.int32), np.empty(shape), np.empty(shape, np.int32)
    )
    _fill_resampled(destinations, scales, result)
    return result


@compile_kernel
def _fill_resampled(destinations: Destinations, scales: Floats, result: DestinationSamples) -> None:
    """Keep the weights of at least `sample_weight`, and round the running sum of the others."""
    column_count = destinations.label_rows.shape[1]
    sample_weight = 0.0 if column_count <= _MAX_DESTINATIONS else 1 / _MAX_DESTINATIONS
    for row in range(len(scales)):
        for sample in range(scales.shape[1]):
            label_rows = result.label_rows[row, sample]
            weights = result.probabilities[row, sample]
            count = 0
            pending_weight = sample_weight / 2
            for column in range(column_count):
                weight = scales[row, sample] * destinations.probabilities[row, column]
                if weight < sample_weight:
                    pending_weight += weight
                    weight = sample_weight if pending_weight >= sample_weight else 0.0
                    pending_weight -= weight
                if weight > 0 and count < len(weights):
                    label_rows[count] = destinations.label_rows[row, column]
                    weights[count] = weight
                    result.columns[row, sample, count] = column
                    count += 1
            for column in range(count, len(weights)):
                label_rows[column] = -1
                weights[column] = 0


def compute_horizons(
    model: RouteModel,
    cell_labels: CellLabels,
    prefixes: Array,
    evidence: RouteEvidence,
    destinations: Destinations,
    stop_probabilities: Floats,
    horizon_m: float,
) -> Horizons:
    """Return the segments that start within `horizon_m` of each vehicle, and its next turns.

    `evidence` is that of `destinations`. The turns out of the current state share the complement
    of `stop_probabilities`.
    """
    log_joints = evidence.log_joints
    responsibilities = np.exp(log_joints - log_sum_exp(log_joints.T)[:, None])
    samples = resample_destinations(destinations, responsibilities)
    labels = tuple(
        cell_labels.get_labels(model.components[index].factors, samples.label_rows[:, index])
        for index in (0, -1)  # a single component is repeated, with no destinations
    )
    problem = _Problem(
        cell_labels.layout,
        labels,
        samples,
        evidence,
        stop_probabilities,
        float(horizon_m),
    )
    horizons = Horizons(
        np.zeros((len(prefixes), MAX_HORIZON_SEGMENTS if horizon_m > 0 else 1), HORIZON_DTYPE),
        np.zeros(len(prefixes), np.int32),
        np.zeros((len(prefixes), _get_max_turn_count(model.network))),
    )
    frontier = np.zeros(_FRONTIER_CAPACITY + 1, HORIZON_DTYPE)
    _fill_horizons(get_kernel_model(model), problem, prefixes, horizons, frontier)
    return horizons


@cache_by_identity
def _get_max_turn_count(network: Network) -> int:
    return int(np.diff(network.turns.first_out).max())


@compile_kernel
def _fill_horizons(
    model: KernelModel, problem: _Problem, prefixes: Array, horizons: Horizons, frontier: Array
) -> None:
    """Solve to each vehicle's destinations, weigh its next turns, and grow its tree."""
    turns = model.roads.turns
    costs = model.mixture.costs
    solutions = (
        get_solution(model, to_int64(0), to_int64(0), False),
        get_solution(model, to_int64(1), to_int64(1), False),
    )
    mixture = solutions, (costs[0].turn, costs[1].turn)
    for row in range(len(prefixes)):
        root = horizons.nodes[row, 0]
        root.segment = prefixes[row].current_segment
        root.state = prefixes[row].current_states[0]
        root.parent = -1
        root.probability = 1
        first_turn = turns.first_out[root.state]
        stop_turn = turns.first_out[root.state + 1]
        if stop_turn - first_turn == 1 and problem.horizon_m <= 0:
            horizons.turn_weights[row, 0] = 1
            continue
        for component in range(MAX_COMPONENTS):
            rows = problem.samples.label_rows[row, component]
            log_weights = _weigh_destinations(model, problem, prefixes, row, component)
            labels = problem.labels[component]
            solve_to_labels(solutions[component], problem.layout, labels, rows, log_weights)
        total_weight = 1e-300
        for turn in range(first_turn, stop_turn):
            weight = _weigh_path(mixture, turns, root, turn, frontier[0])
            horizons.turn_weights[row, turn - first_turn] = weight
            total_weight += weight
        if problem.horizon_m > 0:
            scale = (1 - problem.stop_probabilities[row]) / total_weight
            limits = prefixes[row].offset_m, problem.horizon_m
            horizons.node_counts[row] = _grow_tree(
                model.roads, mixture, limits, scale, horizons.nodes[row], frontier
            )


@expand_inline
def _weigh_destinations(
    model: KernelModel, problem: _Problem, prefixes: Array, row: int, component: int
) -> Floats:
    """Return log(P(d, component) / Z[c, d]) for each destination d of one vehicle.

    With several possible states c, Z[c, d] is their weighted sum, relative to the first's weight.
    The evidence has it for the main component. For the other, this overwrites its buffer.
    """
    samples = problem.samples
    rows = samples.label_rows[row, component]
    states = np.empty(MAX_CURRENT_POSITIONS, np.int32)
    current = WeightedStates(states, problem.evidence.current_log_weights[row, component])
    log_weights = np.empty(len(rows))
    if component > 0 and rows[0] >= 0:
        for entry in range(len(states)):
            states[entry] = prefixes[row].current_states[entry]
        current_labels = allocate_origin_labels(problem.layout, len(states))
        solution = get_solution(model, component, component, True)
        solve_origin_labels(solution, problem.layout, current, current_labels)
        query_labels(problem.layout, current_labels, problem.labels[component], rows, log_weights)
    else:
        for i in range(len(rows)):
            log_weights[i] = -math.inf
            if rows[i] >= 0:
                log_weights[i] = problem.evidence.via_current[row, samples.columns[row, 0, i]]
    for i in range(len(rows)):
        if log_weights[i] > -math.inf:
            log_probability = math.log(samples.probabilities[row, component, i])
            log_weights[i] = log_probability + current.log_weight[0] - log_weights[i]
    return log_weights


@compile_inline
def _grow_tree(
    roads: Roads,
    mixture: Any,
    limits: tuple[float, float],
    scale: float,
    nodes: Array,
    frontier: Array,
) -> int:
    """Best-first search from `nodes[0]`, by `scale` times each path's weight. Returns the count.

    `limits` are the vehicle's offset on its segment and the horizon, in metres.
    """
    offset_m, horizon_m = limits
    turns = roads.turns
    frontier_size = 0
    for parent in range(len(nodes)):
        if parent:
            frontier_size = _pop_most_probable(frontier, frontier_size, nodes, parent)
        node = nodes[parent]
        start_m = node.distance_m if parent else -offset_m
        distance_m = max(start_m + roads.length_m[node.segment], 0.0)
        if distance_m <= horizon_m:
            unassigned = node.probability  # rounded labels could make the children exceed it
            for turn in range(turns.first_out[node.state], turns.first_out[node.state + 1]):
                child = frontier[frontier_size]
                probability = scale * _weigh_path(mixture, turns, node, turn, child)
                child.parent = parent
                child.distance_m = distance_m
                child.probability = min(probability, unassigned)
                unassigned -= child.probability
                if child.probability >= _MIN_PROBABILITY and frontier_size < _FRONTIER_CAPACITY:
                    frontier_size += 1
        if not frontier_size:
            return parent + 1
    return len(nodes)


@compile_internal
def _weigh_path(mixture: Any, turns: Turns, node: Any, turn: int, child: Any) -> float:
    """Make `child` the path to `node` and through `turn`, and return that path's weight.

    `mixture` holds the components' solutions to the destinations, and their turn costs.
    """
    solutions, turn_costs = mixture
    child.state = turns.head[turn]
    child.segment = turns.state_segment[child.state]
    weight = 0.0
    for index in range(MAX_COMPONENTS):
        child.costs[index] = node.costs[index] + turn_costs[index][turn]
        log_weight = read_log_weight(solutions[index], to_int64(child.state))
        weight += math.exp(log_weight - child.costs[index])
    return weight


@compile_inline
def _pop_most_probable(frontier: Array, size: int, nodes: Array, index: int) -> int:
    """Move the most probable of `frontier[:size]` to `nodes[index]`, and return the new size."""
    best = 0
    for i in range(1, size):
        if frontier[i].probability > frontier[best].probability:
            best = i
    nodes[index] = frontier[best]
    frontier[best] = frontier[size - 1]
    return size - 1
