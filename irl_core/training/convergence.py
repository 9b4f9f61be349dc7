"""Raise costs until the sum over all walks converges."""

from collections.abc import Callable

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.solver import Factors, SymbolicFactorization, factorise
from irl_core.utils.arrays import Floats

# In nats: 0, 0.05, 0.125 and so on, to about 19,000.
_INCREASES = np.append(0, np.cumsum(0.05 * 1.5 ** np.arange(30))).tolist()


def raise_until_convergent[Result](try_increase: Callable[[float], Result]) -> Result:
    """Call `try_increase` with growing amounts, from 0 nats, and return its first result.

    Raises:
        DivergenceError: `try_increase` raised it for every amount.
    """
    for increase in _INCREASES[:-1]:
        try:
            return try_increase(increase)
        except DivergenceError:
            continue
    return try_increase(_INCREASES[-1])


def make_convergent(symbolic: SymbolicFactorization, turn_costs: Floats) -> tuple[Floats, Factors]:
    """Return `turn_costs` and their factors, with a floor under the costs if they diverge.

    Raises:
        DivergenceError: No floor helps, as when a cost is NaN.
    """

    def try_floor(floor: float) -> tuple[Floats, Factors]:
        costs = np.maximum(turn_costs, floor) if floor else turn_costs
        return costs, factorise(symbolic, costs)

    return raise_until_convergent(try_floor)
