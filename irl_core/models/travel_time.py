"""How long segments and routes take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from irl_core.models.duration_regression import (
    LOG_SHIFT_S,
    DurationRegression,
    get_block,
    get_slot,
    predict_median,
)
from irl_core.network.geometry import Paths, RouteExtent
from irl_core.network.network import Network
from irl_core.trips.context import PERIODS, TripContext
from irl_core.utils.arrays import Array, Floats, Indices, Ints
from irl_core.utils.compiled import interpolate, to_int64
from irl_core.utils.jit import compile_inline, compile_internal, compile_kernel

QUANTILE_LEVELS = 0.1, 0.5, 0.9
MAX_SPEED = 125 / 3.6  # in m/s; only a higher speed limit allows a learned speed above it
_ALL_SEGMENTS = slice(None)
_NO_DELAYS = np.empty(0)
_PERIOD, _HOUR, _SLOT, _BLOCK = range(4)  # the columns of `_encode_departures`

type Contexts = TripContext | Sequence[TripContext]  # of all routes, or of each


def get_period_index(context: TripContext) -> int:
    """Return the row of `TravelTimes.segment_seconds` for `context`."""
    return len(PERIODS) if context.hour is None else PERIODS.index(context.period)


class HourlyProfiles(NamedTuple):
    """Factors on segment times by hour. Segments with equal factors share a profile."""

    segment_profile: Array  # for each segment
    factors: Array  # shape (HOURS_OF_WEEK, profiles)


class PathMeasures(NamedTuple):
    """The totals and the durations of some paths."""

    length_m: Floats
    driving_s: Floats  # the sum of segment times, without delays
    quantiles_s: Floats  # of the duration, with delays; shape (QUANTILE_LEVELS, paths)


class _SegmentTimes(NamedTuple):
    """The part of `TravelTimes` that gives segment times. Absent profiles are empty."""

    seconds: Array
    hourly_factors: Floats
    profiles: HourlyProfiles


class _DurationModel(NamedTuple):
    """The part of `TravelTimes` that gives durations. An absent regression is empty."""

    regression: DurationRegression
    band_log_seconds: Floats
    band_ratios: Floats
    max_speed: float


_NO_PROFILES = HourlyProfiles(np.empty(0, np.int32), np.empty((0, 0), np.float32))
_NO_REGRESSION = DurationRegression._make(
    [
        np.empty(0),
        *np.empty((3, 0), np.float32),
        np.empty(0, np.uint8),
        *np.empty((3, 0, 0), np.float32),
    ]
)


class TravelTimes(NamedTuple):
    """Driving times by segment, and the distribution of a trip's duration given their sum."""

    segment_seconds: Array  # shape (periods + 1, segments); the last row is for an unknown time
    hourly_factors: Floats  # of the whole map, for each `TripContext.hour_of_week`
    band_log_seconds: Floats  # log(point estimate + LOG_SHIFT_S) at the median of each bin
    band_ratios: Floats  # quantiles of duration / point estimate, shape (QUANTILE_LEVELS, bins)
    profiles: HourlyProfiles | None = None  # None in a format 1 model
    regression: DurationRegression | None = None  # if None, the point estimate is the driving time

    @property
    def is_calibrated(self) -> bool:
        """Whether `band_ratios` were measured on held-out trips."""
        return bool(self.band_log_seconds.any())

    def compute_segment_seconds(
        self, context: TripContext, segments: Array | slice = _ALL_SEGMENTS
    ) -> Floats:
        """Return the seconds to drive each of `segments`; without an hour, all-day times."""
        if isinstance(segments, slice):
            segments = np.arange(self.segment_seconds.shape[1], dtype=np.int32)[segments]
        steps = np.ascontiguousarray(segments, np.int32)
        return self.compute_step_seconds([context], np.array([0, len(steps)]), steps)

    def compute_step_seconds(
        self, contexts: Sequence[TripContext], offsets: Ints, segments: Indices
    ) -> Floats:
        """Like `compute_segment_seconds`, for ragged `segments` with a context for each row."""
        departures = _encode_departures(contexts)
        return _list_step_seconds(self._get_segment_times(), departures, offsets, segments)

    def measure_paths(
        self, network: Network, context: Contexts, paths: Paths, delays_s: Floats | None = None
    ) -> PathMeasures:
        """Return the measures of `paths`. `delays_s` has a time penalty for each segment."""
        fractions = paths.compute_fractions(network)
        return self.measure_steps(
            network, context, (paths.offsets, paths.segments, fractions), delays_s
        )

    def measure_steps(
        self,
        network: Network,
        context: Contexts,
        steps: tuple[Ints, Indices, Floats],
        delays_s: Floats | None = None,
    ) -> PathMeasures:
        """Like `measure_paths`, for ragged `steps`: offsets, segments and the fractions driven."""
        rows = _measure_steps(
            self._get_segment_times(),
            self._get_duration_model(),
            _encode_departures(context),
            steps,
            (network.segments.length, _NO_DELAYS if delays_s is None else delays_s),
        )
        return PathMeasures(rows[0], rows[1], rows[2:])

    def predict_durations(
        self,
        network: Network,
        context: Contexts,
        driving_s: Floats,
        length_m: Floats,
        origins: Array,
        destinations: Array,
    ) -> Floats:
        """Return the durations of some routes in seconds, shape (QUANTILE_LEVELS, routes).

        Args:
            network: The map.
            context: The context of all routes, or of each.
            driving_s: Each route's sum of `compute_segment_seconds`. NaN gives NaN.
            length_m: Each route's length.
            origins: Each route's first segment.
            destinations: Each route's last segment.
        """
        routes = np.empty((4, len(driving_s)))
        routes[0], routes[1], routes[2], routes[3] = driving_s, length_m, origins, destinations
        return _predict_quantiles(self._get_duration_model(), _encode_departures(context), routes)

    def predict_route_durations(
        self, network: Network, context: TripContext, routes: Sequence[RouteExtent]
    ) -> Floats:
        """Return the durations of `routes` in seconds, shape (QUANTILE_LEVELS, routes)."""
        return self.measure_paths(network, context, Paths.from_extents(routes)).quantiles_s

    def predict_route_duration(
        self, network: Network, context: TripContext, segments: Array, start_m: float, end_m: float
    ) -> Floats:
        """Return the `QUANTILE_LEVELS` of one route's duration in seconds."""
        return self.predict_route_durations(network, context, [(segments, start_m, end_m)])[:, 0]

    def _get_segment_times(self) -> _SegmentTimes:
        return _SegmentTimes(
            self.segment_seconds, self.hourly_factors, self.profiles or _NO_PROFILES
        )

    def _get_duration_model(self) -> _DurationModel:
        # A format 1 model keeps its durations, which had no bound.
        max_speed = MAX_SPEED if self.profiles else math.inf
        regression = self.regression or _NO_REGRESSION
        return _DurationModel(regression, self.band_log_seconds, self.band_ratios, max_speed)


def _encode_departures(context: Contexts) -> Ints:
    """Return a row for each context: its period, its hour of the week or -1, its slot and block."""
    rows = [
        (
            get_period_index(item),
            -1 if item.hour is None else item.hour_of_week,
            get_slot(item),
            get_block(item),
        )
        for item in ([context] if isinstance(context, TripContext) else context)
    ]
    return np.array(rows, np.int64).reshape(-1, 4)


@compile_inline
def _get_seconds(times: _SegmentTimes, departure: Ints, segment: int) -> float:
    seconds = np.float64(times.seconds[departure[_PERIOD], segment])
    hour = departure[_HOUR]
    if hour >= 0:
        seconds *= times.hourly_factors[hour]
        if len(times.profiles.segment_profile):
            seconds *= times.profiles.factors[hour, times.profiles.segment_profile[segment]]
    return float(seconds)


@compile_kernel
def _list_step_seconds(
    times: _SegmentTimes, departures: Ints, offsets: Ints, segments: Indices
) -> Floats:
    seconds = np.empty(len(segments))
    for row in range(len(departures)):
        for step in range(offsets[row], offsets[row + 1]):
            if not 0 <= segments[step] < times.seconds.shape[1]:
                raise IndexError("a segment index is out of range")
            seconds[step] = _get_seconds(times, departures[row], segments[step])
    return seconds


@compile_kernel
def _measure_steps(
    times: _SegmentTimes,
    durations: _DurationModel,
    departures: Ints,
    steps: tuple[Ints, Indices, Floats],
    segment_values: tuple[Floats, Floats],
) -> Floats:
    """Return rows of lengths, driving times and each duration quantile, with a column a path."""
    offsets, segments, fractions = steps
    lengths_m, delays_s = segment_values
    rows = np.empty((2 + len(QUANTILE_LEVELS), len(offsets) - 1))
    for path in range(len(offsets) - 1):
        departure = departures[min(path, len(departures) - 1)]
        length_m = driving_s = delay_s = 0.0
        for step in range(offsets[path], offsets[path + 1]):
            length_m += fractions[step] * lengths_m[segments[step]]
            driving_s += fractions[step] * _get_seconds(times, departure, segments[step])
            delay_s += fractions[step] * delays_s[segments[step]] if len(delays_s) else 0.0
        rows[0, path] = max(length_m, 0.0)
        rows[1, path] = max(driving_s, 0.0)
        ends = to_int64(segments[offsets[path]]), to_int64(segments[offsets[path + 1] - 1])
        _write_quantiles(durations, departure, (rows[1, path], rows[0, path]), ends, rows[2:, path])
        for row in range(2, len(rows)):
            rows[row, path] += delay_s
    return rows


@compile_kernel
def _predict_quantiles(durations: _DurationModel, departures: Ints, routes: Floats) -> Floats:
    """`routes` has rows of driving times, lengths, first segments and last segments."""
    quantiles_s = np.empty((len(QUANTILE_LEVELS), routes.shape[1]))
    for route in range(routes.shape[1]):
        departure = departures[min(route, len(departures) - 1)]
        totals = routes[0, route], routes[1, route]
        ends = to_int64(routes[2, route]), to_int64(routes[3, route])
        _write_quantiles(durations, departure, totals, ends, quantiles_s[:, route])
    return quantiles_s


@compile_internal
def _write_quantiles(
    durations: _DurationModel,
    departure: Ints,
    totals: tuple[float, float],
    end_segments: tuple[int, int],
    quantiles_s: Floats,
) -> None:
    """Write the `QUANTILE_LEVELS` around a route's point estimate. See `predict_median`."""
    driving_s, length_m = totals
    estimate_s = driving_s
    if len(durations.regression.coefficients):
        indices = departure[_SLOT], departure[_BLOCK]
        estimate_s = predict_median(durations.regression, indices, totals, end_segments)
    log_seconds = math.log(estimate_s + LOG_SHIFT_S)
    min_s = min(length_m / durations.max_speed, driving_s)
    for level in range(len(quantiles_s)):
        ratios = durations.band_ratios[level]
        seconds = estimate_s * interpolate(log_seconds, durations.band_log_seconds, ratios)
        quantiles_s[level] = min_s if seconds < min_s else seconds  # NaN stays NaN
