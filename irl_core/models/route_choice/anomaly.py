"""The anomaly score of a route choice, which `DetourCalibrator` turns into a detour score."""

from irl_core.utils.jit import compile_kernel

LENGTH_OFFSET_M = 500.0  # added to expected lengths, so that all short routes are comparable
LENGTH_TOLERANCE_M = 1.0  # routes whose lengths differ by less are equally long
_FULL_WEIGHT_EXTRA_FRACTION = 0.2


@compile_kernel
def compute_anomaly_score(
    surprisal: float, best_surprisal: float, extra_length_m: float, best_length_m: float
) -> float:
    """Return the statistic that `DetourCalibrator` ranks, in nats.

    It is the route's `surprisal`, whose excess over that of the least-cost route is weighted by the
    extra length. So a route that is no longer than that one scores as it does, however unusual.
    """
    extra_fraction = (extra_length_m - LENGTH_TOLERANCE_M) / (best_length_m + LENGTH_OFFSET_M)
    weight = min(max(extra_fraction / _FULL_WEIGHT_EXTRA_FRACTION, 0.0), 1.0)
    return max(best_surprisal + weight * max(surprisal - best_surprisal, 0.0), 0.0)
