"""Demonstrations in a finite MDP as a `Problem`. Its items are states, with discounted counts.

In shapes, S is the number of states, A of actions, N of demonstrations, and T is the horizon.
Dynamic programming runs on K cost vectors at once, one per column.
"""

from collections.abc import Callable
from typing import Literal

import numpy as np
from scipy import sparse

from irl_core.errors import InputError
from irl_core.finite.mdp import MDP, is_index_array, sample_columns
from irl_core.finite.planning import policy_iteration, policy_values
from irl_core.problem import ActionValues, TrajectorySamples
from irl_core.utils.arrays import Array, Floats, Ints

# The Bellman backup, with V the next step's discounted value:
#   "max":    max over actions of E[V], for optimal control
#   "causal": log Σ over actions of exp E[V], for maximum causal entropy
#   "paths":  log Σ over actions of E[exp V], for maximum entropy over paths
Backup = Literal["max", "causal", "paths"]

_LOSS_PER_STEP = 0.1
_TIE_TOLERANCE = 1e-12


class FiniteProblem:
    """A finite-horizon IRL problem. See `irl_core.problem.Problem` for its attributes and methods.

    Args:
        mdp: The MDP.
        states: (N, T) The state of each demonstration at each step.
        actions: (N, T) The action that it took there.
        spread: The standard deviation of the weights' zero-mean Gaussian prior.

    Raises:
        InputError: `states` or `actions` has the wrong shape or an invalid index.
    """

    min_cost = -np.inf

    def __init__(self, mdp: MDP, states: Array, actions: Array, spread: float = 3.0) -> None:
        self.mdp = mdp
        self.states, self.actions = _validate_demonstrations(mdp, states, actions)
        self.features = mdp.features
        self.item_losses = np.full(mdp.states, _LOSS_PER_STEP)
        self.prior_mean = np.zeros(self.features.shape[1])
        self.prior_std = np.full(self.features.shape[1], spread)
        self._horizon = self.states.shape[1]
        self._discounts = mdp.discount ** np.arange(self._horizon)
        self._transposed_transitions = mdp.transitions.T.tocsr()
        self._warm_start_policy: Ints | None = None
        self.demonstrations = self._count_visits(self.states)

    @classmethod
    def from_policy(
        cls,
        mdp: MDP,
        policy: Array,
        count: int,
        horizon: int,
        rng: np.random.Generator,
        starts: Ints | None = None,
    ) -> FiniteProblem:
        """Return a problem whose demonstrations are rollouts of `policy`.

        Args:
            mdp: The MDP.
            policy: An action per state, shape (S,), or probabilities, shape (S, A).
            count: The number of demonstrations.
            horizon: The number of steps in each.
            rng: The random number generator.
            starts: The states from which each start is drawn uniformly. The default is all.
        """
        probabilities = mdp.to_action_probabilities(policy)
        start_states = rng.choice(np.arange(mdp.states) if starts is None else starts, count)
        states, actions = _roll_out(mdp, start_states, horizon, lambda _: probabilities, rng)
        return cls(mdp, states, actions)

    def compute_optimal_counts(
        self, costs: Floats, indices: Ints, margin: float = 0.0
    ) -> sparse.csr_array:
        """Return the expected counts of loss-augmented optimal policies, shape (batch, S)."""
        cost_columns = costs[:, None]
        if margin:
            is_unvisited = self.demonstrations[indices].toarray().T == 0
            cost_columns = cost_columns - margin * self.item_losses[:, None] * is_unvisited
        start_counts = np.zeros((self.mdp.states, len(indices)))
        start_counts[self.states[indices, 0], np.arange(len(indices))] = 1
        values = self._run_backward_pass(cost_columns, "max")
        return sparse.csr_array(self._run_forward_pass(start_counts, values, "max").T)

    def compute_expected_counts(self, costs: Floats, causal: bool = True) -> tuple[float, Floats]:
        """Return the total soft value of the demonstrations' starts, and the counts, shape (S,)."""
        backup: Backup = "causal" if causal else "paths"
        start_counts = np.bincount(self.states[:, 0], minlength=self.mdp.states)
        start_column = start_counts.astype(float)[:, None]
        values = self._run_backward_pass(costs[:, None], backup)
        log_z = float((start_column * values[0]).sum())
        return log_z, self._run_forward_pass(start_column, values, backup).ravel()

    def sample_trajectories(
        self, costs: Floats, indices: Ints, sample_count: int, rng: np.random.Generator
    ) -> TrajectorySamples:
        """Return rollouts of the maximum causal entropy policy, from the demonstrations' starts."""
        values = self._run_backward_pass(costs[:, None], "causal")
        policy = np.array(
            [self._compute_policy(next_values, "causal")[..., 0] for next_values in values[1:]]
        )
        start_states = self.states[indices, 0].repeat(sample_count)
        sampled_states, sampled_actions = _roll_out(
            self.mdp, start_states, self._horizon, lambda step: policy[step], rng
        )
        shape = (len(indices), sample_count, self._horizon)
        states = np.hstack([self.states[indices, None], sampled_states.reshape(shape)])
        actions = np.hstack([self.actions[indices, None], sampled_actions.reshape(shape)])
        probabilities = policy[np.arange(self._horizon), states, actions]
        log_probability = np.log(probabilities + 1e-300) @ self._discounts
        counts = self._count_visits(states.reshape(-1, self._horizon))
        return TrajectorySamples(counts, log_probability)

    def compute_action_values(
        self, costs: Floats, indices: Ints, with_features: bool = False
    ) -> ActionValues:
        """Return the infinite-horizon action values, with one decision per state.

        They omit the cost of the state itself, which is equal for all its actions.
        """
        mdp = self.mdp
        values, policy = policy_iteration(mdp, -costs, self._warm_start_policy)
        self._warm_start_policy = policy
        features = None
        if with_features:
            feature_expectations = policy_values(mdp, policy, self.features.toarray())
            features = mdp.discount * (mdp.transitions @ feature_expectations)
        state_actions = (self.states[indices] * mdp.actions + self.actions[indices]).ravel()
        action_counts = np.bincount(state_actions, minlength=mdp.states * mdp.actions)
        return ActionValues(
            offsets=np.arange(mdp.states + 1) * mdp.actions,
            action_counts=action_counts.astype(float),
            cost=-mdp.discount * mdp.compute_next_values(values).ravel(),
            features=features,
        )

    def _run_backward_pass(self, costs: Floats, backup: Backup) -> list[Floats]:
        """Return `V[t] = backup(V[t + 1]) − costs` for t = 0 to T, each (S, K), with `V[T] = 0`."""
        values = [np.zeros_like(costs)]
        for _ in range(self._horizon):
            q_values = self._compute_q_values(values[-1], backup)
            state_values = np.maximum.reduce(q_values)
            if backup != "max":
                state_values = state_values + np.log(
                    sum(np.exp(q - state_values) for q in q_values)
                )
            values.append(state_values - costs)
        return values[::-1]

    def _run_forward_pass(
        self, start_counts: Floats, values: list[Floats], backup: Backup
    ) -> Floats:
        """Return the discounted visitation counts, shape (S, K), under the policy of `values`."""
        counts = np.zeros_like(start_counts)
        occupancy = start_counts
        for discount, next_values in zip(self._discounts, values[1:], strict=True):
            counts += discount * occupancy
            state_action_occupancy = occupancy[:, None] * self._compute_policy(next_values, backup)
            occupancy = self._transposed_transitions @ state_action_occupancy.reshape(
                -1, occupancy.shape[1]
            )
        return counts

    def _compute_q_values(self, next_values: Floats, backup: Backup) -> list[Floats]:
        """Return each action's Q without the state's cost, as A arrays of shape (S, K)."""
        transitions = self.mdp.transitions
        discounted_values = self.mdp.discount * next_values
        if backup == "paths":
            log_terms = np.log(transitions.data)[:, None] + discounted_values[transitions.indices]
            q_values = np.logaddexp.reduceat(log_terms, transitions.indptr[:-1])
        else:
            q_values = transitions @ discounted_values
        return [q_values[action :: self.mdp.actions] for action in range(self.mdp.actions)]

    def _compute_policy(self, next_values: Floats, backup: Backup) -> Floats:
        """Return action probabilities, (S, A, K): a softmax of Q, or uniform on its maximisers."""
        q_values = self._compute_q_values(next_values, backup)
        max_q = np.maximum.reduce(q_values)
        if backup == "max":
            weights = [q >= max_q - _TIE_TOLERANCE for q in q_values]
        else:
            weights = [np.exp(q - max_q) for q in q_values]
        normalizer = sum(weights)
        return np.stack([weight / normalizer for weight in weights], axis=1)

    def _count_visits(self, states: Array) -> sparse.csr_array:
        """Return the discounted counts, shape (rows, S), of trajectories of shape (rows, T)."""
        rows = np.arange(len(states)).repeat(self._horizon)
        discounts = np.tile(self._discounts, len(states))
        return sparse.csr_array((discounts, (rows, states.ravel())), (len(states), self.mdp.states))


def _validate_demonstrations(mdp: MDP, states: Array, actions: Array) -> tuple[Array, Array]:
    """Return `states` and `actions` as arrays of shape (N, T), or raise InputError."""
    try:
        states = np.asarray(states)
        actions = np.asarray(actions)
    except ValueError:
        raise InputError(
            "demonstrations must all have one length; pad them in an absorbing state"
        ) from None
    if states.ndim != 2 or states.shape != actions.shape or not states.size:
        raise InputError(f"states {states.shape} and actions {actions.shape} need one shape (N, T)")
    if not (is_index_array(states, mdp.states) and is_index_array(actions, mdp.actions)):
        raise InputError(
            f"states must be non-negative integers below {mdp.states}, "
            f"and actions below {mdp.actions}"
        )
    return states, actions


def _roll_out(
    mdp: MDP,
    start_states: Ints,
    horizon: int,
    get_policy: Callable[[int], Floats],
    rng: np.random.Generator,
) -> tuple[Ints, Ints]:
    """Return sampled states and actions, each (starts, horizon). `get_policy(t)` is (S, A)."""
    states = [start_states]
    actions = []
    for step in range(horizon):
        action_probabilities = sparse.csr_array(get_policy(step)[states[-1]])
        actions.append(sample_columns(action_probabilities, rng))
        states.append(mdp.sample_next_states(states[-1], actions[-1], rng))
    return np.column_stack(states[:-1]), np.column_stack(actions)
