"""Trip files at fsspec URLs, such as s3://bucket/trips. They are read from local copies."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from irl_core.errors import InputError
from routecast.storage.filesystem import (
    FileInfo,
    add_modified_time,
    compute_file_signature,
    find_files,
    get_modified_time,
    open_filesystem,
)
from routecast.storage.temporary import create_temporary_directory
from routecast.urls import convert_file_url, is_url, remove_credentials


@dataclass(frozen=True)
class RemoteFile:
    """A remote file, and the path of its local copy."""

    name: str  # its URL, without credentials
    path: Path  # mirrors the remote directories, whose `key=value` names are columns
    signature: str | None
    modified_s: float
    source_url: str
    remote_path: str

    def download(self) -> None:
        """Copy the file to `path`. Raises RemoteError if that fails."""
        with open_filesystem(self.source_url) as (filesystem, _):
            filesystem.get_file(self.remote_path, str(self.path))


def list_remote_files(url: str, directory: Path) -> list[RemoteFile]:
    """Return the trip files that a file, directory or glob URL names, without downloading them.

    Each file gets an empty placeholder below `directory`, so that the same rules select the
    files of a remote directory as of a local one.

    Raises:
        RemoteError: `url` can't be reached.
    """
    from irl_core.ingest.read import find_trip_files

    with open_filesystem(url) as (filesystem, root):
        name_prefix = _get_name_prefix(url, root)

        def create_placeholder(remote_path: str, info: FileInfo) -> RemoteFile:
            path = _get_local_path(directory, remote_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            name = remove_credentials(name_prefix + remote_path.lstrip("/"))
            signature = compute_file_signature(info)
            return RemoteFile(name, path, signature, get_modified_time(info), url, remote_path)

        is_glob = glob.has_magic(root) and not filesystem.isfile(root)
        matches = filesystem.glob(root, detail=True) if is_glob else {}
        if not is_glob and filesystem.exists(root):
            matches[root] = filesystem.info(root)

        files: dict[Path, RemoteFile] = {}
        for match, info in sorted(matches.items()):
            is_file = info["type"] == "file" and not match.endswith("/")
            # An empty object may be the marker of a directory.
            children = {} if is_file and info["size"] != 0 else find_files(filesystem, match)
            candidates = [
                create_placeholder(f"{match.rstrip('/')}/{name}", child_info)
                for name, child_info in sorted(children.items())
            ]
            if candidates:
                with suppress(InputError):  # the directory holds no trip file
                    paths = set(find_trip_files(_get_local_path(directory, match)))
                    files |= {file.path: file for file in candidates if file.path in paths}
            elif is_file:
                file = create_placeholder(match, add_modified_time(filesystem, match, info))
                files[file.path] = file
    return list(files.values())


@contextmanager
def fetch_named_sources(sources: Sequence[Any]) -> Iterator[tuple[list[Any], dict[str, str]]]:
    """Yield `sources` with each URL replaced by local copies, and the URL of each copy's path.

    The copies are deleted when the block ends. An InputError in the block is made to name URLs.

    Raises:
        InputError: A URL can't be reached, or names no trip file.
    """
    sources = [convert_file_url(source) for source in sources]
    if not any(map(is_url, sources)):
        yield sources, {}
        return
    with create_temporary_directory() as directory:
        local_sources = []
        names = {}
        for index, source in enumerate(sources):
            if not is_url(source):
                local_sources.append(source)
                continue
            files = list_remote_files(source, Path(directory, str(index)))
            if not files:
                raise build_missing_url_error(source)
            for file in files:
                file.download()
                local_sources.append(file.path)
                names[str(file.path)] = file.name
        try:
            yield local_sources, names
        except InputError as error:
            error.args = (replace_local_paths(str(error), names),)
            raise


@contextmanager
def fetch_sources(sources: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the local sources of `fetch_named_sources`."""
    with fetch_named_sources(sources) as (local_sources, _):
        yield local_sources


def build_missing_url_error(url: str) -> InputError:
    """Return the error for a URL that names no trip file."""
    return InputError(f"{remove_credentials(url)}: can't be reached (no such file)")


def replace_local_paths(message: str, names: dict[str, str]) -> str:
    """Return `message` with each path that is a key of `names` replaced by its value."""
    for path, name in names.items():
        message = message.replace(path, name)
    return message


def normalize_source_name(source: str | Path) -> str:
    """Return the name by which a store knows a file: its absolute path, or its URL."""
    source = convert_file_url(source)
    if is_url(source):
        return remove_credentials(str(source)).rstrip("/")
    # Path.resolve would follow symbolic links, and lose the name that the user sees.
    path = os.path.abspath(Path(source).expanduser())  # noqa: PTH100
    return path.encode(errors="backslashreplace").decode()


def _get_name_prefix(url: str, root: str) -> str:
    """Return the part of `url` that its file system omits from paths, such as `s3://`."""
    if is_url(root):
        return ""
    prefix, _, _ = url.rpartition(root.strip("/"))
    return prefix or url.partition("://")[0] + "://"


def _get_local_path(directory: Path, remote_path: str) -> Path:
    parts = remove_credentials(remote_path).split("/")
    return directory.joinpath(*("parent" if part == ".." else part for part in parts))
