"""GPX 1.0 and 1.1. Each track is a trip; waypoints and planned routes were not driven."""

from pathlib import PurePath

from irl_core.tables import limits
from irl_core.tables.files import InputFile
from irl_core.tables.reader import TableReader
from irl_core.tables.records import Record
from irl_core.tables.xml import XmlRecordParser, open_xml


def open_gpx(file: InputFile) -> TableReader:
    """Return a reader with one row per `trkpt`, which also has the values of its `trk`."""
    return open_xml(file, _GpxParser)


class _GpxParser(XmlRecordParser):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._track_count = 0
        self._track_values: dict[str, str] | None = None
        self._point: Record | None = None

    def start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "trk":
            self._track_count += 1
            self._track_values = {"trip_id": f"{PurePath(self.name).name}#{self._track_count}"}
        elif tag == "trkpt" and self._track_values is not None:
            values = self._track_values | attributes
            self._point = Record(self.expat.CurrentLineNumber, values, self._track_count)

    def end_element(self, tag: str, text: str) -> None:
        if tag == "trk":
            self._track_values = None
        elif self._point and tag == "trkpt":
            self.records.append(self._point)
            self._point = None
        elif self._point and text:
            self._point.values[tag] = text
        elif self._track_values and text:
            self._track_values["trip_id" if tag == "name" else tag] = text
            limits.check_column_count(self.location, len(self._track_values))
