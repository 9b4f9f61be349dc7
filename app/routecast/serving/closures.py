"""Route models under the operator's closures and a request's avoided segments."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.closures import Closures, apply_closures
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.trips.context import TripContext
from irl_core.trips.routes import Routes
from irl_core.utils.arrays import Floats
from irl_core.utils.cancellation import check_cancellation, declare_long_step
from routecast.serving.closure_table import ClosureTable, read_closures

__all__ = ["ClosureCache", "compute_delays", "read_closures"]

_CACHE_SIZE = 2  # an entry with many closures takes as much memory as the model's factors
_MAX_SMALL_AVOID_SEGMENTS = 16  # so few change a small part of the factors
_LOCK_POLL_INTERVAL_S = 0.01


class _ClosureState(NamedTuple):
    """The effect of one set of active rows."""

    active_rows: tuple[int, ...]
    route_models: list[RouteModel]  # for each context class
    closed_count: int  # of segments
    penalised_count: int


class _LruCache[Value]:
    """The `_CACHE_SIZE` most recently used values. A hit never waits for another's computation."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Value] = {}  # the most recently used is last
        self._lock = threading.Lock()

    def get_or_compute(
        self, key: Hashable, compute_value: Callable[[], Value], exclusion: threading.Lock | None
    ) -> Value:
        """On a miss, which is a long step, call `compute_value` while holding `exclusion`."""
        value = self._get(key)
        if value is not None:
            return value
        declare_long_step()
        with nullcontext() if exclusion is None else _acquire_cancellably(exclusion):
            value = self._get(key)  # another thread may have computed it meanwhile
            if value is None:
                value = compute_value()
                self._put(key, value)
        return value

    def _get(self, key: Hashable) -> Value | None:
        with self._lock:
            value = self._values.pop(key, None)
            if value is not None:
                self._values[key] = value
            return value

    def _put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            self._values[key] = value
            if len(self._values) > _CACHE_SIZE:
                del self._values[next(iter(self._values))]


@contextmanager
def _acquire_cancellably(lock: threading.Lock) -> Iterator[None]:
    while not lock.acquire(timeout=_LOCK_POLL_INTERVAL_S):
        check_cancellation()
    try:
        yield
    finally:
        lock.release()


class ClosureCache:
    """Factorises the route models for each set of closures on first use. Thread-safe.

    The closures that are active now are always kept. The two most recently used other sets of
    active rows, and the two most recent sets of avoided segments, are cached.
    """

    def __init__(self, model: FleetModel, closures: ClosureTable | None = None) -> None:
        """Raises InputError if a `from` or `until` time is invalid."""
        self._model = model
        self._closures = closures
        self._starts: Floats = np.empty(0)
        self._ends: Floats = np.empty(0)
        self._unknown_summary: dict[str, Any] = {"unknown": 0}
        if closures is not None:
            self._starts, self._ends = closures.parse_periods(model.time_zone)
            self._unknown_summary = _summarize_unknown_ids(model, closures)
        times = np.unique([self._starts, self._ends])
        self._change_times = times[np.isfinite(times)]

        self._states = _LruCache[_ClosureState]()
        self._avoiding_models = _LruCache[RouteModel]()
        # Large factorisations run one at a time, to bound peak memory.
        self._factorisation_lock = threading.Lock()

        now = time.time()
        self._current = (
            self._find_period(now),
            _build_state(model, closures, self._find_active_rows(now)),
        )

    @property
    def summary(self) -> dict[str, Any]:
        """The numbers of segments that are closed and penalised now, and of unknown ids."""
        counts = self.count_segments()
        if len(self._change_times):
            counts["scheduled"] = int((self._starts > time.time()).sum())
        return counts | self._unknown_summary

    def count_segments(self, timestamp: float = math.nan) -> dict[str, int]:
        """Return the numbers of `closed` and `penalised` segments at a Unix time, or now."""
        state = self._get_state(timestamp)
        return {"closed": state.closed_count, "penalised": state.penalised_count}

    def update_current(self) -> None:
        """Factorise the closures that are active now, if a `from` or `until` time has passed."""
        self._get_state(math.nan)

    def get_request_model(
        self, context: TripContext, avoid: Sequence[str] = (), timestamp: float = math.nan
    ) -> RouteModel:
        """Return the route model for `context`, with the segment ids in `avoid` closed.

        `timestamp` is the Unix time at which `from` and `until` are evaluated. NaN means now.

        Raises:
            NoSegmentError: An id in `avoid` is not on the map.
        """
        state = self._get_state(timestamp)
        class_index = self._model.route_choice.find_class(context)
        route_model = state.route_models[class_index]
        if not avoid:
            return route_model
        segments = np.unique(self._model.network.find_segments(avoid))
        return self._avoiding_models.get_or_compute(
            (state.active_rows, class_index, segments.tobytes()),
            lambda: apply_closures([route_model], Closures.from_segments(segments))[0],
            self._factorisation_lock if len(segments) > _MAX_SMALL_AVOID_SEGMENTS else None,
        )

    def get_trip_model(
        self, context: TripContext, driven: Routes, timestamp: float = math.nan
    ) -> RouteModel:
        """Return the route model for a trip, without closures if `driven` uses a closed road."""
        route_model = self.get_request_model(context, timestamp=timestamp)
        if route_model.closed is not None and route_model.closed[driven.segment].any():
            return route_model.without_closures or route_model
        return route_model

    def _get_state(self, timestamp: float) -> _ClosureState:
        current_period, current_state = self._current
        if not len(self._change_times):
            return current_state
        now = time.time()
        if math.isnan(timestamp):
            timestamp = now
        period = self._find_period(timestamp)
        if period == current_period:
            return current_state
        active_rows = self._find_active_rows(timestamp)
        state = current_state
        if active_rows != current_state.active_rows:
            state = self._states.get_or_compute(
                active_rows,
                lambda: _build_state(self._model, self._closures, active_rows),
                self._factorisation_lock,
            )
        if period == self._find_period(now):
            self._current = period, state
        return state

    def _find_period(self, timestamp: float) -> int:
        """Return the index of the interval between change times that holds `timestamp`."""
        return int(self._change_times.searchsorted(timestamp, "right"))

    def _find_active_rows(self, timestamp: float) -> tuple[int, ...]:
        is_active = (self._starts <= timestamp) & (timestamp < self._ends)
        return tuple(np.flatnonzero(is_active).tolist())


def compute_delays(model: FleetModel, route_model: RouteModel) -> Floats | None:
    """Return each segment's time penalty under `route_model` in seconds, or None if all are 0."""
    original = route_model.without_closures
    if original is None or original.costs.segment is route_model.costs.segment:
        return None
    extra_nats = route_model.costs.segment - original.costs.segment
    if not extra_nats.any():
        return None
    return np.asarray(extra_nats / model.metadata.nats_per_second)


def _build_state(
    model: FleetModel, closures: ClosureTable | None, active_rows: tuple[int, ...]
) -> _ClosureState:
    """Apply the active rows. A segment that several rows name gets the largest penalty."""
    route_models = model.route_choice.models
    if closures is None or not active_rows:
        return _ClosureState(active_rows, route_models, closed_count=0, penalised_count=0)
    penalties_s = closures.compute_segment_penalties(model.network, np.array(active_rows))
    segments = np.flatnonzero(penalties_s >= 0).astype(np.int32)
    route_models = apply_closures(
        route_models, Closures(segments, penalties_s[segments]), model.metadata.nats_per_second
    )
    closed_count = int(np.isposinf(penalties_s).sum())
    return _ClosureState(active_rows, route_models, closed_count, len(segments) - closed_count)


def _summarize_unknown_ids(model: FleetModel, closures: ClosureTable) -> dict[str, Any]:
    """Count the rows, active or not, whose id is not on the map."""
    joins = [join for _, join in closures.join_rows(model.network, np.arange(closures.row_count))]
    return {
        "unknown": sum(join.unknown for join in joins),
        "unknown_examples": [example for join in joins for example in join.examples],
    }
