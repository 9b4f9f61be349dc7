"""KML placemarks: tracks, lines and points.

GDAL's KML drivers keep only the first and last time of a `gx:Track`, so Expat reads the file.
"""

from dataclasses import dataclass, field
from typing import Any

from irl_core.tables import limits
from irl_core.tables.files import InputFile
from irl_core.tables.parsing import normalize_name
from irl_core.tables.reader import TableReader
from irl_core.tables.records import Record
from irl_core.tables.xml import XmlRecordParser, open_xml

_TIME_KEYS = frozenset({"time", "timestamp", "datetime", "timeutc"})


def open_kml(file: InputFile) -> TableReader:
    """Return a reader with one row per placemark.

    The columns are `geometry` (WKT), `time` (a list for a track), the extended data, and the
    placemark's name: as `trip_id` for a line or a track, and as `name` for a point.
    """
    return open_xml(file, _KmlParser)


@dataclass
class _Placemark:
    line_number: int
    name: str = ""
    extended_data: dict[str, str] = field(default_factory=dict)
    line_positions: list[str] = field(default_factory=list)
    point_positions: list[str] = field(default_factory=list)
    track_times: list[str] = field(default_factory=list)
    start_time: str = ""

    def build_record(self) -> Record:
        values: dict[str, Any]
        if self.line_positions:
            values = {"geometry": f"LINESTRING ({', '.join(self.line_positions)})"}
            name_key = "trip_id"
        elif len(self.point_positions) == 1:
            values = {"geometry": f"POINT ({self.point_positions[0]})"}
            name_key = "name"
        else:
            return Record(self.line_number, {}, drop_reason="the placemark has no line or point")
        # Extended data can state the trip id or the time itself, under any spelling.
        stated_keys = set(map(normalize_name, self.extended_data))
        if self.name and normalize_name(name_key) not in stated_keys:
            values[name_key] = self.name
        if self.track_times or self.start_time:
            values["time"] = self.track_times or self.start_time
        extended_data = {
            key: value
            for key, value in self.extended_data.items()
            if "time" not in values or normalize_name(key) not in _TIME_KEYS
        }
        return Record(self.line_number, extended_data | values)


class _KmlParser(XmlRecordParser):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._open_tags: list[str] = []
        self._placemark: _Placemark | None = None
        self._data_name = ""

    def start_element(self, tag: str, attributes: dict[str, str]) -> None:
        self._open_tags.append(tag)
        if tag == "Placemark":
            self._placemark = _Placemark(self.expat.CurrentLineNumber)
        elif tag in ("Data", "SimpleData"):
            self._data_name = attributes.get("name", "")

    def end_element(self, tag: str, text: str) -> None:
        self._open_tags.pop()
        placemark = self._placemark
        if placemark is None:
            return
        match self._open_tags[-1] if self._open_tags else None, tag:
            case _, "Placemark":
                self.records.append(placemark.build_record())
                self._placemark = None
            case "Placemark", "name":
                placemark.name = text
            case ("Data", "value") | (_, "SimpleData"):
                placemark.extended_data[self._data_name] = text
                limits.check_column_count(self.location, len(placemark.extended_data))
            case "LineString", "coordinates":
                placemark.line_positions += _parse_coordinates(text)
            case "Point", "coordinates":
                placemark.point_positions += _parse_coordinates(text)
            case "Track", "coord":
                placemark.line_positions.append(" ".join(text.split()[:2]))
            case "Track", "when":
                placemark.track_times.append(text)
            case ("TimeStamp", "when") | ("TimeSpan", "begin"):
                placemark.start_time = text


def _parse_coordinates(text: str) -> list[str]:
    """Return `lon,lat[,altitude]` tuples as the WKT positions `lon lat`."""
    tuples = " ".join(text.split()).replace(", ", ",").split()
    return [" ".join(position.split(",")[:2]) for position in tuples]
