"""Entries of `Z = (I − M)⁻¹` for origin-destination pairs, and the adjoint of that computation.

With `f` the forward substitution of an origin with U, and `b` that of a destination with L,
`Z[o, d] = Σ f[k] · D⁻¹[k] · b[k]` over their common ancestors k. In CCH terms this is the
elimination tree query. Each distinct endpoint is solved once. A destination's solution is stored
as its *label*, as in hub labelling.

A query has three phases, and threads can divide the endpoints of each among themselves:
`compute_labels`, `join_origins` and, for the gradient, `backpropagate_labels`.
"""

from typing import NamedTuple

import numpy as np

from irl_core.solver import extended_float
from irl_core.solver.forward_solve import (
    SolveWorkspace,
    WeightedStates,
    allocate_workspace,
    clear_reach,
    compute_reach,
    extend_reach,
    solve_forward,
)
from irl_core.solver.frontal import fill_zeros, gather_front, get_front
from irl_core.solver.numeric import Factors, divide_by_pivot
from irl_core.solver.simd import VECTOR_WIDTH
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Array, Bools, Floats, Indices, Ints
from irl_core.utils.jit import compile_allocating, compile_internal, compile_kernel


class WeightedStateSets(NamedTuple):
    """Several sparse vectors over the states, as a ragged array.

    Attributes:
        offsets: (sets + 1,) Set `i` has the entries `offsets[i] : offsets[i + 1]`.
        entries: (offsets[-1],) The entries of all sets.
    """

    offsets: Ints
    entries: WeightedStates

    @classmethod
    def from_states(cls, states: Array) -> WeightedStateSets:
        """Return one set for each of `states`, with weight 1."""
        entries = WeightedStates(states.astype(np.int32), np.zeros(len(states)))
        return cls(np.arange(len(states) + 1), entries)

    def compute_sort_keys(self, symbolic: SymbolicFactorization) -> Ints:
        """Return distinct keys, shape (sets,), that sort the sets by their first entry's rank."""
        set_count = len(self.offsets) - 1
        ranks = np.append(symbolic.rank[self.entries.state], 0)  # the last set may be empty
        first_ranks = ranks[self.offsets[:-1]].astype(np.int64)
        return np.asarray(first_ranks * set_count + np.arange(set_count))


class ODPairs(NamedTuple):
    """Origin-destination pairs, which may share their endpoints.

    Attributes:
        origins: The distinct origins.
        destinations: The distinct destinations.
        origin: (pairs,) The index of each pair's set in `origins`.
        destination: (pairs,) The index of each pair's set in `destinations`.
    """

    origins: WeightedStateSets
    destinations: WeightedStateSets
    origin: Ints
    destination: Ints

    @classmethod
    def from_states(cls, origins: Indices, destinations: Indices) -> ODPairs:
        """Return the pairs from the state `origins[i]` to the state `destinations[i]`."""
        origin_states, origin = np.unique(origins, return_inverse=True)
        destination_states, destination = np.unique(destinations, return_inverse=True)
        return cls(
            WeightedStateSets.from_states(origin_states),
            WeightedStateSets.from_states(destination_states),
            origin,
            destination,
        )

    @property
    def pair_count(self) -> int:
        return len(self.origin)

    def take(self, indices: Array) -> ODPairs:
        """Return the pairs at `indices`, with the same endpoint sets."""
        return self._replace(origin=self.origin[indices], destination=self.destination[indices])


class DestinationLabels(NamedTuple):
    """The labels of some destinations, and their log-adjoints.

    Attributes:
        start: (destinations,) The start of each label in `values`, if it has one.
        values: (label entries,) Each destination's `b`, as extended-range floats: the pivots of
            each front in its reach, padded with zeros to a multiple of `VECTOR_WIDTH`.
        hub_counts: (partitions, label entries) The log-adjoints of the terms
            `f[k] · D⁻¹[k] · b[k]`: the expected number of walks whose hub, the state eliminated
            last, is k. Each call of `join_origins` fills one row.
    """

    start: Ints
    values: Ints
    hub_counts: Floats


class PairAccumulator(NamedTuple):
    """The input and the outputs of `join_origins`, whose objective is `trip_counts @ log_z`.

    Attributes:
        trip_counts: (pairs,) Input: the non-negative weight of each pair.
        log_z: (pairs,) Output: the log partition function of each pair.
        origin_counts: (origin entries,) Incremented by the log-adjoints of the origins' weights.
        label_counts: (label entries,) Output: a row of `DestinationLabels.hub_counts`.
    """

    trip_counts: Floats
    log_z: Floats
    origin_counts: Floats
    label_counts: Floats


class SolveAdjoints(NamedTuple):
    """The log-adjoints that one thread's adjoint solves increment. Empty for no gradient.

    Attributes:
        triangle: (factor_offsets[-1],) Those of U or L. All threads share this array.
        private_start: (fronts,) For a front that another thread writes to in `triangle`, the start
            of its rows in `private`. Otherwise -1.
        private: (private entries,) This thread's increments for those fronts.
        inverse_pivots: (states,) This thread's increments for D⁻¹, by rank.
        min_hub_count: The threshold up to which a hub count is ignored.
    """

    triangle: Floats
    private_start: Ints
    private: Floats
    inverse_pivots: Floats
    min_hub_count: float


class _Label(NamedTuple):
    """One destination's reach, and its start in `DestinationLabels.values`."""

    reach: Indices
    start: int


class _EndpointWorkspace(NamedTuple):
    """The buffers for one endpoint at a time. Those for adjoints are empty if none are computed.

    Attributes:
        solve: Holds `f` or `b`.
        scaled_values: (states + VECTOR_WIDTH,) `f · D⁻¹` by rank, as extended-range floats.
        hub_counts: (states + VECTOR_WIDTH,) The endpoint's hub counts by rank.
        value_adjoints: (states + VECTOR_WIDTH,) The adjoint of `f` or `b` by rank, as
            extended-range floats.
    """

    solve: SolveWorkspace
    scaled_values: Ints
    hub_counts: Floats
    value_adjoints: Ints


@compile_kernel
def measure_reaches(
    symbolic: SymbolicFactorization, sets: WeightedStateSets, indices: Ints
) -> tuple[Ints, Ints]:
    """Return the length of each set's label, and the number of factor entries in its reach."""
    label_lengths = np.zeros(len(indices), np.int64)
    entry_counts = np.zeros(len(indices), np.int64)
    solve = allocate_workspace(symbolic, entry_counts)  # only its reach is used
    for i in range(len(indices)):
        reach_length = _compute_set_reach(symbolic, solve, sets, indices[i])
        for front_index in solve.reach[:reach_length]:
            label_lengths[i] += _count_padded_pivots(symbolic, front_index)
            entry_counts[i] += symbolic.factor_offsets[symbolic.pivot_offsets[front_index + 1]]
            entry_counts[i] -= symbolic.factor_offsets[symbolic.pivot_offsets[front_index]]
        clear_reach(solve, reach_length)
    return label_lengths, entry_counts


@compile_kernel
def mark_reaches(symbolic: SymbolicFactorization, sets: WeightedStateSets, indices: Ints) -> Bools:
    """Return a mask of the fronts that are in the reach of any set at `indices`."""
    is_marked = np.zeros(len(symbolic.front_parent), np.bool_)
    path = np.empty(len(is_marked), np.int32)
    for index in indices:
        for entry in range(sets.offsets[index], sets.offsets[index + 1]):
            front_index = symbolic.front_of_rank[symbolic.rank[sets.entries.state[entry]]]
            extend_reach(symbolic, front_index, is_marked, path, 0)
    return is_marked


@compile_kernel
def compute_labels(
    symbolic: SymbolicFactorization,
    factors: Factors,
    destinations: WeightedStateSets,
    indices: Ints,
    labels: DestinationLabels,
) -> None:
    """Run the forward substitution with L of each destination at `indices`, and store its label."""
    solve = allocate_workspace(symbolic, factors.down)
    offsets = destinations.offsets
    for index in indices:
        reach_length = solve_forward(
            symbolic, factors, solve, destinations.entries, offsets[index], offsets[index + 1]
        )
        label_offset = labels.start[index]
        for front_index in solve.reach[:reach_length]:
            length = _count_padded_pivots(symbolic, front_index)
            fill_zeros(labels.values, label_offset + length - VECTOR_WIDTH, VECTOR_WIDTH)
            first_rank = symbolic.pivot_offsets[front_index]
            for rank in range(first_rank, symbolic.pivot_offsets[front_index + 1]):
                label_index = np.uint64(label_offset + rank - first_rank)
                labels.values[label_index] = solve.values[np.uint32(rank)]
            label_offset += length
        clear_reach(solve, reach_length)


@compile_kernel
def join_origins(
    symbolic: SymbolicFactorization,
    factors: Factors,
    pairs: ODPairs,
    pair_indices: Ints,
    labels: DestinationLabels,
    accumulator: PairAccumulator,
    adjoints: SolveAdjoints,
) -> None:
    """Many-to-many query for the pairs at `pair_indices`, which must be grouped by origin.

    For each origin: solve, join with the label of each of its pairs, and run the adjoint solve.
    To compute only `log_z`, pass zero `trip_counts` and empty `adjoints`.
    """
    with_adjoints = len(adjoints.inverse_pivots) > 0
    workspace = _allocate_endpoint_workspace(symbolic, factors.up, with_adjoints)
    destination_solve = allocate_workspace(symbolic, factors.down)  # only its reach is used
    for i in range(len(accumulator.label_counts)):
        accumulator.label_counts[i] = 0
    reach_length = 0
    for i in range(len(pair_indices)):
        pair = pair_indices[i]
        origin = pairs.origin[pair]
        if i == 0 or origin != pairs.origin[pair_indices[i - 1]]:
            reach_length = _solve_origin(symbolic, factors, workspace, pairs.origins, origin)
        destination = pairs.destination[pair]
        front_count = _compute_set_reach(
            symbolic, destination_solve, pairs.destinations, destination
        )
        label = _Label(destination_solve.reach[:front_count], labels.start[destination])
        _join_pair(symbolic, factors, workspace, labels, label, pair, accumulator)
        clear_reach(destination_solve, front_count)
        if i == len(pair_indices) - 1 or origin != pairs.origin[pair_indices[i + 1]]:
            if with_adjoints:
                _solve_forward_adjoint(symbolic, factors, workspace, reach_length, adjoints)
                _add_origin_counts(symbolic, workspace, pairs.origins, origin, accumulator)
            clear_reach(workspace.solve, reach_length)


@compile_kernel
def backpropagate_labels(
    symbolic: SymbolicFactorization,
    factors: Factors,
    destinations: WeightedStateSets,
    indices: Ints,
    labels: DestinationLabels,
    adjoints: SolveAdjoints,
) -> None:
    """Run the adjoint solve of each destination at `indices`, from its label's hub counts."""
    workspace = _allocate_endpoint_workspace(symbolic, factors.down, len(indices) > 0)
    for index in indices:
        reach_length = _compute_set_reach(symbolic, workspace.solve, destinations, index)
        label = _Label(workspace.solve.reach[:reach_length], labels.start[index])
        _scatter_label(symbolic, workspace, labels, label, adjoints)
        _solve_forward_adjoint(symbolic, factors, workspace, reach_length, adjoints)
        clear_reach(workspace.solve, reach_length)


@compile_allocating
def _allocate_endpoint_workspace(
    symbolic: SymbolicFactorization, triangle: Ints, with_adjoints: bool
) -> _EndpointWorkspace:
    padded_state_count = len(symbolic.rank) + VECTOR_WIDTH
    adjoint_count = padded_state_count if with_adjoints else 0
    return _EndpointWorkspace(
        solve=allocate_workspace(symbolic, triangle),
        scaled_values=np.empty(padded_state_count, np.int64),
        hub_counts=np.zeros(adjoint_count),
        value_adjoints=np.empty(adjoint_count, np.int64),
    )


@compile_internal
def _count_padded_pivots(symbolic: SymbolicFactorization, front_index: int) -> int:
    """Return the number of entries that a front occupies in a label."""
    pivot_count = symbolic.pivot_offsets[front_index + 1] - symbolic.pivot_offsets[front_index]
    return int((pivot_count + VECTOR_WIDTH - 1) & -VECTOR_WIDTH)


@compile_internal
def _compute_set_reach(
    symbolic: SymbolicFactorization, solve: SolveWorkspace, sets: WeightedStateSets, index: int
) -> int:
    """Mark and list the reach of the set at `index`, and return its length."""
    offsets = sets.offsets
    return compute_reach(symbolic, solve, sets.entries, offsets[index], offsets[index + 1])


@compile_internal
def _scatter_label(
    symbolic: SymbolicFactorization,
    workspace: _EndpointWorkspace,
    labels: DestinationLabels,
    label: _Label,
    adjoints: SolveAdjoints,
) -> None:
    """Unpack one destination's `b` and its hub counts, summed over the partitions, by rank.

    Each hub count is also a log-adjoint of D⁻¹[k], and is added to `adjoints`.
    """
    label_offset = label.start
    for front_index in label.reach:
        first_rank = symbolic.pivot_offsets[front_index]
        for rank in range(first_rank, symbolic.pivot_offsets[front_index + 1]):
            unsigned_rank = np.uint32(rank)
            label_index = np.uint64(label_offset + rank - first_rank)
            hub_count = 0.0
            for partition in range(len(labels.hub_counts)):
                hub_count += labels.hub_counts[partition, label_index]
            workspace.solve.values[unsigned_rank] = labels.values[label_index]
            workspace.hub_counts[unsigned_rank] = hub_count
            adjoints.inverse_pivots[unsigned_rank] += hub_count
        label_offset += _count_padded_pivots(symbolic, front_index)


@compile_internal
def _solve_origin(
    symbolic: SymbolicFactorization,
    factors: Factors,
    workspace: _EndpointWorkspace,
    origins: WeightedStateSets,
    index: int,
) -> int:
    """Run the forward substitution of one origin with U, and store `f · D⁻¹`.

    Returns:
        The length of the reach, which stays marked.
    """
    solve = workspace.solve
    pivot_offsets = symbolic.pivot_offsets
    reach_length = solve_forward(
        symbolic,
        factors,
        solve,
        origins.entries,
        origins.offsets[index],
        origins.offsets[index + 1],
    )
    for front_index in solve.reach[:reach_length]:
        # These entries are multiplied with a label's padding, so they must be initialised.
        fill_zeros(workspace.scaled_values, pivot_offsets[front_index + 1], VECTOR_WIDTH)
    for front_index in solve.reach[:reach_length]:
        for rank in range(pivot_offsets[front_index], pivot_offsets[front_index + 1]):
            unsigned_rank = np.uint32(rank)
            workspace.scaled_values[unsigned_rank] = divide_by_pivot(
                factors, solve.values[unsigned_rank], rank
            )
            if len(workspace.hub_counts):
                workspace.hub_counts[unsigned_rank] = 0
    return reach_length


@compile_internal
def _join_pair(
    symbolic: SymbolicFactorization,
    factors: Factors,
    workspace: _EndpointWorkspace,
    labels: DestinationLabels,
    label: _Label,
    pair: int,
    accumulator: PairAccumulator,
) -> None:
    """Sparse dot product `Z = Σ f[k] · D⁻¹[k] · b[k]`, over the fronts in both reaches.

    It stores log Z, and adds `trip count · term[k] / Z` to the hub counts of both endpoints.
    """
    in_origin_reach = workspace.solve.in_reach
    scaled_origin = workspace.scaled_values
    values = labels.values
    z = 0
    label_offset = label.start
    for front_index in label.reach:
        length = _count_padded_pivots(symbolic, front_index)
        if in_origin_reach[front_index]:
            first_rank = symbolic.pivot_offsets[front_index]
            front_sum = extended_float.compute_dot_product(
                scaled_origin, first_rank, values, label_offset, length, factors.max_product
            )
            z = extended_float.add(z, front_sum, factors.max_product)
        label_offset += length
    accumulator.log_z[pair] = extended_float.to_log(z, factors.max_product)

    if accumulator.trip_counts[pair] > 0 and z >= extended_float.MIN_NONZERO:
        z_adjoint = extended_float.divide(accumulator.trip_counts[pair], z)
        label_counts = accumulator.label_counts
        hub_counts = workspace.hub_counts
        label_offset = label.start
        for front_index in label.reach:
            first_rank = symbolic.pivot_offsets[front_index]
            length = _count_padded_pivots(symbolic, front_index)
            if in_origin_reach[front_index]:
                extended_float.accumulate_products(
                    label_counts, values, label_offset, length, z_adjoint, scaled_origin, first_rank
                )
                extended_float.accumulate_products(
                    hub_counts, scaled_origin, first_rank, length, z_adjoint, values, label_offset
                )
            label_offset += length


@compile_internal
def _add_origin_counts(
    symbolic: SymbolicFactorization,
    workspace: _EndpointWorkspace,
    origins: WeightedStateSets,
    index: int,
    accumulator: PairAccumulator,
) -> None:
    """Add the log-adjoint `weight · f̄[state]` of each entry of one origin to `origin_counts`."""
    for entry in range(origins.offsets[index], origins.offsets[index + 1]):
        weight = extended_float.from_log(origins.entries.log_weight[entry])
        adjoint = workspace.value_adjoints[symbolic.rank[origins.entries.state[entry]]]
        log_adjoint = extended_float.multiply(weight, adjoint)
        accumulator.origin_counts[entry] += extended_float.to_float(log_adjoint)


@compile_internal
def _solve_forward_adjoint(
    symbolic: SymbolicFactorization,
    factors: Factors,
    workspace: _EndpointWorkspace,
    reach_length: int,
    adjoints: SolveAdjoints,
) -> None:
    """The adjoint of `solve_forward`: a back substitution over the reach, parents first.

    For the solution `y`, each `term[k, j] = y[k] · D⁻¹[k] · triangle[k, j] · ȳ[j]` is added to the
    log-adjoints of `triangle[k, j]` and D⁻¹[k]. Then
    `ȳ[k] = (hub_counts[k] + Σ term[k, j]) / y[k]`.
    """
    solve = workspace.solve
    value_adjoints = workspace.value_adjoints
    dense = solve.dense
    has_nonzero_adjoint = False  # until then, all terms are zero and are skipped
    for front_index in solve.reach[:reach_length]:
        front = get_front(symbolic, front_index)
        for pivot in range(front.update_size, front.size):
            value_adjoints[pivot + front.rank_offset] = 0
        gather_front(symbolic, front, value_adjoints, dense)
        front_start = symbolic.factor_offsets[front.update_size + front.rank_offset]
        rows = solve.triangle[front_start:]
        row_adjoints = adjoints.triangle[front_start:]
        if adjoints.private_start[front_index] >= 0:
            row_adjoints = adjoints.private[adjoints.private_start[front_index] :]
        for pivot in range(front.update_size, front.size):
            rank = pivot + front.rank_offset
            value = solve.values[rank]
            if value < extended_float.MIN_NONZERO:
                continue
            log_adjoint = 0.0
            if has_nonzero_adjoint:
                multiplier = extended_float.multiply_by_float(value, factors.inverse_pivots[rank])
                row_start = symbolic.factor_offsets[rank] - front_start
                log_adjoint = extended_float.accumulate_products(
                    row_adjoints, rows, row_start, pivot, multiplier, dense, 0
                )
                adjoints.inverse_pivots[rank] += log_adjoint
            if workspace.hub_counts[rank] > adjoints.min_hub_count:
                log_adjoint += workspace.hub_counts[rank]
            has_nonzero_adjoint |= log_adjoint > 0
            adjoint = extended_float.divide(log_adjoint, value)
            value_adjoints[rank] = adjoint
            dense[pivot] = adjoint
