"""The entry point for every map source: it detects the format and calls its reader."""

import re
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from irl_core.errors import InputError
from irl_core.network.builder.build import build_network
from irl_core.network.network import Network
from irl_core.network.osm_data import OsmData
from irl_core.network.readers.gmns import find_gmns_directory, list_gmns_files, read_gmns_network
from irl_core.network.readers.networkx import read_graph, read_graphml
from irl_core.network.readers.osm import read_osm
from irl_core.network.readers.overpass import download_box, download_place
from irl_core.network.readers.tntp import find_tntp_network_file, list_tntp_files, read_tntp_network
from irl_core.network.schema import read_network

if TYPE_CHECKING:
    import networkx as nx

_BARE_BOX = re.compile(r"[-+\d. ]+(,[-+\d. ]+){3}")


def load_network(source: str | Path | nx.Graph[Any]) -> Network:
    """Return a saved network, or build one from a map.

    A map is an OSM or GraphML file, a GMNS or TNTP link table, a networkx graph, `place:NAME` or
    `bbox:west,south,east,north`. Raises InputError, naming `source`, if it can't be read.
    """
    name = source if isinstance(source, str | Path) else "the graph"
    try:
        if not isinstance(source, str | Path):
            return build_network(read_graph(source))
        if _is_download(source):
            return build_network(_download_roads(str(source)))
        path = Path(source)
        _check_exists(path)
        if gmns_directory := find_gmns_directory(path):
            return read_gmns_network(gmns_directory)
        if tntp_path := find_tntp_network_file(path):
            return read_tntp_network(tntp_path)
        if not zipfile.is_zipfile(path):
            return build_network(_read_map_file(path))
    except OSError as error:
        raise InputError(f"{name}: can't be read ({error.strerror or error})") from error
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return read_network(path)  # its errors name the file already


def list_map_files(source: str | Path) -> list[Path]:
    """Return the files that `load_network` reads for `source`: none if it is a download."""
    if _is_download(source):
        return []
    path = Path(source)
    if gmns_directory := find_gmns_directory(path):
        return list_gmns_files(gmns_directory) or [path]
    if tntp_path := find_tntp_network_file(path):
        return list_tntp_files(tntp_path)
    return [path]


def _is_download(source: str | Path) -> bool:
    text = str(source)
    return text.startswith(("place:", "bbox:")) or _BARE_BOX.fullmatch(text) is not None


def _download_roads(source: str) -> OsmData:
    if source.startswith("place:"):
        return download_place(source.removeprefix("place:").strip())
    return download_box(source.removeprefix("bbox:"))


def _check_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(
            "no such file; to download a map, give 'place:Porto, Portugal' or "
            "'bbox:west,south,east,north'"
        )


def _read_map_file(path: Path) -> OsmData:
    if path.is_dir():
        raise InputError("a directory without a GMNS link.csv or a TNTP NAME_net.tntp")
    if not path.stat().st_size:
        raise InputError("the file is empty")
    return read_graphml(path) if ".graphml" in path.suffixes else read_osm(path)
