"""The likelihood of one leg of a driven route, turn by turn: complete or in progress."""

import math
from typing import NamedTuple

import numpy as np

from irl_core.models.route_choice.kernel_model import (
    SUM_PRODUCT,
    EndStates,
    KernelModel,
    get_values,
)
from irl_core.solver import read_state_value, solve_values
from irl_core.utils.arrays import Floats, Indices
from irl_core.utils.compiled import add_logs, expand_inline, to_int64


class Leg(NamedTuple):
    """A part of a trip between its ends, its stops and its gaps. Steps are those of the trip."""

    first_step: int
    last_step: int
    choice_step: int  # the last step before this leg that is the origin or a stop
    is_complete: bool  # if false, the leg is a prefix of a route to its `EndStates`


class Likelihood(NamedTuple):
    """A leg's likelihood in nats, and the main component's log Z to its ends from three steps."""

    log_probability: float  # −inf if the ends are unreachable from the last step
    stop_surprisal: float  # of ending at the last step, or 0 for a leg in progress
    first_log_z: float
    last_log_z: float
    choice_log_z: float


@expand_inline
def compute_likelihood(
    model: KernelModel,
    states: Indices,
    turns: Indices,
    leg: Leg,
    ends: EndStates,
    surprisals: Floats,
) -> Likelihood:
    """Return the likelihood of `leg`, and write the surprisal of the turn into each later step.

    In each component, a prefix from origin `o` to state `c` of a route to `d` has

        log P(prefix) = −cost(prefix) + log Z[c, d] − log Z[o, d].

    `states`, `turns` and `surprisals` have a value for each step of the trip.
    """
    first, last, choice_step, is_complete = leg
    # There is an entry for each prefix, and a last one for the complete route, where log Z is 0.
    log_probabilities = np.full(last - first + 2, -math.inf)
    first_log_z = last_log_z = choice_log_z = 0.0
    for component in range(len(model.mixture.log_weights)):
        values = get_values(model, component, SUM_PRODUCT, ends)
        solve_values(values)
        turn_costs = values.graph.cost
        origin_log_z = read_state_value(values, to_int64(states[first]))
        log_joint = model.mixture.log_weights[component] - origin_log_z
        for step in range(first, last + 1):
            log_joint -= turn_costs[turns[step]] if step > first else 0.0
            log_z = read_state_value(values, to_int64(states[step]))
            index = step - first
            log_probabilities[index] = add_logs(log_probabilities[index], log_joint + log_z)
        if log_z == -math.inf:
            return Likelihood(-math.inf, 0.0, origin_log_z, log_z, origin_log_z)
        log_joint += 0.0 if is_complete else log_z
        log_probabilities[-1] = add_logs(log_probabilities[-1], log_joint)
        if component == 0:
            first_log_z = origin_log_z
            last_log_z = log_z
            choice_log_z = read_state_value(values, to_int64(states[choice_step]))

    surprisal = 0.0
    for index in range(1, len(log_probabilities)):
        surprisal = min(log_probabilities[index - 1], 0.0) - min(log_probabilities[index], 0.0)
        surprisal = max(surprisal, 0.0)
        if first + index <= last:
            surprisals[first + index] = surprisal
    log_probability = min(log_probabilities[-1], 0.0)
    return Likelihood(log_probability, surprisal, first_log_z, last_log_z, choice_log_z)
