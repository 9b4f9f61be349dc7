"""The trip files that the `trips` setting names, local or remote. They are only ever read."""

import glob
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from irl_core.errors import InputError
from irl_core.ingest.read import find_trip_files
from irl_core.utils.hashing import compute_digest
from routecast.storage.remote import (
    RemoteFile,
    build_missing_url_error,
    list_remote_files,
    normalize_source_name,
)
from routecast.storage.temporary import create_temporary_directory
from routecast.urls import convert_file_url, is_url


@dataclass
class InboxFile:
    """A trip file. A remote one is downloaded to `path` only if it must be read."""

    name: str  # its absolute path or URL
    path: Path
    signature: str | None  # changes with the content; None if that can't be told without reading
    modified_s: float  # when it was last written, in Unix seconds, or 0
    pending_download: RemoteFile | None = None

    def fetch(self) -> Path:
        """Return `path`, with the file's content. Raises RemoteError if a download fails."""
        if self.pending_download:
            self.pending_download.download()
            self.pending_download = None
        return self.path


def compute_source_digest(source: str) -> str:
    """Return the hash by which the file manifest remembers a file or an item of `trips`."""
    return compute_digest(normalize_source_name(source))


def list_inbox_files(
    sources: Sequence[str], known_sources: Collection[str], cleanup: ExitStack
) -> list[InboxFile]:
    """Return the files of `sources`, oldest first, so that a correction follows what it corrects.

    The local copies of remote files last until `cleanup` is closed.

    A directory or a glob may be empty. An object store has no empty directories, so a URL may be
    absent if its `compute_source_digest` is in `known_sources`.

    Raises:
        InputError: A source does not exist or can't be reached.
    """
    files: dict[Path, InboxFile] = {}
    for source in map(convert_file_url, sources):
        if not is_url(source):
            files |= {file.path: file for file in _list_local_files(source)}
            continue
        download_directory = cleanup.enter_context(create_temporary_directory())
        remote_files = list_remote_files(source, Path(download_directory))
        may_be_empty = glob.has_magic(source) or compute_source_digest(source) in known_sources
        if not remote_files and not may_be_empty:
            raise build_missing_url_error(source)
        for file in remote_files:
            files[file.path] = InboxFile(
                file.name, file.path, file.signature, file.modified_s, file
            )
    return sorted(files.values(), key=lambda file: (file.modified_s, file.name))


def _list_local_files(source: str) -> list[InboxFile]:
    try:
        paths = find_trip_files(source)
    except InputError as error:
        if error.__cause__ or not (Path(source).is_dir() or glob.has_magic(source)):
            raise
        return []
    return [_describe_local_file(path.absolute()) for path in paths]


def _describe_local_file(path: Path) -> InboxFile:
    name = normalize_source_name(path)
    try:
        status = path.stat()
    except OSError:  # reading the file reports the cause
        return InboxFile(name, path, None, 0.0)
    signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return InboxFile(name, path, signature, status.st_mtime)
