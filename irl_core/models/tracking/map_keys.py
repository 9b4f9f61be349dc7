"""Conversion of tracks between one map's indices and keys that hold on any map.

A token may have been written on an earlier map. Its steps that no longer exist are dropped, and the
ends of its routes are moved to the closest road in the same direction.
"""

from contextlib import suppress

import numpy as np

from irl_core.errors import NoSegmentError
from irl_core.matching.matcher import project_fixes
from irl_core.matching.online.checkpoint import CHECKPOINT_INDEX
from irl_core.matching.online.state import MAX_RECENT_STEPS, Tracks
from irl_core.models.route_choice.snapping import Point, snap_waypoint
from irl_core.models.tracking.tokens import MAX_COORDINATE_M
from irl_core.network.bearings import compute_bearings
from irl_core.network.network import Network
from irl_core.network.projection import LocalProjection
from irl_core.utils.arrays import Array, Bools, Floats, Indices
from irl_core.utils.cancellation import check_cancellation
from irl_core.utils.hashing import hash_rows

_END_FIELDS = "origin_state", "piece_state"


class MapKeys:
    """A distinct 32-bit key for each state of a network, derived from its segment's id."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._keys = _compute_state_keys(network)
        self._order = np.argsort(self._keys).astype(np.int32)
        self._sorted_keys = self._keys[self._order]
        self._state_lengths_m = network.segments.length[network.turns.state_segment]
        self._state_bearings = _compute_segment_bearings(network)[network.turns.state_segment]

    def export_tracks(self, tracks: Tracks) -> Tracks:
        """Return `tracks` with keys instead of states, and the bearings of the routes' ends."""
        routes = tracks.routes.copy()
        step_counts = routes["step_count"]
        is_used = step_counts > 0
        last_states = np.take_along_axis(routes["states"], step_counts[..., None] - 1, 2)[..., 0]
        routes["bearing"] = self._state_bearings[last_states] * is_used
        routes["origin_bearing"] = self._state_bearings[routes["origin_state"]] * is_used
        for name in _END_FIELDS:
            routes[name] = self._keys[routes[name]] * is_used
        routes["states"] = self._keys[routes["states"]] * _get_step_mask(routes)
        return tracks._replace(routes=routes)

    def import_tracks(self, tracks: Tracks, centres: Array) -> None:
        """Replace the keys in `tracks` by valid states, and project its positions for this map.

        `centres` has the lat and lon of each row's projection, or NaN for a row without fixes.
        """
        projection = self._network.projection
        centre = np.array([projection.lat, projection.lon], np.float32)
        has_other_centre = (centres != centre).any(axis=1) & ~np.isnan(centres[:, 0])
        for row in np.flatnonzero(has_other_centre).tolist():
            check_cancellation()
            self._reproject_row(tracks, row, LocalProjection(*centres[row].tolist()))

        routes = tracks.routes
        is_step = _get_step_mask(routes)
        states = np.zeros(is_step.shape, np.int32)
        states[is_step] = self._find_states(routes["states"][is_step])
        routes["states"] = states
        is_incomplete = (states < 0).any(axis=2)
        for name in _END_FIELDS:
            routes[name] = np.where(routes["step_count"] > 0, self._find_states(routes[name]), 0)
            is_incomplete |= routes[name] < 0
        for row in np.flatnonzero(is_incomplete.any(axis=1)).tolist():
            check_cancellation()
            self._repair_beam(tracks, row)
        last_states = np.take_along_axis(routes["states"], routes["step_count"][..., None] - 1, 2)
        last_lengths_m = self._state_lengths_m[last_states[..., 0]].astype(np.float32)
        routes["offset_m"] = np.minimum(routes["offset_m"], last_lengths_m)

    def _find_states(self, keys: Array) -> Indices:
        """Return the state with each of `keys`, or -1."""
        indices = np.minimum(self._sorted_keys.searchsorted(keys), len(self._keys) - 1)
        return np.where(self._sorted_keys[indices] == keys, self._order[indices], np.int32(-1))

    def _reproject_row(self, tracks: Tracks, row: int, source: LocalProjection) -> None:
        header = tracks.headers[row]
        for points, prefix in (
            (tracks.pending_fixes[row, : header["pending_count"]], ""),
            (tracks.observations[row], ""),
            (tracks.routes[row, : header["beam_size"]], "origin_"),
        ):
            lat, lon = source.unproject(points[f"{prefix}x"].copy(), points[f"{prefix}y"].copy())
            points[f"{prefix}x"], points[f"{prefix}y"] = project_points(self._network, lat, lon)

    def _repair_beam(self, tracks: Tracks, row: int) -> None:
        """Replace the unknown states of one vehicle, and drop the hypotheses that have no road."""
        routes = tracks.routes[row]
        observations = tracks.observations[row]
        beam_size = 0
        for slot in range(tracks.headers["beam_size"][row]):
            route = routes[slot]
            observation = observations[slot if route["has_skipped"] else CHECKPOINT_INDEX]
            with suppress(NoSegmentError):
                self._repair_route(route, observation)
                routes[beam_size] = route
                observations[beam_size] = observations[slot]
                beam_size += 1
        routes[beam_size:] = np.zeros(1, routes.dtype)
        tracks.headers["beam_size"][row] = beam_size

    def _repair_route(self, route: np.void, observation: np.void) -> None:
        """Raises NoSegmentError if no road is near the hypothesis's `observation`."""
        states = route["states"]
        last_step = route["step_count"] - 1
        if states[last_step] < 0:
            states[last_step], route["offset_m"] = self._snap_position(
                observation["x"], observation["y"], route["bearing"]
            )
        known_steps = np.flatnonzero(states[: last_step + 1] >= 0)
        route["step_count"] = len(known_steps)
        for values in (states, route["entry_seconds"]):
            values[: len(known_steps)] = values[known_steps]
            values[len(known_steps) :] = 0
        is_one_piece = np.array_equal(route["costs"], route["piece_costs"])
        if route["origin_state"] < 0:
            try:
                route["origin_state"], route["origin_offset_m"] = self._snap_position(
                    route["origin_x"], route["origin_y"], route["origin_bearing"]
                )
            except NoSegmentError:  # the map was cropped
                route["origin_state"] = states[0]
                route["has_gap"] = True
        if route["piece_state"] < 0 and is_one_piece:
            route["piece_state"] = route["origin_state"]
        elif route["piece_state"] < 0:
            route["piece_state"] = states[len(known_steps) - 1]
            route["piece_costs"] = 0.0

    def _snap_position(self, x: float, y: float, bearing: float) -> tuple[int, float]:
        """Return the closest segment in the direction `bearing`, and the offset in it."""
        lat, lon = self._network.projection.unproject(np.array([x]), np.array([y]))
        point = Point(lat.item(), lon.item(), float(bearing))
        location = snap_waypoint(self._network, point, is_end=False)
        best = location.snap_cost.argmin()
        return int(location.segment[best]), float(location.offset_m[best])


def project_points(network: Network, lat: Floats, lon: Floats) -> Array:
    """Return a row of x and a row of y, rounded as a token stores them."""
    coordinates = np.array(project_fixes(network, lat, lon))
    return coordinates.clip(-MAX_COORDINATE_M, MAX_COORDINATE_M).astype(np.float32)


def _get_step_mask(routes: Array) -> Bools:
    return np.asarray(np.arange(MAX_RECENT_STEPS) < routes["step_count"][..., None])


def _compute_state_keys(network: Network) -> Indices:
    """Hash each state's segment id and its rank among that segment's states.

    Of two states with the same key, the later is incremented until the keys are distinct.
    """
    state_segment = network.turns.state_segment
    via_way_segments = state_segment[network.segment_count :]
    ranks = np.zeros(network.state_count, np.int64)
    first_indices = via_way_segments.searchsorted(via_way_segments)
    ranks[network.segment_count :] = np.arange(len(via_way_segments)) - first_indices + 1
    keys = hash_rows(network.segment_keys[state_segment], ranks).astype(np.int32)
    while True:
        order = np.argsort(keys, kind="stable")
        duplicates = order[1:][np.diff(keys[order]) == 0]
        if not len(duplicates):
            return keys
        keys[duplicates] += 1


def _compute_segment_bearings(network: Network) -> Indices:
    """Return the direction from each segment's start to its end, in degrees from north."""
    shapes = network.shapes
    starts = shapes.offsets[:-1]
    ends = shapes.offsets[1:] - 1
    chords = np.column_stack([shapes.lon[starts], shapes.lat[starts]])
    bearings = compute_bearings(chords, np.column_stack([shapes.lon[ends], shapes.lat[ends]]))
    return np.asarray(np.rint(bearings), np.int32)
