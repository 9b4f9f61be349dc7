"""The container of stored files: a zip archive of `.npy` arrays with a JSON manifest.

An archive holds a document, which is nested dicts and lists of JSON values and arrays. NumPy opens
it as an `.npz`. Nothing is pickled, and every entry has a CRC-32 checksum.
"""

import json
import math
import mmap
import struct
import zipfile
from collections.abc import Callable, Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from irl_core.errors import InputError
from irl_core.utils.arrays import Array
from irl_core.utils.atomic_write import write_atomically
from irl_core.utils.copy_on_write import map_file
from irl_core.utils.hashing import compute_digest
from irl_core.utils.migration import ARRAY_KEY, FORMAT_VERSION, get_kind, migrate_document

Document = dict[str, Any]

_MANIFEST = "manifest.json"
_ALIGNMENT = 64
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip entry: the lengths of its name and extra field
_PADDING_FIELD_HEADER = struct.Struct("<HH")
_PADDING_FIELD_ID = 0xD935  # the extra field with which zip tools align entries
_ZIP64_FIELD_BYTES = 20
_CORRUPTION_ERRORS = zipfile.BadZipFile, ZstdError, KeyError, ValueError, EOFError, RuntimeError


def write_archive(path: Path, kind: str, document: Document, *, compress: bool = True) -> None:
    """Write `document` atomically. Equal documents give equal bytes.

    Args:
        kind: What the document describes, such as "model". Readers check it.
        compress: Use Zstandard. Otherwise the arrays are aligned, and readers memory-map them.

    Raises:
        InputError: `path` can't be written.
    """
    arrays: dict[str, Array] = {}
    content = _extract_arrays(document, "", arrays)
    manifest = {"format": FORMAT_VERSION, "kind": kind, "content": content}
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
        for name, array in arrays.items():
            entry = zipfile.ZipInfo(name)
            if compress:
                entry.compress_type = zipfile.ZIP_ZSTANDARD
            else:
                entry.extra = _build_padding_field(name, file.tell())
            with archive.open(entry, "w", force_zip64=True) as member:
                np.save(member, np.ascontiguousarray(array), allow_pickle=False)


def read_archive[Result](
    path: Path, kind: str, decode: Callable[[Document], Result], *, verify: bool = True
) -> Result:
    """Verify every checksum, migrate the document to the current format, and `decode` it.

    Without `verify`, memory-mapped arrays are not read, so their checksums are not verified.

    Raises:
        InputError: The file is unreadable, corrupt, of another kind, or of a newer format.
    """
    with _open_archive(path, kind) as (file, archive, manifest):
        # Copy-on-write pages are shared between processes, and Numba sees writable arrays.
        memory = map_file(file.fileno())

        def read_array(name: str) -> Array:
            entry = archive.getinfo(name)
            with archive.open(entry) as member:
                if entry.compress_type != zipfile.ZIP_STORED:
                    array = npy.read_array(member, allow_pickle=False)
                else:
                    array = _map_array(memory, entry)
                while verify and member.read(1 << 20):  # zipfile verifies at the entry's end
                    pass
            return array

        content = migrate_document(manifest)
        return decode(_insert_arrays(content, read_array))


def read_manifest(path: Path, kind: str) -> tuple[Document, str]:
    """Return the document without reading its arrays, and one checksum for all those arrays.

    Raises:
        InputError: As `read_archive` does, but a corrupt array goes unnoticed.
    """
    with _open_archive(path, kind) as (_, archive, manifest):
        checksum = compute_digest([entry.CRC for entry in archive.infolist()[1:]])
        return migrate_document(manifest), checksum


@contextmanager
def _open_archive(path: Path, kind: str) -> Iterator[tuple[IO[bytes], zipfile.ZipFile, Document]]:
    """Yield the file, its archive and its manifest. Errors in the block become `InputError`."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{path}: has format {manifest['format']}, and this routecast reads formats "
                    f"up to {FORMAT_VERSION}; upgrade routecast"
                )
            if get_kind(manifest) != kind:
                raise InputError(f"{path}: holds a {get_kind(manifest)}, not a routecast {kind}")
            yield file, archive, manifest
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror})") from error
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{path}: damaged, or not a routecast {kind} ({error})") from error


def _extract_arrays(value: Any, key_path: str, arrays: dict[str, Array]) -> Any:
    """Return `value` with each array replaced by a reference, and add the arrays to `arrays`."""
    if isinstance(value, np.ndarray):
        name = f"{key_path.removeprefix('/')}.npy"
        arrays[name] = value
        return {ARRAY_KEY: name}
    if isinstance(value, dict):
        return {
            key: _extract_arrays(item, f"{key_path}/{key}", arrays) for key, item in value.items()
        }
    if _is_list_of_dicts(value):
        return [
            _extract_arrays(item, f"{key_path}/{index}", arrays) for index, item in enumerate(value)
        ]
    return value


def _insert_arrays(value: Any, read_array: Callable[[str], Array]) -> Any:
    """The inverse of `_extract_arrays`."""
    if isinstance(value, dict):
        if isinstance(value.get(ARRAY_KEY), str):
            return read_array(value[ARRAY_KEY])
        return {key: _insert_arrays(item, read_array) for key, item in value.items()}
    if _is_list_of_dicts(value):
        return [_insert_arrays(item, read_array) for item in value]
    return value


def _is_list_of_dicts(value: Any) -> bool:
    """Other lists hold no arrays and may be long, so they are not traversed."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _build_padding_field(name: str, header_offset: int) -> bytes:
    """Return the extra field that aligns the data of an entry whose header is at that offset."""
    header_size = _LOCAL_HEADER.size + len(name) + _PADDING_FIELD_HEADER.size + _ZIP64_FIELD_BYTES
    padding = -(header_offset + header_size) % _ALIGNMENT
    return _PADDING_FIELD_HEADER.pack(_PADDING_FIELD_ID, padding) + bytes(padding)


def _map_array(memory: mmap.mmap, entry: zipfile.ZipInfo) -> Array:
    """Return an uncompressed entry's array as a view of the mapped file."""
    variable_header_size = sum(_LOCAL_HEADER.unpack_from(memory, entry.header_offset))
    memory.seek(entry.header_offset + _LOCAL_HEADER.size + variable_header_size)
    npy.read_magic(memory)
    shape, _, dtype = npy.read_array_header_1_0(memory)
    return np.frombuffer(memory, dtype, math.prod(shape), memory.tell()).reshape(shape)
