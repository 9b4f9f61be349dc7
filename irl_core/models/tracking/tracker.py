"""The step from vehicles' tokens and new fixes to their next tokens and their routes so far."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from irl_core.errors import InputError
from irl_core.matching.matcher import Matcher
from irl_core.matching.noise import OFF_ROAD_NOISE_M
from irl_core.matching.online.decoder import advance_tracks
from irl_core.matching.online.route_summary import RouteMeasures
from irl_core.matching.online.state import (
    PENDING_FIX_DTYPE,
    CurrentMatches,
    Tracks,
    put_rows,
    take_rows,
)
from irl_core.models.destination.prefix_summary import LOOKBACK_DISTANCES_M, LOOKBACK_DURATIONS_S
from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.mixture import RouteModel
from irl_core.models.tracking.map_keys import MapKeys, project_points
from irl_core.models.tracking.model_changes import (
    has_closed_segment,
    mark_closed_steps,
    rebase_costs,
    record_cost_scale,
)
from irl_core.models.tracking.tokens import decode_tokens, encode_tokens
from irl_core.models.travel_time import TravelTimes, get_period_index
from irl_core.trips.context import HOURS_OF_WEEK, TripContext
from irl_core.trips.traces import Fixes
from irl_core.utils.arrays import Array, Bools, Floats, Ints, compute_row_indices, take_ragged
from irl_core.utils.cancellation import check_cancellation

_NO_FIXES = np.empty(0, PENDING_FIX_DTYPE)


class FleetUpdate(NamedTuple):
    """Some vehicles' states, and their new fixes in time order."""

    tracks: Tracks
    fixes: Array  # `PENDING_FIX_DTYPE`
    fix_offsets: Ints  # vehicle `i` has `fixes[fix_offsets[i]:fix_offsets[i + 1]]`

    def take(self, rows: Ints) -> FleetUpdate:
        """Return a copy that has only the vehicles `rows`."""
        fix_offsets, indices = take_ragged(self.fix_offsets, rows)
        return FleetUpdate(take_rows(self.tracks, rows), self.fixes[indices], fix_offsets)

    def find_latest_times(self) -> Floats:
        """Return the time of each vehicle's latest fix, new or not, or NaN."""
        has_fixes = self.tracks.headers["pending_count"] > 0
        times = np.where(has_fixes, self.tracks.get_recent_fixes()["time"], math.nan)
        np.fmax.at(times, compute_row_indices(self.fix_offsets), self.fixes["time"])
        return times


class TrackedTrips(NamedTuple):
    """The trips after an update."""

    tracks: Tracks
    matches: CurrentMatches
    route_models: list[RouteModel]  # without closures for a trip that has used a closed road

    def take(self, rows: Ints) -> TrackedTrips:
        """Return a copy that has only the vehicles `rows`."""
        route_models = [self.route_models[row] for row in rows]
        return TrackedTrips(
            take_rows(self.tracks, rows), take_rows(self.matches, rows), route_models
        )


class Tracker:
    """Advances vehicles under one model. It keeps nothing about them, and is thread-safe."""

    def __init__(self, model: FleetModel, matcher: Matcher) -> None:
        self._model = model
        self._matcher = matcher
        self._map_keys = MapKeys(model.network)
        self._time_tables = _build_time_tables(model.travel_times)

    def read_update(
        self, tokens: Sequence[str | None], fixes: Fixes, fix_offsets: Ints
    ) -> tuple[FleetUpdate, dict[int, InputError]]:
        """Return the update, and the error of each row whose token is invalid.

        A token of None starts a trip, and requires a fix. A vehicle's fixes are sorted by time,
        unless one has none.
        """
        tracks, centres, errors = decode_tokens(tokens)
        self._map_keys.import_tracks(tracks, centres)
        records = np.empty(len(fixes.lat), PENDING_FIX_DTYPE)
        records["x"], records["y"] = project_points(self._model.network, fixes.lat, fixes.lon)
        records["time"] = fixes.time
        records["accuracy"] = fixes.accuracy
        records["heading"] = fixes.heading
        fix_rows = compute_row_indices(fix_offsets)
        is_untimed = np.zeros(len(tokens), bool)
        is_untimed[fix_rows[np.isnan(fixes.time)]] = True
        records = records[np.lexsort((np.where(is_untimed[fix_rows], 0, fixes.time), fix_rows))]
        new_rows = np.flatnonzero([token is None for token in tokens])
        tracks.headers["start_time"][new_rows] = records["time"][fix_offsets[new_rows]]
        return FleetUpdate(tracks, records, fix_offsets), errors

    def write_tokens(self, tracks: Tracks) -> list[str]:
        """Return a token for each of `tracks`."""
        return encode_tokens(self._map_keys.export_tracks(tracks), self._model.network.projection)

    def advance(
        self,
        update: FleetUpdate,
        contexts: Sequence[TripContext],
        route_models: Sequence[RouteModel],
    ) -> TrackedTrips:
        """Match the new fixes, given each vehicle's context and its route model with closures.

        The tracks of `update` are overwritten.
        """
        tracks = update.tracks
        tracks.headers["period_index"] = [get_period_index(context) for context in contexts]
        tracks.headers["hour_index"] = [
            HOURS_OF_WEEK if context.hour is None else context.hour_of_week for context in contexts
        ]
        for route_model, rows in group_by_model(route_models):
            mark_closed_steps(route_model, tracks, rows)
        route_models = _select_route_models(route_models, tracks.routes[:, 0]["has_closed_step"])

        matches = CurrentMatches.allocate(len(contexts))
        for route_model, rows in group_by_model(route_models):
            group_tracks, group_matches = self._advance_group(route_model, update.take(rows))
            put_rows(tracks, rows, group_tracks)
            put_rows(matches, rows, group_matches)
        route_models = _select_route_models(route_models, matches.routes["has_closed_step"])
        return TrackedTrips(tracks, matches, route_models)

    def _advance_group(
        self, route_model: RouteModel, update: FleetUpdate
    ) -> tuple[Tracks, CurrentMatches]:
        """Advance vehicles that share `route_model`."""
        measures = self._build_measures(route_model)
        rebase_costs(route_model, update.tracks)
        tracks, matches = advance_tracks(self._matcher, measures, *update, self._model.gps_noise_m)
        record_cost_scale(route_model, tracks)

        unmatched = np.flatnonzero(matches.routes["step_count"] == 0)
        if len(unmatched):  # this match is not saved, so it cannot distort the rest of the trip
            no_offsets = np.zeros(len(unmatched) + 1, np.int64)
            off_road = FleetUpdate(take_rows(tracks, unmatched), _NO_FIXES, no_offsets)
            _, wide_matches = advance_tracks(self._matcher, measures, *off_road, OFF_ROAD_NOISE_M)
            wide_matches.outcomes["ignored_count"] = matches.outcomes["ignored_count"][unmatched]
            put_rows(matches, unmatched, wide_matches)
        matches.routes["has_closed_step"] |= has_closed_segment(route_model, matches.routes)
        return tracks, matches

    def _build_measures(self, route_model: RouteModel) -> RouteMeasures:
        components = route_model.components
        open_components = (route_model.without_closures or route_model).components
        return RouteMeasures(
            route_model.network.turns,
            (components[0].costs.turn, components[-1].costs.turn),
            (open_components[0].costs.turn, open_components[-1].costs.turn),
            route_model.costs.segment,
            *self._time_tables,
            float(max(LOOKBACK_DISTANCES_M)),
            float(max(LOOKBACK_DURATIONS_S)),
        )


def group_by_model(route_models: Sequence[RouteModel]) -> Iterator[tuple[RouteModel, Ints]]:
    """Yield each distinct one of `route_models`, with the indices at which it occurs."""
    groups: dict[int, list[int]] = {}
    for index, route_model in enumerate(route_models):
        groups.setdefault(id(route_model), []).append(index)
    for indices in groups.values():
        check_cancellation()
        yield route_models[indices[0]], np.array(indices)


def _build_time_tables(times: TravelTimes) -> tuple[Array, Array, Floats]:
    """Return the tables of `RouteMeasures`. The last row of factors is for an unknown hour."""
    factors = times.hourly_factors[:, None]
    segment_profile = np.zeros(times.segment_seconds.shape[1], np.int32)
    if times.profiles is not None:
        factors = factors * times.profiles.factors
        segment_profile = times.profiles.segment_profile.astype(np.int32)
    factors = np.vstack([factors, np.ones(factors.shape[1])])
    return np.ascontiguousarray(times.segment_seconds, np.float32), segment_profile, factors


def _select_route_models(route_models: Sequence[RouteModel], is_open: Bools) -> list[RouteModel]:
    """Return `route_models`, without their closures where `is_open`."""
    return [
        (route_model.without_closures or route_model) if flag else route_model
        for route_model, flag in zip(route_models, is_open.tolist(), strict=True)
    ]
