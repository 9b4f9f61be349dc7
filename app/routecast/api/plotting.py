"""Matplotlib maps of results. Coordinates are WGS 84 longitude and latitude."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
import shapely.geometry

from irl_core.ingest.polyline import decode_polyline
from irl_core.network.network import Network
from irl_core.utils.arrays import Floats, take_ragged
from irl_core.utils.optional_imports import import_optional
from routecast.serving.requests import Trace

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

_COLOR_COLUMNS = (  # a plot is coloured by the first of these that the result has
    "flow_change",
    "flow",
    "expected_use",
    "corridor_probability",
    "probability",
    "surprise",
    "detour_score",
    "liking_s",
    "confidence",
)
_MARGIN_FRACTION = 0.08  # of the view's longer side
_MIN_MARGIN_DEGREES = 0.002
_STREET_STYLE = {"colors": "#ccd2d8", "linewidths": 0.6, "zorder": 0, "gid": "streets"}
_REGION_STYLE = {"color": "#e69f00", "alpha": 0.3, "linewidth": 0, "zorder": 0.5}
_EXPECTED_ROUTE_STYLE = {"color": "#009e73", "linestyle": "--", "zorder": 0.8}
_REMAINING_ROUTE_STYLE = {"color": "#0072b2", "zorder": 0.8}
_TRACE_STYLE = {"color": "#1c2530", "s": 6, "zorder": 3}


@dataclass(frozen=True)
class MapLayers:
    """What a reply's plot shows besides its rows.

    Attributes:
        network: The streets of the background.
        trace: The fixes of the request.
        region: The 80% credible region of the destination, as a GeoJSON geometry.
    """

    network: Network | None = None
    trace: Trace | None = None
    region: Mapping[str, Any] | None = None


def plot_rows(frame: GeoDataFrame, options: Mapping[str, Any]) -> Any:
    """Return axes that show `frame`, coloured by its main column. `options` go to GeoPandas."""
    import_optional("matplotlib")
    column = next((name for name in _COLOR_COLUMNS if name in frame), None)
    if column and "color" not in options:
        frame = frame.sort_values(column)
        options = {"column": column, "legend": True, "legend_kwds": {"label": column}, **options}
    return frame.plot(**options)


def plot_reply(
    frame: GeoDataFrame, reply: Mapping[str, Any], layers: MapLayers, options: Mapping[str, Any]
) -> Any:
    """Return axes that show the rows `frame` of `reply`, any further route in it, and `layers`.

    If `options` has `ax`, the caller controls the background and the view, so neither is set.
    """
    axes = plot_rows(frame, options)
    if layers.region:
        _draw_region(axes, layers.region)
    _draw_route(axes, reply.get("route"), "likeliest rest", _REMAINING_ROUTE_STYLE)
    expected_route = (reply.get("detour") or {}).get("expected_route")
    _draw_route(axes, expected_route, "expected route", _EXPECTED_ROUTE_STYLE)
    if layers.trace:
        positions = _get_trace_positions(layers.trace)
        if layers.network:  # a fix at 0,0 would shrink the map to a point
            positions = positions[_find_near_network(layers.network, positions)]
        axes.scatter(*positions.T, label="trace", **_TRACE_STYLE)
    if options.get("ax") is None:
        _set_square_view(axes)
        if layers.network:
            _draw_streets(axes, layers.network)
        if axes.get_legend_handles_labels()[1]:
            axes.legend(fontsize="small")
    return axes


def _draw_region(axes: Any, region: Mapping[str, Any]) -> None:
    paths = import_optional("matplotlib.path")
    patches = import_optional("matplotlib.patches")
    rings = shapely.get_rings(shapely.get_parts(shapely.geometry.shape(dict(region))))
    outlines = [paths.Path(shapely.get_coordinates(ring), closed=True) for ring in rings]
    outline = paths.Path.make_compound_path(*outlines)
    axes.add_patch(patches.PathPatch(outline, label="80% region", **_REGION_STYLE))


def _draw_route(
    axes: Any, route: Mapping[str, Any] | None, label: str, style: Mapping[str, Any]
) -> None:
    if route:
        axes.plot(*np.transpose(route["geometry"]["coordinates"]), label=label, **style)


def _get_trace_positions(trace: Trace) -> Floats:
    """Return longitude and latitude, shape (fix_count, 2)."""
    if trace.points is not None:
        return np.array([(fix.lon, fix.lat) for fix in trace.points])
    lat, lon = decode_polyline(trace.polyline or "", trace.precision)
    return np.column_stack([lon, lat])


def _find_near_network(network: Network, positions: Floats) -> Any:
    """Return a mask of the `positions` within the network's bounding box, tripled in size."""
    lower = np.array([network.shapes.lon.min(), network.shapes.lat.min()])
    upper = np.array([network.shapes.lon.max(), network.shapes.lat.max()])
    size = upper - lower
    return ((positions >= lower - size) & (positions <= upper + size)).all(axis=1)


def _set_square_view(axes: Any) -> None:
    """Set limits that contain everything drawn so far, and are square on the ground."""
    center = axes.dataLim.get_points().mean(axis=0)
    ground_scale = np.array([np.cos(np.radians(center[1])), 1.0])
    side = (axes.dataLim.size * ground_scale).max()
    half_size = (side / 2 + max(side * _MARGIN_FRACTION, _MIN_MARGIN_DEGREES)) / ground_scale
    west, south = center - half_size
    east, north = center + half_size
    axes.set(xlim=(west, east), ylim=(south, north), aspect=1 / ground_scale[0])
    axes.ticklabel_format(useOffset=False)
    axes.locator_params(nbins=4)


def _draw_streets(axes: Any, network: Network) -> None:
    """Draw one direction of each segment whose bounding box intersects the view."""
    shapes = network.shapes
    starts = shapes.offsets[:-1]
    mask = network.segments.reverse_segment < np.arange(network.segment_count)
    for values, (lower, upper) in ((shapes.lon, axes.get_xlim()), (shapes.lat, axes.get_ylim())):
        mask &= np.maximum.reduceat(values, starts) >= lower
        mask &= np.minimum.reduceat(values, starts) <= upper
    offsets, point_indices = take_ragged(shapes.offsets, np.flatnonzero(mask))
    points = np.column_stack([shapes.lon[point_indices], shapes.lat[point_indices]])
    collections = import_optional("matplotlib.collections")
    streets = collections.LineCollection(np.split(points, offsets[1:-1]), **_STREET_STYLE)
    axes.add_collection(streets, autolim=False)
