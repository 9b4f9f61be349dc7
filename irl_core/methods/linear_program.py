"""The three linear programs of Ng and Russell (2000). The first two need a finite MDP's policy."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from irl_core.errors import TooBigError
from irl_core.finite.mdp import MDP
from irl_core.finite.planning import policy_values
from irl_core.methods.constraint_generation import run_constraint_generation
from irl_core.problem import Learned, Problem, StepCallback
from irl_core.utils.arrays import Array, Floats, Ints

MAX_STATES = 2500  # of `state_rewards`, whose constraint matrix is dense
_VIOLATION_PENALTY = 2.0  # the weight of a negative margin, relative to a positive one
_MIN_POSITIVE_WEIGHT = 0.01
_BISECTION_TOLERANCE = 0.02  # relative
_ZERO_TOLERANCE = 1e-6


def state_rewards(mdp: MDP, policy: Ints, penalty: float | None = None) -> Floats:
    """Return rewards in [−1, 1], shape (S,), under which `policy` is optimal.

    They maximise the sum of each state's margin over its second-best action, minus an L1 penalty.

    Args:
        mdp: The MDP.
        policy: (S,) The expert's action in each state.
        penalty: The L1 coefficient. By default, bisection finds a value just below the threshold
            at which all rewards become zero.

    Raises:
        TooBigError: `mdp` has more than `MAX_STATES` states.
        InputError: `policy` is invalid.
    """
    state_count = mdp.states
    if state_count > MAX_STATES:
        raise TooBigError(
            f"`state_rewards` takes at most {MAX_STATES:,} states, and the MDP has "
            f"{state_count:,}; use `feature_weights`"
        )
    margins = _compute_margins(mdp, policy, np.eye(state_count), np.arange(state_count))
    margin_rows = sparse.csr_array(margins.reshape(-1, state_count))
    identity = sparse.eye(state_count)
    # The variables are the rewards, each state's minimum margin, and the rewards' absolute values.
    constraints: Any = [
        [-margin_rows, _build_group_indicators(state_count, mdp.actions - 1), None],
        [identity, None, -identity],
        [-identity, None, -identity],
    ]
    bounds = [(-1, 1)] * state_count + [(0, None)] * (2 * state_count)

    def solve_with_penalty(coefficient: float) -> Floats:
        objective = np.repeat([0, -1, coefficient], state_count)
        return _solve_linear_program(objective, constraints, bounds)[:state_count]

    if penalty is not None:
        return solve_with_penalty(penalty)
    lower = 0.0
    upper = float(np.abs(margins).sum(axis=(0, 1)).max())
    while upper - lower > _BISECTION_TOLERANCE * upper and upper > _ZERO_TOLERANCE:
        midpoint = (lower + upper) / 2
        if np.abs(solve_with_penalty(midpoint)).max() > _ZERO_TOLERANCE:
            lower = midpoint
        else:
            upper = midpoint
    return solve_with_penalty(lower)


def feature_weights(mdp: MDP, policy: Ints, states: Ints) -> Floats:
    """Return reward weights in [−1, 1], shape (F,), that maximise the margins of `policy`.

    Args:
        mdp: The MDP.
        policy: (S,) The expert's action in each state.
        states: The sample of states in which the margins are measured.

    Raises:
        InputError: `policy` is invalid.
    """
    margins = _compute_margins(mdp, policy, mdp.features.toarray(), states)
    return _maximize_margins(margins, min_weight=-1)


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return linear costs from sampled trajectories, maximising their margins over all plans."""

    def propose_weights(feature_differences: Floats, nonnegative: bool) -> Floats:
        min_weight = _MIN_POSITIVE_WEIGHT if nonnegative else -1
        return _maximize_margins(feature_differences[:, None], min_weight)

    return run_constraint_generation(problem, rng, progress, propose_weights)


def _compute_margins(mdp: MDP, policy: Ints, basis: Floats, states: Ints) -> Array:
    """Return the expected next value of the policy's action minus that of each other action.

    Each column of `basis`, shape (S, K), is a reward function. The result is (states, A − 1, K).
    """
    policy = mdp.validate_deterministic_policy(policy)
    next_values = mdp.transitions @ policy_values(mdp, policy, basis)
    next_values = next_values.reshape(mdp.states, mdp.actions, -1)
    other_actions = (policy[states, None] + np.arange(1, mdp.actions)) % mdp.actions
    expert_values = next_values[states, policy[states]]
    return np.asarray(expert_values[:, None] - next_values[states[:, None], other_actions])


def _maximize_margins(margins: Array, min_weight: float) -> Floats:
    """Return the `w` in [min_weight, 1] that maximises `Σ_i min_j p(margins[i, j] · w)`.

    `p(x) = min(x, _VIOLATION_PENALTY · x)`. Each `min_j` is one auxiliary variable.
    """
    group_count, group_size, feature_count = margins.shape
    margin_rows = margins.reshape(-1, feature_count)
    indicators = _build_group_indicators(group_count, group_size)
    constraints = [
        [sparse.csr_array(-margin_rows), indicators],
        [sparse.csr_array(-_VIOLATION_PENALTY * margin_rows), indicators],
    ]
    bounds = [(min_weight, 1)] * feature_count + [(None, None)] * group_count
    objective = np.append(np.zeros(feature_count), -np.ones(group_count))
    return _solve_linear_program(objective, constraints, bounds)[:feature_count]


def _build_group_indicators(group_count: int, group_size: int) -> Any:
    """Return the sparse matrix that repeats each of `group_count` variables `group_size` times."""
    return sparse.kron(sparse.eye(group_count), np.ones((group_size, 1)))


def _solve_linear_program(objective: Floats, constraint_blocks: Any, bounds: Any) -> Floats:
    """Return the `x` within `bounds` that minimises `objective @ x`, with `blocks @ x ≤ 0`."""
    matrix: Any = sparse.block_array(constraint_blocks)
    return np.asarray(linprog(objective, matrix, np.zeros(matrix.shape[0]), bounds=bounds).x)
