"""Temporary directories that hold personal data, and their removal on SIGTERM."""

import signal
import tempfile
import threading
from types import FrameType

from irl_core.errors import InputError


def exit_on_sigterm() -> None:
    """Make SIGTERM raise SystemExit, so that `with` blocks and finalizers delete temporary files.

    It does nothing if the program handles or ignores the signal itself, or outside the main
    thread, where Python can't set a handler.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _raise_system_exit)


def create_temporary_directory() -> tempfile.TemporaryDirectory[str]:
    """Return an owner-only directory that is deleted on garbage collection, exit or SIGTERM.

    Raises:
        InputError: The system's temporary directory is full or read-only.
    """
    exit_on_sigterm()
    try:
        return tempfile.TemporaryDirectory(prefix="routecast-", ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(
            f"the temporary directory can't be written ({error.strerror}); set TMPDIR"
        ) from error


def _raise_system_exit(signal_number: int, _frame: FrameType | None) -> None:
    # A second signal, such as one sent to the whole process group, must not abort the clean-up.
    signal.signal(signal_number, signal.SIG_IGN)
    raise SystemExit(128 + signal_number)
