"""Deferred imports of optional dependencies."""

from importlib import import_module
from typing import Any

from irl_core.errors import InputError

# Maps a top-level module to its distribution, and to the routecast extra that installs it.
_OPTIONAL_DEPENDENCIES = {
    "jax": ("jax", "neural"),
    "sklearn": ("scikit-learn", "trees"),
    "matplotlib": ("matplotlib", "plots"),
    "distributed": ("distributed", "cluster"),
    "cloudpickle": ("distributed", "cluster"),
    "fsspec": ("fsspec", "cluster"),
}


def import_optional(module_name: str) -> Any:
    """Import and return a module of an optional dependency.

    Raises:
        InputError: The dependency is not installed. The message says how to install it.
    """
    try:
        return import_module(module_name)
    except ImportError as error:
        distribution, extra = _OPTIONAL_DEPENDENCIES[module_name.partition(".")[0]]
        raise InputError(
            f"the optional dependency {distribution} is not installed: "
            f"run `pip install {distribution}`, or install routecast[{extra}]"
        ) from error
