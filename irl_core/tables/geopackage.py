"""GeoPackage layers, read by GDAL through pyogrio."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from irl_core.errors import InputError
from irl_core.tables import limits
from irl_core.tables.columnar import build_columnar_table, convert_arrow_array
from irl_core.tables.files import InputFile, wrap_read_errors
from irl_core.tables.reader import TableReader

SQLITE_SIGNATURE = b"SQLite format 3\0"
_BATCH_FEATURES = 10_000  # a feature can be a whole trip


def open_geopackage(file: InputFile) -> list[TableReader]:
    """Return a reader for each layer that is not made of polygons. Geometries are WKB.

    Raises:
        InputError: The file is not a GeoPackage.
    """
    import pyogrio  # loading GDAL is slow

    # GDAL picks its driver by content, and some drivers open other files and URLs.
    if file.read_prefix(len(SQLITE_SIGNATURE)) != SQLITE_SIGNATURE:
        raise InputError(f"{file.name}: can't be read: not a GeoPackage")
    with _open_as_path(file) as path:
        layers = pyogrio.list_layers(path)
        return [
            _open_layer(file, layer, pyogrio.read_info(path, layer=layer), len(layers) > 1)
            for layer, geometry_type in layers
            if "Polygon" not in (geometry_type or "") or len(layers) == 1
        ]


def _open_layer(
    file: InputFile, layer: str, layer_info: dict[str, Any], show_layer: bool
) -> TableReader:
    fields = [str(field) for field in layer_info["fields"]]
    geometry = None
    if layer_info["geometry_type"]:
        geometry = layer_info["geometry_name"] if "geometry" in fields else "geometry"

    def read_batches(columns: list[str]) -> Iterator[pl.DataFrame]:
        import pyogrio

        with (
            _open_as_path(file) as path,
            pyogrio.open_arrow(
                path,
                layer=layer,
                columns=[column for column in columns if column != geometry],
                read_geometry=geometry in columns,
                batch_size=min(limits.CHUNK_ROWS, _BATCH_FEATURES),
                use_pyarrow=True,
                datetime_as_string=True,  # keeps each value's own UTC offset
            ) as (metadata, batches),
        ):
            stored_names = {geometry: metadata["geometry_name"]}
            for batch in batches:
                arrays = {column: batch[stored_names.get(column, column)] for column in columns}
                yield pl.DataFrame({key: convert_arrow_array(arrays[key]) for key in arrays})

    name = f"{file.name} layer {layer!r}" if show_layer else file.name
    columns = [*fields, geometry] if geometry else fields
    reader = build_columnar_table(name, [(column, []) for column in columns], read_batches)
    return replace(reader, unit="feature", geometry=geometry, crs=layer_info["crs"])


@contextmanager
def _open_as_path(file: InputFile) -> Iterator[Path]:
    """Yield a path that SQLite can open, and convert GDAL's errors to `InputError`."""
    # pyogrio's errors derive from RuntimeError, and it takes "!" in a path for an archive.
    with wrap_read_errors(file.name, RuntimeError, ValueError):
        if file.path and not (file.compression or file.member or "!" in str(file.path.resolve())):
            yield file.path.resolve()
            return
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "copy.gpkg")
            with file.open_bytes() as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield path
