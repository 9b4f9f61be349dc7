"""Which coefficients the routes can determine, and a feasible point from which to search."""

from collections.abc import Mapping

import numpy as np

from irl_core.errors import DivergenceError, InputError
from irl_core.training.convergence import raise_until_convergent
from irl_core.training.estimation.derivatives import compute_derivatives
from irl_core.training.estimation.likelihood import Likelihood
from irl_core.utils.arrays import Floats, Ints

_COLLINEARITY_TOLERANCE = 1e-6  # the fraction of a feature's variance that others leave unexplained
_DIFFERENCE_STEP = 1e-3  # nats on a typical route
_INTERIOR_FACTOR = 0.9  # a start converges even if its free coefficients are scaled by this


class Identification:
    """A feasible start, and for each coefficient that is not estimated, the reason.

    Attributes:
        coefficients: The start, shape (terms,).
        notes: The reasons, by term name.
        scales: Each term's mean absolute total over the routes that have it, or 0.
        hessian: An estimate of the Hessian in the free coefficients, at the start.
    """

    def __init__(self, likelihood: Likelihood, start: Floats, notes: Mapping[str, str]) -> None:
        """Hold the terms in `notes` at `start`. Raises InputError if no costs converge."""
        self._likelihood = likelihood
        self._names = [term.name for term in likelihood.design.terms]
        self.coefficients = start.copy()
        self.notes = dict(notes)
        totals = likelihood.observed_totals
        self.scales: Floats = np.abs(totals).sum(axis=0) / np.maximum((totals != 0).sum(axis=0), 1)
        for name, scale in zip(self._names, self.scales, strict=True):
            if not scale:
                self.notes.setdefault(name, "on no route, so held at its usual value")
        self.coefficients = self.make_feasible(self.coefficients)

        free_totals = totals[:, self.free_indices]
        self._hold_collinear_terms(free_totals.T @ free_totals)
        sample = likelihood.sample_routes()
        hessian = self._compute_hessian(sample)
        if sample is not likelihood and self._find_collinear_terms(hessian):
            hessian = self._compute_hessian(likelihood)
        self.hessian = self._hold_collinear_terms(hessian)

    @property
    def free_indices(self) -> Ints:
        return np.flatnonzero([name not in self.notes for name in self._names])

    def make_feasible(self, coefficients: Floats) -> Floats:
        """Raise the free coefficients of non-negative terms until the costs converge with room.

        Raises:
            InputError: No such increase helps.
        """
        likelihood = self._likelihood
        free_indices = self.free_indices
        is_non_negative = (likelihood.observed_totals[:, free_indices] >= 0).all(axis=0)
        direction = np.zeros(len(coefficients))
        direction[free_indices] = is_non_negative / self.scales[free_indices]
        # Each corridor can diverge on its own, whereas routes that share costs converge together.
        sample = likelihood if likelihood.corridor_batches else likelihood.sample_routes()

        def try_increase(increase: float) -> Floats:
            raised = coefficients + increase * direction
            scaled = raised.copy()
            scaled[free_indices] *= _INTERIOR_FACTOR
            sample.evaluate(scaled)
            sample.evaluate(raised)
            return raised

        try:
            return raise_until_convergent(try_increase)
        except DivergenceError:
            raise InputError(
                "with these features some loop costs nothing, so no distribution exists; "
                "add one that every loop has, such as `segment` or `travel_time`"
            ) from None

    def _compute_hessian(self, likelihood: Likelihood) -> Floats:
        free_indices = self.free_indices
        steps = np.diag(_DIFFERENCE_STEP / self.scales[free_indices])
        return compute_derivatives(likelihood, self.coefficients, free_indices, steps).hessian

    def _find_collinear_terms(self, gram_matrix: Floats) -> dict[int, Floats]:
        """Return, by row, the regression of each free term that is a combination of earlier ones.

        Negligible entries of a regression are zero.
        """
        basis: list[int] = []
        regressions = {}
        for row, index in enumerate(self.free_indices):
            regression = np.linalg.solve(gram_matrix[np.ix_(basis, basis)], gram_matrix[basis, row])
            variance = gram_matrix[row, row]
            rounding_error = 1e-9 * (self._likelihood.observed_totals[:, index] ** 2).sum()
            tolerance = max(_COLLINEARITY_TOLERANCE * variance, rounding_error)
            if variance - regression @ gram_matrix[basis, row] > tolerance:
                basis.append(row)
                continue
            is_involved = regression**2 * gram_matrix[basis, basis] > tolerance
            regressions[row] = np.zeros(len(gram_matrix))
            regressions[row][basis] = regression * is_involved
        return regressions

    def _hold_collinear_terms(self, gram_matrix: Floats) -> Floats:
        """Hold at 0 each free term that is a combination of earlier ones.

        Returns:
            `gram_matrix`, which has a row for each free coefficient, without those now held.
        """
        free_indices = self.free_indices
        regressions = self._find_collinear_terms(gram_matrix)
        for row, regression in regressions.items():
            index = free_indices[row]
            reason = "is the same on all routes of a pair"
            if names := [self._names[other] for other in free_indices[regression != 0]]:
                reason = f"can't be told apart from {', '.join(names)}"
            self.notes[self._names[index]] = f"{reason}, so held at 0"
            self.coefficients[free_indices] += regression * self.coefficients[index]
            self.coefficients[index] = 0
        if regressions:
            self.coefficients = self.make_feasible(self.coefficients)
        rows = [row for row in range(len(free_indices)) if row not in regressions]
        return gram_matrix[np.ix_(rows, rows)]
