"""Loading and identifying the map that a command names."""

import hashlib
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from irl_core.errors import InputError
from irl_core.network.network import Network
from irl_core.utils.hashing import compute_digest
from irl_core.utils.progress import ProgressCallback, ProgressEvent, ignore_progress

# The readers are imported on use, because they are slow to import.


def load_map(
    source: Any, features: Sequence[Any] = (), progress: ProgressCallback = ignore_progress
) -> Network:
    """Return the network of `source`, with the custom features of the tables `features`.

    `source` is a Network, or anything that `load_network` takes. Raises InputError if the map or
    a table can't be read.
    """
    from irl_core.network.readers.attribute_tables import add_custom_features
    from irl_core.network.readers.load import load_network

    if isinstance(source, Network):
        network = source
    else:
        progress(ProgressEvent("Reading the map"))
        network = load_network(source)
    for table in features:
        network = add_custom_features(network, table)
    return network


def compute_map_digest(source: Any, features: Sequence[Any] = ()) -> str:
    """Return a digest that changes when the arguments of `load_map` change in content.

    Files are hashed without being parsed. A `place:` or `bbox:` source is hashed as text, without
    a download. Models store this digest, so its value for one map file must never change.

    Raises:
        InputError: A file can't be read.
    """
    from irl_core.network.readers.load import list_map_files

    if not all(isinstance(argument, str | PathLike) for argument in (source, *features)):
        return _hash_network(load_map(source, features))
    hashes = [_hash_file(path) for path in list_map_files(source)] or [str(source)]
    for table in map(Path, features):
        paths = sorted(filter(Path.is_file, table.rglob("*"))) if table.is_dir() else [table]
        hashes += map(_hash_file, paths)
    return compute_digest(*hashes)


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror})") from error


def _hash_network(network: Network) -> str:
    feature_names = [feature.name for feature in network.custom_features]
    feature_values = [feature.values for feature in network.custom_features]
    array_hash = hashlib.sha256()
    for array in (*network.segments, *network.shapes, *network.turns, *feature_values):
        array_hash.update(np.ascontiguousarray(array).data)
    return compute_digest(array_hash.hexdigest(), network.street_names, feature_names)
