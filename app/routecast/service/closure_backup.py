"""A copy of the last valid closures file, which outlasts a restart and is shared by workers."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from irl_core.errors import InputError
from irl_core.utils.atomic_write import write_atomically
from routecast.service.logs import logger


class ClosureBackup:
    """Stores the copy in the first writable one of several directories, and reads the newest.

    The directories are `.closures` in a local store, the user's state directory, and a private
    directory in the temporary directory.
    """

    def __init__(self, source: str, store_directory: Path | None) -> None:
        """`source` is the closures file's absolute path or URL. A remote store has no directory."""
        digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
        file_name = digest + "".join(Path(source).suffixes)  # the suffixes select the reader
        state_home = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state")
        directories = [
            Path(os.path.expanduser(state_home), "routecast"),  # noqa: PTH111 (never raises)
            Path(tempfile.gettempdir(), f"routecast-closures-{os.getuid()}"),
        ]
        if store_directory is not None:
            directories.insert(0, store_directory / ".closures")
        self._paths = [
            directory / file_name for directory in directories if directory.is_absolute()
        ]

    def find_path(self) -> Path | None:
        """Return the newest copy, or None if there is none or it records no closures file."""
        copies = []
        for path in self._paths:
            with suppress(OSError):
                status = path.stat()
                if self._is_trusted(path):
                    copies.append((status.st_mtime_ns, status.st_size, path))
        if not copies:
            return None
        _, size, path = max(copies)
        return path if size else None

    def save_content(self, content: bytes) -> None:
        """Replace the copy. Empty `content` records that there is no closures file any more."""
        if not content and self.find_path() is None:
            return
        for path in self._paths:
            with suppress(OSError, InputError):
                is_in_store = path.parent.name == ".closures"
                # Never recreate a store that has vanished.
                path.parent.mkdir(0o755 if is_in_store else 0o700, not is_in_store, exist_ok=True)
                if self._is_trusted(path):
                    with write_atomically(path) as temporary_path:
                        temporary_path.write_bytes(content)
                    return
        logger.warning(
            "The closures can't be backed up; set XDG_STATE_HOME to a writable directory"
        )

    def _is_trusted(self, path: Path) -> bool:
        """Any user can create a directory in the temporary directory, so its owner is checked."""
        return path != self._paths[-1] or path.parent.lstat().st_uid == os.getuid()
