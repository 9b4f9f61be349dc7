"""A finite Markov decision process (MDP), with sparse transitions and state features."""

from typing import Any

import numpy as np
from scipy import sparse

from irl_core.errors import InputError
from irl_core.utils.arrays import Array, Floats, Ints

_ROW_SUM_TOLERANCE = 1e-6


class MDP:
    """An MDP with S states, A actions and F features, and no reward.

    Args:
        transitions: The probabilities `P(s' | s, a)`: an array of shape (S, A, S), or a dense or
            sparse matrix of shape (S · A, S) with the row `s · A + a`.
        discount: The discount factor, in (0, 1].
        features: (S, F) Dense or sparse. The default is one indicator feature per state.

    Attributes:
        states: The number of states, S.
        actions: The number of actions, A.
        transitions: (S · A, S) Sparse.
        discount: The discount factor.
        features: (S, F) Sparse.

    Raises:
        InputError: An argument has the wrong shape or an invalid value.
    """

    def __init__(self, transitions: Any, discount: float, features: Any = None) -> None:
        self.transitions = _convert_transitions(transitions)
        self.states: int = self.transitions.shape[1]
        self.actions: int = self.transitions.shape[0] // self.states
        invalid_rows = _find_nonstochastic_rows(self.transitions)
        if len(invalid_rows):
            state, action = divmod(int(invalid_rows[0]), self.actions)
            raise InputError(
                f"state {state}, action {action}: the transition probabilities must be "
                "non-negative and sum to 1"
            )
        if not 0 < discount <= 1:
            raise InputError(f"the discount is {discount}; it must be above 0 and at most 1")
        self.discount = discount
        self.features = _convert_features(features, self.states)

    def compute_next_values(self, values: Floats) -> Floats:
        """Return `E[values[s'] | s, a]`, shape (S, A), for `values` of shape (S,)."""
        return np.asarray(self.transitions @ values).reshape(self.states, self.actions)

    def validate_deterministic_policy(self, policy: Array) -> Ints:
        """Return `policy` as an array of shape (S,).

        Raises:
            InputError: `policy` does not hold one action index per state.
        """
        policy = np.asarray(policy)
        if policy.shape != (self.states,) or not is_index_array(policy, self.actions):
            raise InputError(
                f"the policy needs an action below {self.actions} for each of {self.states} states"
            )
        return policy

    def to_action_probabilities(self, policy: Array) -> Floats:
        """Return the action probabilities of `policy`, shape (S, A).

        Args:
            policy: An action per state, shape (S,), or probabilities, shape (S, A).

        Raises:
            InputError: `policy` is neither.
        """
        if np.ndim(policy) == 1:
            return np.eye(self.actions)[self.validate_deterministic_policy(policy)]
        shape = (self.states, self.actions)
        if np.shape(policy) != shape or len(_find_nonstochastic_rows(sparse.csr_array(policy))):
            raise InputError(f"the policy needs the shape {shape}, with rows that sum to 1")
        return np.asarray(policy, float)

    def sample_next_states(self, states: Ints, actions: Ints, rng: np.random.Generator) -> Ints:
        """Return one successor for each pair `states[i]`, `actions[i]`."""
        return sample_columns(self.transitions[states * self.actions + actions], rng)


def is_index_array(values: Array, length: int) -> bool:
    """Return whether `values` are integers in `range(length)`."""
    if not np.issubdtype(values.dtype, np.integer):
        return False
    return bool(((values >= 0) & (values < length)).all())


def sample_columns(probabilities: sparse.csr_array, rng: np.random.Generator) -> Ints:
    """Return a column for each row of a row-stochastic matrix, by inverse transform sampling."""
    row_count = probabilities.shape[0]
    # Each row sums to 1, so the running sum over all entries covers [i, i + 1] in row i.
    entries = np.cumsum(probabilities.data).searchsorted(
        np.arange(row_count) + rng.random(row_count)
    )
    entries = entries.clip(probabilities.indptr[:-1], probabilities.indptr[1:] - 1)
    return np.array(probabilities.indices[entries], np.int64)


def _convert_transitions(transitions: Any) -> sparse.csr_array:
    """Return `transitions` as a sparse matrix of shape (S · A, S), with no stored zeros."""
    shape = np.shape(transitions)
    if not sparse.issparse(transitions) and len(shape) == 3 and shape[0] == shape[2]:
        transitions = np.reshape(transitions, (-1, shape[2]))
    elif len(shape) != 2 or not all(shape) or shape[0] % shape[1]:
        raise InputError(f"transitions have the shape {shape}; expected (S, A, S) or (S · A, S)")
    matrix = sparse.csr_array(transitions, dtype=float, copy=True)
    matrix.eliminate_zeros()
    return matrix


def _convert_features(features: Any, state_count: int) -> sparse.csr_array:
    """Return `features` as a sparse matrix of shape (S, F)."""
    if features is None:
        features = sparse.eye_array(state_count)
    shape = np.shape(features)
    if len(shape) != 2 or shape[0] != state_count:
        raise InputError(f"features have the shape {shape}; expected ({state_count}, F)")
    matrix = sparse.csr_array(features, dtype=float)
    if not np.isfinite(matrix.data).all():
        raise InputError("some features are not finite")
    return matrix


def _find_nonstochastic_rows(matrix: sparse.csr_array) -> Ints:
    """Return the indices of the rows that are not probability distributions."""
    sums_to_one = np.abs(matrix.sum(axis=1) - 1) < _ROW_SUM_TOLERANCE
    has_negative_entry = (matrix < 0).sum(axis=1) > 0
    return np.flatnonzero(~sums_to_one | has_negative_entry)
