"""A real OSRM from osrm-bindings, with its car profile."""

import subprocess
from pathlib import Path

import osrm

_PACKAGE_DIRECTORY = Path(osrm.__path__[0])


def run_osrm_tool(name, *arguments):
    """Run osrm-`name` on one thread, and return its log."""
    command = [_PACKAGE_DIRECTORY / "bin" / f"osrm-{name}", "--threads", "1", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout + result.stderr


def build_osrm_engine(map_path, *update_flags):
    """Prepare the .osm file `map_path` in its directory. Return the engine and the update's log."""
    dataset_path = map_path.with_suffix(".osrm")
    run_osrm_tool("extract", "--profile", next(_PACKAGE_DIRECTORY.rglob("car.lua")), map_path)
    run_osrm_tool("partition", dataset_path)
    log = run_osrm_tool("customize", dataset_path, *update_flags)
    engine = osrm.OSRM(storage_config=str(dataset_path), algorithm="MLD", use_shared_memory=False)
    return engine, log
