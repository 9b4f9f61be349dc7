"""Maximum entropy deep IRL (Wulfmeier, Ondrúška and Posner, 2015), with the exact gradient."""

import numpy as np

from irl_core.methods.causal_entropy import fit_cost_function
from irl_core.methods.neural import NeuralCost
from irl_core.problem import Learned, Problem, StepCallback

_PARAMETER_SCALE = 0.1  # bounds the first L-BFGS step in each parameter


def learn(problem: Problem, rng: np.random.Generator, progress: StepCallback) -> Learned:
    """Return the costs of a neural network that is fitted to the causal entropy objective."""
    network = NeuralCost(problem, rng)
    scale = np.full(len(network.initial_parameters), _PARAMETER_SCALE)
    result = fit_cost_function(
        problem, network.compute_costs, network.initial_parameters, scale, progress
    )
    costs, _ = network.compute_costs(result.parameters)
    return Learned(costs, None, "global", {"converged": result.converged})
