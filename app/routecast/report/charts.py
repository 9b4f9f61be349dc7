"""The SVG coordinates of the report's charts."""

from itertools import pairwise
from typing import Any

import numpy as np

from irl_core.models.fleet_model import FleetModel
from routecast.serving.tiles import EXTENT, TileRenderer, project_to_mercator

_TRIP_BANDS = 0, 4, 16, 64, 256  # the lower bound of each colour's trip count
_CURVE_WIDTH = 100
_CURVE_HEIGHT = 40
_VIEW_QUANTILES = 0.02, 0.98  # of the driven segments' coordinates, which the map must show


def build_loss_curve(losses: list[float]) -> dict[str, Any]:
    """Return the polyline of `losses` by optimiser step, with its first and last values."""
    values = np.array(losses)
    xs = np.linspace(0, _CURVE_WIDTH, len(values))
    ys = _CURVE_HEIGHT * (values.max() - values) / max(np.ptp(values), 1e-9)
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
    return {"points": points, "first": losses[0], "last": losses[-1], "steps": len(losses) - 1}


def build_coverage_map(model: FleetModel) -> dict[str, Any]:
    """Return a view box around where the fleet drives, and a path for each band of trip counts."""
    shapes = model.network.shapes
    trip_bands = model.segment_statistics.trip_band
    # If no segment reaches the lowest band, the view is the whole map.
    is_driven = trip_bands >= min(trip_bands.max(), _TRIP_BANDS[1])
    start_points = shapes.offsets[:-1][is_driven]
    positions = project_to_mercator(shapes.lat[start_points], shapes.lon[start_points])
    lower_corner, upper_corner = np.quantile(positions, _VIEW_QUANTILES, axis=1)
    span = upper_corner - lower_corner
    tile_size = 1.2 * max(span.max(), 1e-6)

    renderer = TileRenderer(model)
    tile_corner = (lower_corner + upper_corner - tile_size) / 2
    segments, point_offsets, points = renderer.render_lines(tile_corner, tile_size)
    coordinates = [f"{x} {y}" for x, y in points.tolist()]
    subpaths = np.array(
        ["M" + " ".join(coordinates[start:end]) for start, end in pairwise(point_offsets.tolist())],
        object,
    )
    band_indices = np.searchsorted(_TRIP_BANDS, renderer.get_trip_bands(segments), "right") - 1
    height = EXTENT * float(np.clip(1.3 * span[1] / tile_size, 0.5, 1))
    return {
        "box": f"0 {(EXTENT - height) / 2:.0f} {EXTENT} {height:.0f}",
        "paths": {
            trip_count: "".join(subpaths[band_indices == index])
            for index, trip_count in enumerate(_TRIP_BANDS)
        },
    }
