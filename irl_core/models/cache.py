"""A cache of loaded models with their derived arrays: factorisations, labels, the spatial index.

An entry is an uncompressed archive that is memory-mapped, so all processes that load one model
share its pages. Its name holds a digest of the model file and of the source code that derives the
arrays. So an entry is never stale, its layout is no part of the file format, and it is safe to
delete at any time.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import NoneType
from typing import Any, cast, get_args, get_origin, get_type_hints

import numpy as np
from filelock import FileLock

from irl_core.errors import InputError
from irl_core.matching.graph import SearchGraph
from irl_core.models.fleet_model import FleetModel
from irl_core.models.metadata import ModelMetadata
from irl_core.models.schema import read_model
from irl_core.network.components import label_components
from irl_core.network.network import Adjacency
from irl_core.solver import Factors, SymbolicFactorization
from irl_core.utils.archive import Document, read_archive, write_archive
from irl_core.utils.file_checksum import append_checksum, has_valid_checksum
from irl_core.utils.threads import map_in_threads

_KIND = "model cache"
_SUFFIX = ".cache"
_DERIVING_PACKAGES = "utils", "solver", "network", "matching", "models"


def load_model(
    model_path: Path, cache_directory: Path, symbolic: SymbolicFactorization | None = None
) -> FleetModel:
    """Load a model through the cache, adding its entry if that is absent or corrupt.

    If `cache_directory` can't be written, the derived arrays are built in private memory.
    `symbolic` is passed to `read_model`.

    Raises:
        InputError: The model file is unreadable or corrupt.
    """
    entry_path = get_entry_path(model_path, cache_directory)
    with suppress(InputError):
        return _read_entry(entry_path)
    try:
        cache_directory.mkdir(exist_ok=True)
        # One process builds the entry while the others wait, so that all map the same file.
        with FileLock(cache_directory / ".lock"):
            with suppress(InputError):
                return _read_entry(entry_path)
            model = read_model(model_path, symbolic)
            _write_entry(model, model_path, entry_path)
    except OSError:
        return read_model(model_path, symbolic)
    with suppress(InputError):
        return _read_entry(entry_path)
    return model


def prune_cache(cache_directory: Path, model_paths: Iterable[Path]) -> None:
    """Delete every entry that does not belong to one of `model_paths`."""
    kept_names = {path.stem for path in model_paths}
    for entry_path in cache_directory.glob(f"*{_SUFFIX}"):
        if entry_path.stem.rpartition("-")[0] not in kept_names:
            entry_path.unlink(missing_ok=True)


def get_entry_path(model_path: Path, cache_directory: Path) -> Path:
    """Return the path of a model's entry. Raises InputError if the model file is unreadable."""
    try:
        with model_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except OSError as error:
        raise InputError(f"{model_path}: can't be read ({error.strerror})") from error
    digest.update(_compute_source_digest())
    return cache_directory / f"{model_path.stem}-{digest.hexdigest()[:24]}{_SUFFIX}"


@functools.cache
def _compute_source_digest() -> bytes:
    root = Path(__file__).parents[1]
    digest = hashlib.sha256()
    for package in _DERIVING_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()


def _write_entry(model: FleetModel, model_path: Path, entry_path: Path) -> None:
    """Replace the entries of `model_path`. A failure, such as a full disk, is no error."""
    with suppress(InputError, OSError):
        for outdated_path in entry_path.parent.glob(f"{model_path.stem}-*{_SUFFIX}"):
            outdated_path.unlink(missing_ok=True)
        document = {"model": _encode_value(model), "derived": _encode_derived_arrays(model)}
        write_archive(entry_path, _KIND, document, compress=False)
        append_checksum(entry_path)
    if not model_path.exists():  # an erasure deleted the model meanwhile
        entry_path.unlink(missing_ok=True)


def _read_entry(entry_path: Path) -> FleetModel:
    """Map an entry. Raises InputError if it is absent, incomplete or corrupt."""

    def decode_model(document: Document) -> FleetModel:
        model = cast(FleetModel, _decode_value(FleetModel, document["model"]))
        _restore_derived_arrays(model, document["derived"])
        return model

    if not has_valid_checksum(entry_path):
        raise InputError(f"{entry_path}: is no valid cache entry")
    return read_archive(entry_path, _KIND, decode_model, verify=False)


def _list_factors(model: FleetModel) -> list[Factors]:
    choice = model.route_choice
    return [item.component.factors for item in (*choice.classes, *choice.outlier_classes)]


def _encode_derived_arrays(model: FleetModel) -> Document:
    """Compute what `model` would otherwise compute on first use, where that is slow."""
    network = model.network
    cell_labels = model.destination_model.prior.get_cell_labels(model.route_choice.symbolic)
    all_labels = map_in_threads(cell_labels.get_labels, _list_factors(model))
    graph_fields = model.search_graph._asdict()
    del graph_fields["spatial_index"]  # the network has it
    return {
        "cell_labels": [{"values": labels.values} for labels in all_labels],
        "midpoints": np.array(network.midpoints),
        "predecessors": network.predecessors._asdict(),
        "components": label_components(network),
        "search_graph": graph_fields,
    }


def _restore_derived_arrays(model: FleetModel, document: Document) -> None:
    """Fill the caches and cached properties of `model` from `_encode_derived_arrays`."""
    network = model.network
    cell_labels = model.destination_model.prior.get_cell_labels(model.route_choice.symbolic)
    for factors, labels in zip(_list_factors(model), document["cell_labels"], strict=True):
        cell_labels.set_values(factors, labels["values"])
    vars(network)["midpoints"] = tuple(document["midpoints"])
    vars(network)["predecessors"] = Adjacency(**document["predecessors"])
    label_components.set_value(network, document["components"])
    graph = SearchGraph(**document["search_graph"], spatial_index=network.spatial_index)
    vars(model)["search_graph"] = graph


def _get_field_types(value_type: Any) -> dict[str, Any]:
    """Return the fields of a dataclass or a named tuple, and nothing for other types."""
    is_record = dataclasses.is_dataclass(value_type) or hasattr(value_type, "_fields")
    return get_type_hints(value_type) if is_record else {}


def _encode_value(value: Any) -> Any:
    """Convert nested records to a document, by their Python field names."""
    if isinstance(value, ModelMetadata):
        return value.to_record()
    if field_types := _get_field_types(type(value)):
        return {name: _encode_value(getattr(value, name)) for name in field_types}
    if isinstance(value, tuple):
        return [_encode_value(item) for item in value]
    return value


def _decode_value(value_type: Any, content: Any) -> Any:
    """The inverse of `_encode_value`."""
    if NoneType in get_args(value_type):  # `X | None`
        return None if content is None else _decode_value(get_args(value_type)[0], content)
    if value_type is ModelMetadata:
        return ModelMetadata.from_record(content)
    if get_origin(value_type) is tuple:
        return tuple(_decode_value(get_args(value_type)[0], item) for item in content)
    if field_types := _get_field_types(value_type):
        fields = {name: _decode_value(field_types[name], content[name]) for name in field_types}
        return value_type(**fields)
    return content
