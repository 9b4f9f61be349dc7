"""The result types of the Python API, which convert to frames and GeoJSON, plot and save."""

import io
import json
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from irl_core.network.network import Network
from routecast.api.lazy_batches import LazyBatches
from routecast.api.plotting import MapLayers, plot_reply, plot_rows
from routecast.api.reply_rows import RowBuilder
from routecast.export.writers import convert_to_geodataframe, write_geojson, write_tables
from routecast.serving.requests import Trace

if TYPE_CHECKING:
    import pandas as pd
    from geopandas import GeoDataFrame

_MAX_PRINTED_ITEMS = 3  # of a list
_COORDINATE_KEYS = ("lat", "lon")


class _TabularResult:
    def to_polars(self) -> pl.DataFrame:
        """Return the rows as a Polars frame, with any `geometry` as WKB."""
        raise NotImplementedError

    def to_pandas(self) -> pd.DataFrame:
        """Return the rows as a pandas frame, with any `geometry` as WKB."""
        return self.to_polars().to_pandas()

    def to_geodataframe(self) -> GeoDataFrame:
        """Return the rows in WGS 84. Raises RoutecastError if they have no geometry."""
        return convert_to_geodataframe(self.to_polars())

    def to_geojson(self) -> dict[str, Any]:
        """Return a FeatureCollection. Raises RoutecastError if the rows have no geometry."""
        content = io.BytesIO()
        write_geojson(content, self._get_batches())
        return dict(json.loads(content.getvalue()))

    def plot(self, **options: Any) -> Any:
        """Return Matplotlib axes, coloured by the main column. `options` go to GeoPandas."""
        return plot_rows(self.to_geodataframe(), options)

    def save(self, path: str | Path) -> None:
        """Write a .parquet, .geojson, .gpkg or .csv file, atomically."""
        write_tables(Path(path), self._get_batches())

    def _get_batches(self) -> Iterable[pl.DataFrame]:
        return [self.to_polars()]


class Table(_TabularResult):
    """Rows of results. A lazy table is computed batch by batch as it is saved, in flat memory."""

    def __init__(
        self,
        batches: Iterable[pl.DataFrame],
        get_summary: Callable[[], dict[str, Any]] = dict,
        *,
        lazy: bool = False,
    ) -> None:
        self._batches: Iterable[pl.DataFrame] = LazyBatches(batches) if lazy else list(batches)
        self._get_summary = get_summary

    @property
    def summary(self) -> dict[str, Any]:
        """What was read, and what was dropped and why. A lazy table's grows as it is computed."""
        return self._get_summary()

    def to_polars(self) -> pl.DataFrame:
        return self._frame

    @cached_property
    def _frame(self) -> pl.DataFrame:
        frame = pl.concat(self._batches)
        self._batches = [frame]
        return frame

    def _get_batches(self) -> Iterable[pl.DataFrame]:
        return self._batches

    def __len__(self) -> int:
        return len(self._frame)

    def __repr__(self) -> str:
        return repr(self._frame.drop("geometry", strict=False))


class Reply(dict[str, Any], _TabularResult):
    """The JSON body that the service would give. As a table, it is the part that can be drawn.

    It prints as a summary. `dict(reply)` prints in full.
    """

    def __init__(
        self,
        body: Any,
        build_rows: RowBuilder,
        *,
        network: Network | None = None,
        trace: Trace | None = None,
        compute_region: Callable[[], dict[str, Any] | None] | None = None,
    ) -> None:
        """The keywords are for `plot`, which calls `compute_region` if `body` has no region."""
        super().__init__(body)
        self._build_rows = build_rows
        self._network = network
        self._trace = trace
        self._compute_region = compute_region

    def to_polars(self) -> pl.DataFrame:
        return pl.DataFrame(self._build_rows(self), infer_schema_length=None)

    def plot(self, **options: Any) -> Any:
        """Return Matplotlib axes with the rows, streets, trace and region of the destination.

        `options` go to GeoPandas, for the rows. With `ax`, no streets are drawn.
        """
        region = self.get("region")
        if region is None and self._compute_region:
            region = self._compute_region()
        layers = MapLayers(self._network, self._trace, region)
        return plot_reply(self.to_geodataframe(), self, layers, options)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the references to the model, which would make a copy as large as the map."""
        return self.__dict__ | {"_network": None, "_compute_region": None}

    def __repr__(self) -> str:
        lines = ["Reply"]
        for key, value in self.items():
            if isinstance(value, list) and value and isinstance(value[0], dict | list):
                lines.append(f"  {key}: {_format_item_count(value)}")
                lines += [f"    {_summarize_value(item)}" for item in value[:_MAX_PRINTED_ITEMS]]
            else:
                lines.append(f"  {key}: {_summarize_value(value)}")
        return "\n".join(lines)


def _format_item_count(items: list[Any]) -> str:
    return "1 item" if len(items) == 1 else f"{len(items):,} items"


def _summarize_value(value: Any, key: str = "") -> str:
    """Return the JSON `value` of `key` on one line, without geometries and long lists."""
    match value:
        case float():
            return f"{value:.5f}" if key in _COORDINATE_KEYS else _format_number(value)
        case {"type": str(geojson_type)} if geojson_type != "Feature":
            return f"<{geojson_type}>"
        case dict():
            fields = (f"{name}: {_summarize_value(item, name)}" for name, item in value.items())
            return f"{{{', '.join(fields)}}}"
        case list() | tuple() if len(value) > _MAX_PRINTED_ITEMS:
            return f"<{_format_item_count(list(value))}>"
        case list() | tuple():
            return f"[{', '.join(map(_summarize_value, value))}]"
    return repr(value)


def _format_number(number: float) -> str:
    """Return three significant digits, or all digits before the decimal point."""
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:.3g}"
