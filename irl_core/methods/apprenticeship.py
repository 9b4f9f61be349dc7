"""Apprenticeship learning (Abbeel and Ng, 2004): match the expert's feature expectations."""

import numpy as np
from scipy.optimize import nnls

from irl_core.methods.constraint_generation import run_constraint_generation
from irl_core.problem import Learned, Problem, StepCallback
from irl_core.utils.arrays import Floats

# The weight, in the least-squares problem, of the equation that mixture weights sum to 1.
_SIMPLEX_PENALTY = 1e3


def learn_by_max_margin(
    problem: Problem, rng: np.random.Generator, progress: StepCallback
) -> Learned:
    """Return linear costs by the max-margin algorithm, solved through its dual.

    The weights with the largest margin over all plans so far point from the expert's feature
    expectations to the nearest point in the convex hull of the plans'.
    """

    def propose_weights(feature_differences: Floats, nonnegative: bool) -> Floats:
        nearest_point = _find_min_norm_point(feature_differences, nonnegative)
        return _project_weights(nearest_point, nonnegative)

    return run_constraint_generation(problem, rng, progress, propose_weights)


def learn_by_projection(
    problem: Problem, rng: np.random.Generator, progress: StepCallback
) -> Learned:
    """Return linear costs by the projection algorithm.

    It searches only the line segment from the previous nearest point to the newest plan.
    """
    nearest_point: Floats | None = None

    def propose_weights(feature_differences: Floats, nonnegative: bool) -> Floats:
        nonlocal nearest_point
        vertices = feature_differences[-1:]
        if nearest_point is not None:
            vertices = np.vstack([nearest_point, vertices])
        nearest_point = _find_min_norm_point(vertices, nonnegative)
        return _project_weights(nearest_point, nonnegative)

    return run_constraint_generation(problem, rng, progress, propose_weights)


def _find_min_norm_point(vertices: Floats, nonnegative: bool) -> Floats:
    """Return the point nearest the origin in the convex hull of `vertices`, (points, features).

    If the cost weights are `nonnegative`, a plan may have less of a feature than the expert. Slack
    variables then remove negative coordinates from the norm.
    """
    vertex_count, feature_count = vertices.shape
    matrix = np.vstack([vertices.T, np.full(vertex_count, _SIMPLEX_PENALTY)])
    if nonnegative:
        matrix = np.hstack([matrix, np.eye(feature_count + 1, feature_count)])
    target = np.append(np.zeros(feature_count), _SIMPLEX_PENALTY)
    solution, _ = nnls(matrix, target, maxiter=10_000)
    mixture_weights = solution[:vertex_count]
    return np.asarray(mixture_weights @ vertices / mixture_weights.sum())


def _project_weights(weights: Floats, nonnegative: bool) -> Floats:
    return np.maximum(weights, 0) if nonnegative else weights
