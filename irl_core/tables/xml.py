"""Streaming of XML files as records, within the limits on size and depth."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from xml.parsers import expat

from irl_core.errors import TooBigError
from irl_core.tables import limits
from irl_core.tables.files import InputFile, wrap_read_errors
from irl_core.tables.reader import TableReader
from irl_core.tables.records import Record, build_record_table

_MAX_BLOCK_BYTES = 2**20


class XmlRecordParser(ABC):
    """An Expat parser whose subclass appends to `records`. Tags come without their prefix."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.records: list[Record] = []
        self._depth = 0
        self._text_parts: list[str] = []
        self.expat = expat.ParserCreate()
        self.expat.buffer_text = True
        self.expat.StartElementHandler = self._handle_start
        self.expat.EndElementHandler = self._handle_end
        self.expat.CharacterDataHandler = self._text_parts.append
        self.expat.EntityDeclHandler = self._reject_entity

    @property
    def location(self) -> str:
        """The file name and the current line, for messages."""
        return f"{self.name} line {self.expat.CurrentLineNumber}"

    @abstractmethod
    def start_element(self, tag: str, attributes: dict[str, str]) -> None:
        """Handle an opening tag."""

    @abstractmethod
    def end_element(self, tag: str, text: str) -> None:
        """Handle a closing tag. `text` is the trimmed text since the previous tag."""

    def _handle_start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        if self._depth > limits.MAX_DEPTH:
            raise limits.build_depth_error(self.location)
        self._text_parts.clear()
        self.start_element(tag.rpartition(":")[2], attributes)

    def _handle_end(self, tag: str) -> None:
        self._depth -= 1
        text = "".join(self._text_parts).strip()
        self._text_parts.clear()
        self.end_element(tag.rpartition(":")[2], text)

    def _reject_entity(self, *_: object) -> None:
        raise TooBigError(f"{self.location}: declares an XML entity, which can expand without end")


def open_xml(file: InputFile, create_parser: Callable[[str], XmlRecordParser]) -> TableReader:
    """Return a reader of the parser's records. GPX and KML both define times as UTC.

    Raises:
        InputError: The XML is malformed.
        TooBigError: It is too deep, declares an entity, or has a record that is too large.
    """
    reader = build_record_table(file.name, "line", partial(_iterate_records, file, create_parser))
    return replace(reader, time_zone="UTC")


def _iterate_records(
    file: InputFile, create_parser: Callable[[str], XmlRecordParser]
) -> Iterator[Record]:
    parser = create_parser(file.name)
    bytes_since_record = 0
    with (
        file.open_bytes() as stream,
        wrap_read_errors(file.name, expat.ExpatError, ValueError, LookupError),
    ):
        while block := stream.read(min(limits.CHUNK_BYTES, _MAX_BLOCK_BYTES)):
            parser.expat.Parse(block)
            bytes_since_record = 0 if parser.records else bytes_since_record + len(block)
            limits.check_row_size(parser.location, bytes_since_record)
            yield from parser.records
            parser.records.clear()
        parser.expat.Parse(b"", True)
    yield from parser.records
