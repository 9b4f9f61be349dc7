"""Files, archive members and pipes as decompressed streams that can be opened repeatedly."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import select
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any

import pyarrow as pa

from irl_core.errors import InputError
from irl_core.tables import limits

STANDARD_INPUT = Path("-")
_PIPE_WRITER_TIMEOUT_S = 5.0
_BUFFER_BYTES = 2**16
_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
_COMPRESSION_SIGNATURES = {
    b"\x1f\x8b": ".gz",
    b"BZh": ".bz2",
    b"\xfd7zXZ": ".xz",
    b"\x28\xb5\x2f\xfd": ".zst",
}
_READ_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zstd.ZstdError,
    pa.ArrowException,
)


@dataclass(frozen=True)
class InputFile:
    """A file, a member of a zip archive, or the saved output of a pipe.

    Attributes:
        name: The name to show in messages.
        open_raw: Opens a new stream of the stored bytes.
        compression: The suffix of the compression format, such as ".gz", or `None`.
        path: The file or archive on disk. `None` for a pipe.
        member: The name within the archive at `path`.
    """

    name: str
    open_raw: Callable[[], IO[bytes]]
    compression: str | None = None
    path: Path | None = None
    member: str | None = None

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. Reading past the size limits raises `TooBigError`."""
        with ExitStack() as stack:
            raw_stream = stack.enter_context(self.open_raw())
            stream = raw_stream
            if self.compression:
                stream = stack.enter_context(_DECOMPRESSORS[self.compression](raw_stream))
            yield io.BufferedReader(_LimitedStream(self.name, stream, raw_stream), _BUFFER_BYTES)

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[IO[str]]:
        """Open the text, in UTF-8 by default. Reading undecodable bytes raises `InputError`."""
        encoding = encoding or "UTF-8"
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        try:
            with self.open_bytes() as stream:
                yield io.TextIOWrapper(stream, codec)
        except UnicodeError:
            raise self.build_encoding_error(encoding, self._find_undecodable_line(codec)) from None

    def build_encoding_error(self, encoding: str, line_number: int) -> InputError:
        """Return the error for a line that is not text in `encoding`."""
        return InputError(
            f"{self.name} line {line_number}: is not {encoding} text; name the file's encoding, "
            'such as `encoding="cp1252"` or `encoding="utf-16"`, or save it as UTF-8. A file '
            "that is not text needs its format's suffix, such as .parquet or .csv.gz"
        )

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes for random access, copying them to disk if necessary."""
        if not self.compression and not self.member:
            with self.open_raw() as stream:
                yield stream
            return
        with tempfile.TemporaryFile() as copy:
            with self.open_bytes() as stream:
                shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy

    def read_prefix(self, size: int) -> bytes:
        """Return up to `size` decompressed bytes from the start."""
        with self.open_bytes() as stream:
            return stream.read(size)

    def is_empty(self) -> bool:
        """Return whether the file holds only whitespace or a byte-order mark."""
        prefix = self.read_prefix(_BUFFER_BYTES)
        return len(prefix) < _BUFFER_BYTES and not prefix.removeprefix(codecs.BOM_UTF8).strip()

    def _find_undecodable_line(self, codec: str) -> int:
        line_number = 1
        with self.open_bytes() as stream, suppress(UnicodeError):
            text = io.TextIOWrapper(stream, codec, errors="replace")
            while block := text.read(_BUFFER_BYTES):
                decoded, replacement, _ = block.partition("\ufffd")
                line_number += decoded.count("\n")
                if replacement:
                    break
        return line_number


class _LimitedStream(io.RawIOBase):
    """A stream that enforces the limits on size and expansion as it is read."""

    def __init__(self, name: str, stream: IO[bytes], raw_stream: IO[bytes]) -> None:
        self._name = name
        self._stream = stream
        self._raw_stream = raw_stream
        self._byte_count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        self._byte_count += len(data)
        limits.check_file_size(self._name, self._byte_count, self._raw_stream.tell())
        buffer[: len(data)] = data
        return len(data)


class _SpoolView(io.RawIOBase):
    """A stream over a shared temporary file, with a position of its own."""

    def __init__(self, spool: _Spool) -> None:
        self._spool = spool
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._spool.file.seek(self._position)
        self._position = self._spool.file.seek(offset, whence)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._spool.file.seek(self._position)
        data = self._spool.file.read(len(buffer))
        self._position += len(data)
        buffer[: len(data)] = data
        return len(data)


class _Spool:
    """A pipe's output in an unnamed temporary file, because readers make several passes."""

    def __init__(self, name: str, pipe: IO[bytes]) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        while block := pipe.read(_BUFFER_BYTES):
            self.file.write(block)
            limits.check_file_size(name, self.file.tell(), self.file.tell())

    def open_view(self) -> IO[bytes]:
        return io.BufferedReader(_SpoolView(self))


@contextmanager
def wrap_read_errors(name: str, *extra_errors: type[BaseException]) -> Iterator[None]:
    """Convert I/O errors, decompression errors and `extra_errors` to `InputError`."""
    try:
        yield
    except _READ_ERRORS + extra_errors as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise InputError(f"{name}: can't be read: {reason}") from error


def format_path(path: PurePath) -> str:
    """Return `path` as valid Unicode, with any undecodable bytes escaped."""
    return str(path).encode(errors="backslashreplace").decode()


def get_format_suffix(name: str | PurePath) -> str:
    """Return the lower-case suffix that names the format: `.csv` for `a.CSV.gz`."""
    path = PurePath(name)
    return (PurePath(path.stem) if _get_compression(path) else path).suffix.lower()


def _get_compression(name: str | PurePath) -> str | None:
    suffix = PurePath(name).suffix.lower()
    return suffix if suffix in _DECOMPRESSORS else None


def open_input_file(path: Path) -> InputFile:
    """Return the file at `path`. A pipe, or standard input for `-`, is first read to its end.

    Raises:
        InputError: `path` is a device or a terminal, or a pipe that gives no data.
    """
    name = format_path(path)
    with wrap_read_errors(name):
        if path == STANDARD_INPUT:
            if sys.stdin is None or sys.stdin.isatty():
                raise InputError("-: nothing is piped to standard input; name a file")
            return _spool_pipe("stdin", sys.stdin.buffer)
        if path.is_fifo():
            return _read_named_pipe(name, path)
        if not path.is_file():
            raise InputError(f"{name}: not a regular file or a pipe")
        size = path.stat().st_size
    limits.check_file_size(name, size, size)
    return InputFile(name, lambda: path.open("rb"), _get_compression(path), path)


def _read_named_pipe(name: str, path: Path) -> InputFile:
    # A blocking open would wait forever for a writer. Once one is connected, reads do block.
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        select.select([pipe], [], [], _PIPE_WRITER_TIMEOUT_S)
        os.set_blocking(pipe.fileno(), True)
        if not pipe.peek(1):
            raise InputError(f"{name}: not a regular file, and no program wrote to the pipe")
        return _spool_pipe(name, pipe)


def _spool_pipe(name: str, pipe: IO[bytes]) -> InputFile:
    """Return the pipe's output as a file. It has no suffix, so its signature is examined."""
    spool = _Spool(name, pipe)
    prefix = InputFile(name, spool.open_view).read_prefix(8)
    return InputFile(name, spool.open_view, detect_compression(prefix))


def detect_compression(content: bytes) -> str | None:
    """Return the suffix of the compression format whose signature starts `content`, if any."""
    for signature, compression in _COMPRESSION_SIGNATURES.items():
        if content.startswith(signature):
            return compression
    return None


def list_archive_members(file: InputFile) -> list[InputFile]:
    """Return the files in a zip archive, sorted by name.

    Raises:
        InputError: The archive is corrupt.
    """
    with wrap_read_errors(file.name, ValueError, NotImplementedError), ExitStack() as stack:
        archive = zipfile.ZipFile(stack.enter_context(file.open_seekable()))
        # Members share the parsed directory, so the stream stays open while any is referenced.
        weakref.finalize(archive, stack.pop_all().close)
    members = []
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
        if entry.filename and not entry.is_dir():
            name = f"{file.name}/{entry.filename}"
            open_raw = partial(_open_member, archive, entry, name)
            compression = _get_compression(entry.filename)
            members.append(InputFile(name, open_raw, compression, file.path, entry.filename))
    check_archive_size(file.name, archive)
    return members


def check_archive_size(name: str, archive: zipfile.ZipFile) -> int:
    """Return the decompressed size in bytes, or raise `TooBigError` if it is past the limits."""
    size = sum(entry.file_size for entry in archive.infolist())
    # The directory follows the members, so its offset bounds their compressed size.
    limits.check_file_size(name, size, archive.start_dir)
    return size


def _open_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: str) -> IO[bytes]:
    # zipfile raises these for an encrypted member or an unknown compression method.
    with wrap_read_errors(name, RuntimeError, ValueError):
        return archive.open(entry)
