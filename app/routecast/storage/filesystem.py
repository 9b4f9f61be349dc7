"""Access to fsspec file systems, with errors that name the URL and no credentials."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import PurePosixPath
from typing import Any

from irl_core.errors import InputError
from irl_core.utils.optional_imports import import_optional
from routecast.urls import remove_credentials

FileInfo = dict[str, Any]

# The keys under which the file systems report a checksum or a modification time.
_TIME_KEYS = "LastModified", "last_modified", "mtime"
_VERSION_KEYS = "ETag", "etag", "generation", *_TIME_KEYS


class RemoteError(InputError):
    """A URL can't be reached or written. It says nothing about the integrity of a file."""


@contextmanager
def open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of `url`, and the path in it. Errors become `RemoteError`."""
    fsspec = import_optional("fsspec")
    try:
        yield fsspec.core.url_to_fs(url, use_listings_cache=False)
    except InputError:
        raise
    except Exception as error:  # each file system has its own exception types
        cause = "no such file" if isinstance(error, FileNotFoundError) else str(error)
        raise RemoteError(
            f"{remove_credentials(url)}: can't be reached ({remove_credentials(cause)})"
        ) from error


def find_files(filesystem: Any, root: str, max_depth: int | None = None) -> dict[str, FileInfo]:
    """Return the files below `root` by their relative paths, without directory markers.

    A directory marker is an empty object that consoles and Hadoop create for a directory.
    """
    prefix = root.rstrip("/") + "/"
    files = {
        path.removeprefix(prefix): info
        for path, info in filesystem.find(root, maxdepth=max_depth, detail=True).items()
        if path.startswith(prefix) and not path.endswith("/") and info["type"] == "file"
    }
    directories = {str(parent) for name in files for parent in PurePosixPath(name).parents}
    return {
        name: add_modified_time(filesystem, prefix + name, info)
        for name, info in files.items()
        if name not in directories
    }


def add_modified_time(filesystem: Any, path: str, info: FileInfo) -> FileInfo:
    """Return `info`, with the modification time if listings omit it but it can be requested."""
    if compute_file_signature(info) is None:
        with suppress(NotImplementedError):
            return info | {"mtime": filesystem.modified(path)}
    return info


def compute_file_signature(info: FileInfo) -> str | None:
    """Return a text that changes with the file, or None if its file system gives no such value."""
    versions = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    return " ".join([str(info.get("size")), *versions]) if versions else None


def get_modified_time(info: FileInfo) -> float:
    """Return when the file was last written, in Unix seconds, or 0 if that is unknown."""
    for key in _TIME_KEYS:
        match info.get(key):
            case datetime() as modified:
                return modified.timestamp()
            case float(seconds) | int(seconds):
                return seconds
    return 0.0
