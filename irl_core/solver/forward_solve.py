"""Forward substitution with a sparse right-hand side. In CCH terms, the upward search.

The solution is nonzero only on the *reach* of the right-hand side: the union of the paths from its
states to the root of the elimination tree. Only those fronts are visited.
"""

from typing import NamedTuple

import numpy as np

from irl_core.solver import extended_float
from irl_core.solver.frontal import gather_front, get_front
from irl_core.solver.numeric import Factors, divide_by_pivot
from irl_core.solver.simd import VECTOR_WIDTH
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Bools, Floats, Indices, Ints
from irl_core.utils.jit import compile_internal, compile_kernel


class WeightedStates(NamedTuple):
    """A sparse vector over the states: the origins or the destinations of a query.

    Attributes:
        state: (entries,) State indices. The weights of a repeated state are summed.
        log_weight: (entries,) The natural logarithm of each entry's weight.
    """

    state: Indices
    log_weight: Floats

    @classmethod
    def from_states(cls, *states: int) -> WeightedStates:
        """Return the vector with weight 1 at each of `states`."""
        return cls(np.array(states, np.int32), np.zeros(len(states)))


class SolveWorkspace(NamedTuple):
    """The buffers of a triangular solve. All `Ints` hold extended-range floats.

    Attributes:
        triangle: (factor_offsets[-1],) The factor of the forward substitution: U to solve from
            origins, and L to solve to destinations.
        values: (states,) The solution by rank, which is uninitialised outside the reach. It is the
            weight of the walks between the right-hand side and a state, through its descendants.
        in_reach: (fronts,) Whether each front is in the reach.
        reach: (fronts,) A prefix of it lists the fronts of the reach, parents first.
        dense: (at least max_stride,) The values at the rows of the current front.
    """

    triangle: Ints
    values: Ints
    in_reach: Bools
    reach: Indices
    dense: Ints


@compile_kernel
def allocate_workspace(symbolic: SymbolicFactorization, triangle: Ints) -> SolveWorkspace:
    """Return a workspace with an empty reach, for solves with `triangle`."""
    front_count = len(symbolic.front_parent)
    values = np.empty(len(symbolic.rank), np.int64)
    in_reach = np.zeros(front_count, np.bool_)
    reach = np.empty(front_count, np.int32)
    buffer = np.zeros(symbolic.max_stride + VECTOR_WIDTH, np.int64)
    cache_line_start = -np.int64(buffer.ctypes.data) // buffer.itemsize % VECTOR_WIDTH
    return SolveWorkspace(triangle, values, in_reach, reach, buffer[cache_line_start:])


@compile_internal
def extend_reach(
    symbolic: SymbolicFactorization, front_index: int, is_marked: Bools, reach: Indices, length: int
) -> int:
    """Mark a front and its unmarked ancestors, and append them to `reach[:length]`, parents first.

    Returns:
        The new length of `reach`.
    """
    new_length = length
    ancestor = front_index
    while ancestor >= 0 and not is_marked[ancestor]:
        is_marked[ancestor] = True
        new_length += 1
        ancestor = symbolic.front_parent[ancestor]
    for i in range(new_length - 1, length - 1, -1):
        reach[i] = front_index
        front_index = symbolic.front_parent[front_index]
    return new_length


@compile_internal
def compute_reach(
    symbolic: SymbolicFactorization,
    workspace: SolveWorkspace,
    rhs: WeightedStates,
    start: int,
    stop: int,
) -> int:
    """Mark and list the reach of the entries `start:stop` of `rhs`, and return its length."""
    reach_length = 0
    for entry in range(start, stop):
        front_index = symbolic.front_of_rank[symbolic.rank[rhs.state[entry]]]
        reach_length = extend_reach(
            symbolic, front_index, workspace.in_reach, workspace.reach, reach_length
        )
    return reach_length


@compile_internal
def clear_reach(workspace: SolveWorkspace, reach_length: int) -> None:
    """Unmark the reach, so that `workspace` can be used again."""
    for i in range(reach_length):
        workspace.in_reach[workspace.reach[i]] = False


@compile_internal
def solve_forward(
    symbolic: SymbolicFactorization,
    factors: Factors,
    workspace: SolveWorkspace,
    rhs: WeightedStates,
    start: int,
    stop: int,
) -> int:
    """Supernodal forward substitution, for the entries `start:stop` of the right-hand side `rhs`.

    From `y = rhs`, each pivot k in elimination order updates its ancestors j by
    `y[j] += y[k] · D⁻¹[k] · triangle[k, j]`. The result is in `workspace.values`.

    Returns:
        The length of the reach, which stays marked.
    """
    values = workspace.values
    dense = workspace.dense
    reach_length = compute_reach(symbolic, workspace, rhs, start, stop)
    pivot_offsets = symbolic.pivot_offsets
    for front_index in workspace.reach[:reach_length]:
        for rank in range(pivot_offsets[front_index], pivot_offsets[front_index + 1]):
            values[np.uint32(rank)] = 0
    for entry in range(start, stop):
        rank = symbolic.rank[rhs.state[entry]]
        weight = extended_float.from_log(rhs.log_weight[entry], factors.max_product)
        values[rank] = extended_float.add(values[rank], weight, factors.max_product)
    for i in range(reach_length - 1, -1, -1):
        front = get_front(symbolic, workspace.reach[i])
        gather_front(symbolic, front, values, dense)
        for pivot in range(front.size - 1, front.update_size - 1, -1):
            if dense[pivot] >= extended_float.MIN_NONZERO:
                rank = pivot + front.rank_offset
                multiplier = divide_by_pivot(factors, dense[pivot], rank)
                row_start = symbolic.factor_offsets[rank]
                extended_float.add_scaled_row(
                    dense, 0, workspace.triangle, row_start, pivot, multiplier, factors.max_product
                )
        for row in range(front.size):
            row_rank = np.uint32(symbolic.row_indices[np.uint64(front.row_start + row)])
            values[row_rank] = dense[np.uint64(row)]
    return reach_length
