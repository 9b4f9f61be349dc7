"""The build pipeline: OSM data to segments, turns and a spatial index."""

from typing import Any

from irl_core.network.builder.segments import build_segments
from irl_core.network.builder.turns import build_turns
from irl_core.network.network import Network
from irl_core.network.osm_data import OsmData
from irl_core.network.spatial_index import build_spatial_index


def build_network(osm_data: OsmData) -> Network:
    """Return the network of `osm_data`, which does not depend on the order of its objects.

    Raises InputError if it has no drivable road.
    """
    warning_counts = osm_data.warning_counts.copy()
    segments, shapes, projection, street_names = build_segments(osm_data, warning_counts)
    x, y = projection.project(shapes.lat, shapes.lon)
    turns, restriction_count = build_turns(segments, shapes, x + 1j * y, osm_data, warning_counts)
    spatial_index = build_spatial_index(
        shapes.offsets, x, y, shapes.offset_m, segments.reverse_segment
    )
    bounds = shapes.lon.min(), shapes.lat.min(), shapes.lon.max(), shapes.lat.max()
    summary: dict[str, Any] = {
        "segments": len(segments.way),
        "states": len(turns.state_segment),
        "turns": len(turns.head),
        "restrictions_obeyed": restriction_count,
        "bounds": [float(bound) for bound in bounds],
        "notes": {message: count for message, count in sorted(warning_counts.items()) if count},
    }
    if not osm_data.has_coordinates:
        summary["has_coordinates"] = False
    if any(way.stated_length_m is not None for way in osm_data.ways):
        summary["has_stated_lengths"] = True
    return Network(segments, shapes, turns, projection, spatial_index, street_names, summary)
