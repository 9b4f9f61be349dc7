"""The local working copy of a store at an fsspec URL.

Files are downloaded when they are first needed. Writers use optimistic concurrency control: a
push takes a short lease, and fails if the remote store has changed since it was last listed.
"""

import json
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from irl_core.utils.atomic_write import write_atomically
from routecast.storage import layout
from routecast.storage.filesystem import (
    RemoteError,
    compute_file_signature,
    find_files,
    open_filesystem,
)
from routecast.storage.temporary import create_temporary_directory
from routecast.urls import remove_credentials

_LEASE_NAME = ".lease"
_LEASE_RENEWAL_S = 5.0
_LEASE_TIMEOUT_S = 30.0  # a lease that is not renewed for this long belongs to a killed writer
_LEASE_POLL_S = 0.2
_RANGE_REQUEST_BYTES = 2**16
# These files refer to others, so they are uploaded last, in this order.
_INDEX_FILES = layout.TRIP_INDEX, layout.FILE_MANIFEST, layout.LIVE_POINTER


@dataclass(frozen=True)
class RemotePath:
    """A remote file that is read by range requests. It has the `open` method of a Path."""

    filesystem: Any
    path: str

    def open(self, mode: str) -> IO[bytes]:
        """Return the file, opened for reading."""
        file: IO[bytes] = self.filesystem.open(self.path, mode, block_size=_RANGE_REQUEST_BYTES)
        return file

    def __str__(self) -> str:
        return self.path


class Mirror:
    """A private temporary directory that stands for a remote store.

    A name is a path relative to the store. Methods raise RemoteError if the store is unreachable.
    """

    def __init__(self, url: str) -> None:
        self.name = remove_credentials(url)
        self._url = url
        self._temporary_directory = create_temporary_directory()
        self.directory = Path(self._temporary_directory.name)
        self._remote_signatures: dict[str, str] = {}
        self._local_signatures: dict[str, tuple[int, int]] = {}  # of the unmodified copies
        self._deleted_names: set[str] = set()

    def close(self) -> None:
        """Delete the local copy."""
        self._temporary_directory.cleanup()

    def list_names(self) -> set[str]:
        """Return the names of all files, whether they have been downloaded or not."""
        return (self._remote_signatures.keys() - self._deleted_names) | self._scan().keys()

    def fetch(self, name: str) -> None:
        """Download `name`, unless it is absent or has a local copy."""
        if self._needs_download(name):
            with open_filesystem(self._url) as (filesystem, root):
                self._download(filesystem, root, name)

    @contextmanager
    def open_lazily(self, name: str) -> Iterator[Path | RemotePath]:
        """Yield a path from which parts of `name` can be read without downloading all of it."""
        if not self._needs_download(name):
            yield self.directory / name
            return
        with open_filesystem(self._url) as (filesystem, root):
            yield RemotePath(filesystem, f"{root}/{name}")

    def delete(self, name: str) -> None:
        """Delete `name` from the remote store at the next push."""
        self._deleted_names.add(name)

    def pull(self, *, live_only: bool = False) -> None:
        """List the remote store, and discard local files that are outdated or not yet pushed.

        With `live_only`, download the closures, the drift history, the live model and then its
        pointer, each atomically, and discard all other files.
        """
        with open_filesystem(self._url) as (filesystem, root):
            signatures = self._list_remote(filesystem, root, max_depth=1 if live_only else None)
            if not signatures and self._remote_signatures:
                raise RemoteError(f"{self.name}: the store has vanished")
            current_names = {
                name
                for name, signature in self._scan().items()
                if signature == self._local_signatures.get(name)
                and signatures.get(name) == self._remote_signatures.get(name)
            }
            if live_only:
                current_names = self._pull_live_files(filesystem, root, signatures, current_names)
        for name in self._scan().keys() - current_names:
            (self.directory / name).unlink()
            self._local_signatures.pop(name, None)
            if name.endswith(".model"):  # an erasure must reach what was derived from it
                shutil.rmtree(self.directory / layout.CACHE_DIRECTORY, ignore_errors=True)
        self._remote_signatures = signatures
        self._deleted_names.clear()

    def push(self) -> None:
        """Upload the modified files, and then delete the deleted ones.

        Raises:
            RemoteError: Another writer changed the store since the last pull or push.
        """
        local_signatures = self._scan()
        modified_names = [
            name
            for name, signature in local_signatures.items()
            if signature != self._local_signatures.get(name)
        ]
        deleted_names = (self._deleted_names & self._remote_signatures.keys()) - {*local_signatures}
        if not modified_names and not deleted_names:
            return
        with open_filesystem(self._url) as (filesystem, root), _hold_lease(filesystem, root):
            signatures = self._list_remote(filesystem, root)
            if _select_shared_state(signatures) != _select_shared_state(self._remote_signatures):
                raise RemoteError(
                    f"{self.name}: another job wrote to this store meanwhile; run this one again"
                )
            for name in sorted(modified_names, key=_get_upload_rank):
                _create_directory(filesystem, f"{root}/{name}".rpartition("/")[0])
                filesystem.put_file(str(self.directory / name), f"{root}/{name}")
            for name in sorted(deleted_names, key=_get_upload_rank, reverse=True):
                filesystem.rm_file(f"{root}/{name}")
            self._remote_signatures = self._list_remote(filesystem, root)
        self._local_signatures = local_signatures
        self._deleted_names.clear()

    def _pull_live_files(
        self, filesystem: Any, root: str, signatures: dict[str, str], current_names: set[str]
    ) -> set[str]:
        """Download those files of a service that are not current, and return all their names."""
        names = [layout.CLOSURES, layout.DRIFT_HISTORY]
        if layout.LIVE_POINTER in signatures:
            with suppress(ValueError, KeyError, TypeError):  # reading the pointer reports this
                pointer = json.loads(filesystem.cat_file(f"{root}/{layout.LIVE_POINTER}"))
                names.append(f"{pointer['version']}.model")
            names.append(layout.LIVE_POINTER)
        for name in names:
            if name in signatures and name not in current_names:
                self._download(filesystem, root, name)
        return signatures.keys() & names

    def _needs_download(self, name: str) -> bool:
        is_remote = name in self._remote_signatures and name not in self._deleted_names
        return is_remote and not (self.directory / name).exists()

    def _download(self, filesystem: Any, root: str, name: str) -> None:
        path = self.directory / name
        try:
            with write_atomically(path) as temporary_path:
                filesystem.get_file(f"{root}/{name}", str(temporary_path))
        except Exception as error:
            cause = remove_credentials(str(error.__cause__ or error))
            raise RemoteError(f"{self.name}/{name}: can't be downloaded ({cause})") from error
        self._local_signatures[name] = _compute_local_signature(path)

    def _list_remote(
        self, filesystem: Any, root: str, max_depth: int | None = None
    ) -> dict[str, str]:
        if _has_buckets(filesystem):
            bucket = filesystem.split_path(root)[0]
            if not filesystem.exists(root) and not filesystem.exists(bucket):
                raise RemoteError(f"{self.name}: no such bucket; check its name, or create it")
        return {
            name: compute_file_signature(info) or repr(info)
            for name, info in find_files(filesystem, root, max_depth).items()
            if not _is_hidden(name)
        }

    def _scan(self) -> dict[str, tuple[int, int]]:
        """Return the signature of each local file, except the cache and other hidden files."""
        signatures = {}
        for path in self.directory.rglob("*"):
            name = path.relative_to(self.directory).as_posix()
            if not _is_hidden(name) and path.is_file():
                signatures[name] = _compute_local_signature(path)
        return signatures


@contextmanager
def _hold_lease(filesystem: Any, root: str) -> Iterator[None]:
    """Exclude other pushes, with a file that is created conditionally and then renewed."""
    path = f"{root}/{_LEASE_NAME}"
    _create_directory(filesystem, root)
    _acquire_lease(filesystem, path)
    is_released = threading.Event()

    def renew_lease() -> None:
        while not is_released.wait(_LEASE_RENEWAL_S):
            filesystem.pipe_file(path, secrets.token_bytes())

    renewer = threading.Thread(target=renew_lease, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        is_released.set()
        renewer.join()
        filesystem.rm_file(path)


def _acquire_lease(filesystem: Any, path: str) -> None:
    """Wait until `path` can be created. Expiry is timed locally, so clocks need not agree."""
    observed_token = None
    deadline = 0.0
    while True:
        with suppress(FileExistsError):
            filesystem.pipe_file(path, secrets.token_bytes(), mode="create")
            return
        with suppress(FileNotFoundError):
            token = filesystem.cat_file(path)
            if token != observed_token:
                observed_token = token
                deadline = time.monotonic() + _LEASE_TIMEOUT_S
            elif time.monotonic() > deadline:
                filesystem.rm_file(path)
        time.sleep(_LEASE_POLL_S)


def _has_buckets(filesystem: Any) -> bool:
    return hasattr(filesystem, "split_path")


def _create_directory(filesystem: Any, path: str) -> None:
    # An object store needs no directories, and `makedirs` would create a mistyped bucket.
    if not _has_buckets(filesystem):
        filesystem.makedirs(path, exist_ok=True)


def _select_shared_state(signatures: dict[str, str]) -> dict[str, str]:
    """Drop the files whose change is no conflict: run records and the operator's closures."""
    return {
        name: signature
        for name, signature in signatures.items()
        if name != layout.CLOSURES and not name.startswith(f"{layout.RUNS_DIRECTORY}/")
    }


def _get_upload_rank(name: str) -> int:
    return _INDEX_FILES.index(name) if name in _INDEX_FILES else -1


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _compute_local_signature(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns
