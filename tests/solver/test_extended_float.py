import numba
import numpy as np
import pytest

from irl_core.solver import extended_float
from irl_core.solver.extended_float import from_log, to_log


@numba.njit
def run_row_operations(logs, log_multiplier, max_product):
    """Return the logarithms of `x · y` and of `y + x · multiplier`, for the rows x, y of `logs`."""
    x = np.empty(logs.shape[1], np.int64)
    y = np.empty(logs.shape[1], np.int64)
    for i in range(len(x)):
        x[i] = from_log(logs[0, i], max_product)
        y[i] = from_log(logs[1, i], max_product)
    dot_product = extended_float.compute_dot_product(x, 0, y, 0, len(x), max_product)
    multiplier = from_log(log_multiplier, max_product)
    extended_float.add_scaled_row(y, 0, x, 0, len(x), multiplier, max_product)
    for i in range(len(y)):
        logs[1, i] = to_log(y[i], max_product)
    return to_log(dot_product, max_product), logs[1]


@pytest.mark.parametrize("max_product", [False, True])
@pytest.mark.parametrize("log_scale", [1, 500, 20_000])
def test_row_operations_equal_arithmetic_on_logarithms(log_scale, max_product):
    add_logs = np.maximum if max_product else np.logaddexp
    rng = np.random.default_rng(log_scale)
    for zero_fraction in np.linspace(0, 1, 200):
        logs = rng.normal(0, log_scale, (2, 16))
        logs[rng.random(logs.shape) < zero_fraction] = -np.inf
        log_multiplier = rng.normal(0, log_scale)
        dot_product, row = run_row_operations(logs.copy(), log_multiplier, max_product)
        tolerances = {"atol": 1e-11, "rtol": 1e-14}
        np.testing.assert_allclose(dot_product, add_logs.reduce(logs.sum(axis=0)), **tolerances)
        np.testing.assert_allclose(row, add_logs(logs[1], logs[0] + log_multiplier), **tolerances)
