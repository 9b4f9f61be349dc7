"""Minimisation of the loss over the convergent costs, by sequential quadratic programming (SQP).

The loss is convex, and so is the feasible set. A loop far from every route bounds that set, yet
changes the loss by less than its rounding error, so it must be an explicit constraint. A constraint
is added whenever a step diverges. Iterates keep a margin from each constraint, which shrinks with
the steps, since the linearised constraint is only accurate to second order. The Hessian of the
Lagrangian starts from a sample of the routes, follows BFGS updates, and is exact at the end.
"""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from irl_core.errors import DivergenceError, InputError
from irl_core.training.estimation.derivatives import (
    Derivatives,
    compute_derivatives,
    compute_whitening,
    make_positive_definite,
)
from irl_core.training.estimation.likelihood import Constraint, Evaluation, Likelihood
from irl_core.utils.arrays import Floats, Ints
from irl_core.utils.progress import ProgressEvent

_INITIAL_MARGIN = 0.1  # nats per cycle
_FINAL_MARGIN = 1e-6
_MARGIN_FACTOR = 10.0
# A decrement is the squared length of a Newton step, in standard errors.
_QUASI_NEWTON_DECREMENT = 1e-6
_EXACT_DECREMENT = 2e-5
_MAX_ITERATIONS = 400
_MIN_REFRESH_INTERVAL = 20  # iterations between two Hessians from the sample
_MAX_STEP_COST = 50.0  # nats by which one coefficient's step may change a typical route's cost
_MAX_HALVINGS = 20
_SUFFICIENT_DECREASE = 1e-4
_PENALTY_FACTOR = 1.2  # of a constraint's violation in the merit function, times its multiplier
_RELATIVE_NOISE = 1e-11  # of the loss
_DIFFERENCE_STEP = 1e-3  # standard errors
_MAX_SLACK_FRACTION = 0.01  # by which a difference step approaches a constraint
_MAX_DIFFERENCE_COST = 1e-2  # nats by which it changes a typical route's cost


class Optimum(NamedTuple):
    """A point that satisfies the Karush-Kuhn-Tucker conditions."""

    evaluation: Evaluation
    derivatives: Derivatives
    active_constraints: list[Constraint]
    active_jacobian: Floats  # shape (active constraints, free coefficients)
    iteration_count: int


class _Step(NamedTuple):
    """The solution of one quadratic subproblem."""

    direction: Floats  # in the free coefficients
    multipliers: Floats
    decrement: float


class Optimizer:
    """The state of one minimisation."""

    def __init__(
        self,
        likelihood: Likelihood,
        start: Floats,
        free_indices: Ints,
        hessian: Floats,
        scales: Floats,
    ) -> None:
        """`start` must be feasible. `hessian` and `scales` cover the free coefficients.

        A scale is a term's typical total on a route.
        """
        self._likelihood = likelihood
        self._start = start
        self._free_indices = free_indices
        self._hessian = make_positive_definite(hessian)
        self._scales = scales
        self._constraints: list[Constraint] = []
        # `start` meets these margins, so by convexity every subproblem has a solution.
        self._max_margins: list[float] = []
        self._margin = _INITIAL_MARGIN
        self._point = likelihood.evaluate(start)

    def minimize(self) -> Optimum:
        """Return the constrained minimum. Raises InputError if the search stalls before it."""
        if not len(self._free_indices):
            derivatives = Derivatives(self._hessian, np.empty((len(self._point.route_losses), 0)))
            return Optimum(self._point, derivatives, [], np.empty((0, 0)), 0)
        refresh_interval = max(_MIN_REFRESH_INTERVAL, len(self._free_indices) // 2)
        refreshed_at = 0
        failure_count = 0
        for iteration in range(_MAX_ITERATIONS):
            detail = f"step {iteration}, log-likelihood {-self._point.value:,.3f}"
            self._report(ProgressEvent("Estimating", detail=detail))
            step = self._compute_step()
            if step.decrement < _QUASI_NEWTON_DECREMENT or failure_count:
                self._report(ProgressEvent("Computing the Hessian"))
                derivatives = self._refresh_hessian(self._likelihood, step)
                refreshed_at = iteration
                step = self._compute_step()
                if step.decrement < _EXACT_DECREMENT:
                    return self._build_optimum(step, derivatives, iteration)
            elif iteration - refreshed_at >= refresh_interval:
                self._refresh_hessian(self._likelihood.sample_routes(), step)
                refreshed_at = iteration
                step = self._compute_step()
            failure_count = 0 if self._search_line(step) else failure_count + 1
            if failure_count > 1:
                break
        raise InputError(
            "the search stalled before it reached the maximum of the likelihood, so there is no "
            "estimate; leave out features that few routes have, or hold them with `fixed=...`"
        )

    def _report(self, event: ProgressEvent) -> None:
        self._likelihood.design.fitter.progress(event)

    def _compute_violations(self, point: Evaluation) -> Floats:
        return np.asarray(point.constraints.values + np.minimum(self._margin, self._max_margins))

    def _compute_step(self) -> _Step:
        """Solve the subproblem, with the smallest margin that covers its linearisation error.

        That error, times the multipliers, is at most half the decrement.
        """
        step = self._solve_subproblem()
        while self._margin > _FINAL_MARGIN and (
            step.decrement < max(self._margin * step.multipliers.sum(), _EXACT_DECREMENT)
        ):
            self._margin = max(self._margin / _MARGIN_FACTOR, _FINAL_MARGIN)
            step = self._solve_subproblem()
        return step

    def _solve_subproblem(self) -> _Step:
        """Minimise the quadratic model under the linearised constraints.

        In whitened coordinates, that is a least-distance problem, which reduces to non-negative
        least squares (Lawson and Hanson, Solving Least Squares Problems, chapter 23).
        """
        whitening = compute_whitening(self._hessian)
        gradient = whitening.T @ self._point.gradient[self._free_indices]
        jacobian = self._point.constraints.jacobian[:, self._free_indices] @ whitening
        multipliers = np.zeros(len(jacobian))
        violations = self._compute_violations(self._point) - jacobian @ gradient
        if (violations > 0).any():
            norms = np.maximum(np.linalg.norm(jacobian, axis=1), 1e-150)
            distances = violations / norms
            unit = distances.max()
            system = np.vstack([jacobian.T / norms, np.maximum(distances / unit, -1e12)])
            solution, _ = nnls(system, np.eye(len(system))[-1])
            multipliers = unit * solution / norms / max(1 - system[-1] @ solution, 1e-15)
        displacement = -gradient - multipliers @ jacobian
        return _Step(whitening @ displacement, multipliers, float(displacement @ displacement))

    def _search_line(self, step: _Step) -> bool:
        """Backtrack on an exact penalty function, or add a constraint. Return False if stalled."""
        penalties = _PENALTY_FACTOR * step.multipliers

        def compute_merit(point: Evaluation) -> float:
            return float(point.value + penalties @ np.maximum(self._compute_violations(point), 0))

        max_merit = compute_merit(self._point) + _RELATIVE_NOISE * (1 + abs(self._point.value))
        step_cost = np.abs(step.direction * self._scales).max(initial=0)
        length = _MAX_STEP_COST / max(step_cost, _MAX_STEP_COST)
        has_diverged = False
        for _ in range(_MAX_HALVINGS):
            coefficients = self._displace(length * step.direction)
            try:
                point = self._likelihood.evaluate(coefficients, self._constraints)
            except DivergenceError:
                if not has_diverged and self._add_constraint(coefficients):
                    return True
                has_diverged = True
            else:
                required_decrease = _SUFFICIENT_DECREASE * length * step.decrement
                if compute_merit(point) <= max_merit - required_decrease:
                    self._update_hessian(point, step.multipliers)
                    self._point = point
                    return True
            length /= 2
        return False

    def _displace(self, displacement: Floats) -> Floats:
        coefficients = self._point.coefficients.copy()
        coefficients[self._free_indices] += displacement
        return coefficients

    def _add_constraint(self, infeasible: Floats) -> bool:
        """Add a constraint that lies on the way to `infeasible`. Return False if none is new."""
        coefficients = self._point.coefficients
        likelihood = self._likelihood
        constraint = likelihood.find_new_constraint(coefficients, infeasible, self._constraints)
        if constraint is None:
            return False
        self._constraints.append(constraint)
        self._max_margins.append(-likelihood.compute_cycle_log_weight(self._start, constraint) / 2)
        self._margin = min(self._margin * _MARGIN_FACTOR, _INITIAL_MARGIN)
        self._point = likelihood.evaluate(coefficients, self._constraints)
        return True

    def _update_hessian(self, point: Evaluation, multipliers: Floats) -> None:
        """Apply the BFGS update with Powell's damping, for the move to `point`."""
        old_point = self._point
        jacobian_change = point.constraints.jacobian - old_point.constraints.jacobian
        change = point.gradient - old_point.gradient + multipliers @ jacobian_change
        change = change[self._free_indices]
        displacement = (point.coefficients - old_point.coefficients)[self._free_indices]
        predicted_change = self._hessian @ displacement
        predicted_curvature = displacement @ predicted_change
        if predicted_curvature <= 0:
            return
        ratio = displacement @ change / predicted_curvature
        if ratio < 0.2:
            change = predicted_change + (change - predicted_change) * 0.8 / (1 - ratio)
        self._hessian = make_positive_definite(
            self._hessian
            + np.outer(change, change) / (displacement @ change)
            - np.outer(predicted_change, predicted_change) / predicted_curvature
        )

    def _refresh_hessian(self, likelihood: Likelihood, step: _Step) -> Derivatives:
        """Replace the Hessian by differences, in directions that barely approach a constraint."""
        values, jacobian = self._point.constraints
        slack_rows = jacobian[:, self._free_indices] / (_MAX_SLACK_FRACTION * values[:, None])
        # The metric is the sum of these blocks' Gram matrices, which the SVD avoids forming.
        metric_root = np.vstack(
            [
                np.linalg.cholesky(self._hessian).T / _DIFFERENCE_STEP,
                np.diag(self._scales / _MAX_DIFFERENCE_COST),
                slack_rows,
            ]
        )
        _, singular_values, directions = np.linalg.svd(
            metric_root / self._scales, full_matrices=False
        )
        active_indices = np.flatnonzero(step.multipliers)
        derivatives = compute_derivatives(
            likelihood,
            self._point.coefficients,
            self._free_indices,
            directions.T / singular_values / self._scales[:, None],
            [self._constraints[index] for index in active_indices],
            step.multipliers[active_indices],
        )
        self._hessian = make_positive_definite(derivatives.hessian)
        return derivatives._replace(hessian=self._hessian)

    def _build_optimum(self, step: _Step, derivatives: Derivatives, iteration: int) -> Optimum:
        """Take the last Newton `step`, and describe the result."""
        active_indices = np.flatnonzero(step.multipliers)
        constraints = [self._constraints[index] for index in active_indices]
        jacobian = self._point.constraints.jacobian[np.ix_(active_indices, self._free_indices)]
        point = self._point
        with suppress(DivergenceError):
            point = self._likelihood.evaluate(self._displace(step.direction))
        return Optimum(point, derivatives, constraints, jacobian, iteration)
