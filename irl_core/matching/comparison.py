"""A driven route beside the route that was expected of it."""

from typing import NamedTuple

import numpy as np

from irl_core.matching.u_turns import StepExtents
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats, Indices
from irl_core.utils.compiled import find_index
from irl_core.utils.jit import compile_kernel

_MIN_LENGTH_M = 1e-9


class Divergence(NamedTuple):
    """Where a trip left the expected route, and how much of that route is comparable with it.

    Attributes:
        surprising_step: The step that the most surprising turn enters, or 0 if there is no turn.
        first_step: The first of the run of steps off the expected route that leads up to it.
        start_m: (expected steps,) The `StepExtents` of the expected route.
        end_m: (expected steps,)
        fractions: (expected steps,) The fraction of each segment within those extents.
    """

    surprising_step: int
    first_step: int
    start_m: Floats
    end_m: Floats
    fractions: Floats


@compile_kernel
def find_divergence(
    lengths_m: Floats,
    driven: Routes,
    extents: StepExtents,
    surprisals: Floats,
    expected: Indices,
    last_end_m: float,
) -> tuple[int, int, Floats, Floats, Floats]:
    """Return the fields of a `Divergence`.

    The segments `expected` run from the start of `driven` to `last_end_m` into the last. Where they
    make a U-turn of `driven`, they turn at the same point.
    """
    start_m = np.zeros(len(expected))
    end_m = np.empty(len(expected))
    for index, segment in enumerate(expected):
        end_m[index] = lengths_m[segment]
    surprising_step = 0
    max_surprisal = -1.0
    for step, segment in enumerate(driven.segment):
        if driven.turn[step] < 0:
            continue
        if surprisals[step] > max_surprisal:
            surprising_step = step
            max_surprisal = surprisals[step]
        for index in range(1, len(expected) if extents.start_m[step] > 0 else 0):
            if expected[index - 1] == driven.segment[step - 1] and expected[index] == segment:
                end_m[index - 1] = extents.end_m[step - 1]
                start_m[index] = extents.start_m[step]
    start_m[0] = extents.start_m[0]
    end_m[-1] = last_end_m

    fractions = np.empty(len(expected))
    for index, segment in enumerate(expected):
        end_m[index] = max(start_m[index], end_m[index])
        fractions[index] = (end_m[index] - start_m[index]) / max(lengths_m[segment], _MIN_LENGTH_M)
    first_step = surprising_step
    while first_step > 0 and find_index(expected, driven.segment[first_step - 1]) < 0:
        first_step -= 1
    return surprising_step, first_step, start_m, end_m, fractions
