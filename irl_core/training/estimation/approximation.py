"""The error that corridors cause in a likelihood and in its maximum.

Few routes may account for most of that error, so a random sample alone would miss it. This is a
difference estimator: all routes are compared with much wider corridors, and a random sample
compares those with the whole network.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.training.estimation.corridors import CORRIDORS_PER_BATCH, Reference
from irl_core.training.estimation.likelihood import Evaluation, Likelihood, build_likelihood
from irl_core.utils.arrays import Floats
from irl_core.utils.progress import ProgressEvent
from irl_core.utils.threads import get_core_count

_EXACT_ROUTE_COUNT = 30


class CorridorError(NamedTuple):
    """The exact loss minus that within corridors, at one point.

    Attributes:
        mean_loss: In nats per route.
        max_loss: The largest that was measured on one route, in nats.
        gradient: (terms,) That of the total loss.
        exact_route_count: The number of routes that were solved on the whole network.
    """

    mean_loss: float
    max_loss: float
    gradient: Floats
    exact_route_count: int


def measure_corridor_error(
    likelihood: Likelihood, evaluation: Evaluation, wide_references: Sequence[Reference]
) -> CorridorError:
    """Return the error of `evaluation`, which is a result of `likelihood.evaluate`.

    Args:
        wide_references: They must define supersets of the corridors of `likelihood`.

    Raises:
        DivergenceError: The coefficients define no distribution outside of the corridors.
        TooBigError: The wider corridors are too large.
    """
    design = likelihood.design
    observations = likelihood.observations
    coefficients = evaluation.coefficients
    route_count = observations.routes.route_count
    route_errors = -evaluation.route_losses
    gradient_error = -evaluation.gradient
    # Only one chunk of the wider corridors is in memory at a time.
    chunk_size = CORRIDORS_PER_BATCH * get_core_count()
    for start in range(0, route_count, chunk_size):
        design.fitter.progress(ProgressEvent("Measuring the corridors' error", start, route_count))
        indices = np.arange(start, min(start + chunk_size, route_count))
        chunk = observations.take(indices)
        wide = build_likelihood(design, chunk, wide_references).evaluate(coefficients)
        route_errors[indices] += wide.route_losses
        gradient_error += wide.gradient

    exact_evaluations = {}
    for index in np.random.default_rng(0).permutation(route_count)[:_EXACT_ROUTE_COUNT]:
        # On a bound, a negligible link size in a distant loop can make that loop diverge.
        with suppress(DivergenceError):
            route_likelihood = build_likelihood(design, observations.take(np.array([index])))
            exact_evaluations[index] = route_likelihood.evaluate(coefficients)
    if not exact_evaluations:
        raise DivergenceError("the sum over all walks is infinite for every sampled route")
    indices = np.array(list(exact_evaluations))
    sample = observations.take(indices)
    wide = build_likelihood(design, sample, wide_references).evaluate(coefficients)
    loss_residuals = [exact.value for exact in exact_evaluations.values()] - wide.route_losses
    gradient_residual = sum(exact.gradient for exact in exact_evaluations.values()) - wide.gradient
    return CorridorError(
        mean_loss=float(route_errors.mean() + loss_residuals.mean()),
        max_loss=float(max(route_errors.max(), (route_errors[indices] + loss_residuals).max())),
        gradient=gradient_error + gradient_residual * route_count / len(indices),
        exact_route_count=len(indices),
    )
