"""Time building a network, against osmnx and OSRM.

Each build runs in a new process. Imports are local, so that one tool's libraries do not count
towards the other's peak memory.
"""

import tempfile
from pathlib import Path

from common import measure_seconds, read_peak_mb, time_call
from paths import NEW_YORK_MAP, PORTO_MAP
from processes import measure_command, run_in_new_process, run_peer
from result_tables import Row

from irl_core.utils.threads import get_core_count

OSRM_TIMEOUT_S = 120


def write_road_extract(source: Path, target: Path) -> None:
    """Write the ways that routecast reads, their nodes and the restrictions, with all tags."""
    import osmium
    from osmium.filter import IdFilter, TagFilter
    from osmium.osm import NODE, RELATION, WAY

    from irl_core.network.readers.osm import read_osm

    osm_data = read_osm(source)
    node_ids = set(osm_data.node_ids.tolist())
    # osmnx rejects a way with missing nodes.
    way_ids = {way.id for way in osm_data.ways if node_ids.issuperset(way.nodes)}
    filters = IdFilter(node_ids), IdFilter(way_ids), TagFilter(("type", "restriction"))
    for osm_filter, entity_type in zip(filters, (NODE, WAY, RELATION), strict=True):
        osm_filter.enable_for(entity_type)
    with osmium.SimpleWriter(target) as writer:
        osmium.apply(source, *filters, writer)


def measure_osmnx_build(path: Path) -> tuple[float, float]:
    """Return osmnx's seconds without imports, and its peak MB with them."""
    import osmnx

    _, seconds = time_call(osmnx.graph_from_xml, path, retain_all=True)
    return seconds, read_peak_mb()


def measure_routecast_build(path: Path) -> tuple[float, float]:
    """Return routecast's seconds without imports, and its peak MB with them."""
    from irl_core.network.readers.load import load_network

    seconds = measure_seconds(load_network, path)
    return seconds, read_peak_mb()


def measure_porto_build() -> list[Row]:
    """Compare routecast and osmnx on the same XML extract of Porto."""
    with tempfile.TemporaryDirectory() as directory:
        xml_path = Path(directory, "roads.osm")
        run_in_new_process(write_road_extract, PORTO_MAP, xml_path)
        osmnx_seconds, osmnx_peak_mb = run_in_new_process(measure_osmnx_build, xml_path)
        runs = [run_in_new_process(measure_routecast_build, xml_path) for _ in range(3)]
    seconds, peaks_mb = zip(*runs, strict=True)
    baseline = "osmnx, on the same XML"
    return [Row("Build Porto", baseline, seconds, osmnx_seconds, max(peaks_mb), osmnx_peak_mb)]


def measure_new_york_build(peer_python: str) -> list[Row]:
    """Compare the `build` command with OSRM's preprocessing on New York."""
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "built")
        runs = [measure_command("build", NEW_YORK_MAP, "-o", output_path) for _ in range(2)]
    seconds, peaks_mb = zip(*runs, strict=True)
    task = "`build` New York"
    baseline = "OSRM's extract and contract"
    job = {"map": str(NEW_YORK_MAP), "thread_count": get_core_count()}
    try:
        osrm = run_peer(peer_python, "osrm", job, OSRM_TIMEOUT_S)
    except TimeoutError:
        return [Row(task, f"{baseline}, timed out", seconds, OSRM_TIMEOUT_S, max(peaks_mb))]
    return [Row(task, baseline, seconds, osrm["setup_seconds"], max(peaks_mb), osrm["peak_mb"])]
