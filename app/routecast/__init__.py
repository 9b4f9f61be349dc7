"""Route and destination prediction from GPS traces. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from irl_core.errors import RoutecastError
    from irl_core.network.network import Network
    from routecast.api.estimation import Estimate, estimate
    from routecast.api.export import export_osrm
    from routecast.api.functions import build, compare, load, match, serve, simulate
    from routecast.api.inspection import inspect
    from routecast.api.model import Model
    from routecast.api.operations import erase, list_trips, remove_trips, retrain, train
    from routecast.api.results import Reply, Table
    from routecast.storage.model_store import Store

# The module that defines each public name. It is imported on first use, so `--help` starts quickly.
_MODULES = {
    "irl_core.errors": ["RoutecastError"],
    "irl_core.network.network": ["Network"],
    "routecast.api.estimation": ["Estimate", "estimate"],
    "routecast.api.export": ["export_osrm"],
    "routecast.api.functions": [
        "build",
        "compare",
        "load",
        "match",
        "serve",
        "simulate",
    ],
    "routecast.api.inspection": ["inspect"],
    "routecast.api.model": ["Model"],
    "routecast.api.operations": ["erase", "list_trips", "remove_trips", "retrain", "train"],
    "routecast.api.results": ["Reply", "Table"],
    "routecast.storage.model_store": ["Store"],
}
__all__ = [
    "Estimate",
    "Model",
    "Network",
    "Reply",
    "RoutecastError",
    "Store",
    "Table",
    "build",
    "compare",
    "erase",
    "estimate",
    "export_osrm",
    "inspect",
    "list_trips",
    "load",
    "match",
    "remove_trips",
    "retrain",
    "serve",
    "simulate",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'routecast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
