"""Watching the operator's closures file. No fault of the file or the store reopens a road."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from irl_core.errors import InputError, RoutecastError
from routecast.service import remote_sync
from routecast.service.closure_backup import ClosureBackup
from routecast.service.logs import logger
from routecast.service.polling import FileSignature, read_file_signature
from routecast.serving.closure_table import ClosureTable, read_closures
from routecast.settings import Settings
from routecast.storage import layout
from routecast.storage.model_store import Store
from routecast.urls import convert_file_url, is_url

# How long a changed file must stay unchanged before it takes effect, since it may be half written.
SETTLE_DELAY_S = 0.3
# The same for a file that is absent, empty or shortened, as it is while an editor replaces it.
REOPEN_DELAY_S = 3.0
_STARTUP_POLL_INTERVAL_S = 0.1


class _Revision(NamedTuple):
    """A valid state of the file. An absent or empty file has no closures."""

    content: bytes = b""
    closures: ClosureTable | None = None

    @property
    def row_count(self) -> int:
        return 0 if self.closures is None else self.closures.row_count


class ClosureWatcher:
    """Tracks the last valid content of the closures file, also across restarts.

    Attributes:
        last_error: Why the file's present state is not in force, or None. A change that is waiting
            for its delay is no error.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self.last_error: str | None = None
        self._store = store
        self._path = settings.closures or store.directory / layout.CLOSURES
        is_store_remote = is_url(convert_file_url(settings.store or ""))
        self._is_remote = is_store_remote and settings.closures is None
        source = str(self._path.absolute())
        if self._is_remote:
            source = f"{str(settings.store).rstrip('/')}/{layout.CLOSURES}"
        self._backup = ClosureBackup(source, None if is_store_remote else store.directory)

        self._is_started = False
        self._active = _Revision()
        self._read_key: tuple[FileSignature, str] | None = None  # of the last read of the file
        self._read_error: str | None = None
        self._pending: _Revision | None = None
        self._pending_deadline = 0.0

    @property
    def closures(self) -> ClosureTable | None:
        """The last valid closures, or None. The object changes whenever they do."""
        return self._active.closures

    def poll(self, time_zone: str) -> None:
        """Update `closures` and `last_error`. Local times are validated in `time_zone`.

        The first call restores the backup, and blocks until a changed file has settled.
        """
        if self._is_started:
            self._check_file(time_zone)
            return
        self._restore_backup(time_zone)
        deadline = time.monotonic() + 2 * REOPEN_DELAY_S
        self._check_file(time_zone)
        while self._pending is not None and time.monotonic() < deadline:
            time.sleep(_STARTUP_POLL_INTERVAL_S)
            self._check_file(time_zone)
        self._is_started = True

    def _restore_backup(self, time_zone: str) -> None:
        backup_path = self._backup.find_path()
        if backup_path is not None:
            with suppress(OSError, RoutecastError):
                self._active = _read_revision(backup_path, time_zone)

    def _check_file(self, time_zone: str) -> None:
        try:
            error = self._read_changes(time_zone)
        except OSError as os_error:
            error = f"{self._path}: can't be read ({os_error.strerror})"
            self._discard_read()
        if self._pending is not None and time.monotonic() >= self._pending_deadline:
            self._backup.save_content(self._pending.content)
            self._active = self._pending
            self._pending = None
        if error and error != self.last_error and (self._is_started or self.closures):
            outcome = (
                "Kept the last valid closures" if self.closures else "No closures are in force"
            )
            logger.warning("%s: %s", outcome, error)
        self.last_error = error

    def _read_changes(self, time_zone: str) -> str | None:
        """Schedule the file's content if it has changed, and return its error, if any."""
        if self._is_remote and remote_sync.is_remote_unreachable(self._store):
            self._discard_read()
            return "the remote store can't be reached"
        signature = read_file_signature(self._path)
        if not signature:
            error = self._explain_absence()
            if error:
                self._discard_read()
                return error
        if (signature, time_zone) == self._read_key:
            return self._read_error

        self._discard_read()
        try:
            revision = _read_revision(self._path, time_zone) if signature else _Revision()
        except RoutecastError as read_error:
            self._read_error = str(read_error)
        else:
            if read_file_signature(self._path) != signature:  # changed while it was read
                return self.last_error
            if revision.content != self._active.content:
                self._pending = revision
                self._pending_deadline = time.monotonic() + self._choose_delay(revision)
        self._read_key = signature, time_zone
        return self._read_error

    def _discard_read(self) -> None:
        self._read_key = None
        self._read_error = None
        self._pending = None

    def _explain_absence(self) -> str | None:
        """Return an error if the file is absent because its storage is, and not by deletion."""
        if not self._path.parent.is_dir():
            return f"{self._path.parent}: no such directory"
        if self.closures is not None:
            try:  # the directory of an unmounted volume exists, but is empty
                self._store.get_live_version()
            except RoutecastError as error:
                return str(error)
        return None

    def _choose_delay(self, revision: _Revision) -> float:
        is_truncated = self._active.content.startswith(revision.content)
        if is_truncated or revision.row_count < self._active.row_count:
            # The local copy of a remote file shows a brief absence until the next pull.
            return REOPEN_DELAY_S + (remote_sync.PULL_INTERVAL_S if self._is_remote else 0)
        return SETTLE_DELAY_S if self._is_started else 0


def check_closures(settings: Settings, store: Store, time_zone: str) -> None:
    """Raise InputError if the closures file is invalid and no earlier valid closures are known."""
    watcher = ClosureWatcher(settings, store)
    watcher.poll(time_zone)
    if watcher.last_error and watcher.closures is None:
        raise InputError(
            f"{watcher.last_error}. No earlier valid closures are known, so the service would "
            "treat closed roads as open; correct or remove the closures file"
        )
    if settings.closures is not None and watcher.closures is None:
        logger.warning("No closures are in force: %s is absent or empty", settings.closures)


def _read_revision(path: Path, time_zone: str) -> _Revision:
    content = path.read_bytes()
    if not content.strip():
        return _Revision()
    closures = read_closures(path)
    closures.parse_periods(time_zone)
    return _Revision(content, closures)
