"""A model's roads for display: those of a web map tile, or the one nearest to a point."""

import threading
from functools import cached_property
from typing import NamedTuple

import numpy as np

from irl_core.models.fleet_model import FleetModel
from irl_core.models.route_choice.snapping import Point, snap_waypoint
from irl_core.network.network import get_street_names
from irl_core.network.tags.car import RoadClass
from irl_core.utils.arrays import (
    Array,
    Floats,
    Ints,
    compute_offsets,
    compute_row_indices,
    take_ragged,
)
from routecast.serving import responses, serializers

EXTENT = 2048  # tile units along a tile's side
_UNITS_PER_PIXEL = 4  # on a tile that is drawn 512 pixels wide
_MAX_LINES = 25_000
_MIN_ZOOM_WITH_NAMES = 14
_MAX_MERCATOR_LATITUDE = 85


class _EdgeIndex(NamedTuple):
    """One segment for each undirected edge, major roads first, in unit Mercator coordinates."""

    segments: Ints  # (edges,)
    points: Floats  # (2, points), for all of `Network.shapes`
    lower_bounds: Floats  # (2, edges)
    upper_bounds: Floats  # (2, edges)


def project_to_mercator(lat: Array, lon: Array) -> Floats:
    """Return Web Mercator x and y, shape (2, n), from 0 at the north-west corner to 1."""
    lat = np.clip(lat, -_MAX_MERCATOR_LATITUDE, _MAX_MERCATOR_LATITUDE)
    northing = np.arcsinh(np.tan(np.radians(lat)))
    return np.array([lon / 360 + 0.5, 0.5 - northing / (2 * np.pi)])


class TileRenderer:
    """Selects and simplifies road geometry. Thread-safe."""

    def __init__(self, model: FleetModel) -> None:
        self._model = model
        self._network = model.network
        self._index_lock = threading.Lock()  # a page requests its first tiles concurrently

    def find_nearest_road(self, point: Point, among: Array | None = None) -> responses.Road:
        """Return the road nearest to `point`, of all roads or of the segments `among`.

        Raises:
            NoSegmentError: `among` is None, and no road is in range.
        """
        network = self._network
        if among is None:
            location = snap_waypoint(network, point, is_end=False)
            segments = location.segment[[np.argmin(location.snap_cost)]]
        else:
            among = np.unique(among)
            segments = among[[np.argmin(self._compute_distances(point, among))]]
        directions = np.append(segments, network.segments.reverse_segment[segments])
        length_m = network.segments.length[segments[0]]
        return {
            **serializers.serialize_path(network, segments, 0, length_m),
            "segments": network.format_segment_ids(directions[directions >= 0]),
            "name": get_street_names(network, segments)[0],
            "road_class": RoadClass(network.segments.road_class[segments[0]]).name.lower(),
            "trips": self.get_trip_bands(segments).item(),
            "liking_s": self._compute_preference_seconds(segments).item(),
        }

    def render_tile(self, z: int, x: int, y: int) -> responses.Tile:
        """Return the roads of the tile in column `x` and row `y` at zoom level `z`."""
        segments, offsets, points = self.render_lines(np.array([x, y]) / 2**z, 1 / 2**z)
        return {
            "extent": EXTENT,
            "names": get_street_names(self._network, segments) if z >= _MIN_ZOOM_WITH_NAMES else [],
            "first": offsets.tolist(),
            "points": points.ravel().tolist(),
            "road_class": self._network.segments.road_class[segments].tolist(),
            "trips": self.get_trip_bands(segments).tolist(),
            "liking_s": self._compute_preference_seconds(segments).tolist(),
        }

    def render_lines(self, corner: Floats, size: float) -> tuple[Ints, Ints, Ints]:
        """Return the lines in a square of the unit Mercator map, without sub-pixel detail.

        Args:
            corner: The square's north-west corner, shape (2,).
            size: The length of its side.

        Returns:
            The segments (n,), their offsets (n + 1,) into the points, and the points (m, 2) in
            units of `size / EXTENT` from the corner.
        """
        with self._index_lock:
            index = self._edge_index
        shape_offsets = self._network.shapes.offsets
        corner = corner[:, None]
        margin = size / 50
        overlaps = index.upper_bounds > corner - margin
        overlaps &= index.lower_bounds < corner + size + margin
        segments = index.segments[overlaps.all(axis=0)]

        def convert_to_tile_units(point_indices: Array) -> Ints:
            coordinates = (index.points[:, point_indices] - corner) * (EXTENT / size)
            return np.asarray(coordinates).round().astype(np.int64)

        if len(segments) > _MAX_LINES / 10:
            start_pixels = convert_to_tile_units(shape_offsets[segments]) // _UNITS_PER_PIXEL
            end_pixels = convert_to_tile_units(shape_offsets[segments + 1] - 1) // _UNITS_PER_PIXEL
            segments = segments[(start_pixels != end_pixels).any(axis=0)]
        if len(segments) > _MAX_LINES:
            segments = self._drop_minor_roads(segments)

        offsets, point_indices = take_ragged(shape_offsets, segments)
        points = convert_to_tile_units(point_indices)
        # Keep each line's endpoints, and each point in another pixel than its predecessor.
        mask = np.ones(len(point_indices), bool)
        mask[1:] = (np.diff(points // _UNITS_PER_PIXEL) != 0).any(axis=0)
        mask[offsets[:-1]] = True
        mask[offsets[1:] - 1] = True
        point_counts = np.bincount(compute_row_indices(offsets)[mask], minlength=len(segments))
        return segments, compute_offsets(point_counts), points.T[mask]

    def get_trip_bands(self, segments: Array) -> Array:
        """Return the trip count band of each of `segments`, in its busier direction."""
        bands = self._model.segment_statistics.trip_band[self._get_both_directions(segments)]
        return np.asarray(bands.max(axis=0))

    def _compute_distances(self, point: Point, segments: Array) -> Floats:
        """Return the distance in metres from `point` to each of `segments`."""
        import shapely

        shapes = self._network.shapes
        projection = self._network.projection
        offsets, point_indices = take_ragged(shapes.offsets, segments)
        x, y = projection.project(shapes.lat[point_indices], shapes.lon[point_indices])
        lines = shapely.linestrings(x, y, indices=compute_row_indices(offsets))
        target = shapely.Point(projection.project_point(point.lat, point.lon))
        return np.asarray(shapely.distance(lines, target))

    def _drop_minor_roads(self, segments: Ints) -> Ints:
        """Keep the road classes that fit within `_MAX_LINES`, and all roads with trips."""
        road_classes = self._network.segments.road_class[segments]
        max_class = max(road_classes[_MAX_LINES] - 1, road_classes[0])
        return np.asarray(
            segments[(road_classes <= max_class) | (self.get_trip_bands(segments) > 0)]
        )

    def _compute_preference_seconds(self, segments: Array) -> Floats:
        """Return the preference offsets in seconds, averaged over both directions."""
        offsets = self._model.segment_statistics.preference_offset
        nats = offsets[self._get_both_directions(segments)].mean(axis=0, dtype=float)
        return np.asarray((nats / self._model.metadata.nats_per_second).round(1))

    def _get_both_directions(self, segments: Array) -> Array:
        """Return shape (2, n). A one-way segment appears in both rows."""
        reverse_segments = self._network.segments.reverse_segment[segments]
        return np.array([segments, np.where(reverse_segments < 0, segments, reverse_segments)])

    @cached_property
    def _edge_index(self) -> _EdgeIndex:
        network = self._network
        is_representative = network.segments.reverse_segment < np.arange(network.segment_count)
        segments = np.flatnonzero(is_representative)
        segments = segments[np.argsort(network.segments.road_class[segments], kind="stable")]
        points = project_to_mercator(network.shapes.lat, network.shapes.lon)
        starts = network.shapes.offsets[:-1]
        lower_bounds = np.minimum.reduceat(points, starts, axis=1)[:, segments]
        upper_bounds = np.maximum.reduceat(points, starts, axis=1)[:, segments]
        return _EdgeIndex(segments, points, lower_bounds, upper_bounds)
