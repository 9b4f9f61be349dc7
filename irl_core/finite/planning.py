"""Dynamic programming for an infinite horizon, with rewards on states.

Each function raises InputError if the discount is 1, or unless `rewards` is finite and has one row
per state.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from irl_core.errors import InputError
from irl_core.finite.mdp import MDP
from irl_core.utils.arrays import Array, Floats, Ints

_MIN_RELATIVE_IMPROVEMENT = 1e-12  # keeps policy iteration from cycling among tied actions


def value_iteration(mdp: MDP, rewards: Floats, tolerance: float = 1e-9) -> tuple[Floats, Ints]:
    """Return the optimal values and a greedy policy, both of shape (S,).

    `tolerance` bounds the error of the values, relative to the largest.
    """
    _validate_rewards(mdp, rewards)
    values = np.zeros(mdp.states)
    while True:
        previous_values = values
        next_values = mdp.compute_next_values(values)
        values = rewards + mdp.discount * next_values.max(axis=1)
        bellman_residual = np.abs(values - previous_values).max()
        if bellman_residual <= tolerance * (1 - mdp.discount) * np.abs(values).max():
            return values, next_values.argmax(axis=1)


def policy_iteration(mdp: MDP, rewards: Floats, start: Ints | None = None) -> tuple[Floats, Ints]:
    """Return the exact optimal values and an optimal policy, both of shape (S,).

    `start` is the initial policy, shape (S,). A nearly optimal one saves iterations.
    """
    states = np.arange(mdp.states)
    policy = np.zeros_like(states) if start is None else start
    while True:
        values = policy_values(mdp, policy, rewards)
        next_values = mdp.compute_next_values(values)
        min_improvement = _MIN_RELATIVE_IMPROVEMENT * (1 + np.abs(values).max())
        is_improvable = next_values.max(axis=1) > next_values[states, policy] + min_improvement
        if not is_improvable.any():
            return values, policy
        policy = np.where(is_improvable, next_values.argmax(axis=1), policy)


def policy_values(mdp: MDP, policy: Array, rewards: Floats) -> Floats:
    """Policy evaluation: return the solution V of `(I − discount · P) V = rewards`.

    Args:
        mdp: The MDP.
        policy: An action per state, shape (S,), or probabilities, shape (S, A).
        rewards: Shape (S,), or (S, K) for K reward functions. V has the same shape.
    """
    _validate_rewards(mdp, rewards)
    action_probabilities = mdp.to_action_probabilities(policy).ravel()
    transitions = mdp.transitions.tocoo()
    entries = np.flatnonzero(action_probabilities[transitions.row])
    state_actions = transitions.row[entries]
    coefficients = -mdp.discount * action_probabilities[state_actions] * transitions.data[entries]
    diagonal = np.arange(mdp.states)
    coordinates: Any = (
        np.append(state_actions // mdp.actions, diagonal),
        np.append(transitions.col[entries], diagonal),
    )
    matrix = sparse.csc_array((np.append(coefficients, np.ones(mdp.states)), coordinates))
    return np.asarray(splu(matrix).solve(np.asarray(rewards, float)))


def value_difference(mdp: MDP, true_rewards: Floats, rewards: Floats) -> float:
    """Return the expected value difference, averaged over all start states.

    That is the regret, under `true_rewards`, of the policy that is optimal for `rewards`.
    """
    _, policy = value_iteration(mdp, rewards)
    optimal_values, _ = value_iteration(mdp, true_rewards)
    return float((optimal_values - policy_values(mdp, policy, true_rewards)).mean())


def _validate_rewards(mdp: MDP, rewards: Floats) -> None:
    if mdp.discount == 1:
        raise InputError("an infinite horizon needs a discount below 1")
    if np.shape(rewards)[:1] != (mdp.states,) or not np.isfinite(rewards).all():
        raise InputError(f"the rewards need a finite number for each of {mdp.states} states")
