"""Settings of the process that shorten a command's startup and exit."""

import atexit
import functools
import gc
import os

_FIRST_COLLECTION_THRESHOLD = 300_000  # objects; about as many as the imports create
_BLAS_SPIN_EXPONENT = "20"  # an idle OpenBLAS thread sleeps after 2 to this power of cycles


@functools.cache
def configure_interpreter() -> None:
    """Apply the settings, once. Call it before NumPy is imported."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _BLAS_SPIN_EXPONENT)
    _postpone_first_collection()
    atexit.register(gc.freeze)  # the collections at exit then have nothing to traverse


def _postpone_first_collection() -> None:
    """Imports leave almost no garbage, yet collections would take a tenth of their time."""
    thresholds = gc.get_threshold()

    def restore_thresholds(_phase: str, _info: dict[str, int]) -> None:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(restore_thresholds)

    gc.callbacks.append(restore_thresholds)
    gc.set_threshold(_FIRST_COLLECTION_THRESHOLD)
