"""Random finite MDPs, and running an IRL method on them."""

import numpy as np

from irl_core.finite.mdp import MDP
from irl_core.methods import method


def build_random_mdp(rng, state_count=4, action_count=2, discount=0.8, features=None):
    transitions = rng.dirichlet(np.full(state_count, 0.4), (state_count, action_count))
    return MDP(transitions, discount, features)


def get_dense_transitions(mdp):
    """Return the transition probabilities, shape (S, A, S)."""
    return mdp.transitions.toarray().reshape(mdp.states, mdp.actions, mdp.states)


def run_method(name, problem, seed=0):
    return method(name)(problem, np.random.default_rng(seed), lambda *_: None)
