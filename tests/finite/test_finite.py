from itertools import product

import numpy as np
import pytest
from scipy import sparse

from irl_core.errors import InputError
from irl_core.finite import worlds
from irl_core.finite.mdp import MDP
from irl_core.finite.planning import policy_iteration, policy_values, value_iteration
from irl_core.finite.problem import FiniteProblem
from tests.support.mdps import build_random_mdp, get_dense_transitions


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("planner", [value_iteration, policy_iteration])
def test_planners_agree_with_enumerating_all_policies(planner, seed):
    rng = np.random.default_rng(seed)
    mdp = build_random_mdp(rng, state_count=4, action_count=2)
    rewards = rng.normal(size=4)
    transitions = get_dense_transitions(mdp)
    all_values = [
        np.linalg.solve(np.eye(4) - mdp.discount * transitions[range(4), policy], rewards)
        for policy in product((0, 1), repeat=4)
    ]
    expected = np.max(all_values, axis=0)

    values, policy = planner(mdp, rewards)
    np.testing.assert_allclose(values, expected, atol=1e-7)
    np.testing.assert_allclose(policy_values(mdp, policy, rewards), expected, atol=1e-7)


def test_causal_counts_equal_the_soft_value_gradient_and_the_sample_mean():
    rng = np.random.default_rng(0)
    mdp = build_random_mdp(rng, state_count=6, action_count=3)
    costs = rng.normal(size=6)
    problem = FiniteProblem.from_policy(mdp, np.full((6, 3), 1 / 3), count=5, horizon=7, rng=rng)

    def compute_log_z(costs):
        return problem.compute_expected_counts(costs)[0]

    finite_differences = [
        (compute_log_z(costs - step) - compute_log_z(costs + step)) / 2e-5
        for step in 1e-5 * np.eye(6)
    ]
    _, expected_counts = problem.compute_expected_counts(costs)
    np.testing.assert_allclose(expected_counts, finite_differences, atol=1e-7)
    samples = problem.sample_trajectories(costs, np.arange(5), 2000, rng)
    np.testing.assert_allclose(samples.counts.sum(axis=0) / 2001, finite_differences, atol=0.15)


def test_noncausal_counts_agree_with_enumerating_all_paths():
    rng = np.random.default_rng(1)
    mdp = build_random_mdp(rng, state_count=3, action_count=2, discount=1.0)
    costs = rng.normal(size=3)
    transitions = get_dense_transitions(mdp)

    def compute_state_z(state, step_count):
        if step_count == 0:
            return 1
        action_z = [compute_action_z(state, action, step_count) for action in range(2)]
        return np.exp(-costs[state]) * sum(action_z)

    def compute_action_z(state, action, step_count):
        successor_z = [compute_state_z(successor, step_count - 1) for successor in range(3)]
        return transitions[state, action] @ successor_z

    occupancy = np.array([1.0, 0, 0])
    expected_counts = np.zeros(3)
    for step_count in (4, 3, 2, 1):
        expected_counts += occupancy
        action_z = np.array(
            [[compute_action_z(s, a, step_count) for a in range(2)] for s in range(3)]
        )
        policy = action_z / action_z.sum(axis=1, keepdims=True)
        occupancy = np.einsum("s,sa,sat->t", occupancy, policy, transitions)

    problem = FiniteProblem(mdp, states=[[0, 1, 1, 2]], actions=[[0, 0, 0, 0]])
    log_z, counts = problem.compute_expected_counts(costs, causal=False)
    assert log_z == pytest.approx(np.log(compute_state_z(0, 4)), rel=1e-7)
    np.testing.assert_allclose(counts, expected_counts)


def test_objectworld_rewards_follow_the_distance_features():
    mdp, rewards = worlds.objectworld(16, np.random.default_rng(0))
    colour_0_distance, colour_1_distance = mdp.features.toarray().T[:2]
    assert set(rewards) == {-1, 0, 1}
    assert (colour_1_distance[rewards == 1] <= 2).all()
    assert (colour_0_distance[rewards == 0] > 3).all()


@pytest.mark.parametrize(
    ("call_with_transitions", "message"),
    [
        (lambda p: MDP(p[:, :, :2], 0.9), r"shape \(3, 2, 2\)"),
        (lambda p: MDP(p * [[[1], [0.5]]], 0.9), "state 0, action 1: .*sum to 1"),
        (lambda p: MDP(sparse.csr_array(np.tile([2.0, -1], (2, 1))), 0.9), "state 0, action 0"),
        (lambda p: MDP(p, 1.5), "discount"),
        (lambda p: MDP(p, 0.9, np.ones((4, 2))), r"features have the shape \(4, 2\)"),
        (lambda p: FiniteProblem(MDP(p, 0.9), [[0, 3]], [[0, 0]]), "below 3"),
        (lambda p: FiniteProblem(MDP(p, 0.9), [[0, 1], [0]], [[0, 0], [0]]), "one length"),
        (lambda p: MDP(p, 0.9).to_action_probabilities(np.ones((3, 2))), "rows that sum to 1"),
        (lambda p: value_iteration(MDP(p, 1), np.ones(3)), "discount below 1"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(call_with_transitions, message):
    with pytest.raises(InputError, match=message):
        call_with_transitions(np.full((3, 2, 3), 1 / 3))
