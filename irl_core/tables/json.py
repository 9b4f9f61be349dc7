"""JSON, GeoJSON and JSON Lines, streamed one record at a time."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import IO, Any

import ijson
import orjson

from irl_core.errors import InputError
from irl_core.tables import limits
from irl_core.tables.files import InputFile
from irl_core.tables.json_records import MAX_KEY_DEPTH, RecordFlattener
from irl_core.tables.parsing import normalize_name
from irl_core.tables.reader import OpenOptions, TableReader
from irl_core.tables.records import Record, build_record_table

_RECORD_LIST_KEYS = frozenset(
    {"features", "trips", "tracks", "data", "records", "result", "results", "rows", "items"}
)
# Members beside a list of records that apply to all of them.
_INHERITED_KEY = re.compile(r"(driver|vehicle|device|trip)id|driver|vehicle")
_PYTHON_NAN = re.compile(r"\bNaN(?=[,\]}])")  # not JSON, but `json.dumps` writes it
_ROOT_PREFIX = ""
_ROOT_ARRAY_PREFIX = "item"
_BLOCK_CHARACTERS = 2**16


def open_json_lines(file: InputFile, options: OpenOptions) -> TableReader:
    """Return a reader for one record per line. An invalid line is a row with a `drop_reason`."""
    flattener = RecordFlattener(file.name, options)
    return build_record_table(
        file.name, "line", partial(_iterate_lines, file, options.encoding, flattener)
    )


def _iterate_lines(
    file: InputFile, encoding: str | None, flattener: RecordFlattener
) -> Iterator[Record]:
    with file.open_text(encoding) as stream:
        for line_number in count(1):
            line = stream.readline(limits.MAX_ROW_BYTES + 1)
            if not line:
                return
            limits.check_row_size(f"{file.name} line {line_number}", len(line))
            line = line.strip().rstrip(",")
            if not line:
                continue
            if "NaN" in line:
                line = _PYTHON_NAN.sub("null", line)
            try:
                value = orjson.loads(line)
            except orjson.JSONDecodeError as error:
                if "depth" in error.msg or "recursion" in error.msg:
                    raise limits.build_depth_error(f"{file.name} line {line_number}") from None
                yield Record(line_number, {}, drop_reason="the line is not valid JSON")
            else:
                yield from flattener.flatten_record(line_number, value)


@dataclass
class _Outline:
    """The structure of a document's outer objects, keyed by dotted path.

    Attributes:
        root_events: How many top-level values start with each ijson event.
        scalars: The scalar members.
        object_counts: The number of objects in each array that is empty or has objects.
        character_count: The length of the document.
    """

    root_events: Counter[str] = field(default_factory=Counter)
    scalars: dict[str, Any] = field(default_factory=dict)
    object_counts: Counter[str] = field(default_factory=Counter)
    character_count: int = 0


def open_json(file: InputFile, options: OpenOptions) -> TableReader:
    """Return a reader for a list of records, a feature collection, or top-level objects.

    Raises:
        InputError: The document is not valid JSON.
        TooBigError: A record is too large or too deeply nested.
    """
    outline = _scan_outline(file, options.encoding)
    flattener = RecordFlattener(file.name, options)

    def open_records(prefixes: list[str]) -> TableReader:
        inherited = {}
        if prefixes != [_ROOT_PREFIX] and outline.root_events.total() == 1:
            inherited = {
                path: value
                for path, value in outline.scalars.items()
                if _INHERITED_KEY.fullmatch(normalize_name(path))
            }
        records = partial(_iterate_items, file, options.encoding, prefixes, flattener, inherited)
        reader = build_record_table(file.name, "record", records)
        # GeoJSON before RFC 7946 could name a CRS, and GDAL still does.
        return replace(reader, crs=outline.scalars.get("crs.properties.name"))

    if "start_array" in outline.root_events:
        if len(outline.root_events) > 1:
            raise InputError(f"{file.name}: mixes top-level lists with other values; split it")
        return open_records([_ROOT_ARRAY_PREFIX])
    named_lists = [path for path in outline.object_counts if path.lower() in _RECORD_LIST_KEYS]
    if named_lists:
        return open_records([f"{path}.item" for path in named_lists])
    if not outline.object_counts or outline.root_events.total() > 1:
        return open_records([_ROOT_PREFIX])

    # The document is either one trip, or a wrapper around a list under a key of any name.
    if outline.character_count <= limits.MAX_ROW_BYTES:
        reader = open_records([_ROOT_PREFIX])
        if options.accepts_columns(reader.columns):
            return reader
    longest_list, _ = outline.object_counts.most_common(1)[0]
    return open_records([f"{longest_list}.item"])


class _JsonStream:
    """Feeds ijson UTF-8, and enforces the limit on the size of a record."""

    def __init__(self, name: str, text: IO[str]) -> None:
        self._name = name
        self._text = text
        self._record_start = 0
        self._record_number = 1
        self.character_count = 0

    @property
    def location(self) -> str:
        return f"{self._name} record {self._record_number}"

    def start_next_record(self) -> None:
        self._record_number += 1
        self._record_start = self.character_count

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        record_size = self.character_count - self._record_start
        limits.check_row_size(self.location, record_size)
        # The parser scans an unfinished string again for each block, so blocks grow with it.
        block = self._text.read(max(_BLOCK_CHARACTERS, record_size // 8))
        self.character_count += len(block)
        return block.encode()


@contextmanager
def _open_stream(file: InputFile, encoding: str | None) -> Iterator[_JsonStream]:
    with file.open_text(encoding) as text:
        stream = _JsonStream(file.name, text)
        try:
            yield stream
        except UnicodeError:
            raise  # `open_text` adds the line number and the remedy
        except (ijson.JSONError, ValueError, ArithmeticError) as error:
            reason = str(error).partition("\n")[0].partition("\\n")[0].removeprefix("b'")
            raise InputError(f"{stream.location}: not valid JSON: {reason}") from None


def _scan_outline(file: InputFile, encoding: str | None) -> _Outline:
    """Validate the document and its depth, and find its lists, without building any record."""
    outline = _Outline()
    keys: list[str] = []  # the current key of each enclosing object
    with _open_stream(file, encoding) as stream:
        events = ijson.basic_parse(stream, multiple_values=True)
        for event, value in events:
            if event == "map_key":
                keys[-1] = value
                continue
            if event == "end_map":
                keys.pop()
                if not keys:
                    stream.start_next_record()
                continue
            if not keys:
                outline.root_events[event] += 1
            path = ".".join(keys)
            if event == "start_array":
                object_count = _skip_container(events, stream, len(keys))
                if object_count is not None:
                    outline.object_counts[path] += object_count
            elif event != "start_map":
                outline.scalars[path] = value
            elif len(keys) < MAX_KEY_DEPTH:
                keys.append("")
            else:
                _skip_container(events, stream, len(keys))
            limits.check_column_count(file.name, len(outline.scalars) + len(outline.object_counts))
        outline.character_count = stream.character_count
    return outline


def _skip_container(
    events: Iterator[tuple[str, Any]], stream: _JsonStream, outer_depth: int
) -> int | None:
    """Consume the rest of a container, and return how many of its items are objects.

    The result is `None` if it has items and none is an object.
    """
    depth = 1
    object_count = 0
    is_empty = True
    for event, _ in events:
        if event in {"start_map", "start_array"}:
            depth += 1
            if outer_depth + depth > limits.MAX_DEPTH:
                raise limits.build_depth_error(stream.location)
        elif event in {"end_map", "end_array"}:
            depth -= 1
            if depth == 0:
                break
            if depth == 1 and event == "end_map":
                object_count += 1
                stream.start_next_record()
        is_empty = False
    return object_count if object_count or is_empty else None


def _iterate_items(
    file: InputFile,
    encoding: str | None,
    prefixes: list[str],
    flattener: RecordFlattener,
    inherited: dict[str, Any],
) -> Iterator[Record]:
    record_numbers = count(1)
    for prefix in prefixes:
        with _open_stream(file, encoding) as stream:
            # `use_float=True` is faster, but refuses integers of over 63 bits, such as hashes.
            for item in ijson.items(stream, prefix, multiple_values=True):
                stream.start_next_record()
                yield from flattener.flatten_record(next(record_numbers), item, inherited)
