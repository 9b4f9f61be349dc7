import numpy as np
import pytest

from irl_core.finite import worlds
from irl_core.finite.mdp import MDP
from irl_core.finite.planning import policy_iteration, value_difference, value_iteration
from irl_core.finite.problem import FiniteProblem
from irl_core.methods import linear_program
from irl_core.methods.registry import METHODS
from tests.support.mdps import run_method


@pytest.mark.parametrize("name", METHODS)
def test_each_method_recovers_a_nearly_optimal_policy(name):
    """A method whose update did nothing, or had the wrong sign, would have ten times the regret."""
    rng = np.random.default_rng(0)
    features = rng.random((36, 4))
    mdp = MDP(worlds.grid_moves(6, noise=0.1, actions=5), 0.9, features)
    rewards = features @ [2.0, -3.0, 1.0, -0.5]
    _, policy = value_iteration(mdp, rewards)
    problem = FiniteProblem.from_policy(mdp, policy, count=60, horizon=10, rng=rng)
    baseline_regret = min(
        value_difference(mdp, rewards, np.zeros_like(rewards)),
        value_difference(mdp, rewards, -rewards),
    )
    assert value_difference(mdp, rewards, -run_method(name, problem).costs) < 0.1 * baseline_regret


def test_state_rewards_recover_the_gridworld_goal():
    mdp, rewards = worlds.gridworld()
    _, policy = policy_iteration(mdp, rewards)
    learned_rewards = linear_program.state_rewards(mdp, policy)
    assert learned_rewards.argmax() == 24
    assert np.corrcoef(learned_rewards, rewards)[0, 1] > 0.9
    assert value_difference(mdp, rewards, learned_rewards) < 1e-3
    assert not linear_program.state_rewards(mdp, policy, penalty=100).round(6).any()


def test_feature_weights_solve_mountain_car():
    mdp, rewards = worlds.mountain_car(size=30, bases=12)
    _, policy = value_iteration(mdp, rewards)
    states = np.random.default_rng(0).choice(mdp.states, 400, replace=False)
    weights = linear_program.feature_weights(mdp, policy, states)
    baseline_regret = value_difference(mdp, rewards, np.zeros_like(rewards))
    assert value_difference(mdp, rewards, mdp.features @ weights) < 0.1 * baseline_regret


def test_a_neural_cost_beats_a_linear_cost_on_binaryworld():
    rng = np.random.default_rng(0)
    mdp, rewards = worlds.binaryworld(16, rng)
    _, policy = value_iteration(mdp, rewards)
    problem = FiniteProblem.from_policy(mdp, policy, count=128, horizon=8, rng=rng)
    neural_regret = value_difference(mdp, rewards, -run_method("deep-maxent", problem).costs)
    linear_regret = value_difference(mdp, rewards, -run_method("max-causal-entropy", problem).costs)
    assert neural_regret < linear_regret / 2
