"""Second derivatives of the likelihood, by forward differences of its exact gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import DivergenceError
from irl_core.training.estimation.likelihood import Constraint, Evaluation, Likelihood
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.threads import map_in_threads

_STEP_FACTORS = 1.0, -1.0, 0.1, -0.1, 0.01, -0.01, 1e-3  # tried in turn, until the sum converges
_MIN_RELATIVE_EIGENVALUE = 1e-12


class Derivatives(NamedTuple):
    """Derivatives in the free coefficients."""

    hessian: Floats  # of the Lagrangian
    route_gradients: Floats  # of each route's loss, shape (routes, free coefficients)


def compute_derivatives(
    likelihood: Likelihood,
    coefficients: Floats,
    free_indices: Ints,
    steps: Floats,
    constraints: Sequence[Constraint] = (),
    multipliers: Floats | None = None,
) -> Derivatives:
    """Return the derivatives at `coefficients`.

    Args:
        steps: An invertible matrix whose columns are the displacements of the free coefficients.
        constraints: Those that enter the Lagrangian, with their `multipliers`.
    """

    def collect_values(evaluation: Evaluation) -> Floats:
        gradient = evaluation.gradient
        if multipliers is not None:
            gradient = gradient + multipliers @ evaluation.constraints.jacobian
        return np.append(gradient[free_indices], evaluation.route_losses)

    at_start = collect_values(likelihood.evaluate(coefficients, constraints))

    def compute_difference(step: Floats) -> Floats:
        for factor in _STEP_FACTORS:
            displaced = coefficients.copy()
            displaced[free_indices] += factor * step
            try:
                evaluation = likelihood.evaluate(displaced, constraints)
            except DivergenceError:
                continue
            return (collect_values(evaluation) - at_start) / factor
        raise DivergenceError("the coefficients are too close to divergence for a derivative")

    free_count = len(free_indices)
    differences = np.reshape(
        map_in_threads(compute_difference, list(steps.T)), (free_count, len(at_start))
    ).T
    inverse_steps = np.linalg.inv(steps)
    # Symmetrised in the coordinates of the steps, where all entries have similar errors.
    curvature = steps.T @ differences[:free_count]
    hessian = inverse_steps.T @ ((curvature + curvature.T) / 2) @ inverse_steps
    return Derivatives(hessian, differences[free_count:] @ inverse_steps)


def make_positive_definite(hessian: Floats) -> Floats:
    """Return `hessian` without the non-positive eigenvalues that rounding errors leave."""
    scales = np.sqrt(np.maximum(np.abs(hessian.diagonal()), np.finfo(float).tiny ** 0.25))
    scaling = np.outer(scales, scales)
    eigenvalues, vectors = np.linalg.eigh(hessian / scaling)
    eigenvalues = np.maximum(np.abs(eigenvalues), _MIN_RELATIVE_EIGENVALUE)
    return np.asarray((vectors * eigenvalues) @ vectors.T * scaling)


def compute_whitening(hessian: Floats) -> Floats:
    """Return a matrix `W` for which `W.T @ hessian @ W` is the identity."""
    return np.linalg.inv(np.linalg.cholesky(hessian)).T.astype(float)
