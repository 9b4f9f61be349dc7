"""L-BFGS with a backtracking line search, for a loss that is infinite outside a feasible set.

SciPy's line search stalls on such a loss.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from irl_core.utils.arrays import Floats

# Maps the parameters to the value of the loss and its gradient.
Loss = Callable[[Floats], tuple[float, Floats]]
# Multiplies a vector by a symmetric positive definite approximation of the inverse Hessian.
Preconditioner = Callable[[Floats], Floats]

_HISTORY_SIZE = 12
_CONVERGENCE_WINDOW = 5  # the number of steps over which the decrease is averaged
_ARMIJO_CONSTANT = 1e-4
_BACKTRACKING_FACTOR = 0.4
_MAX_BACKTRACKS = 40


class MinimizationResult(NamedTuple):
    """The result of `run_lbfgs`.

    Attributes:
        parameters: (parameters,) The last iterate.
        losses: The loss at the start and after each step.
        evaluation_count: The number of calls to the loss.
        converged: Whether the tolerance was met.
    """

    parameters: Floats
    losses: list[float]
    evaluation_count: int
    converged: bool


class _CorrectionPair(NamedTuple):
    """One step's curvature information.

    Attributes:
        step: (parameters,) `s`, the change of the parameters.
        gradient_change: (parameters,) `y`, the change of the gradient.
        curvature: `s · y`.
    """

    step: Floats
    gradient_change: Floats
    curvature: float


def run_lbfgs(
    loss: Loss,
    initial_parameters: Floats,
    *,
    tolerance: float,
    max_steps: int,
    on_step: Callable[[int, float], None] | None = None,
    preconditioner: Preconditioner | None = None,
    min_predicted_decrease: float = 0.0,
    initial_loss: tuple[float, Floats] | None = None,
) -> MinimizationResult:
    """Return the minimiser of `loss`.

    Args:
        loss: The function to minimise. See `get_infeasible_loss`.
        initial_parameters: (parameters,) A point at which the loss is finite.
        tolerance: The search has converged when the mean decrease per step falls below this.
        max_steps: The limit on the number of steps.
        on_step: Called after each step, with its one-based number and the loss.
        preconditioner: The initial inverse Hessian. Without one, `loss` should have a
            curvature of about 1 in each parameter.
        min_predicted_decrease: The search has also converged when the quadratic model predicts
            a smaller decrease for the next step. This needs an accurate `preconditioner`.
        initial_loss: `loss(initial_parameters)`, if the caller has computed it.
    """
    parameters = initial_parameters
    value, gradient = initial_loss or loss(parameters)
    losses = [value]
    evaluation_count = 1
    history: deque[_CorrectionPair] = deque(maxlen=_HISTORY_SIZE)
    while len(losses) <= max_steps:
        direction = _compute_direction(gradient, history, preconditioner or np.copy)
        directional_derivative = _compute_dot_product(gradient, direction)
        if abs(directional_derivative) / 2 <= min_predicted_decrease:
            return MinimizationResult(parameters, losses, evaluation_count, converged=True)
        step_size = 1.0
        if not history and not preconditioner:
            step_size = 1 / max(np.abs(direction).max(), 1.0)
        for _ in range(_MAX_BACKTRACKS):
            new_parameters = parameters + step_size * direction
            new_value, new_gradient = loss(new_parameters)
            evaluation_count += 1
            if new_value <= value + _ARMIJO_CONSTANT * step_size * directional_derivative:
                break
            step_size *= _BACKTRACKING_FACTOR
        else:
            # Either the Hessian approximation is bad, or any decrease is below rounding error.
            if history:
                history.clear()
                continue
            converged = -directional_derivative < tolerance
            return MinimizationResult(parameters, losses, evaluation_count, converged)

        step = step_size * direction
        gradient_change = new_gradient - gradient
        curvature = _compute_dot_product(step, gradient_change)
        # The recursion divides by both products, and the second can underflow.
        if curvature > 0 and _compute_dot_product(gradient_change, gradient_change) > 0:
            history.append(_CorrectionPair(step, gradient_change, curvature))
        parameters = new_parameters
        value = new_value
        gradient = new_gradient
        losses.append(value)
        if on_step:
            on_step(len(losses) - 1, value)
        if len(losses) > _CONVERGENCE_WINDOW:
            decrease = losses[-1 - _CONVERGENCE_WINDOW] - value
            if decrease < _CONVERGENCE_WINDOW * tolerance:
                return MinimizationResult(parameters, losses, evaluation_count, converged=True)
    return MinimizationResult(parameters, losses, evaluation_count, converged=False)


def run_preconditioned_lbfgs(
    loss: Loss,
    initial_parameters: Floats,
    scale: Floats,
    *,
    tolerance: float,
    max_steps: int,
    on_step: Callable[[int, float], None] | None = None,
) -> MinimizationResult:
    """Return the minimiser of `loss`, searching in `(parameters − initial_parameters) / scale`.

    `scale`, shape (parameters,), is the diagonal preconditioner. `loss` and the result use the
    original parameters.
    """

    def compute_scaled_loss(scaled_step: Floats) -> tuple[float, Floats]:
        value, gradient = loss(initial_parameters + scale * scaled_step)
        return value, scale * gradient

    result = run_lbfgs(
        compute_scaled_loss,
        np.zeros(len(initial_parameters)),
        tolerance=tolerance,
        max_steps=max_steps,
        on_step=on_step,
    )
    return result._replace(parameters=initial_parameters + scale * result.parameters)


def get_infeasible_loss(parameters: Floats) -> tuple[float, Floats]:
    """Return the value and the gradient that a `Loss` reports outside its feasible set."""
    return math.inf, np.zeros_like(parameters)


def _compute_dot_product(left: Floats, right: Floats) -> float:
    # This avoids BLAS, whose idle threads would spin on the cores that the loss needs.
    return float(np.einsum("i,i", left, right))


def _compute_direction(
    gradient: Floats, history: deque[_CorrectionPair], preconditioner: Preconditioner
) -> Floats:
    """Return the quasi-Newton direction `−H · gradient`, by the two-loop recursion."""
    direction = -gradient
    alphas = []
    for step, gradient_change, curvature in reversed(history):
        alpha = _compute_dot_product(step, direction) / curvature
        direction -= alpha * gradient_change
        alphas.append(alpha)
    direction = preconditioner(direction)
    if history:
        _, gradient_change, curvature = history[-1]
        direction *= curvature / _compute_dot_product(
            gradient_change, preconditioner(gradient_change)
        )
    for step, gradient_change, curvature in history:
        beta = _compute_dot_product(gradient_change, direction) / curvature
        direction += (alphas.pop() - beta) * step
    return direction
