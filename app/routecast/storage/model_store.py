"""A directory of immutable model versions, with a pointer to the live one."""

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from filelock import BaseFileLock, FileLock, Timeout

from irl_core.errors import InputError, NoModelError
from irl_core.models.cache import get_entry_path, load_model, prune_cache
from irl_core.models.fleet_model import FleetModel
from irl_core.models.schema import ModelHeader, read_model_header, save_model
from irl_core.solver import SymbolicFactorization
from irl_core.utils.atomic_write import TEMPORARY_FILE_PATTERN, write_atomically
from routecast.storage import layout
from routecast.storage.filesystem import RemoteError
from routecast.storage.mirror import Mirror
from routecast.urls import convert_file_url, is_url

logger = logging.getLogger("routecast")

JSON_FORMAT_VERSION = 1
_VERSION_PATTERN = re.compile(r"v[1-9]\d*")
_WRITE_PERMISSIONS = 0o222

ReportWriter = Callable[[FleetModel, str, Path], None]


@dataclass(frozen=True)
class Store:
    """The model versions `v1`, `v2` and so on, and access to the other files of a store.

    Attributes:
        directory: The store or, for a remote store, the directory of its `mirror`.
        fallback_cache_directory: Holds derived arrays if the store's own cache is read-only.
        waits_for_lock: Whether a writer may wait for another one, rather than fail.
    """

    directory: Path
    mirror: Mirror | None = None
    fallback_cache_directory: Path | None = None
    waits_for_lock: bool = True

    @classmethod
    def at(
        cls,
        location: str | Path | Store,
        *,
        live_only: bool = False,
        fallback_cache_directory: Path | None = None,
    ) -> Store:
        """Open a directory or an fsspec URL. `live_only` is as in `Mirror.pull`.

        Raises:
            InputError: The URL can't be reached.
        """
        if isinstance(location, Store):
            return location
        local_location = convert_file_url(location)
        if not is_url(local_location):
            # At any URL, including `file://`, one of two overlapping writers fails.
            waits_for_lock = not is_url(location)
            return cls(Path(local_location), None, fallback_cache_directory, waits_for_lock)
        mirror = Mirror(str(location))
        mirror.pull(live_only=live_only)
        return cls(mirror.directory, mirror)

    @property
    def name(self) -> str:
        """The store's path or URL, for messages."""
        return self.mirror.name if self.mirror else str(self.directory)

    @property
    def cache_directory(self) -> Path:
        """Where derived arrays are cached. It is safe to delete."""
        return self.directory / layout.CACHE_DIRECTORY

    def close(self) -> None:
        """Delete the local copy of a remote store."""
        if self.mirror:
            self.mirror.close()

    def check_exists(self) -> None:
        """Raise InputError if there is no store at this location."""
        exists = bool(self.mirror.list_names()) if self.mirror else self.directory.is_dir()
        if not exists:
            raise InputError(f"{self.name}: no such store; `routecast train` makes one")

    def check_writable(self) -> None:
        """Raise InputError if the store can't be created or written. Nothing is created."""
        paths = (self.directory, *self.directory.absolute().parents)
        existing_path = next(path for path in paths if os.path.lexists(path))
        if not (existing_path.is_dir() and os.access(existing_path, os.W_OK)):
            raise InputError(
                f"{self.name}: can't be a store, since {existing_path} is not a writable directory"
            )

    @contextmanager
    def lock_for_writing(self, *, wait: bool = True) -> Iterator[None]:
        """Be the only local writer. A remote store is pulled before the block and pushed after.

        The lock is reentrant, and the operating system releases it if the process is killed.

        Raises:
            InputError: The store can't be written, or another job is writing it.
        """
        self.check_writable()
        with ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._lock.acquire(blocking=wait and self.waits_for_lock))
            except Timeout:
                raise InputError(f"{self.name}: another job is writing this store") from None
            except OSError as error:
                raise InputError(f"{self.name}: can't be written ({error.strerror})") from error
            is_outermost = self._lock.lock_counter == 1
            if is_outermost:
                self._delete_temporary_files()
                self.pull()
            yield
            if is_outermost:
                self.push()

    def pull(self) -> None:
        """Discard a remote store's changes that are not pushed, and see those of other jobs."""
        if self.mirror:
            self.mirror.pull()

    def push(self) -> None:
        """Make the changes so far durable in a remote store. Raises as `Mirror.push` does."""
        if self.mirror:
            self.mirror.push()

    def publish(self, model: FleetModel, write_report: ReportWriter | None = None) -> str:
        """Add `model` as the live version, and return its name. The switch is atomic."""
        with self.lock_for_writing():
            version = f"v{self._find_last_version_number() + 1}"
            path = self.get_model_path(version)
            save_model(model, path)
            path.chmod(path.stat().st_mode & ~_WRITE_PERMISSIONS)
            self._update_version_counter()
            if write_report:
                write_report(model, version, path.with_suffix(".html"))
            self._set_live_version(version, model.route_choice.symbolic)
            self.push()
        return version

    def unpublish(self) -> None:
        """Leave the store without a live version."""
        self.delete_file(layout.LIVE_POINTER)

    def roll_back(self, version: str | None = None) -> str:
        """Make `version` live, or else the newest intact one before the live one, and return it.

        Raises:
            InputError: That version is absent or corrupt.
        """
        self.check_exists()
        with self.lock_for_writing():
            if version:
                self._set_live_version(version)
                return version
            live_version = self.get_live_version()
            older_version = self._find_intact_version_before(live_version)
            if older_version is None:
                raise InputError(f"{self.name}: holds no intact version before {live_version}")
            self._set_live_version(older_version)
            return older_version

    def prune(self, keep: int) -> None:
        """Delete all versions but the live one and the newest others, `keep` in total."""
        with self.lock_for_writing():
            live_version = self.read_json(layout.LIVE_POINTER).get("version")
            other_versions = [version for version in self.versions() if version != live_version]
            for version in other_versions[::-1][keep - 1 :]:
                self.delete(version)

    def delete(self, version: str) -> None:
        """Delete a version with its report and cache entry. Its number is never issued again."""
        self._update_version_counter()
        self.delete_file(f"{version}.html")
        self.delete_file(self.get_model_path(version).name)
        prune_cache(self.cache_directory, map(self.get_model_path, self.versions()))

    def clear_cache(self) -> None:
        """Delete all derived arrays. Raises InputError if some remain."""
        shutil.rmtree(self.cache_directory, ignore_errors=True)
        if any(self.cache_directory.glob("*.cache")):
            raise InputError(f"{self.cache_directory}: can't be deleted; delete it and run again")

    def versions(self) -> list[str]:
        """Return the names of the versions, oldest first."""
        stems = [name.removesuffix(".model") for name in self.list_files(suffix=".model")]
        return sorted(filter(_VERSION_PATTERN.fullmatch, stems), key=_parse_version_number)

    def get_live_version(self) -> str:
        """Return the name of the live version. Raises NoModelError if there is none."""
        if not self.mirror:  # an empty prefix of a bucket can't be told from an absent one
            self.check_exists()
        pointer = self.read_json(layout.LIVE_POINTER)
        if not pointer:
            raise NoModelError(f"{self.name}: holds no model yet; run `routecast train`")
        version = str(pointer.get("version"))
        if not _VERSION_PATTERN.fullmatch(version):
            raise InputError(f"{self.name}/{layout.LIVE_POINTER}: damaged (it names no version)")
        return version

    def load(self, version: str) -> FleetModel:
        """Return a version's model. Raises InputError if it is absent or corrupt."""
        return self._load_version(version, None)

    def _load_version(self, version: str, symbolic: SymbolicFactorization | None) -> FleetModel:
        path = self.fetch_file(self.get_model_path(version).name)
        if self.fallback_cache_directory and not self._can_use_cache(path):
            prune_cache(self.fallback_cache_directory, [path])
            return load_model(path, self.fallback_cache_directory, symbolic)
        return load_model(path, self.cache_directory, symbolic)

    def load_live(self) -> tuple[str, FleetModel]:
        """Return the live version and its model or, if it is corrupt, the newest intact older."""
        live_version = self.get_live_version()
        try:
            return live_version, self.load(live_version)
        except RemoteError:
            raise
        except InputError as error:
            older_version = self._find_intact_version_before(live_version)
            if older_version is None:
                raise
            logger.warning("Skipped %s", error)
        return older_version, self.load(older_version)

    def read_header(self, version: str) -> ModelHeader:
        """Return a version's header, without reading or downloading its arrays."""
        path = self.get_model_path(version)
        if not self.mirror:
            return read_model_header(path)
        with self.mirror.open_lazily(path.name) as lazy_path:
            return read_model_header(cast(Path, lazy_path))

    def describe(self, version: str) -> dict[str, Any]:
        """Return a version's record as JSON values. Raises InputError if it is unreadable."""
        header = self.read_header(version)
        return {"version": version, "checksum": header.checksum, **header.metadata.to_record()}

    def get_model_path(self, version: str) -> Path:
        """Return the local path of a version. Raises InputError for an invalid name."""
        if not _VERSION_PATTERN.fullmatch(version):
            raise InputError(f"{version!r} is no version; those are v1, v2 and so on")
        return self.directory / f"{version}.model"

    def list_files(self, directory_name: str = "", *, suffix: str) -> list[str]:
        """Return the sorted names, relative to the store, of the files in one of its directories.

        Raises:
            InputError: The directory exists but can't be listed.
        """
        prefix = f"{directory_name}/" if directory_name else ""
        if self.mirror:
            names = self.mirror.list_names()
        else:
            try:
                paths = (self.directory / directory_name).iterdir()
                names = {prefix + path.name for path in paths if not path.name.startswith(".")}
            except FileNotFoundError, NotADirectoryError:
                return []
            except OSError as error:
                raise InputError(f"{error.filename}: can't be read ({error.strerror})") from error
        return sorted(
            name
            for name in names
            if name.rpartition("/")[0] == directory_name and name.endswith(suffix)
        )

    def fetch_file(self, name: str) -> Path:
        """Return the local path of the file `name`, downloading it first if necessary."""
        if self.mirror:
            self.mirror.fetch(name)
        return self.directory / name

    def delete_file(self, name: str) -> None:
        """Delete the file `name`, if it exists. Raises InputError if that fails."""
        try:
            (self.directory / name).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{self.name}/{name}: can't be deleted ({error.strerror})") from error
        if self.mirror:
            self.mirror.delete(name)

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON file `name`, or {} if it is absent. Raises InputError if corrupt."""
        path = self.fetch_file(name)
        try:
            document = dict(json.loads(path.read_bytes()))
            format_version = document["format"]
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.name}/{name}: damaged or unreadable ({error})") from error
        if format_version != JSON_FORMAT_VERSION:
            raise InputError(f"{self.name}/{name}: has format {format_version}; upgrade routecast")
        return document

    def write_json(self, name: str, document: dict[str, Any]) -> None:
        """Replace the JSON file `name` atomically. Raises InputError if it can't be written."""
        text = json.dumps({"format": JSON_FORMAT_VERSION} | document, indent=1)
        with write_atomically(self.directory / name) as temporary_path:
            temporary_path.write_text(text)

    @cached_property
    def _lock(self) -> BaseFileLock:
        return FileLock(self.directory / ".lock")

    def _delete_temporary_files(self) -> None:
        """Delete what a killed writer left. Readers may be writing to the cache."""
        for path in self.directory.rglob(TEMPORARY_FILE_PATTERN):
            with suppress(OSError):
                path.unlink()

    def _can_use_cache(self, model_path: Path) -> bool:
        directory = self.cache_directory if self.cache_directory.exists() else self.directory
        if os.access(directory, os.W_OK):
            return True
        return os.access(get_entry_path(model_path, self.cache_directory), os.R_OK)

    def _find_intact_version_before(self, version: str) -> str | None:
        for older_version in reversed(self.versions()):
            if _parse_version_number(older_version) < _parse_version_number(version):
                try:
                    self.load(older_version)
                except RemoteError:
                    raise
                except InputError as error:
                    logger.warning("Skipped %s", error)
                else:
                    return older_version
        return None

    def _find_last_version_number(self) -> int:
        """Return the highest number ever issued. Without a counter, the run records may know it."""
        counter = self.read_json(layout.VERSION_COUNTER)
        versions = [*self.versions(), counter.get("last_version")]
        if not counter:
            for name in self.list_files(layout.RUNS_DIRECTORY, suffix=".json"):
                with suppress(InputError):
                    versions.append(self.read_json(name).get("version"))
        return max((_parse_version_number(version) for version in versions if version), default=0)

    def _update_version_counter(self) -> None:
        last_version = f"v{self._find_last_version_number()}"
        if self.read_json(layout.VERSION_COUNTER).get("last_version") != last_version:
            self.write_json(layout.VERSION_COUNTER, {"last_version": last_version})

    def _set_live_version(
        self, version: str, symbolic: SymbolicFactorization | None = None
    ) -> None:
        # This verifies the checksums, and fills the cache. With `symbolic`, it orders no map.
        self._load_version(version, symbolic)
        self.write_json(layout.LIVE_POINTER, {"version": version})
        prune_cache(self.cache_directory, [self.get_model_path(version)])


def _parse_version_number(version: str) -> int:
    return int(version.removeprefix("v"))
