"""The training window: the period whose trips a store keeps."""

import numpy as np

from irl_core.utils.arrays import Ints

_DAY_S = 86_400
_EXPIRED_TRIP_WEIGHT = 0.25
_MIN_WINDOW_FRACTION = 0.5  # of the trips of the fullest window


def compute_window_start(departures: Ints, window_days: float, now: float) -> float:
    """Return the Unix time before which trips expire. A departure of 0 is unknown.

    The window ends at the newest trips rather than `now`, since the data may be years old. A few
    trips with a wrong date must not move it, and expiry can't be undone. So its end is the
    departure `t`, at most a day after `now`, that maximises

        count(departure <= t) - _EXPIRED_TRIP_WEIGHT * count(departure < t - window)

    among the windows that hold at least half as many trips as the fullest one. Later trips are
    kept, and move the window as soon as enough others join them.
    """
    times = np.sort(departures[(departures != 0) & (departures < now + _DAY_S)])
    if not len(times):
        return 0.0
    starts = times - window_days * _DAY_S
    reached_counts = times.searchsorted(times, "right")
    expired_counts = times.searchsorted(starts)
    window_counts = reached_counts - expired_counts
    scores = reached_counts - _EXPIRED_TRIP_WEIGHT * expired_counts
    is_eligible = window_counts >= _MIN_WINDOW_FRACTION * window_counts.max()
    return float(starts[np.argmax(np.where(is_eligible, scores, -np.inf))])
