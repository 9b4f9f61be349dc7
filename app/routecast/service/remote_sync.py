"""Keeping the local copy of a remote store up to date.

One process pulls, and all workers read its copy, so they download once and share the model's
memory. A marker file tells the workers that the last pull failed.
"""

from irl_core.errors import RoutecastError
from routecast.service.logs import logger
from routecast.storage.model_store import Store

PULL_INTERVAL_S = 10.0
_FAILURE_MARKER = ".unreachable"


def pull_remote_store(store: Store) -> None:
    """Fetch the live model and the closures, and record whether that succeeded."""
    if store.mirror is None:
        return
    marker_path = store.directory / _FAILURE_MARKER
    try:
        store.mirror.pull(live_only=True)
    except RoutecastError as error:
        if not marker_path.exists():
            logger.warning("%s", error)
        marker_path.touch()
    else:
        marker_path.unlink(missing_ok=True)


def is_remote_unreachable(store: Store) -> bool:
    """Return whether `store` is the local copy of a remote store whose last pull failed."""
    return (store.directory / _FAILURE_MARKER).exists()
