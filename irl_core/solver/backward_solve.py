"""One-to-many queries: a forward substitution, then back substitution on demand.

Back substitution for a state needs only its ancestors in the elimination tree, and each front is
solved at most once. In CCH terms this is the downward sweep of lazy RPHAST.
"""

from typing import Any, NamedTuple

import numpy as np

from irl_core.solver import extended_float
from irl_core.solver.forward_solve import (
    SolveWorkspace,
    WeightedStates,
    allocate_workspace,
    extend_reach,
    solve_forward,
)
from irl_core.solver.frontal import gather_front, get_front
from irl_core.solver.numeric import Factors, divide_by_pivot
from irl_core.solver.simd import VECTOR_WIDTH
from irl_core.solver.symbolic import SymbolicFactorization
from irl_core.utils.arrays import Bools, Floats, Indices, Ints
from irl_core.utils.compiled import compile_on_demand, to_int64
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel

# For more states than this, the fronts are solved in storage order, which is cache-friendly.
_BULK_READ_THRESHOLD = 500


class LazySolution(NamedTuple):
    """A product of Z and a sparse vector, whose entries are computed when they are first read.

    Reading mutates it, so threads must not share one.

    Attributes:
        symbolic: The symbolic factorisation.
        factors: The numeric factorisation.
        triangle: (factor_offsets[-1],) The factor of the back substitution: L or U.
        workspace: The result of the forward substitution, which is overwritten front by front.
        is_solved: (fronts,) Whether a front's entries of `workspace.values` are final.
        marked: (2 · fronts + 1,) The number of marks in `is_solved` and `workspace.in_reach`, and
            then their fronts. Clearing only these is much faster than clearing both masks.
    """

    symbolic: SymbolicFactorization
    factors: Factors
    triangle: Ints
    workspace: SolveWorkspace
    is_solved: Bools
    marked: Indices


class SolveBuffers(NamedTuple):
    """The memory of one `LazySolution` at a time, with the fields of that and its workspace.

    Reusing it avoids page faults, which take longer than a solve.
    """

    values: Ints
    in_reach: Bools
    reach: Indices
    dense: Ints
    is_solved: Bools
    marked: Indices


@compile_kernel
def allocate_buffers(symbolic: SymbolicFactorization) -> SolveBuffers:
    """Return buffers without marks, for any factors of `symbolic`."""
    _, _, in_reach, reach, dense = allocate_workspace(symbolic, np.empty(0, np.int64))
    values = np.empty(len(symbolic.rank) + VECTOR_WIDTH, np.int64)  # labels add whole vectors
    marked = np.empty(2 * len(reach) + 1, np.int32)
    marked[0] = 0
    return SolveBuffers(values, in_reach, reach, dense, np.zeros(len(reach), np.bool_), marked)


@compile_on_demand
def build_solution(
    symbolic: SymbolicFactorization, factors: Factors, buffers: SolveBuffers, is_from_origins: bool
) -> LazySolution:
    """Return a view of `buffers`, which is valid once `restart_solution` has run on it."""
    values, in_reach, reach, dense, is_solved, marked = buffers
    forward_triangle = factors.up if is_from_origins else factors.down
    backward_triangle = factors.down if is_from_origins else factors.up
    workspace = SolveWorkspace(forward_triangle, values, in_reach, reach, dense)
    return LazySolution(symbolic, factors, backward_triangle, workspace, is_solved, marked)


def solve_from_origins(
    symbolic: SymbolicFactorization, factors: Factors, origins: WeightedStates
) -> LazySolution:
    """Return `Σ weight[o] · Z[o, ·]`: the weight of all walks from `origins` to each state."""
    solution = build_solution(symbolic, factors, allocate_buffers(symbolic), True)
    _run_forward_solve(solution, origins)
    return solution


def solve_to_destinations(
    symbolic: SymbolicFactorization, factors: Factors, destinations: WeightedStates
) -> LazySolution:
    """Return `Σ Z[·, d] · weight[d]`: the weight of all walks from each state to `destinations`."""
    solution = build_solution(symbolic, factors, allocate_buffers(symbolic), False)
    _run_forward_solve(solution, destinations)
    return solution


def read_log_weights(solution: LazySolution, states: Indices | None = None) -> Floats:
    """Return the logarithm of `solution` at `states` (default: all), −inf if it is zero."""
    if states is None:
        states = np.arange(len(solution.symbolic.rank), dtype=np.int32)
    log_weights = np.empty(len(states))
    _fill_log_weights(solution, states, log_weights)
    return log_weights


@compile_inline
def read_log_weight(solution: LazySolution, state: int) -> float:
    """Return the logarithm of `solution` at `state`, −inf if it is zero."""
    rank = solution.symbolic.rank[state]
    front_index = solution.symbolic.front_of_rank[rank]
    if not solution.is_solved[front_index]:
        _solve_tree_path(solution, front_index)
    return extended_float.to_log(solution.workspace.values[rank], solution.factors.max_product)


@compile_internal
def restart_solution(solution: LazySolution, rhs: WeightedStates, entry_count: int) -> None:
    """Replace `solution` by the forward substitution of `entry_count` entries of `rhs`."""
    clear_solution(solution)
    symbolic, factors, _, workspace, _, _ = solution
    for i in range(solve_forward(symbolic, factors, workspace, rhs, to_int64(0), entry_count)):
        record_mark(solution, to_int64(workspace.reach[i]))


@compile_internal
def join_solutions(from_origins: LazySolution, to_destinations: LazySolution) -> float:
    """Return `log Σ f[k] · D⁻¹[k] · b[k]`: the log weight of all walks between both vectors.

    Neither solution may have been read, so that both still hold their forward substitutions.
    """
    symbolic, factors, _, workspace, _, marked = from_origins
    total = 0
    for front_index in marked[1 : marked[0] + 1]:
        if not to_destinations.workspace.in_reach[front_index]:
            continue
        first_rank = to_int64(symbolic.pivot_offsets[front_index])
        for rank in range(first_rank, symbolic.pivot_offsets[front_index + 1]):
            left = workspace.values[rank]
            right = to_destinations.workspace.values[rank]
            if min(left, right) >= extended_float.MIN_NONZERO:
                left = divide_by_pivot(factors, left, rank)
                total = extended_float.multiply_add(total, left, right, factors.max_product)
    return extended_float.to_log(total, factors.max_product)


@compile_internal
def clear_solution(solution: LazySolution) -> None:
    """Make `solution` zero, by removing its marks."""
    for i in range(solution.marked[0]):
        solution.workspace.in_reach[solution.marked[i + 1]] = False
        solution.is_solved[solution.marked[i + 1]] = False
    solution.marked[0] = 0


@compile_inline
def record_mark(solution: LazySolution, front_index: int) -> None:
    """Record that a front has been marked as solved, or as in the reach."""
    solution.marked[0] += 1
    solution.marked[solution.marked[0]] = front_index


@compile_kernel
def _run_forward_solve(solution: LazySolution, rhs: WeightedStates) -> None:
    restart_solution(solution, rhs, len(rhs.state))


@compile_kernel
def _fill_log_weights(solution: LazySolution, states: Indices, log_weights: Floats) -> None:
    """Back-substitute over the reach of `states`, and write the logarithms of their entries."""
    symbolic = solution.symbolic
    if len(states) > _BULK_READ_THRESHOLD:
        is_required = np.zeros(len(symbolic.front_parent), np.bool_)
        for state in states:
            state_front = symbolic.front_of_rank[symbolic.rank[state]]
            extend_reach(symbolic, state_front, is_required, solution.workspace.reach, 0)
        for front_index in range(len(is_required)):
            if is_required[front_index] and not solution.is_solved[front_index]:
                solution.is_solved[front_index] = True
                _back_substitute_front(solution, front_index)
    for i in range(len(states)):
        log_weights[i] = read_log_weight(solution, states[i])


@compile_internal
def _solve_tree_path(solution: LazySolution, front_index: int) -> None:
    """Back-substitute the unsolved fronts on the path from the root to `front_index`."""
    path = solution.workspace.reach
    path_length = extend_reach(solution.symbolic, front_index, solution.is_solved, path, 0)
    for i in range(path_length):
        _back_substitute_front(solution, np.int64(path[i]))


@compile_inline
def _back_substitute_front(solution: LazySolution, front_index: Any) -> None:
    """Back substitution in one front, whose ancestors must be solved.

    `x[k] = D⁻¹[k] · (y[k] + Σ triangle[k, j] · x[j])`, over the ancestors j of each pivot k. The
    forward solution `y` is zero outside its reach.
    """
    symbolic = solution.symbolic
    factors = solution.factors
    values = solution.workspace.values
    dense = solution.workspace.dense
    record_mark(solution, front_index)
    front = get_front(symbolic, front_index)
    in_forward_reach = solution.workspace.in_reach[front_index]
    gather_front(symbolic, front, values, dense)
    for pivot in range(front.update_size, front.size):
        dense[np.uint64(pivot)] = 0
    for pivot in range(front.update_size, front.size):
        rank = np.uint64(pivot + front.rank_offset)
        total = extended_float.compute_dot_product(
            dense, 0, solution.triangle, symbolic.factor_offsets[rank], pivot, factors.max_product
        )
        if in_forward_reach:
            total = extended_float.add(values[rank], total, factors.max_product)
        value = divide_by_pivot(factors, total, pivot + front.rank_offset)
        values[rank] = value
        dense[np.uint64(pivot)] = value
